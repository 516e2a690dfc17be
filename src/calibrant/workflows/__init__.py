"""One module for each command, joining the parts and returning plain results."""
