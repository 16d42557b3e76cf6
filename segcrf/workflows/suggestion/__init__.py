"""`suggest`: which images, slices or windows to label next."""
