"""Whether the guarantees, the intervals and the privacy of a predictor hold.

`guarantees.py` runs the simulations of `decisions.py`, `scores.py`, `errors.py` and `fusion.py`.
"""
