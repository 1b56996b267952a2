"""Tensor storage: id vocabularies, checksummed HDF5 files, the external sort and the partitioning over processes."""
