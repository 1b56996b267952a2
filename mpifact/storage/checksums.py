"""A CRC-32 for each block of a dataset, so that a process can verify only the byte range that it reads."""

import numpy as np
from zlib_ng.zlib_ng import crc32

from mpifact.common import Array, ceil_div

BLOCK_BYTES = 2**16


def compute_block_checksums(data: Array) -> list[int]:
    """Return the CRC-32 of each block of the byte array `data`, which must start at a block boundary."""
    view = data.data
    return [crc32(view[offset : offset + BLOCK_BYTES]) for offset in range(0, len(view), BLOCK_BYTES)]


class ChecksumAccumulator:
    """Accumulates the block checksums of a dataset that any processes write in disjoint ranges, in any order.

    CRC-32 is affine: a block's checksum is the checksum of an all-zero block, XOR the delta that each range causes in
    the checksum of an all-zero block.
    """

    def __init__(self, byte_count: int) -> None:
        self._byte_count = byte_count
        block_count = ceil_div(byte_count, BLOCK_BYTES)
        self._deltas = np.zeros(block_count, np.uint32)
        self._zero_checksums = np.full(block_count, crc32(bytes(BLOCK_BYTES)), np.uint32)
        self._zero_checksums[-1:] = crc32(bytes(byte_count % BLOCK_BYTES or BLOCK_BYTES))

    def add(self, offset: int, data: Array) -> None:
        """Record that the byte array `data` is written at `offset` in the dataset."""
        for block in range(offset // BLOCK_BYTES, ceil_div(offset + len(data), BLOCK_BYTES)):
            # The block's bounds, relative to the start of `data`.
            start = block * BLOCK_BYTES - offset
            stop = min((block + 1) * BLOCK_BYTES, self._byte_count) - offset
            leading_zeros = bytes(max(-start, 0))
            trailing_zeros = bytes(max(stop - len(data), 0))
            checksum = crc32(trailing_zeros, crc32(data.data[max(start, 0) : stop], crc32(leading_zeros)))
            self._deltas[block] ^= checksum ^ self._zero_checksums[block]

    def merge(self, other: ChecksumAccumulator) -> None:
        """Add the ranges that `other`, an accumulator for the same dataset, has recorded."""
        self._deltas ^= other._deltas

    @property
    def checksums(self) -> Array:
        """The CRC-32 of each block. The result is valid once the accumulators of all processes have been merged."""
        return self._deltas ^ self._zero_checksums
