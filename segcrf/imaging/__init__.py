"""Grids, tiles, resampling, and operations on per-class maps."""
