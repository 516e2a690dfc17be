"""`hellaswag`."""
