"""The rules for numbers, times, missing values and column choice, shared by every reader."""
