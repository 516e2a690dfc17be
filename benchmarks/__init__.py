"""Measurements of calibrant, grouped by what they measure. `python -m benchmarks` runs them."""
