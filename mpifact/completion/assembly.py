"""Assemble each kind of fit from a dataset, an optimizer, stages and a final fit. Start reading here."""

import math
from dataclasses import dataclass, replace

from mpifact.common import log
from mpifact.completion import footprint, policy, preprocessing
from mpifact.completion.context import FitContext
from mpifact.completion.event_fit import EventFit, StartEventsFromBest, StartEventsWithoutSearch
from mpifact.completion.model import FittedCompletionModel
from mpifact.completion.optimizers.als import AlsOptimizer
from mpifact.completion.penalized_fit import PenalizedFit, StartFromBest, StartWithoutSearch
from mpifact.completion.pipeline import Pipeline
from mpifact.completion.preprocessing import FitInputs
from mpifact.completion.sampled_fit import SampledFit
from mpifact.completion.selection.baseline import BaselineComparison, BaselineSearch
from mpifact.completion.selection.calibration_stage import Calibration
from mpifact.completion.selection.event_trials import EventHoldOut, EventTrialRunner, list_penalty_directions
from mpifact.completion.selection.hold_out import HoldOut
from mpifact.completion.selection.line_search import LineSearch, SearchDirection
from mpifact.completion.selection.rank_search import RankSearch
from mpifact.completion.selection.trial_chain import ChainTrialRunner, NoiseSearch
from mpifact.completion.selection.trials import InitialTrial
from mpifact.completion.selection.value_trials import DescentTrialRunner, ModelSearch
from mpifact.completion.settings import BATCH_WIDTH, MIN_ENTRIES_FOR_VALIDATION, CompletionSettings
from mpifact.completion.warm_start import WarmStart
from mpifact.errors import require


@dataclass(frozen=True)
class AssembledFit:
    pipeline: Pipeline
    settings: CompletionSettings  # The settings with the rank resolved, and with a warm start's values applied.


def assemble_fit(inputs: FitInputs, initial_model: FittedCompletionModel | None, saved_rank: object) -> AssembledFit:
    """Return the fit that `inputs.settings` specify, or a refit of `initial_model` if it is compatible with the data.

    `saved_rank` is the rank setting of a run that is being resumed.
    """
    if initial_model and (refit := _assemble_refit(inputs, initial_model)):
        return refit
    entry_count = inputs.stores[0].entries
    settings = inputs.settings.resolve_rank(entry_count, saved_rank)
    inputs = replace(inputs, settings=settings)
    if inputs.evaluation_data.validation:
        require(
            entry_count >= MIN_ENTRIES_FOR_VALIDATION,
            f"--validation requires at least {MIN_ENTRIES_FOR_VALIDATION} training entries, got {entry_count}",
        )
        require(
            not settings.is_published_algorithm,
            "--validation cannot be combined with the published algorithm: "
            "--init, --model and --lambda leave no hyperparameters to select",
        )
    if settings.has_absent:
        return AssembledFit(create_event_pipeline(inputs), settings)
    if settings.is_published_algorithm:
        return AssembledFit(create_published_pipeline(inputs), settings)
    if settings.can_learn_priors(entry_count):
        return AssembledFit(create_default_pipeline(inputs), settings)
    return AssembledFit(create_tuned_pipeline(inputs), settings)


def _assemble_refit(inputs: FitInputs, initial_model: FittedCompletionModel) -> AssembledFit | None:
    """Return a fit that starts from `initial_model`, or warn and return None if it is incompatible with the data."""
    warm_start = WarmStart.create(initial_model, inputs, policy.DEFAULT_POLICY)
    if warm_start is None:
        return None
    require(
        not inputs.evaluation_data.validation,
        "--validation cannot be combined with a model as --init: a refit reuses that model's hyperparameters",
    )
    settings = warm_start.get_settings(inputs.settings)
    inputs = replace(inputs, settings=settings)
    if settings.has_absent:
        pipeline = create_event_pipeline(inputs, warm_start)
    elif warm_start.penalty:
        pipeline = create_published_pipeline(inputs, warm_start)
    else:
        pipeline = create_default_pipeline(inputs, warm_start)
    if not warm_start.is_compatible(pipeline.context.dataset):
        log.warning("ignoring --init: the model's standardization or coupling differs from the data's")
        return None
    log.info("starting from the model of --init, with its rank and hyperparameters")
    return AssembledFit(pipeline, settings)


