"""From texts and prompts to token ids."""
