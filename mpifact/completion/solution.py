"""Convert the final factors to a model: in the data's units, and with a row for unseen ids.

If the fit has a validation result, the components are also put in a canonical form.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpifact.common import Array, log
from mpifact.completion import components, factor_arrays
from mpifact.completion.averaging import ModelGeometry
from mpifact.completion.context import FitContext
from mpifact.completion.dataset import UNBOUNDED
from mpifact.completion.factor_state import FactorState, Snapshot
from mpifact.completion.penalty import Penalty
from mpifact.completion.run_state import ValidationResult
from mpifact.completion.selection import calibration, split
from mpifact.completion.validation import ValidationSet
from mpifact.runtime.serialization import serialize
from mpifact.runtime.solver import Solution
from mpifact.storage.hdf5 import DistributedArray
from mpifact.storage.store import Chunk

Arrays = dict[str, DistributedArray]

_MAX_LISTED_OUTLIERS = 1000
# The maximum mean square of a numerically zero component, divided by the training mean square.
_ZERO_VARIANCE_RATIO = 1e-12
# The range of value scales outside which the factors are saved in double precision.
_SINGLE_PRECISION_SCALES = 1e-15, 1e15


def build_solution(
    context: FitContext, penalty: Penalty, variances: Sequence[Array] = (), has_learned_priors: bool = False
) -> Solution:
    """Return the model of the current factors, and consume them. `variances` are those of a posterior mean."""
    state = context.state
    run = context.run
    if variances:
        state.recompute_errors()
    for mode in state.modes:
        mode.partitions = []  # Free the partitions' memory, which writing the result needs.
    data_summary = _summarize_data(state, run.validation_result)
    arrays = _create_outlier_arrays(state)
    if run.validation_result:
        arrays |= _create_interval_arrays(state, run.validation_result, variances)
    _handle_zero_components(context)

    nonzero_count = state.rank
    rank = context.settings.rank if isinstance(context.settings.rank, int) else nonzero_count
    arrays |= _create_factor_arrays(state, rank, bool(run.validation_result), has_learned_priors)
    summary: dict[str, Any] = {"rank": rank, "model": "bias" if "mean" in arrays else "parafac"}
    if nonzero_count < rank:
        log.warning(f"only {nonzero_count} of the {rank} components are nonzero")
        summary["useful_components"] = nonzero_count
    penalty_summary = _summarize_penalty(context, penalty)
    summary |= dict.fromkeys(penalty_summary) if has_learned_priors and run.validation_result else penalty_summary

    hyperparameters = {}
    if run.schedule and not run.is_baseline:
        hyperparameters = {"penalty": penalty, "validation_result": run.validation_result, "schedule": run.schedule}
    return Solution(arrays, summary | run.summary | data_summary, serialize(hyperparameters))


def _handle_zero_components(context: FitContext) -> None:
    """Warn of numerically zero components.

    After accelerated ALS on one tensor, also set them to exactly 0, and remove them if the rank was selected.
    """
    state = context.state
    max_variance = _ZERO_VARIANCE_RATIO * state.squared_errors[0] / state.entry_counts[0]
    zero_components = components.find_negligible_components(state, max_variance)
    is_rank_selected = context.settings.has_rank_search and context.run.validation_result
    if context.run.is_baseline:
        log.warning("no component reduced the validation error, so the model has only a mean and biases")
    elif zero_components and not is_rank_selected:
        log.warning(
            f"{len(zero_components)} of the {state.rank} components are numerically zero; "
            "pass a lower --rank or --lambda"
        )
    if context.optimizer.uses_momentum and len(state.tensors) == 1:
        is_nonzero = ~np.isin(range(state.rank), zero_components)
        state.factors.rescale_components(np.tile(is_nonzero, (len(state.modes), 1)))
        if is_rank_selected:
            state.factors.remove_components(zero_components)


def _summarize_penalty(context: FitContext, penalty: Penalty) -> dict[str, Any]:
    dataset = context.dataset
    summary = {
        "lambda": context.compute_data_lambda(penalty),
        "weighted": penalty.count_exponent,
        "lambda_bias": penalty.lambda_bias,
        "pooling": penalty.pooling,
    }
    if len(dataset.tensors) > 1:
        summary["coupled_weight"] = dataset.tensors[1].weight
    return summary


def _summarize_data(state: FactorState, validation_result: ValidationResult | None) -> dict[str, Any]:
    """Return the summary's items about the preprocessing and the errors."""
    main = state.tensors[0]
    scaler = main.transform.column_scaler
    summary = {
        "range": [bound if math.isfinite(bound) else None for bound in main.bounds],
        "outliers": main.store.entries - state.entry_counts[0],
        "standardised": main.store.names[scaler.mode] if scaler else None,
        "train_rmse": _compute_training_rmse(state),
    }
    if main.missing_codes:
        summary["missing_codes"] = list(main.missing_codes)
    if len(state.tensors) > 1:
        summary["coupled_train_rmse"] = state.compute_training_rmse(1) * state.tensors[1].transform.scale
    if validation_result:
        if len(validation_result.rmse_by_gap) > 1:
            gap_names = "single gaps", validation_result.split.describe_blocks(main.store)
            summary["held_out_rmse_by_gap"] = dict(zip(gap_names, validation_result.rmse_by_gap, strict=True))
        summary["held_out_rmse"] = validation_result.rmse
    return summary


