"""Kernels for regression, clustering and quasi-Newton steps."""
