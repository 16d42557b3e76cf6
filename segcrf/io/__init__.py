"""Pixels from and to users' files: one reader and one writer."""
