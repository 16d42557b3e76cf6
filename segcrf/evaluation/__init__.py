"""Metrics that compare predicted labels with the ground truth."""
