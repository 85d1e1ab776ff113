"""Accuracy against labels, and conformance checks for user-defined components."""
