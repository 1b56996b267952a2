"""Collective operations, error propagation and shared memory. No other package imports mpi4py."""
