"""Scores that say how likely an answer is to be right."""
