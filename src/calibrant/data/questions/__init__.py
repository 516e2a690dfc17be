"""Questions, with their options or their reference answers."""
