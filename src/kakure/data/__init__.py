"""Observations and their covariates, labels and times, validated once."""
