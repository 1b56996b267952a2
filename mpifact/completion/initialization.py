"""Initial values for components. The mode that is updated first is initialized to 0."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mpifact.common import Array
from mpifact.completion.distribution import Mode
from mpifact.completion.factor_state import FactorState
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.settings import BATCH_WIDTH
from mpifact.jit.compiler import compile_kernel
from mpifact.jit.vectors import allocate_aligned_zeros, compute_padded_width, load, prefetch, splat, store
from mpifact.parallel.communicator import Communicator
from mpifact.storage.randomness import draw_uniform

_CLIP_RATIO = 0.5  # Residuals are clipped at this multiple of their RMS, so that a few large ones cannot dominate.
_PREFETCH_DISTANCE = 16  # The number of entries between the prefetch of a row and its use.


def initialize_random(state: FactorState, components: Sequence[int], seed: int, scale: float = 1.0) -> None:
    """Initialize `components` uniformly on [0, `scale`), as the published algorithm's manual specifies."""
    for mode, columns in zip(state.modes, state.factors.local_columns, strict=True):
        rows = np.arange(mode.owned_rows.start, mode.owned_rows.stop)
        for component in components:
            if mode is state.sweep_order[0]:
                columns[component] = 0
            else:
                columns[component] = scale * draw_uniform(seed, f"start {mode.index} {component}", [rows])


def initialize_for_events(state: FactorState, seed: int, nonneg: bool) -> None:
    """Initialize each tensor's longest mode at random, and its other modes to 1 so that all contexts are equivalent.

    The mode that is updated first is skipped. The random values are centered on 0 unless `nonneg`.
    """
    first_mode = state.sweep_order[0]
    rank = state.factors.rank
    offset = 0.0 if nonneg else 0.5
    for tensor in state.tensors:
        modes = [state.modes[index] for index in tensor.modes if index != first_mode.index]
        *shorter_modes, longest_mode = sorted(modes, key=lambda mode: mode.length)
        for mode in shorter_modes:
            state.factors.local_columns[mode.index][:rank] = 1
        coordinates = np.ix_(np.arange(rank), np.arange(longest_mode.owned_rows.start, longest_mode.owned_rows.stop))
        values = draw_uniform(seed, f"start {longest_mode.index}", coordinates) - offset
        state.factors.local_columns[longest_mode.index][:rank] = values


def initialize_spectral(
    state: FactorState, components: Sequence[int], seed: int, residual_rms: float, iteration_count: int
) -> None:
    """Initialize `components` to the leading eigenvectors of each unfolding's degree-normalized Gram matrix.

    The eigenvectors come from `iteration_count` subspace iterations. The diagonal is removed, because it holds each
    row's noise variance and dominates in sparse data. Residuals are clipped, so that a few large ones cannot dominate.
    `components` must be zero, and all other columns must be subtracted from the residuals, whose RMS is `residual_rms`.
    """
    column_rms = residual_rms ** (1 / len(state.tensors[0].modes))
    for mode, columns in zip(state.modes, state.factors.local_columns, strict=True):
        if mode is state.sweep_order[0]:
            continue
        gram = GramOperator(state, mode.index, _CLIP_RATIO * residual_rms)
        previous_vectors = np.empty((columns.shape[1], 0))
        for start in range(0, len(components), BATCH_WIDTH):
            batch = list(components[start : start + BATCH_WIDTH])
            coordinates = np.ix_(np.arange(mode.length), np.array(batch))
            random_basis = draw_uniform(seed, f"spectral {mode.index}", coordinates) - 0.5
            basis = random_basis
            for _ in range(iteration_count):
                basis = gram.multiply_basis(basis)
                basis = _orthonormalize_basis(basis, random_basis, previous_vectors, mode, state.comm)
            previous_vectors = np.hstack([previous_vectors, basis[mode.owned_rows]])
            vectors = (basis * gram.row_scales[:, None])[mode.owned_rows]
            sums = state.comm.allreduce_sum(np.r_[mode.weighted_counts @ vectors**2, mode.weighted_counts.sum()])
            columns[batch] = (vectors * column_rms / np.sqrt(sums[:-1] / sums[-1] + 1e-300)).T


def _orthonormalize_basis(
    basis: Array, random_basis: Array, previous_vectors: Array, mode: Mode, comm: Communicator
) -> Array:
    """Return `basis` after Gram-Schmidt against `previous_vectors`, which holds the owned rows only, and within itself.

    A linearly dependent column is replaced by the same column of `random_basis`.
    """
    if previous_vectors.shape[1]:
        basis[mode.owned_rows] -= previous_vectors @ comm.allreduce_sum(previous_vectors.T @ basis[mode.owned_rows])
        comm.allgather_rows(basis, mode.row_split.row_bounds)
    columns = basis.T.copy()
    for index, column in enumerate(columns):
        original_norm = np.linalg.norm(column)
        column -= columns[:index] @ column @ columns[:index]
        if np.linalg.norm(column) <= 1e-4 * original_norm:
            column[:] = random_basis[:, index]
        column /= np.linalg.norm(column)
    return np.ascontiguousarray(columns.T)


