"""Run a network on batches of rows, in threads or processes, with or without dropout."""
