"""Event data: the default fit's ranking metrics on real files, and its speed against `implicit`."""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import mpifact
from tests.benchmarks.commands import run_command, run_fit
from tests.benchmarks.comparison import ComparisonTable
from tests.benchmarks.context import format_seconds
from tests.benchmarks.tensors import RATINGS_SPECS, draw_skewed_cells

LAMBDA = 30
ABSENT_WEIGHT = 0.2
EVENT_COUNT = 9 * 10**6  # The number of events before duplicate (user, item) pairs are removed.
TEST_USER_COUNT = 2000
TEST_FRACTION = 0.2  # The fraction of each test user's events that are held out.
USER_CLUSTER_COUNT = 20
CLUSTER_ITEM_SHIFT = 97  # The item index offset per cluster, so that each cluster has different popular items.
NDCG_CUTOFF = 10
TIMED_EPOCH_COUNT = 6
IMPLICIT_DEFAULT_EPOCH_COUNT = 15


def run_benchmark(context):
    context.start_table("Files", "NDCG at 10", "Popularity", "MRR", "Popularity", "Rank", "Time")
    for train_path in context.list_data_files("*.train.tsv"):
        name = train_path.name.removesuffix(".train.tsv")
        if context.is_selected(name):
            report_ranking_metrics(context, name, train_path, train_path.with_name(f"{name}.test.tsv"))

    table = ComparisonTable(context)
    if context.peer_paths["implicit"]:
        for rank in (16, 32, 64, 128):
            table.measure_row(f"Epoch, rank {rank}", 2, "implicit", partial(measure_epochs, context, rank))
        measure_pair = partial(measure_time_to_ndcg, context, 64)
        table.measure_row("To its NDCG, rank 64", 2, "implicit", measure_pair, repeat_count=1)


def report_ranking_metrics(context, name, train_path, test_path):
    """Add the row `name`, with the median metrics over the seeds for the default fit and the popularity baseline."""
    values_by_seed = []
    for seed in context.seed_options:
        result = run_fit(context, "sals", train_path, seed)
        score = mpifact.load(context.result_directory).score(test_path)
        metrics = score.ndcg, score.popularity.ndcg, score.mrr, score.popularity.mrr
        values_by_seed.append((*metrics, result.summary["rank"], result.seconds))
    print(f"  by seed: {np.round(values_by_seed, 4).tolist()}")
    *metrics, rank, seconds = np.median(values_by_seed, axis=0)
    context.add_row(name, *(f"{metric:.3f}" for metric in metrics), f"{rank:.0f}", format_seconds(seconds))


def get_event_paths(context, is_clustered):
    """Return the paths of synthetic events: an .npz file of training and test pairs, and a store of the training pairs.

    The events are the distinct (user, item) pairs of a tensor like `ratings3`. If `is_clustered`, each cluster of
    users has a different item distribution.
    """
    stem = "events-clustered" if is_clustered else "events-unclustered"
    pairs_path = context.output_directory / f"{stem}.npz"
    store_path = context.output_directory / f"{stem}.h5"
    if store_path.exists():
        return pairs_path, store_path

    rng = np.random.default_rng(0)
    shape, _ = RATINGS_SPECS["ratings3"]
    item_count = shape[1]
    users, items, _ = draw_skewed_cells(shape, EVENT_COUNT, rng)
    if is_clustered:
        items = (items + CLUSTER_ITEM_SHIFT * (users % USER_CLUSTER_COUNT)) % item_count
    users, items = np.divmod(np.unique(users * item_count + items), item_count)
    is_test = (users < TEST_USER_COUNT) & (rng.random(len(users)) < TEST_FRACTION)
    test_pairs = np.stack([users[is_test], items[is_test]])
    np.savez(pairs_path, users=users[~is_test], items=items[~is_test], test_pairs=test_pairs)
    mpifact.convert(pd.DataFrame({"user": users, "item": items})[~is_test], store_path, shape=shape[:2])
    return pairs_path, store_path


