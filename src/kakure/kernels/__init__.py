"""Numba kernels: functions of arrays, independent of model classes and file formats.

Kernels allocate nothing, so the caller passes every output and scratch array. In loops over a
block, `t` indexes rows, `k` states and `d` features. `simd.blocks` defines the block layout.
"""
