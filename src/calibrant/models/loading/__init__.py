"""Find, load and save a model's files and weights, and read what they say of its training."""
