"""Huge pages for shared memory.

Rows are accessed randomly, so with small pages, address translation makes a large table about a third slower.
Linux backs NumPy's private arrays with huge pages. Shared memory gets them only on request, and only if its address
and its file offset are congruent modulo the huge page size, which MPI does not guarantee.
"""

import contextlib
import ctypes
import mmap
from pathlib import Path

import numpy as np

from mpifact.common import Array

_HUGE_PAGE_BYTES = 2**21
_MIN_REMAP_BYTES = 2**25  # The minimum buffer size that benefits from huge pages.
_MREMAP_MAYMOVE_FIXED = 3  # MREMAP_MAYMOVE | MREMAP_FIXED in Linux's mman.h.
_MADV_COLLAPSE = 25  # The `madvise` advice value in Linux's mman.h. It requires Linux 6.1.
_MAPPINGS_PATH = Path("/proc/self/maps")


def remap_to_huge_pages(shared_buffer: Array) -> Array:
    """Return the uninitialized `shared_buffer` mapped at an aligned address, in huge pages if the system allows.

    Some bytes are overwritten. One process should call this before the other processes.
    """
    if len(shared_buffer) < _MIN_REMAP_BYTES or not _MAPPINGS_PATH.exists():
        return shared_buffer
    address = shared_buffer.ctypes.data
    page_offset = address % mmap.PAGESIZE
    mapping_bytes = page_offset + len(shared_buffer)
    # Deallocating this address range also unmaps the new mapping inside it.
    reservation = mmap.mmap(-1, len(shared_buffer) + 3 * _HUGE_PAGE_BYTES)
    reserved_buffer = np.frombuffer(reservation, np.uint8)
    padding = (_find_file_offset(address) - page_offset - reserved_buffer.ctypes.data) % _HUGE_PAGE_BYTES
    target_address = reserved_buffer.ctypes.data + padding
    mremap = ctypes.CDLL(None).mremap
    mremap.restype = ctypes.c_void_p
    # `mremap` with an `old_size` of 0 creates a second mapping of the same pages.
    arguments = (address - page_offset, 0, mapping_bytes, _MREMAP_MAYMOVE_FIXED, target_address)
    if mremap(*map(ctypes.c_size_t, arguments)) != target_address:
        return shared_buffer
    aligned_buffer = reserved_buffer[padding + page_offset :][: len(shared_buffer)]
    aligned_buffer[::_HUGE_PAGE_BYTES] = 0  # MADV_COLLAPSE skips a range that has no resident page.
    with contextlib.suppress(OSError):
        reservation.madvise(_MADV_COLLAPSE, padding, mapping_bytes)
    return aligned_buffer


def _find_file_offset(address: int) -> int:
    """Return the offset of the virtual `address` in the file that backs its mapping."""
    for line in _MAPPINGS_PATH.read_bytes().splitlines():
        address_range, _, file_offset, *_ = line.split()
        start, stop = (int(bound, 16) for bound in address_range.split(b"-"))
        if start <= address < stop:
            return int(file_offset, 16) + address - start
    raise ValueError(f"address {address:#x} is not in any mapping of {_MAPPINGS_PATH}")
