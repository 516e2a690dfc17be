"""Find out how far to trust a trained model, and ship honest probabilities."""