def run_sals(context, store_path, rank, epoch_count):
    options = f"--rank={rank} --lambda={LAMBDA} --absent-weight={ABSENT_WEIGHT} --iterations={epoch_count}".split()
    return run_fit(context, "sals", store_path, *options, "--tolerance=0", "--single", "--no-text")


def run_implicit(context, pairs_path, rank, epoch_count):
    """Return the epoch times of `implicit` in seconds, and the path of its saved factors."""
    script_path = Path(__file__).with_name("implicit_epochs.py")
    factors_path = context.output_directory / "factors.npz"
    arguments = [pairs_path, factors_path, rank, epoch_count, LAMBDA, ABSENT_WEIGHT]
    result = run_command([context.peer_paths["implicit"], script_path, *arguments])
    return json.loads(result.stdout), factors_path


def measure_epochs(context, rank):
    """Return the median epoch times of mpifact and of `implicit` in seconds, excluding the first epoch."""
    pairs_path, store_path = get_event_paths(context, is_clustered=False)
    result = run_sals(context, store_path, rank, TIMED_EPOCH_COUNT)
    implicit_seconds, _ = run_implicit(context, pairs_path, rank, TIMED_EPOCH_COUNT)
    return result.iteration_seconds, statistics.median(implicit_seconds[1:])


def compute_ndcg(pairs, user_factors, item_factors):
    """Return the mean NDCG of the users that have test pairs. A user's training items are excluded from the ranking."""
    scores = user_factors[:TEST_USER_COUNT] @ item_factors.T
    is_test_user = pairs["users"] < TEST_USER_COUNT
    scores[pairs["users"][is_test_user], pairs["items"][is_test_user]] = -np.inf
    relevance = np.zeros(scores.shape)
    relevance[*pairs["test_pairs"]] = 1
    relevant_counts = relevance.sum(axis=1).astype(int)

    discounts = 1 / np.log2(np.arange(2, NDCG_CUTOFF + 2))
    top_items = np.argsort(-scores, axis=1)[:, :NDCG_CUTOFF]
    dcg = np.take_along_axis(relevance, top_items, axis=1) @ discounts
    ideal_dcg = discounts.cumsum()[relevant_counts.clip(1, NDCG_CUTOFF) - 1]
    return np.mean((dcg / ideal_dcg)[relevant_counts > 0])


def measure_time_to_ndcg(context, rank):
    """Return the training times of mpifact and `implicit`, in seconds, to reach 99% of `implicit`'s final NDCG."""
    pairs_path, store_path = get_event_paths(context, is_clustered=True)
    pairs = dict(np.load(pairs_path))

    def evaluate_implicit(epoch_count):
        epoch_seconds, factors_path = run_implicit(context, pairs_path, rank, epoch_count)
        with np.load(factors_path) as factors:
            return sum(epoch_seconds), compute_ndcg(pairs, factors["users"], factors["items"])

    def evaluate_mpifact(epoch_count):
        seconds = run_sals(context, store_path, rank, epoch_count).history[-1]["elapsed_time"] / 1000
        return seconds, compute_ndcg(pairs, *mpifact.load(context.result_directory).factors)

    _, implicit_ndcg = evaluate_implicit(IMPLICIT_DEFAULT_EPOCH_COUNT)
    target_ndcg = 0.99 * implicit_ndcg
    return (
        find_time_to_ndcg("mpifact", evaluate_mpifact, target_ndcg),
        find_time_to_ndcg("implicit", evaluate_implicit, target_ndcg),
    )


def find_time_to_ndcg(program_name, evaluate, target_ndcg):
    """Return the shortest fit time in seconds to reach `target_ndcg`. `evaluate` maps epoch count to (time, NDCG)."""
    for epoch_count in range(1, IMPLICIT_DEFAULT_EPOCH_COUNT + 1):
        seconds, ndcg = evaluate(epoch_count)
        if ndcg >= target_ndcg:
            print(f"  {program_name}: NDCG {ndcg:.4f} after {epoch_count} epochs, {format_seconds(seconds)}")
            return seconds
    raise AssertionError(
        f"{program_name} has NDCG {ndcg:.4f} after {epoch_count} epochs, expected >= {target_ndcg:.4f}"
    )
