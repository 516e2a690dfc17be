"""Posteriors over the final linear layer, fitted on cached features."""
