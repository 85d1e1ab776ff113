"""Forward, backward and Viterbi kernels."""
