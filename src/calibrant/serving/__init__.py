"""The loaded predictor, and its doors."""
