"""The multi-start search for the global optimum."""
