"""Training runs, from the user's files to their results, for the commands that start one."""
