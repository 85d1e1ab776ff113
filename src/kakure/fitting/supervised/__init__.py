"""Estimation from labels."""
