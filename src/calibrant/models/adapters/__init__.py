"""LoRA and VeRA adapters: their files, their layers, and the posteriors trained with them."""