def _compute_training_rmse(state: FactorState) -> float:
    """Return the RMSE of the model's estimates. It is the last epoch's, unless they are clipped or standardized."""
    tensor = state.tensors[0]
    if not tensor.transform.column_scaler and tensor.bounds == UNBOUNDED:
        return state.compute_training_rmse() * tensor.transform.scale
    sums = np.zeros(2)
    for chunk in state.comm.iterate_in_lockstep(tensor.store.iterate_local_chunks(state.comm)):
        fitted_entries = tensor.remove_outliers(chunk or Chunk.concatenate([], tensor.store.order))
        entries = ValidationSet(fitted_entries, tensor, state.modes)
        state.compute_estimates(entries)
        sums += entries.sum_errors().sum(axis=1)
    square_sum, entry_count = state.comm.allreduce_sum(sums)
    return float(np.sqrt(square_sum / entry_count))


def _create_factor_arrays(state: FactorState, rank: int, is_canonical: bool, has_learned_priors: bool) -> Arrays:
    """Return the factors, padded with zeros up to `rank`, and the row of an unseen id."""
    factors = state.factors
    main = state.tensors[0]
    has_biases, means = _invert_transforms(state)
    average_rows = _fill_empty_rows(state)
    if is_canonical and factors.rank:
        _canonicalize_components(state, has_learned_priors)
        average_rows = _fill_empty_rows(state)
    if rank > factors.rank:
        padding_indices = [factors.rank] * (rank - factors.rank)
        average_rows = np.insert(average_rows, padding_indices, 0, axis=1)
        factors.set_columns([np.insert(columns, padding_indices, 0, axis=0) for columns in factors.local_columns])
    replicated = {"unseen": average_rows[: main.store.order, : factors.rank + 1]}
    if scaler := main.transform.column_scaler:
        replicated[f"scales/{scaler.mode + 1}"] = scaler.scales[:-1]
    arrays = factor_arrays.export_snapshot(state, Snapshot(factors.local_columns, has_biases), means=means)
    return arrays | DistributedArray.wrap_replicated_arrays(replicated, state.comm)


def _invert_transforms(state: FactorState) -> tuple[bool, list[float]]:
    """Convert the factors to the data's units. Returns whether the model then has biases, and each tensor's mean."""
    factors = state.factors
    transforms = [tensor.transform for tensor in state.tensors]
    has_biases = state.residuals.is_biased
    means = [tensor.mean if has_biases else 0.0 for tensor in state.tensors]
    low, high = _SINGLE_PRECISION_SCALES
    if any(transform.column_scaler or not low < transform.scale < high for transform in transforms):
        factors.local_columns = [columns.astype(np.float64, copy=False) for columns in factors.local_columns]
    factor_arrays.rescale_columns(state, factors.local_columns, [transform.scale for transform in transforms])
    for tensor_index, tensor in enumerate(state.tensors):
        if scaler := tensor.transform.column_scaler:
            mode = state.modes[tensor.modes[scaler.mode]]
            columns = factors.local_columns[mode.index]
            scales = scaler.scales[mode.owned_rows]
            columns[: factors.rank] *= scales
            columns[factors.rank + tensor_index] = scaler.centers[mode.owned_rows] + scales * means[tensor_index]
            means[tensor_index] = 0.0
            has_biases = has_biases or bool(scaler.centers.any())
    return has_biases, means


def _fill_empty_rows(state: FactorState) -> Array:
    """Set each row with no entry to its mode's average over the entries, unless it was interpolated from its
    neighbours. Returns those averages."""
    average_rows = []
    for mode, columns in zip(state.modes, state.factors.local_columns, strict=True):
        counts = mode.weighted_counts
        sums = state.comm.allreduce_sum(np.r_[np.einsum("kr,r->k", columns, counts), counts.sum()])
        average_rows.append(sums[:-1] / sums[-1])
        if not state.factors.is_interpolated(mode):
            columns.T[counts == 0] = average_rows[-1]
    return np.array(average_rows)


