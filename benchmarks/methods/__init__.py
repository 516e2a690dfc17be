"""The methods that run on request, and those of `answer` and `fuse`."""
