"""Read and write each file format, knowing nothing of what the columns mean."""
