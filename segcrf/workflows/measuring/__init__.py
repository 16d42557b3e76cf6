"""What `predict` derives from the labels: the tables of areas and objects, and exports for other tools."""
