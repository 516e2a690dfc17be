"""The types that every other package shares. Import from the modules, so that torch loads only when needed."""
