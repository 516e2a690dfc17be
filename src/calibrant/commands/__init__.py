"""A folder for each command: its function, its own steps and its own page."""
