"""Extend a fitted model with rows for new ids, and solve each from its entries with the other rows fixed.

The model is treated as CP factors, in which a row's bias is one more unknown. A row is solved as in training: from its
entries' equations, its prior, and the absent cells if those count.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpifact.common import Array
from mpifact.completion.dataset import compute_event_weights
from mpifact.completion.kernels.entries import TILE_SIZE
from mpifact.completion.model import FittedCompletionModel
from mpifact.completion.penalty import Penalty
from mpifact.completion.priors import HierarchicalPrior, PenaltyPrior, RowPrior
from mpifact.completion.rows import EntryWeighting, Partition, QuadraticTerm, RidgeRowUpdate, RowSolver
from mpifact.completion.settings import MAX_SUBSET_SIZE
from mpifact.errors import require
from mpifact.jit.vectors import allocate_aligned_zeros
from mpifact.storage import ids
from mpifact.storage.hdf5_reader import VerifiedArrays
from mpifact.storage.store import Chunk

# The number of passes of block coordinate descent, if a row's unknowns cannot be solved at once.
_BLOCK_PASS_COUNT = 50
_COORDINATE_ARRAYS = ("outliers", "folded")  # The arrays of a model that list cells by their rows.


def extend_model(
    model: FittedCompletionModel, mode_ids: list[ids.Ids], replaced_mode: int | None
) -> FittedCompletionModel:
    """Return a copy of `model` with the ids `mode_ids`. A new id, and every id of `replaced_mode`, gets the row of an
    unseen id."""
    # The record of empty blocks is by row index, so it no longer applies.
    arrays = {name: array for name, array in model.arrays.items() if not name.startswith("pieces/")}
    if replaced_mode is not None:
        for name in (*_COORDINATE_ARRAYS, "folded_values"):
            arrays.pop(name, None)
    coordinate_names = [name for name in _COORDINATE_ARRAYS if name in arrays]
    arrays |= {name: arrays[name].copy() for name in coordinate_names}
    for mode, extended_ids in enumerate(mode_ids):
        if extended_ids is model.ids[mode]:
            continue
        new_indices = ids.find_rows(extended_ids, model.ids[mode])
        for kind, default_row in _get_default_rows(model, mode).items():
            name = f"{kind}/{mode + 1}"
            if name in arrays:
                rows = arrays[name]
                arrays[name] = np.full((len(extended_ids), *rows.shape[1:]), default_row, rows.dtype)
                if mode != replaced_mode:
                    arrays[name][new_indices] = rows
        for name in coordinate_names:
            arrays[name][:, mode] = new_indices[arrays[name][:, mode].astype(np.int64)]
    metadata = model.metadata | {"summary": model.summary | {"shape": list(map(len, mode_ids))}}
    all_ids = [*mode_ids, *model.ids[len(mode_ids) :]]
    extended = FittedCompletionModel(metadata, all_ids, VerifiedArrays(arrays), model.directory)
    extended.is_temporary = model.is_temporary
    extended.path = model.path
    extended.cache["original"] = model
    return extended


def _get_default_rows(model: FittedCompletionModel, mode: int) -> dict[str, Array | float]:
    """Return the row of an unseen id of `mode` in each kind of array."""
    average_row = model.arrays["unseen"][mode]
    default_rows = {
        "factors": average_row[:-1],
        "biases": average_row[-1],
        "scales": np.median(model.get_scales(mode)),
        "value_ranges": np.nan,
    }
    if "unseen_variances" in model.arrays:
        default_rows["variances"] = model.arrays["unseen_variances"][mode, :2]
    return default_rows


@dataclass(frozen=True)
class _RowEntries:
    """The entries of the new rows, sorted by row."""

    products: Array  # The product of the other modes' CP rows, for each entry.
    values: Array
    weights: Array
    row_counts: Array  # The number of entries in each row.


def solve_new_rows(extended: FittedCompletionModel, model: FittedCompletionModel, mode: int, entries: Chunk) -> None:
    """Set the rows of `mode` that `entries` have in `extended`, which extends `model`."""
    entries = entries.select(np.argsort(entries.coordinates[mode], kind="stable"))
    coordinates = entries.coordinates
    rank = model.rank
    row_indices, row_counts = np.unique(coordinates[mode], return_counts=True)
    other_modes = [other for other in range(len(model.shape)) if other != mode]
    products = np.prod([extended.get_unshifted_rows(other, coordinates[other]) for other in other_modes], axis=0)
    values = entries.values_or_ones
    weights = np.ones(len(entries))
    if model.is_implicit:
        weights = compute_event_weights(values)
        values = np.ones(len(entries))
    elif model.summary["lambda"] is None:
        weights = 1 / extended.estimate_noise_variance(coordinates)
    row_entries = _RowEntries(products, values, weights, row_counts)

    rows = extended.get_unshifted_rows(mode, row_indices)
    unknowns = np.array([*range(rank), rank + mode] if model.biases else range(rank), np.intp)
    update, form = _create_row_terms(model, mode, unknowns, rows.shape[1])
    block_size = 1 if update.l1 or update.nonneg else MAX_SUBSET_SIZE + 1
    for _ in range(1 if block_size >= len(unknowns) else _BLOCK_PASS_COUNT):
        for start in range(0, len(unknowns), block_size):
            block = slice(start, start + block_size)
            rows[:, unknowns[block]] = 0
            block_update = replace(
                update,
                constant_penalty=update.constant_penalty[block],
                per_entry_penalty=update.per_entry_penalty[block],
                centers=update.centers[block],
                l1=update.l1 and start < rank,
                quadratic=QuadraticTerm.from_form(form, unknowns[block], rows.T),
            )
            rows[:, unknowns[block]] = _solve_block(rows, unknowns[block], row_entries, block_update)
    extended.factors[mode][row_indices] = rows[:, :rank] + model.get_popularity_shift(mode)
    if extended.biases:
        extended.biases[mode][row_indices] = rows[:, rank + mode]


def _create_row_terms(
    model: FittedCompletionModel, mode: int, unknowns: Array, column_count: int
) -> tuple[RidgeRowUpdate, Array]:
    """Return the update of the columns `unknowns` in a new CP row u of `mode`, and a matrix M for the further cost
    (u, 1)' M (u, 1) of its prior and of any absent cells."""
    summary = model.summary
    prior: RowPrior
    if summary["lambda"] is None:
        require(
            model.shape[mode] > 1,
            f"mode {model.column_names[mode]} has one id, which is too few to estimate a prior for a new one",
        )
        prior = HierarchicalPrior(summary["settings"]["nonneg"])
    else:
        prior = PenaltyPrior(Penalty.from_summary(summary))
    fitted_rows = model.get_cp_rows(mode, np.arange(model.shape[mode]))[:, unknowns]
    update, prior_form = prior.get_new_row_terms(fitted_rows, model.rank)
    form = np.zeros((column_count + 1, column_count + 1))
    form_indices = [*unknowns, column_count]
    form[np.ix_(form_indices, form_indices)] = prior_form
    absent_weight = summary.get("absent_weight", 0.0)
    if absent_weight:
        other_factors = [
            model.get_unshifted_rows(other, np.arange(length))
            for other, length in enumerate(model.shape)
            if other != mode
        ]
        form[:-1, :-1] += absent_weight * math.prod(factor.T @ factor for factor in other_factors)
    return replace(update, weighting=EntryWeighting(absent_weight=absent_weight)), form


