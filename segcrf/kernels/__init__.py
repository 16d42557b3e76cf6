"""Compilation and caching of numba kernels, explicit SIMD vectors, and fast matrix products."""
