"""Split, encode, fit, select, certify and score, for every kind of model."""
