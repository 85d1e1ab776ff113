"""One module for each data file format."""
