"""Find a model's head and depths, and reach its layers."""
