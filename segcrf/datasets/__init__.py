"""Labeled images as users keep them: layouts, the meaning of mask values, and splits."""
