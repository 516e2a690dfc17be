"""Accuracy, and what predicts failure, when only some rows have labels."""