def _solve_block(rows: Array, columns: Array, entries: _RowEntries, update: RidgeRowUpdate) -> Array:
    """Return the solution for `columns` of `rows`, which are 0 there, by the training kernels."""
    entry_count = len(entries.values)
    solver = RowSolver(len(columns), None, False, np.float64, has_absent=True)
    batch_size, _, table_width = solver.equation_buffer.shape
    # The kernels' input is a matrix, in which each entry's product is the row of its one other id.
    table = allocate_aligned_zeros((entry_count, table_width), np.float64)
    table[:, : len(columns)] = entries.products[:, columns]
    other_rows = np.arange(entry_count + 2 * TILE_SIZE, dtype=np.uint32)
    offsets = np.r_[0, entries.row_counts.cumsum()].astype(np.uint64)
    estimates = np.einsum("ek,ek->e", entries.products, np.repeat(rows, entries.row_counts, axis=0))
    partition = Partition(
        0, 2, 1.0, 0, offsets, other_rows, entries.values - estimates, entries.weights, entries.values
    )
    solution = np.zeros((len(rows), table_width))
    for start in range(0, len(rows), batch_size):
        batch = range(start, min(start + batch_size, len(rows)))
        equations = solver.equation_buffer[: len(batch)]
        solver.accumulate_equations(equations, [partition], batch, table, 0, False, update.weighting)
        update.update_rows(solution[start:], equations, entries.row_counts[start:].astype(float), start)
    return solution[:, : len(columns)]
