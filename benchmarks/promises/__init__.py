"""The simulations behind `guarantees.py`, a module for each part of the product."""
