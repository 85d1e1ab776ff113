"""Implementations of the forward, backward and Viterbi recursions."""
