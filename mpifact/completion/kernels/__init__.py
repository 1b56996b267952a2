"""The numba kernels of tensor completion: free functions on NumPy arrays."""