class GramOperator:
    """The Gram matrix of a mode's unfolded residuals, as a linear operator.

    The residuals are clipped at `clip_limit` and scaled by `row_scales`, and the diagonal is removed. They are read
    from the next mode's partitions, where each fiber is contiguous unless a partition boundary splits it.
    """

    def __init__(self, state: FactorState, mode_index: int, clip_limit: float) -> None:
        mode = state.modes[mode_index]
        tensor_index = mode.tensor_indices[0]
        tensor_modes = state.tensors[tensor_index].modes
        next_mode = state.modes[tensor_modes[(tensor_modes.index(mode_index) + 1) % len(tensor_modes)]]
        counts = mode.allgather_rows(mode.entry_counts[tensor_index], state.comm)
        self.row_scales = (counts > 0) / np.sqrt(counts + counts.mean())
        self._clip_limit = clip_limit
        self._comm = state.comm
        self._table_offset = mode.table_offset
        self._other_mode_count = len(tensor_modes) - 1
        self._partition = next_mode.partitions[next_mode.tensor_indices.index(tensor_index)]
        self._boundary_fibers = self._extract_boundary_fibers()

    def _extract_boundary_fibers(self) -> dict[tuple[int, ...], tuple[Array, Array]]:
        """Return the rows and clipped residuals of the partition's first and last fibers, keyed by coordinates."""
        partition = self._partition
        other_rows = partition.other_rows.reshape(-1, self._other_mode_count)[:-TILE_SIZE]
        if not len(other_rows):
            return {}
        fibers = {}
        for entry in {0, len(other_rows) - 1}:
            row = int(np.searchsorted(partition.offsets, np.uint64(entry), "right")) - 1
            span = slice(int(partition.offsets[row]), int(partition.offsets[row + 1]))
            is_in_fiber = (other_rows[span, :-1] == other_rows[entry, :-1]).all(axis=1)
            fibers[partition.first_row + row, *other_rows[entry, :-1].tolist()] = (
                other_rows[span, -1][is_in_fiber] - self._table_offset,
                partition.residuals[span][is_in_fiber].clip(-self._clip_limit, self._clip_limit),
            )
        return fibers

    def multiply_basis(self, basis: Array) -> Array:
        """Return the Gram matrix times `basis`. Both `basis` and the result have all rows of the mode."""
        partition = self._partition
        length, column_count = basis.shape
        width = compute_padded_width(column_count, np.float64)
        buffer = allocate_aligned_zeros((length, 2, width), np.float64)
        scaled_basis = buffer[:, 0, :column_count]
        product = buffer[:, 1, :column_count]
        np.multiply(basis, self.row_scales[:, None], out=scaled_basis)
        _create_fiber_kernel(self._other_mode_count, width)(
            buffer.reshape(-1),
            partition.offsets,
            partition.other_rows,
            partition.residuals,
            self._table_offset,
            self._clip_limit,
        )
        self._add_split_fiber_terms(product, scaled_basis)
        return self._comm.allreduce_sum(product * self.row_scales[:, None])

    def _add_split_fiber_terms(self, product: Array, scaled_basis: Array) -> None:
        """Add to `product` the cross terms between the segments of a fiber that lie on different processes."""
        local_sums = {
            fiber: residuals @ scaled_basis[rows] for fiber, (rows, residuals) in self._boundary_fibers.items()
        }
        for process_index, remote_sums in enumerate(self._comm.allgather(local_sums)):
            if process_index == self._comm.index:
                continue
            for fiber in remote_sums.keys() & local_sums.keys():
                rows, residuals = self._boundary_fibers[fiber]
                np.add.at(product, rows, np.outer(residuals, remote_sums[fiber]))


@cache
def _create_fiber_kernel(other_mode_count: int, width: int) -> Callable[..., None]:
    @compile_kernel
    def add_fiber_products(
        buffer: Array, offsets: Array, other_rows: Array, residuals: Array, table_offset: int, limit: float
    ) -> None:
        """Add (x x' - diag(x^2)) v to y, for each fiber x of `residuals` clipped at `limit`.

        Each row of `buffer` holds a row of v, followed by the same row of y.
        """
        last_mode = other_mode_count - 1
        for row in range(len(offsets) - 1):
            start, row_stop = np.intp(offsets[row]), np.intp(offsets[row + 1])
            while start < row_stop:
                stop = start + 1
                is_same_fiber = True
                while is_same_fiber and stop < row_stop:
                    for mode in range(last_mode):
                        fiber_row = other_rows[start * other_mode_count + mode]
                        is_same_fiber &= other_rows[stop * other_mode_count + mode] == fiber_row
                    stop += is_same_fiber
                if stop - start > 1:
                    total = splat(0, load(buffer, 0, width))
                    for entry in range(start, stop):
                        prefetch_index = (entry + _PREFETCH_DISTANCE) * other_mode_count + last_mode
                        prefetch_row = np.intp(other_rows[prefetch_index]) - table_offset
                        prefetch(buffer, 2 * width * prefetch_row, width)
                        prefetch(buffer, 2 * width * prefetch_row + width, width)
                        offset = 2 * width * (np.intp(other_rows[entry * other_mode_count + last_mode]) - table_offset)
                        total += splat(min(max(residuals[entry], -limit), limit), total) * load(buffer, offset, width)
                    for entry in range(start, stop):
                        offset = 2 * width * (np.intp(other_rows[entry * other_mode_count + last_mode]) - table_offset)
                        x = splat(min(max(residuals[entry], -limit), limit), total)
                        y = load(buffer, offset + width, width)
                        store(buffer, offset + width, y + x * (total - x * load(buffer, offset, width)))
                start = stop

    return add_fiber_products
