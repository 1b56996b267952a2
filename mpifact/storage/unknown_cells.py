"""Derive a Boolean store that has additional unknown cells, or that is symmetric in a pair of modes."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpifact.common import format_count, log
from mpifact.errors import require
from mpifact.parallel.communicator import Communicator
from mpifact.storage.progress import ConversionState, Shard
from mpifact.storage.records import to_records
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import CHUNK_SIZE, UNKNOWN_VALUE, Chunk, Store
from mpifact.storage.store_writer import EncodedTensor, Workspace, compute_unknown_metadata, write_store


def swap_modes[T](items: Sequence[T], pair: Sequence[int]) -> list[T]:
    """Return the per-mode `items` with the items of the two modes in `pair` swapped. An empty `pair` swaps nothing."""
    partners = dict(zip(pair, reversed(pair), strict=True))
    return [items[partners.get(mode, mode)] for mode in range(len(items))]


def write_masked_store(
    store: Store,
    unknown_cells: Chunk | None,
    pair: Sequence[int],
    path: Path,
    workspace: Workspace,
    comm: Communicator,
) -> Store:
    """Write a copy of `store` to `path`, with this process's `unknown_cells` added, and return it.

    `pair` is empty, or two undirected modes that share their ids: every entry is then also written with those modes
    swapped, and the diagonal is unknown. A cell that is listed both as a one and as unknown is unknown.
    """
    shards = []
    for local_chunk in comm.iterate_in_lockstep(_iterate_masked_chunks(store, unknown_cells, pair, comm)):
        chunk = local_chunk or Chunk.concatenate([], store.order)
        orientations = [chunk.coordinates]
        if pair:
            orientations.append(swap_modes(chunk.coordinates, pair))
        for coordinates in orientations:
            with comm.propagate_errors():
                shards.append(Shard(workspace.spool.add(to_records(coordinates, chunk.values_or_ones, store.shape))))

    def compute_metadata(merged_records: list[SpooledArray]) -> dict[str, Any]:
        inherited = {name: store.metadata[name] for name in ("first_id", "origin") if name in store.metadata}
        return inherited | compute_unknown_metadata(merged_records, comm)

    tensor = EncodedTensor(
        ConversionState(shards), store.ids, list(store.names), has_values=True, compute_metadata=compute_metadata
    )
    return write_store(path, tensor, "least", workspace, comm)


def _iterate_masked_chunks(
    store: Store, unknown_cells: Chunk | None, pair: Sequence[int], comm: Communicator
) -> Iterator[Chunk]:
    """Yield this process's entries of `store`, then `unknown_cells`, then its partition of the diagonal of `pair`."""
    for stored_chunk in store.iterate_local_chunks(comm):
        chunk = Chunk(stored_chunk.coordinates, stored_chunk.values_or_ones)
        if pair and store.unknown_count:  # An undirected cell is known if either orientation is known.
            swapped = swap_modes(chunk.coordinates, pair)
            if store.has_dense_origin:
                is_swapped_known = ~store.has_cells(swapped, is_unknown=True)
            else:
                is_swapped_known = store.has_cells(swapped)
            chunk = chunk.select((chunk.values_or_ones != UNKNOWN_VALUE) | ~is_swapped_known)
        yield chunk
    if unknown_cells:
        # A cell with an id that is absent from the data has a negative row index, and no block can cover it.
        in_bounds_cells = unknown_cells.select(np.min(unknown_cells.coordinates, axis=0) >= 0)
        yield Chunk(in_bounds_cells.coordinates, np.full(len(in_bounds_cells), UNKNOWN_VALUE))
    if pair:
        yield from _iterate_diagonal_chunks(store.shape, pair, comm)


def _iterate_diagonal_chunks(shape: Sequence[int], pair: Sequence[int], comm: Communicator) -> Iterator[Chunk]:
    """Yield this process's partition of the cells whose rows are equal in the modes of `pair`, as unknown cells."""
    diagonal_shape = [1 if mode == pair[1] else length for mode, length in enumerate(shape)]
    cell_count = math.prod(diagonal_shape)
    for start in range(CHUNK_SIZE * comm.index, cell_count, CHUNK_SIZE * comm.size):
        flat_indices = np.arange(start, min(start + CHUNK_SIZE, cell_count))
        coordinates = list(np.unravel_index(flat_indices, diagonal_shape))
        coordinates[pair[1]] = coordinates[pair[0]]
        yield Chunk(coordinates, np.full(len(flat_indices), UNKNOWN_VALUE))


def check_known_cells(store: Store, pair: Sequence[int]) -> None:
    """Raise InputError if the unknown cells leave `store` no ones or no zeros, and log their count.

    With no known zero, a single block that covers the entire tensor would have an error of 0.
    """
    require(store.entries > store.unknown_count, "the data has no ones, apart from unknown cells")
    cell_count = math.prod(store.shape)
    diagonal_count = cell_count // store.shape[pair[0]] if pair else 0
    require(
        store.unknown_count == diagonal_count or store.entries < cell_count,
        "the data has ones and unknown cells, but no zeros; if its blank cells are zeros, pass --blank-is-zero",
    )
    if store.unknown_count > diagonal_count:
        orientation_count = 2 if pair else 1
        unknown_count = (store.unknown_count - diagonal_count) // orientation_count
        log.info(f"excluding {format_count(unknown_count, 'unknown cell')} from the error")
