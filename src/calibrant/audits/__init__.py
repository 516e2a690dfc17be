"""Audits of a trained model."""
