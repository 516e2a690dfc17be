"""`study emotions`."""
