"""Evaluation of a model's ranking of test entries against a popularity baseline."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mpifact.common import Array, format_count, log
from mpifact.io.evaluation_data import warn_unseen_ids
from mpifact.io.inference.name_matching import resolve_mode
from mpifact.io.options import ReadOptions
from mpifact.io.tensor_input import Data
from mpifact.models import metrics
from mpifact.models.contexts import Contexts, ItemLists
from mpifact.models.fitted_model import FittedModel
from mpifact.models.ranking import check_count, order_modes_for_reading
from mpifact.models.ranking_score import RankingMetrics, RankingScore
from mpifact.models.scoring import Scorer
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.storage.ids import count_unseen

_CONTEXTS_PER_BATCH = 2**12
# Axes of the metric sums: (model, popularity), (new targets, all targets), and the result of `compute_metric_sums`.
_SUMS_SHAPE = (2, 2, 6)


def evaluate_ranking(
    model: FittedModel,
    data: Data,
    mode: str | int,
    count: int,
    tensor: Data,
    read_options: ReadOptions,
    comm: Communicator,
) -> RankingScore:
    """Return the metrics of the test entries in `data`, for lists of `count` items of `mode`.

    `tensor` is the training data, or None for the model's store.
    """
    check_count(count)
    item_mode = resolve_mode(model.names, str(mode), "--mode")
    sums = np.zeros(_SUMS_SHAPE)
    input_spec = replace(model.input_spec, kind="either") if model.input_spec.kind == "values" else model.input_spec
    with model.open_tensor(tensor, comm) as training, model.open_tensor(data, comm, read_options, input_spec) as test:
        scorer = Scorer(model, item_mode, training)
        popularity = metrics.PopularityBaseline(model.shape, item_mode, scorer.time_modes)
        with comm.propagate_errors():
            for chunk in training.iterate_chunks(comm):
                popularity.add_entries(training.to_model_rows(chunk))
            unseen_count = sum(count_unseen(test.to_model_rows(chunk)) for chunk in test.iterate_chunks(comm))
        popularity.allreduce_counts(comm)
        modes = order_modes_for_reading(scorer.context_modes, scorer.time_modes, model.shape)
        readers = test.iterate_context_readers(modes, item_mode, _CONTEXTS_PER_BATCH)
        tasks = (partial(_evaluate_batch, reader, scorer, popularity, training, count) for reader in readers)
        for batch_sums in comm.run_round_robin(tasks):
            if batch_sums is not None:
                sums += batch_sums
        entry_count = test.store.entries - test.store.unknown_count if comm.is_root else 0
        warn_unseen_ids(unseen_count, entry_count, "the test data", comm)
    return _create_score(comm.allreduce_sum(sums), count)


def _evaluate_batch(
    read_batch: Callable[[], tuple[Contexts, ItemLists]],
    scorer: Scorer,
    popularity: metrics.PopularityBaseline,
    training: TensorView,
    count: int,
) -> Array:
    """Return the metric sums, of shape `_SUMS_SHAPE`, for the contexts and targets that `read_batch` returns."""
    contexts, targets = read_batch()
    seen = scorer.find_seen_items(contexts, scorer.context_modes, training)
    excluded = [*seen, *scorer.find_self_loops(contexts), targets]
    is_new = ~np.any([item_lists.has_items(targets) for item_lists in seen], axis=0) | (targets.items < 0)
    context_indices = targets.context_indices
    popularity.set_contexts(contexts.rows)
    sums = []
    for compute_scores in (scorer.create_score_function(contexts), popularity.compute_scores):
        ranks = 1 + metrics.count_higher_ranked(compute_scores, scorer.item_count, targets, excluded)
        ranks[targets.items < 0] = np.inf
        new_target_sums = metrics.compute_metric_sums(ranks[is_new], context_indices[is_new], count)
        sums.append([new_target_sums, metrics.compute_metric_sums(ranks, context_indices, count)])
    return np.array(sums)


def _create_score(sums: Array, count: int) -> RankingScore:
    """Return the ranking score of the targets absent from the training data, or of all targets if none is absent."""
    new_target_sums, all_target_sums = sums.transpose(1, 0, 2)
    new_target_count = int(new_target_sums[0, 1])
    duplicate_count = int(all_target_sums[0, 1]) - new_target_count
    if not new_target_count:
        log.warning("every test entry is also a training entry, so the ranked lists include training entries")
    elif duplicate_count:
        log.warning(
            f"skipped {format_count(duplicate_count, 'test entry')} also present in the training data, "
            "since ranked lists exclude training entries"
        )
    model_sums, popularity_sums = new_target_sums if new_target_count else all_target_sums
    return RankingScore(
        **vars(RankingMetrics.from_sums(model_sums)),
        entries=int(model_sums[1]),
        count=count,
        popularity=RankingMetrics.from_sums(popularity_sums),
    )
