"""Question-answering models, extractive and generative, read once into answers and their evidence."""
