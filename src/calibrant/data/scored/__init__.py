"""Rows that come with a model's scores, in a file or in arrays."""
