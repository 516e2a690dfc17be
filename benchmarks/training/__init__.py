"""The commands that train or tune a model."""