def create_published_pipeline(inputs: FitInputs, warm_start: WarmStart | None = None) -> Pipeline:
    """Return SALS or CDTF as published: a random initialization, and then epochs with the requested penalty.

    With `warm_start`, the same epochs refit any penalized model of values, starting at that model's factors.
    """
    footprint.check_memory(inputs, footprint.PUBLISHED_PROFILE)
    dataset = preprocessing.create_penalized_dataset(inputs)
    context = FitContext(inputs, dataset, AlsOptimizer(inputs.settings), policy.DEFAULT_POLICY, batch_width=1)
    return Pipeline(context, [warm_start or StartWithoutSearch(is_published=True)], PenalizedFit())


def create_default_pipeline(inputs: FitInputs, warm_start: WarmStart | None = None) -> Pipeline:
    """Return the default fit, which learns its priors and its noise by Gibbs sampling.

    Each trial is a descent by accelerated ALS, followed by a short chain whose mean is scored on validation entries.
    The best trial also determines the schedule of the final chains.
    """
    footprint.check_memory(inputs, footprint.DEFAULT_PROFILE)
    dataset = preprocessing.create_standardized_dataset(inputs)
    optimizer = AlsOptimizer(inputs.settings, uses_momentum=True, balances_norms=True)
    context = FitContext(inputs, dataset, optimizer, policy.DEFAULT_POLICY, BATCH_WIDTH)
    runner = ChainTrialRunner()
    stages = [
        HoldOut(),
        BaselineSearch(
            tunes_lambda=not context.is_large_dataset
        ),  # A large fit needs the biases only as an initial point.
        InitialTrial(runner),
        RankSearch(runner),
        ModelSearch(runner, needs_strict_criteria=True),
        NoiseSearch(runner),
        BaselineComparison(),
        Calibration(),
        StartFromBest(),  # Exactly one of the last two stages runs.
        StartWithoutSearch(),
    ]
    return Pipeline(context, [warm_start] if warm_start else stages, SampledFit())


def create_tuned_pipeline(inputs: FitInputs) -> Pipeline:
    """Return a fit under a penalty, which selects the hyperparameters that are unset."""
    footprint.check_memory(inputs, footprint.TUNED_PROFILE)
    dataset = preprocessing.create_tuned_dataset(inputs)
    optimizer = AlsOptimizer(inputs.settings, uses_momentum=True, balances_norms=True)
    search_policy = replace(policy.DEFAULT_POLICY, max_strict_rank=math.inf)  # No sampling follows the descents.
    context = FitContext(inputs, dataset, optimizer, search_policy, BATCH_WIDTH)
    runner = DescentTrialRunner()
    lambda_directions = []
    if inputs.settings.lambda_ is None:
        lambda_directions = SearchDirection.create_pair("lambda", search_policy.lambda_step)
    stages = [
        HoldOut(),
        BaselineSearch(tunes_lambda=True),
        InitialTrial(runner),
        RankSearch(runner),
        ModelSearch(runner, needs_strict_criteria=False),
        LineSearch("lambda", runner, lambda_directions),
        BaselineComparison(),
        Calibration(),
        StartFromBest(),
        StartWithoutSearch(),
    ]
    return Pipeline(context, stages, PenalizedFit())


def create_event_pipeline(inputs: FitInputs, warm_start: WarmStart | None = None) -> Pipeline:
    """Return a fit in which absent cells count. Each trial is a few epochs, scored by a ranking metric."""
    settings = inputs.settings
    footprint.check_memory(inputs, footprint.EVENT_PROFILE)
    dataset = preprocessing.create_event_dataset(inputs)
    optimizer = AlsOptimizer(settings, balances_norms=not settings.is_published_algorithm)
    context = FitContext(inputs, dataset, optimizer, policy.DEFAULT_POLICY, batch_width=1)
    runner = EventTrialRunner()
    stages = [
        EventHoldOut(runner),
        InitialTrial(runner),
        LineSearch("penalty", runner, list_penalty_directions(context, is_refinement=False)),
    ]
    if settings.has_rank_search:
        stages += [
            RankSearch(runner),
            LineSearch("lower rank", runner, [SearchDirection("rank", 0.5)]),
            LineSearch("refined penalty", runner, list_penalty_directions(context, is_refinement=True)),
        ]
    stages += [StartEventsFromBest(runner), StartEventsWithoutSearch()]
    return Pipeline(context, [warm_start] if warm_start else stages, EventFit())
