"""The trained model, its per-image steps and its result."""
