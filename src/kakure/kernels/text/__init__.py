"""Word hashes and orthographic features."""
