"""The HTML page of `report`, and the tables and figure of `compare`."""
