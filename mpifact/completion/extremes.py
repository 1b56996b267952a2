"""Detect values beyond the fences that are concentrated in one id. They are fitted, and not treated as outliers."""

from dataclasses import replace

import numpy as np

from mpifact.common import Array
from mpifact.completion.dataset import Tensor
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk

_SIGNIFICANCE_LEVEL = 0.01  # The level of the Poisson test on an id's count of extremes, over all ids of a mode.
_MIN_EXTREME_FRACTION = 0.05  # The fraction of an id's entries below which a 90% interval may omit its extreme values.
_MIN_EXTREMES_TO_HOLD_OUT = 50


def exempt_clustered_extremes(tensor: Tensor, comm: Communicator) -> Tensor:
    """Return `tensor` with `outlier_exempt_ids` set to the ids that have several entries beyond the same fence,
    if those entries are the majority of the id's entries or are significant under a Poisson test."""
    from scipy.special import gammainc

    store = tensor.store
    with comm.propagate_errors():
        local_chunks = [chunk.select(tensor.is_beyond_fences(chunk)) for chunk in store.iterate_local_chunks(comm)]
        entry_counts = [np.diff(store.read_offsets(mode)) for mode in range(store.order)]
    extremes = Chunk.concatenate(local_chunks, store.order)
    is_high = tensor.standardize_values(extremes) > tensor.fences[1]
    outlier_exempt_ids = []
    range_masks = []
    for rows, sizes in zip(extremes.coordinates, entry_counts, strict=True):
        side_counts = comm.allreduce_sum(
            np.array([np.bincount(rows[side], minlength=len(sizes)) for side in (is_high, ~is_high)])
        )
        counts = side_counts.max(axis=0)
        poisson_tail = gammainc(counts.clip(min=1), sizes * side_counts.sum() / store.entries)
        is_exempt = (counts > 1) & ((2 * counts > sizes) | (poisson_tail * len(sizes) < _SIGNIFICANCE_LEVEL))
        outlier_exempt_ids.append(np.flatnonzero(is_exempt))
        range_masks.append(is_exempt & (counts >= _MIN_EXTREME_FRACTION * sizes))
    if not any(map(len, outlier_exempt_ids)):
        return tensor
    tensor = replace(tensor, outlier_exempt_ids=outlier_exempt_ids)
    if comm.allreduce_scalar(len(tensor.remove_outliers(extremes))) >= _MIN_EXTREMES_TO_HOLD_OUT:
        return tensor
    return replace(tensor, value_ranges=_find_value_ranges(tensor, range_masks, comm))


def _find_value_ranges(tensor: Tensor, id_masks: list[Array], comm: Communicator) -> dict[int, Array]:
    """Return, by mode, the minimum and the maximum value of each id that `id_masks` selects, and NaN for others."""
    ranges = {mode: np.full((len(mask), 2), np.nan) for mode, mask in enumerate(id_masks) if mask.any()}
    with comm.propagate_errors():
        for chunk in map(tensor.remove_outliers, tensor.store.iterate_local_chunks(comm)):
            for mode, bounds in ranges.items():
                selected = chunk.select(id_masks[mode][chunk.coordinates[mode]])
                np.fmax.at(bounds, selected.coordinates[mode], np.c_[-selected.values_or_ones, selected.values_or_ones])
    return {mode: comm.allreduce_objects(bounds, np.fmax) * [-1, 1] for mode, bounds in ranges.items()}
