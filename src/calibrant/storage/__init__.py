"""The saved format, and writing that loses nothing."""
