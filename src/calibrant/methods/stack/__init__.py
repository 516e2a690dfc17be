"""A weighted vote of cheap heads at several depths of one forward pass."""
