"""Errors, argument validation, threads and text output."""