def _canonicalize_components(state: FactorState, has_learned_priors: bool) -> None:
    """Sort the components by decreasing weight, and flip columns to a sum of 0 or more, except in each tensor's first
    unshared mode.

    With `has_learned_priors`, also equalize each component's column norms, and make a matrix's components orthogonal
    unless they are non-negative. Under a penalty that would change the loss.
    """
    factors = state.factors
    mode_columns = [columns[: factors.rank] for columns in factors.local_columns]
    if has_learned_priors and state.comm.allreduce_scalar(any((columns < 0).any() for columns in mode_columns)):
        components.orthogonalize_components(state)
    local_sums = [
        [np.einsum("kr,kr->k", columns, columns, dtype=float), columns.sum(axis=1, dtype=float)]
        for columns in mode_columns
    ]
    square_sums, value_sums = state.comm.allreduce_sum(np.array(local_sums)).transpose(1, 0, 2)
    main_modes = state.tensors[0].modes
    norms = np.sqrt(square_sums / np.array([[mode.length] for mode in state.modes]))[main_modes]
    weights = norms.prod(axis=0)
    scales = np.where(value_sums < 0, -1.0, 1.0)
    if has_learned_priors:
        scales[main_modes] *= np.divide(weights ** (1 / len(norms)), norms, out=np.ones_like(norms), where=weights > 0)
    shared_mode = state.tensors[1].modes[0] if len(state.tensors) > 1 else None
    for tensor in state.tensors:
        first_mode = next(mode for mode in tensor.modes if mode != shared_mode)
        scales[first_mode] /= scales[tensor.modes].prod(axis=0)
    factors.rescale_components(scales)
    component_order = np.argsort(-weights, kind="stable")
    for columns in mode_columns:
        columns[:] = columns[component_order]


def _create_interval_arrays(state: FactorState, result: ValidationResult, variances: Sequence[Array]) -> Arrays:
    """Return the arrays of `selection/calibration.py`'s variance model, and validation entries for the report."""
    tensor = state.tensors[0]
    comm = state.comm
    multipliers = calibration.compute_variance_multipliers(state, variances)
    max_uncertainties = [max(comm.allgather(rows[:, 1].max(initial=0))) for rows in multipliers]
    unseen_multipliers = np.c_[np.ones(len(multipliers)), max_uncertainties]
    if scaler := tensor.transform.column_scaler:
        mode = state.modes[scaler.mode]
        unknown_column_variance = scaler.scales[-1] ** 2 + np.var(scaler.centers)
        multipliers[scaler.mode] *= scaler.scales[mode.owned_rows, None] ** 2
        # The center of an id with no entry is unknown, however accurate the validation estimates of other ids were.
        min_variance = min(map(sum, result.variance_coefficients)) or 1.0
        multipliers[scaler.mode][mode.entry_counts[0] == 0] = unknown_column_variance / min_variance
        unseen_multipliers[scaler.mode] *= unknown_column_variance
    variance_scale = tensor.transform.scale**2
    slice_variances = np.array(ModelGeometry(state).compute_slice_variances(state.factors.local_columns))
    replicated = {
        "calibration": np.array(result.variance_coefficients) * variance_scale,
        "unseen_variances": np.c_[unseen_multipliers, slice_variances * variance_scale],
        "held_out": np.array(result.sample_pairs),
    }
    replicated |= {f"value_ranges/{index + 1}": ranges for index, ranges in tensor.value_ranges.items()}
    block_shape = result.split.detection_block_shape
    if len(result.rmse_by_gap) > 1 and block_shape:
        replicated["pieces/sides"] = np.array(block_shape)
        replicated["pieces/occupied"] = split.compute_block_occupancy(tensor.store, block_shape, comm)
    arrays = factor_arrays.export_mode_rows(state, "variances", multipliers)
    return DistributedArray.wrap_replicated_arrays(replicated, comm) | arrays


def _create_outlier_arrays(state: FactorState) -> Arrays:
    """Return an array with the coordinates and the value of each outlier, if there are any."""
    tensor = state.tensors[0]
    comm = state.comm
    if state.entry_counts[0] == tensor.store.entries:
        return {}
    with comm.propagate_errors():
        chunks = [chunk.select(tensor.is_outlier(chunk)) for chunk in tensor.store.iterate_local_chunks(comm)]
    outliers = Chunk.concatenate(chunks, tensor.store.order)
    local_rows = np.column_stack([*outliers.coordinates, outliers.values_or_ones])[:_MAX_LISTED_OUTLIERS]
    rows = np.concatenate(comm.allgather(local_rows))[:_MAX_LISTED_OUTLIERS]
    return {"outliers": DistributedArray.from_replicated(rows, comm)}
