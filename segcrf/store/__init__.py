"""A run directory: its layout, its HDF5 artifacts and their fingerprints."""
