"""Emissions that contain other emissions."""
