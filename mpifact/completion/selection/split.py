"""The choice of validation entries, such that their error predicts the error on the cells that will be queried.

Isolated entries cannot predict the error on, for example, a day without observations. So if many queried cells lie in
blocks that have no entries, entire blocks are held out too. A block is one tile of a regular grid over the tensor:
a run along a mode, a fiber, a slice, or one cell with all its repeated entries.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpifact.common import Array, ceil_div
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.serialization import serializable
from mpifact.storage.randomness import create_rng, draw_uniform
from mpifact.storage.store import Chunk, Store, get_sort_order

# The kinds of entry. ISOLATED and IN_BLOCK are also the kinds of gap, and index the arrays of per-kind statistics.
TRAINING = -1
ISOLATED = 0
IN_BLOCK = 1

_DEFAULT_FRACTION = 0.1  # The fraction of entries that is held out, and the maximum fraction of blocks.
_MAX_FRACTION = 0.2  # The maximum held-out fraction, which leaves a small tensor enough training entries.
# The minimum validation set size for a stable error estimate, unless it would exceed _MAX_FRACTION.
_MIN_VALIDATION_ENTRIES = 1000
_MAX_VALIDATION_ENTRIES = 200_000  # The maximum validation set size, which bounds the cost of each evaluation.
_PROBE_COUNT = 5000  # The number of entries whose blocks are counted. Four times as many random cells are counted.
_MIN_DENSITY = 0.1  # The minimum density at which the missing cells are assumed to be the query.
_MIN_BLOCK_QUERY_FRACTION = 0.15  # The minimum fraction of query cells in empty blocks for block hold-out.
_MIN_OCCUPIED_BLOCKS = 20  # The minimum number of nonempty blocks at which enough are held out to estimate an error.
_MIN_QUERY_CELLS = 20  # The minimum number of query cells for estimating the fraction in empty blocks.
# The maximum rate at which blocks of a shape may be empty by chance and still indicate a block gap.
_MAX_FALSE_POSITIVE_RATE = 0.5
# The maximum false positive rate of the block shape that classifies cells at prediction time.
_MAX_DETECTION_FALSE_POSITIVE_RATE = 0.02
_BLOCK_DOMINATED_FRACTION = 0.9  # The minimum `block_query_fraction` at which isolated gaps are negligible.


@serializable("completion.split")
@dataclass(frozen=True)
class ValidationSplit:
    """A rule that assigns each entry to the training set or the validation set."""

    fraction: float  # The probability that an entry is held out in isolation.
    block_shape: Sequence[int] = ()  # The shape of the held-out blocks; empty if there are none.
    detection_block_shape: Sequence[int] = ()  # The smallest block shape that is rarely empty by chance.
    block_query_fraction: float = 0.0  # The fraction of the queried cells that lie in empty blocks.
    block_count: float = math.inf  # The expected number of held-out blocks.
    empty_block_fraction: float = 0.0  # The fraction of all blocks that have no entries.

    @property
    def has_slices(self) -> bool:
        """Whether the blocks are slices, so that all entries of an id may be held out."""
        return list(self.block_shape).count(1) == 1

    @property
    def is_block_dominated(self) -> bool:
        """Whether almost all queried cells lie in empty blocks in which a model can differ from the bias baseline."""
        return self.block_query_fraction >= _BLOCK_DOMINATED_FRACTION and not self.has_slices

    def classify_entries(self, chunk: Chunk, has_repeats: bool, seed: int) -> Array:
        """Return TRAINING, ISOLATED or IN_BLOCK for each entry of `chunk`.

        If `has_repeats`, the repeated entries of a cell are distinguished by their values.
        """
        keys = list(chunk.coordinates)
        if has_repeats:
            keys.append(chunk.values_or_ones.view(np.uint64))
        kinds = np.where(draw_uniform(seed, "held out", keys) < self.fraction, np.int8(ISOLATED), np.int8(TRAINING))
        if self.block_shape:
            block_coordinates = get_block_coordinates(chunk.coordinates, self.block_shape)
            block_fraction = min(self.fraction, _DEFAULT_FRACTION)
            kinds[draw_uniform(seed, "held pieces", block_coordinates) < block_fraction] = IN_BLOCK
        return kinds

    def describe_blocks(self, store: Store) -> str:
        """Return the summary's label for the block gaps, with the mode names of `store`."""
        names = [f"mode {name}" if name.isdecimal() else name for name in store.names]
        spanned_names = [name for name, block_length in zip(names, self.block_shape, strict=True) if block_length > 1]
        if not spanned_names:
            return "new cells"
        is_full_length = all(
            block_length in (1, length + 1) for block_length, length in zip(self.block_shape, store.shape, strict=True)
        )
        return f"{'whole gaps' if is_full_length else 'runs of gaps'} along {' and '.join(spanned_names)}"


