"""The largest accepted inputs. Each limit is checked before the allocation that it bounds."""

MAX_PIXELS = 250_000_000
MAX_SCENE_PIXELS = 20_000_000_000
"""The limit of a georeferenced raster, which is read by window."""
MAX_VOXELS = 2_000_000_000
"""The limit of a NIfTI volume, which is in memory at once."""
MAX_BANDS = 16
"""The most bands that a model works on. More are reduced to their principal components."""
MAX_FILE_BANDS = 512
MAX_CLASSES = 255
MAX_LABELS = 4096
"""The class limit of `refine`, whose labels need not fit a uint8."""

UNLABELED = 255
"""The uint8 label of a pixel that has no class."""
