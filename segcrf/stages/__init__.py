"""The eight stages. Each module plans tasks that load their inputs, call a step and return the tree to store."""
