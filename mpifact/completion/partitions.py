"""Loading of the entries that this process stores to update each mode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.completion.dataset import Tensor, compute_event_weights
from mpifact.completion.distribution import Mode
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.rows import Partition
from mpifact.completion.selection.split import TRAINING
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk, get_sort_order

EntryClassifier = Callable[[Chunk], Array]  # Returns TRAINING, ISOLATED or IN_BLOCK for each entry.


def load_partitions(
    tensors: Sequence[Tensor],
    modes: list[Mode],
    dtype: Any,
    classify_entries: EntryClassifier | None,
    comm: Communicator,
) -> Chunk:
    """Set the partitions and entry counts of `modes`, and return this process's validation entries.

    `classify_entries` splits the main tensor's entries. The initial residuals are the latent values minus their mean.
    """
    main_tensor = tensors[0]
    validation_chunks: list[Chunk] = []
    for mode in modes:
        mode.partitions = []
        with comm.propagate_errors():
            for partition_index, tensor_index in enumerate(mode.tensor_indices):
                tensor = tensors[tensor_index]
                start, stop = mode.row_split.get_entry_range(comm.index, partition_index)
                unfolding = (tensor.modes.index(mode.index) - 1) % len(tensor.modes)
                chunks: Iterator[Chunk] = tensor.store.iterate_chunks(unfolding, start, stop)
                chunks = map(tensor.remove_outliers, chunks)
                if classify_entries and tensor is main_tensor:
                    is_first_mode = mode.index == main_tensor.modes[0]  # Every mode reads a copy of each entry.
                    chunks = _filter_training_entries(
                        chunks, classify_entries, validation_chunks if is_first_mode else None
                    )
                mode.partitions.append(_build_partition(chunks, stop - start, tensor, tensor_index, modes, mode, dtype))
        _count_row_entries(mode, tensors, comm)
    return Chunk.concatenate(validation_chunks, len(main_tensor.modes))


def _filter_training_entries(
    chunks: Iterator[Chunk], classify_entries: EntryClassifier, validation_chunks: list[Chunk] | None
) -> Iterator[Chunk]:
    """Yield the training entries of each chunk, and append the others to `validation_chunks` unless it is None."""
    for chunk in chunks:
        is_validation = classify_entries(chunk) != TRAINING
        if validation_chunks is not None:
            validation_chunks.append(chunk.select(np.flatnonzero(is_validation)))
        yield chunk.select(~is_validation)


def _build_partition(
    chunks: Iterator[Chunk], capacity: int, tensor: Tensor, tensor_index: int, modes: list[Mode], mode: Mode, dtype: Any
) -> Partition:
    """Return the partition of `tensor` for `mode`, from sorted `chunks` that hold at most `capacity` entries."""
    order = len(tensor.modes)
    axis = tensor.modes.index(mode.index)
    other_axes = get_sort_order((axis - 1) % order, order)[1:]
    first_row = mode.local_rows.start
    other_rows = np.zeros((capacity + TILE_SIZE, order - 1), np.uint32)
    residuals = np.zeros(capacity + TILE_SIZE, dtype)
    weights = np.ones(capacity + 1 if tensor.is_events and tensor.store.has_values else 1, dtype)
    row_counts = np.zeros(len(mode.local_rows) + 1, np.int64)  # Shifted by one, so that its cumsum gives offsets.
    entry_count = 0
    for chunk in filter(len, chunks):
        span = slice(entry_count, entry_count + len(chunk))
        entry_count = span.stop
        for column, other_axis in enumerate(other_axes):
            table_offset = np.uint32(modes[tensor.modes[other_axis]].table_offset)
            np.add(chunk.coordinates[other_axis], table_offset, out=other_rows[span, column])
        np.subtract(tensor.compute_latent_values(chunk), tensor.latent_mean, out=residuals[span])
        if len(weights) > 1:
            weights[span] = compute_event_weights(chunk.values_or_ones)
        rows = chunk.coordinates[axis]
        row_bounds = np.searchsorted(rows, np.arange(rows[0], rows[-1] + 2, dtype=rows.dtype))
        row_counts[1 + int(rows[0]) - first_row :][: len(row_bounds) - 1] += np.diff(row_bounds)

    partition = Partition(
        tensor_index=tensor_index,
        order=order,
        tensor_weight=tensor.weight,
        first_row=first_row,
        offsets=row_counts.cumsum(dtype=np.uint64),
        other_rows=other_rows[: entry_count + TILE_SIZE].reshape(-1),
        residuals=residuals[:entry_count],
    )
    if not tensor.has_absent:
        return partition
    entry_values = np.ones(1, dtype) if tensor.is_events else residuals[: entry_count + 1].copy()
    entry_weights = weights if weights.max() > 1 else weights[:1].copy()
    return replace(partition, entry_weights=entry_weights, entry_values=entry_values)


def _count_row_entries(mode: Mode, tensors: Sequence[Tensor], comm: Communicator) -> None:
    """Set the entry counts and unseen rows of `mode`. A boundary row's counts are summed over the processes."""
    counts = np.zeros((len(tensors), len(mode.local_rows)))
    for partition in mode.partitions:
        counts[partition.tensor_index] = np.diff(partition.offsets)

    local_indices = [row - mode.local_rows.start for row in mode.boundary_rows]
    boundary_indices = list(mode.boundary_rows.values())
    boundary_counts = np.zeros((len(tensors), len(mode.row_split.split_rows)))
    boundary_counts[:, boundary_indices] = counts[:, local_indices]
    counts[:, local_indices] = comm.allreduce_sum(boundary_counts)[:, boundary_indices]

    mode.entry_counts = counts[:, mode.owned_rows.start - mode.local_rows.start :].copy()
    mode.weighted_counts = np.array([tensor.weight for tensor in tensors]) @ mode.entry_counts
    mode.observed_indicator = np.sign(mode.weighted_counts)
    empty_rows = comm.allgather(mode.owned_rows.start + np.flatnonzero(mode.observed_indicator == 0))
    mode.unseen_table_rows = mode.table_offset + np.concatenate([*empty_rows, [mode.length]])
