"""Score the candidates of a fit of values on the validation set, and keep the best.

An error here is `ValidationSet.compute_score`, in latent units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mpifact.common import Array
from mpifact.completion.context import FitContext
from mpifact.completion.penalty import Penalty
from mpifact.completion.run_state import NoiseModel
from mpifact.completion.stage import BEST_SNAPSHOT, SEARCH_PHASE
from mpifact.completion.validation import combine_rmse
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Metrics, Step


@serializable("completion.candidate")
@dataclass(frozen=True)
class Candidate:
    penalty: Penalty
    error: float = math.inf
    # `error`, or the error in empty blocks if nearly all query cells are in empty blocks.
    query_error: float = math.inf
    correlations: Sequence[float] = ()  # `Chain.correlations`, if the candidate is a posterior mean.


@serializable("completion.value_selection")
@dataclass
class ValueSelection:
    best: Candidate  # The best candidate so far, whose factors are in BEST_SNAPSHOT.
    baseline: Candidate  # The candidate with biases and no components.
    # Over the accepted candidates: the lowest error, and the lowest mean absolute error, which is more robust.
    min_errors: list[float] = field(default_factory=lambda: [math.inf, math.inf])
    epoch_count: int = 0  # The number of epochs in all descents. It is the key of the next epoch's random numbers.
    noise_model: NoiseModel = "by id"  # The noise model of the trial chains.


def get_selection(context: FitContext) -> ValueSelection:
    selection: ValueSelection = context.run.selection
    return selection


def count_validation_entries(context: FitContext) -> int:
    return int(context.comm.allreduce_scalar(len(context.validation_set.values)))


def score_candidate(context: FitContext, penalty: Penalty, block_margin: float = 0.0) -> Candidate:
    """Return the candidate that has the validation set's current estimates. Its error in blocks is raised by the
    fraction `block_margin`."""
    assert context.run.split
    error = context.validation_set.compute_score(context.comm)
    if not context.run.split.is_block_dominated:
        return Candidate(penalty, error, error)
    block_error = context.validation_set.compute_rmse_by_kind(context.comm, in_data_units=False)[-1]
    return Candidate(penalty, error, block_error * (1 + block_margin))


def update_best_candidate(
    context: FitContext, penalty: Penalty, variances: Sequence[Array] = (), correlations: Sequence[float] = ()
) -> bool:
    """Score the current factors, and keep them if they are the best so far. Returns whether they were kept.

    Excess rank barely increases the error, so a higher rank need only tie by one of the two measures, and a lower rank
    must tie by both. `variances` and `correlations` are those of a posterior mean.
    """
    assert context.run.split
    state = context.state
    selection = get_selection(context)
    state.compute_estimates(context.validation_set)
    # With few validation blocks, the block error may be low by chance.
    scored = score_candidate(context, penalty, block_margin=context.run.split.block_count**-0.5)
    errors = [scored.error, context.validation_set.compute_score(context.comm, power=1)]
    rank_increase = state.rank - get_best_rank(context) if BEST_SNAPSHOT in state.snapshots else 0
    tie_ratio = context.policy.tie_ratio
    if rank_increase < 0:  # Half a standard error, so that a few entries cannot keep redundant components.
        tie_ratio += 0.5 / math.sqrt(count_validation_entries(context))
    ties = [
        error < tie_ratio * min_error + context.error_floor
        for error, min_error in zip(errors, selection.min_errors, strict=True)
    ]
    if rank_increase > 0:
        is_best = any(ties)
    elif rank_increase < 0:
        is_best = all(ties)
    else:
        is_best = scored.error < selection.best.error
    if is_best or rank_increase:
        record_rank_error(context)
    if is_best:
        selection.best = Candidate(penalty, scored.error, scored.query_error, correlations)
        selection.min_errors = np.minimum(selection.min_errors, errors).tolist()
        state.snapshots[BEST_SNAPSHOT] = state.create_snapshot(variances)
    return is_best


def get_best_rank(context: FitContext) -> int:
    return context.state.count_components(context.state.snapshots[BEST_SNAPSHOT].columns)


def restore_best_factors(context: FitContext) -> None:
    context.state.restore_snapshot(context.state.snapshots[BEST_SNAPSHOT])


def record_rank_error(context: FitContext) -> None:
    """Record the validation set's current RMSE for the current rank, for the report of a rank search."""
    if context.settings.has_rank_search:
        rank = context.state.rank
        records = {record["rank"]: record for record in context.run.ranks}
        records[rank] = {"rank": rank, "held_out_rmse": compute_reported_rmse(context)}
        context.run.ranks = [records[recorded_rank] for recorded_rank in sorted(records)]


def get_block_weight(context: FitContext) -> float:
    """Return the weight of empty blocks in the reported RMSE: as in the query, or else 1 if they are the more
    frequent kind of gap and 0 if not."""
    block_fraction = context.validation_set.block_query_fraction
    return block_fraction if context.evaluation_data.query is not None else float(block_fraction > 0.5)


def compute_reported_rmse(context: FitContext) -> float:
    """Return the RMSE of the validation set's current estimates, in the data's units."""
    return combine_rmse(context.validation_set.compute_rmse_by_kind(context.comm), get_block_weight(context))


def create_search_step(context: FitContext, metrics: Metrics, is_last: bool) -> Step:
    """Return a step with the rank, `metrics` and the validation RMSE. Only a large fit reports every step."""
    all_metrics = {"rank": context.state.rank, **metrics, "held_out_rmse": compute_reported_rmse(context)}
    return Step(SEARCH_PHASE, all_metrics, is_minor=not (is_last or context.is_large_dataset))
