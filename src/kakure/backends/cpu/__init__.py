"""The recursions on SIMD kernels and threads."""
