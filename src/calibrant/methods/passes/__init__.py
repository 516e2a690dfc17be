"""Methods that run a model more than once for each row."""
