"""`HMM`, and the description of its parameters."""
