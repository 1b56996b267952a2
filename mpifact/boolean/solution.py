"""Convert a fitted cover to the arrays and the summary of a saved model."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpifact.boolean.coverage import Cover
from mpifact.boolean.model import BooleanScore
from mpifact.boolean.sweeps import sort_components_by_gain
from mpifact.boolean.tucker import Tucker
from mpifact.common import Array, log


def export_model(
    cover: Cover, tucker: Tucker | None, requested_rank: int | str
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the model's arrays, with the blocks by descending gain, and its summary. `cover` is left empty."""
    components = [component for component, counts in sort_components_by_gain(cover) if counts.any()]
    rank = len(components) if tucker or isinstance(requested_rank, str) else requested_rank
    if len(components) < rank:
        log.warning(f"only {len(components)} of the {rank} components are useful; the rest are empty")
    elif not rank:
        log.warning("found no structure: no block gives a shorter description length than the empty model")
    arrays: dict[str, Array] = {}
    for mode, length in enumerate(cover.factors.shape):
        factor = np.zeros((length, rank), np.uint8)
        factor[:, : len(components)] = cover.factors.get_columns(mode, components).T
        arrays[f"factors/{mode + 1}"] = factor
    if tucker:
        arrays |= {f"tucker/{mode + 1}": tucker.get_columns(mode).T.astype(np.uint8) for mode in cover.modes}
        is_active = np.isin(np.arange(math.prod(tucker.core_shape)), components)
        arrays["tucker/core"] = is_active.reshape(tucker.core_shape).view(np.uint8)
    true_positives = int(cover.covered_counts[0]) // cover.multiplicity
    covered_count = int(cover.covered_counts.sum()) // cover.multiplicity
    one_count = cover.one_count // cover.multiplicity
    score = dataclasses.asdict(BooleanScore.from_counts(true_positives, covered_count, one_count))
    arrays |= _count_block_cells(cover, components, rank)
    summary = {"rank": rank, "useful_components": len(components), "covered_cells": covered_count}
    return arrays, summary | score | {"entries": one_count}


def _count_block_cells(cover: Cover, components: list[int], rank: int) -> dict[str, Array]:
    """Return per-block counts: "blocks" (all ones, exclusive ones) and "zeros". This deactivates `components`."""
    one_counts = np.zeros((rank, 2), np.int64)
    zero_counts = np.zeros(rank)
    if components:
        one_counts[: len(components), 1] = cover.count_exclusive_cells(components)[:, 0] // cover.multiplicity
        cover.set_components([])
        total_counts = cover.count_exclusive_cells(components) // cover.multiplicity
        one_counts[: len(components), 0] = total_counts[:, 0]
        zero_counts[: len(components)] = total_counts[:, 1]
    return {"blocks": one_counts, "zeros": zero_counts}


def warn_if_mostly_fibers(arrays: Mapping[str, Array], order: int) -> None:
    """Warn if most blocks are single fibers. In sparse data, the largest 50%-dense blocks can be adjacency lists."""
    sizes = np.array([arrays[f"factors/{mode + 1}"].sum(axis=0) for mode in range(order)])
    is_nonempty = sizes.all(axis=0)
    block_count = np.count_nonzero(is_nonempty)
    fiber_count = np.count_nonzero(is_nonempty & ((sizes > 1).sum(axis=0) < 2))
    if fiber_count > max(block_count / 2, 2):
        log.warning(
            f"{fiber_count} of the {block_count} blocks are single fibers, with one id in all modes but one; "
            "for wider blocks, set --min-size, or set --one-weight=3 to allow a lower density"
        )
