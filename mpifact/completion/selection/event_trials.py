"""The trials of a fit of events. Each candidate gets a few epochs from the same initialization, and is scored by how
highly it ranks the validation events."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from mpifact.common import Array
from mpifact.completion import budget, initialization
from mpifact.completion.context import FitContext
from mpifact.completion.optimizers.base import EpochProgress
from mpifact.completion.penalty import Penalty
from mpifact.completion.selection.line_search import SearchDirection
from mpifact.completion.selection.ranking_validation import RankingValidationSet, select_item_mode
from mpifact.completion.selection.trials import RankLimits, TrialRunner
from mpifact.completion.settings import MAX_SUBSET_SIZE, CompletionSettings
from mpifact.completion.stage import BEST_SNAPSHOT, SEARCH_PHASE, Stage
from mpifact.runtime.serialization import serializable
from mpifact.runtime.solver import Metrics, Step

# The relative tolerance within which a candidate duplicates an earlier candidate in every parameter, and is skipped.
_DUPLICATE_TOLERANCE = 0.02


@serializable("completion.event_candidate")
@dataclass(frozen=True)
class EventCandidate:
    rank: int
    lambda_: float
    absent_weight: float


@serializable("completion.event_selection")
@dataclass
class EventSelection:
    best: EventCandidate  # The best candidate so far, whose factors are in BEST_SNAPSHOT.
    score: float = -1.0
    ndcg: float = 0.0
    popularity_weight: float = 0.0  # The multiple of the mean user's row that `EventFit` adds to every user's row.
    tried_candidates: list[EventCandidate] = field(default_factory=list)


@serializable("completion.event_trial")
@dataclass
class EventTrial:
    remaining_candidates: list[EventCandidate]


class EventTrialRunner(TrialRunner[EventTrial]):
    def __init__(self) -> None:
        self._validation_set: RankingValidationSet | None = None

    def load_validation_set(self, context: FitContext) -> bool:
        """Load the training and validation events. Returns whether there are enough of both."""
        item_mode = select_item_mode(context.dataset.store)
        validation_data = context.evaluation_data.validation
        self._validation_set = RankingValidationSet.load_events(
            context.state, item_mode, validation_data, context.dataset.seed
        )
        return self._validation_set is not None

    def get_validation_set(self, context: FitContext) -> RankingValidationSet:
        """Return the validation events. A resumed run loads them again here."""
        if self._validation_set is None:
            self.load_validation_set(context)
        assert self._validation_set
        return self._validation_set

    def start_initial_trial(self, context: FitContext) -> EventTrial:
        return EventTrial([context.run.selection.best])

    def start_higher_rank_trial(self, context: FitContext, rank: int) -> EventTrial:
        """Return a trial at `rank`. A higher rank may need another lambda, so several are tried if lambda is unset."""
        best = replace(context.run.selection.best, rank=rank)
        if context.settings.lambda_ is not None:
            return EventTrial([best])
        if context.dataset.store.order == 2:
            factors = [1, 1.3]
        else:
            factors = [1, 3, 1 / 4, 1 / 16] if _is_small_dataset(context) else [1, 3, 1 / 4]
        return EventTrial([replace(best, lambda_=_round_to_three_digits(best.lambda_ * factor)) for factor in factors])

    def start_scaled_trial(self, context: FitContext, parameter: str, factor: float) -> EventTrial:
        best: EventCandidate = context.run.selection.best
        if parameter == "rank":
            return EventTrial([replace(best, rank=max(int(best.rank * factor), 1))])
        if parameter == "lambda":
            return EventTrial([replace(best, lambda_=_round_to_three_digits(best.lambda_ * factor))])
        absent_weight = _round_to_three_digits(best.absent_weight * factor)
        return EventTrial([replace(best, absent_weight=min(absent_weight, 1))])

    def run_trial(self, context: FitContext, trial: EventTrial) -> Iterator[Step]:
        tried_candidates = context.run.selection.tried_candidates
        while trial.remaining_candidates:
            candidate = trial.remaining_candidates.pop(0)
            parameters = astuple(candidate)
            if not any(np.allclose(parameters, astuple(tried), _DUPLICATE_TOLERANCE, 0) for tried in tried_candidates):
                tried_candidates.append(candidate)
                yield self._evaluate_candidate(context, candidate)

    def _evaluate_candidate(self, context: FitContext, candidate: EventCandidate) -> Step:
        """Fit `candidate`, score it with each popularity weight, and keep it if it is the best so far."""
        policy = context.policy
        selection: EventSelection = context.run.selection
        validation_set = self.get_validation_set(context)
        penalty = create_penalty(context, candidate)
        initialize_event_model(context, candidate.rank, penalty)
        progress = EpochProgress()
        for _ in range(policy.large_event_trial_epochs if context.is_large_dataset else policy.event_trial_epochs):
            context.run_epoch(penalty, progress)

        mean_user_row = compute_mean_row(context, validation_set.user_mode)
        popularity_weights = policy.popularity_weights if context.settings.lambda_ is None else (0.0,)
        scores = validation_set.score_model([weight * mean_user_row for weight in popularity_weights])
        (score, ndcg), popularity_weight = max(zip(scores, popularity_weights, strict=True))
        min_ratio = policy.event_tie_ratio if candidate.rank > selection.best.rank else policy.event_gain_ratio
        if score > min_ratio * selection.score:
            selection.best = candidate
            selection.score = score
            selection.ndcg = ndcg
            selection.popularity_weight = popularity_weight
            context.state.snapshots[BEST_SNAPSHOT] = context.state.create_snapshot()
        return Step(SEARCH_PHASE, describe_event_penalty(context, penalty) | {"held_out_ndcg": ndcg})

    def get_best_rank(self, context: FitContext) -> int:
        return int(context.run.selection.best.rank)

    def get_best_error(self, context: FitContext) -> float:
        return float(-context.run.selection.score)

    def get_rank_limits(self, context: FitContext, rank: int) -> RankLimits:
        max_rank = get_max_rank(context)
        tries_every_rank = _is_small_dataset(context) and rank < MAX_SUBSET_SIZE
        return RankLimits(max_rank, max_rank, max_stall_count=math.inf if tries_every_rank else 0)


@dataclass(frozen=True)
class EventHoldOut(Stage):
    """Loads the training and validation events. If there are too few, the search stages are skipped."""

    runner: EventTrialRunner

    def is_needed(self, context: FitContext) -> bool:
        return has_unset_hyperparameters(context.settings)

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        context.state.snapshots.clear()  # Every trial starts from the same initialization.
        if self.runner.load_validation_set(context):
            context.run.selection = EventSelection(create_initial_candidate(context))
        return ()


def has_unset_hyperparameters(settings: CompletionSettings) -> bool:
    return settings.has_rank_search or settings.lambda_ is None or settings.absent_weight is None


def list_penalty_directions(context: FitContext, is_refinement: bool) -> list[SearchDirection]:
    """Return the directions of a line search over lambda and the absent weight, where unset: lambda, the weight,
    and lambda again in finer steps. A matrix is more sensitive to lambda, so its steps are smaller."""
    is_matrix = context.dataset.store.order == 2
    exponent = 0.7 if is_refinement and is_matrix else 1.0
    lambda_step = (1.5 if is_matrix else 3.0) ** exponent
    steps = [("lambda", lambda_step), ("absent_weight", 3.0**exponent), ("lambda", lambda_step**0.5)]
    directions: list[SearchDirection] = []
    for parameter, step in steps:
        if context.settings.to_dict()[parameter] is None:
            directions += reversed(SearchDirection.create_pair(parameter, step))
    return directions


def create_initial_candidate(context: FitContext) -> EventCandidate:
    """Return the settings' rank, lambda and absent weight, with initial values for those that are unset."""
    settings = context.settings
    policy = context.policy
    order = context.dataset.store.order
    rank = min(policy.initial_event_rank, get_max_rank(context)) if settings.has_rank_search else context.initial_rank
    lambda_ = settings.lambda_
    if lambda_ is None:
        # A higher order needs a far lower lambda, above which every component shrinks to 0.
        lambda_ = 0.8 * 0.025 ** (order - 2) * context.dataset.latent_scale ** (2 - 2 / order)
        lambda_ = max(_round_to_three_digits(lambda_), policy.min_event_lambda)
    absent_weight = settings.absent_weight or (4 if order == 2 else 1) * policy.initial_absent_weight
    return EventCandidate(rank, lambda_, absent_weight)