def get_block_coordinates(coordinates: Sequence[Array], block_shape: Sequence[int]) -> list[Array]:
    return [
        index.astype(np.int64) // block_length for index, block_length in zip(coordinates, block_shape, strict=True)
    ]


def plan_split(
    store: Store, sample: Chunk, query: Sequence[Array] | None, seed: int, comm: Communicator
) -> ValidationSplit:
    """Return a split whose validation entries resemble the cells of `query`, or the missing cells if `query` is None.

    In `query`, an index equal to the mode's length denotes an unseen id. `sample` holds random entries of `store`.
    """
    fraction = max(_DEFAULT_FRACTION, _MIN_VALIDATION_ENTRIES / store.entries)
    fraction = min(fraction, _MAX_FRACTION, _MAX_VALIDATION_ENTRIES / store.entries)
    isolated_split = ValidationSplit(fraction)
    padded_shape = _get_padded_shape(store)
    is_too_large_to_index = math.prod(padded_shape) >= 2**62
    if is_too_large_to_index or (query is None and store.entries < _MIN_DENSITY * math.prod(store.shape)):
        return isolated_split

    rng = create_rng(seed, "gaps")
    cells = [rng.integers(length, size=4 * _PROBE_COUNT) for length in store.shape] if query is None else query
    cell_count = len(cells[0])
    sample_indices = rng.permutation(len(sample))[:_PROBE_COUNT]
    probes = [
        np.r_[cell_rows, entry_rows[sample_indices]].astype(np.int64)
        for cell_rows, entry_rows in zip(cells, sample.coordinates, strict=True)
    ]

    candidates: list[tuple[int, ValidationSplit]] = []
    for unfolding in range(store.order):
        block_shapes = list(_iterate_block_shapes(padded_shape, unfolding))
        counts = _count_block_entries(store, unfolding, block_shapes, probes, comm)
        query_counts = counts[:, :cell_count]
        sample_counts = counts[:, cell_count:]
        if query is None:
            query_counts = query_counts[:, query_counts[0] == 0]  # Keep only the random cells that have no entry.
        if query_counts.shape[1] < _MIN_QUERY_CELLS:
            return isolated_split
        candidates += _propose_block_splits(store, unfolding, block_shapes, query_counts, sample_counts, fraction)
    if not candidates:
        return isolated_split

    # Choose the largest blocks that contain at least half as many queried cells as the best candidate's blocks.
    min_query_fraction = max(split.block_query_fraction for _, split in candidates) / 2
    candidates = [(volume, split) for volume, split in candidates if split.block_query_fraction >= min_query_fraction]
    _, best_split = max(candidates, key=lambda candidate: candidate[0])
    return best_split


def _propose_block_splits(
    store: Store,
    unfolding: int,
    block_shapes: list[list[int]],
    query_counts: Array,
    sample_counts: Array,
    fraction: float,
) -> Iterator[tuple[int, ValidationSplit]]:
    """Yield the block volume and a split for each of `block_shapes` whose empty blocks contain enough queried cells.

    `query_counts[s, i]` is the number of entries in the block of shape s around queried cell i, and `sample_counts` is
    that number for the sampled entries. Shape 0 is a single cell.
    """
    # A held-out entry leaves its block empty only by chance. Queried cells may be in empty blocks far more often.
    singleton_counts = np.vstack([np.ones(sample_counts.shape[1]), *[sample_counts[0]] * (len(block_shapes) - 1)])
    false_positive_rates = np.mean(sample_counts == singleton_counts, axis=1)
    query_fractions = (np.mean(query_counts == 0, axis=1) - false_positive_rates) / (1 - false_positive_rates).clip(
        min=1e-9
    )
    occupied_counts = store.entries * np.mean(1 / sample_counts, axis=1)
    is_usable = (false_positive_rates < _MAX_FALSE_POSITIVE_RATE) & (occupied_counts >= _MIN_OCCUPIED_BLOCKS)
    for index in np.flatnonzero(is_usable & (query_fractions >= _MIN_BLOCK_QUERY_FRACTION)):
        block_shape = block_shapes[index]
        detection_shapes = (
            block_shapes[i] for i in range(1, index) if false_positive_rates[i] < _MAX_DETECTION_FALSE_POSITIVE_RATE
        )
        # An unaligned run of missing cells covers a block only if it is about twice as long, so use the next size.
        is_run = 1 < block_shape[unfolding] <= store.shape[unfolding]
        held_out_index = index + 1 if is_run and is_usable[index + 1] else index
        cells_per_block = math.prod(np.minimum(block_shape, store.shape).tolist())
        split = ValidationSplit(
            fraction=fraction,
            block_shape=block_shapes[held_out_index],
            detection_block_shape=next(detection_shapes, block_shape),
            block_query_fraction=float(query_fractions[index]),
            block_count=float(min(fraction, _DEFAULT_FRACTION) * occupied_counts[held_out_index]),
            empty_block_fraction=float(1 - occupied_counts[index] * cells_per_block / math.prod(store.shape)),
        )
        yield math.prod(block_shape), split


