"""The methods that the paper compares itself with. They are references for `compare`, off the main path."""