def get_max_rank(context: FitContext) -> int:
    max_tensor_rank = budget.compute_max_tensor_rank(context.dataset.store.shape)
    return min(context.settings.rank_limit or MAX_SUBSET_SIZE, max_tensor_rank)


def create_penalty(context: FitContext, candidate: EventCandidate) -> Penalty:
    settings = context.settings
    penalty = replace(
        Penalty.create_untuned(settings),
        lambda_=candidate.lambda_,
        absent_weight=candidate.absent_weight,
        pooling=settings.pooling or 0.0,
    )
    if settings.lambda_ is None and settings.weighted is None:
        return replace(penalty, count_exponent=context.policy.event_count_exponent)
    return penalty


def initialize_event_model(context: FitContext, rank: int, penalty: Penalty) -> None:
    state = context.state
    state.resize_factors([], rank)
    state.residuals.set_biased(penalty.has_biases)
    if context.settings.init == "random":
        initialization.initialize_random(state, range(rank), context.settings.seed)
    else:
        initialization.initialize_for_events(state, context.settings.seed, penalty.is_nonnegative)


def compute_mean_row(context: FitContext, mode_index: int) -> Array:
    """Return the mean of a mode's factor rows, without the bias."""
    columns = context.state.factors.local_columns[mode_index][: context.state.rank]
    return context.comm.allreduce_sum(columns.sum(axis=1, dtype=float)) / context.dataset.store.shape[mode_index]


def describe_event_penalty(context: FitContext, penalty: Penalty) -> Metrics:
    return {"rank": context.state.rank, "lambda": penalty.lambda_, "absent_weight": penalty.absent_weight}


def _is_small_dataset(context: FitContext) -> bool:
    return context.dataset.store.entries < context.policy.small_event_count


def _round_to_three_digits(number: float) -> float:
    return float(f"{number:.3g}")
