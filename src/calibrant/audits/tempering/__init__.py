"""Tempered Laplace posteriors and PAC-Bayes bounds, after Pitas and Arbel (2023)."""
