"""Kernel compilation and caching, and the SIMD intrinsics that kernels use."""
