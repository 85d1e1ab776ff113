"""Emissions that depend on covariates or lags."""
