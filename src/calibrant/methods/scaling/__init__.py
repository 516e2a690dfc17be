"""Methods that need only logits."""
