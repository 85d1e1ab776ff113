"""Log densities and sufficient statistics."""