def _get_padded_shape(store: Store) -> list[int]:
    """Return the shape of `store` with one more index in each mode, for unseen ids."""
    return [length + 1 for length in store.shape]


def _iterate_block_shapes(shape: Sequence[int], unfolding: int) -> Iterator[list[int]]:
    """Yield the block shapes that are contiguous in the sort order of `unfolding`, by increasing volume."""
    block_shape = [1] * len(shape)
    yield list(block_shape)
    for exponent in range(2, (shape[unfolding] // 2).bit_length()):
        block_shape[unfolding] = 2**exponent
        yield list(block_shape)
    for mode in get_sort_order(unfolding, len(shape))[:0:-1]:
        block_shape[mode] = shape[mode]
        yield list(block_shape)


def _count_block_entries(
    store: Store, unfolding: int, block_shapes: list[list[int]], cells: list[Array], comm: Communicator
) -> Array:
    """Return the number of entries in the block around each of `cells`, with one row for each of `block_shapes`."""
    padded_shape = _get_padded_shape(store)
    sort_order = get_sort_order(unfolding, store.order)
    sorted_shape = [padded_shape[mode] for mode in sort_order]

    def to_linear_indices(coordinates: Sequence[Array]) -> Array:
        return np.ravel_multi_index([coordinates[mode] for mode in sort_order], sorted_shape, "clip")

    starts = np.empty((len(block_shapes), len(cells[0])), np.intp)
    stops = np.empty_like(starts)
    for index, block_shape in enumerate(block_shapes):
        first_cells = [
            rows // block_length * block_length for rows, block_length in zip(cells, block_shape, strict=True)
        ]
        last_cells = [rows + block_length - 1 for rows, block_length in zip(first_cells, block_shape, strict=True)]
        starts[index] = to_linear_indices(first_cells)
        stops[index] = to_linear_indices(last_cells) + 1

    counts = np.zeros(starts.shape, np.int64)
    with comm.propagate_errors():
        for chunk in store.iterate_local_chunks(comm, unfolding):
            indices = to_linear_indices(chunk.coordinates)
            overlaps = (stops > indices[0]) & (starts <= indices[-1])
            counts[overlaps] += np.searchsorted(indices, stops[overlaps]) - np.searchsorted(indices, starts[overlaps])
    return comm.allreduce_sum(counts)


def compute_block_occupancy(store: Store, block_shape: Sequence[int], comm: Communicator) -> Array:
    """Return a bitmap in which the bit of each block of `block_shape` is set if that block has an entry.

    If blocks far outnumber entries, several blocks map to the same bit.
    """
    block_count = math.prod(_get_grid_shape(store.shape, block_shape))
    bit_count = min(block_count, 32 * store.entries, 2**30)
    # An odd byte count keeps blocks whose indices differ by a power of 2 from mapping to the same bit.
    bitmap = np.zeros(ceil_div(bit_count, 8) | 1, np.uint8)
    with comm.propagate_errors():
        for chunk in store.iterate_local_chunks(comm):
            np.bitwise_or.at(bitmap, *_locate_block_bits(chunk.coordinates, store.shape, block_shape, len(bitmap)))
    return comm.allreduce_objects(bitmap, np.bitwise_or)


def is_in_empty_block(cells: Sequence[Array], shape: Sequence[int], block_shape: Sequence[int], bitmap: Array) -> Array:
    """Return a mask of the `cells` whose block is empty according to `bitmap`, from `compute_block_occupancy`."""
    byte_indices, bit_masks = _locate_block_bits(cells, shape, block_shape, len(bitmap))
    return bitmap[byte_indices] & bit_masks == 0


def _get_grid_shape(shape: Sequence[int], block_shape: Sequence[int]) -> list[int]:
    """Return the number of blocks along each mode, including the index for unseen ids."""
    return [ceil_div(length + 1, block_length) for length, block_length in zip(shape, block_shape, strict=True)]


def _locate_block_bits(
    cells: Sequence[Array], shape: Sequence[int], block_shape: Sequence[int], byte_count: int
) -> tuple[Array, Array]:
    """Return the byte index and bit mask of the block of each of `cells`, in a bitmap of `byte_count` bytes."""
    grid_shape = _get_grid_shape(shape, block_shape)
    block_indices = np.ravel_multi_index(get_block_coordinates(cells, block_shape), grid_shape, "wrap")
    return block_indices // 8 % byte_count, (1 << block_indices % 8).astype(np.uint8)
