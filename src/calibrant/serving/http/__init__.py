"""A predictor behind HTTP: body → `requests` → `batcher` → `answering` → `replies`."""
