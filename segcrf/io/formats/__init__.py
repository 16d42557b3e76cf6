"""One decoder for each family of file formats. `segcrf.io.reader` chooses among them."""
