"""Boolean factorization of real data: reconstruction errors, ranks of exact covers, and the AUC of anomaly scores."""

import numpy as np
import pandas as pd

import mpifact
from tests.benchmarks.commands import run_fit
from tests.benchmarks.context import format_seconds
from tests.reports.test_anomalies import compute_auc, create_planted_log

INJECTED_TRIPLE_COUNT = 100
ANOMALOUS_WEEK = "2024-W18"  # The week that `create_planted_log` makes anomalous by default.


def run_benchmark(context):
    context.require_data_directory()
    graph_paths = context.list_data_files("*.tsv*")

    context.start_table("Case", "Metric", "By seed", "Max time")
    for matrix_path in context.list_data_files("**/*.txt"):
        for rank in (2, 5, 10):
            report_fits(context, f"{matrix_path.stem}, rank {rank}", "error", matrix_path, f"--rank={rank}")
    for pairs_path in context.list_data_files("**/*.pairs.gz"):
        report_fits(context, f"{get_dataset_name(pairs_path)}, exact", "rank", pairs_path, "--exact", "--rank=auto")
    for graph_path in graph_paths:
        for rank in (10, 30):
            name = f"{get_dataset_name(graph_path)}, graph, rank {rank}"
            report_fits(context, name, "error", graph_path, f"--rank={rank}")

    context.start_table("Anomalies", "AUC", "AUC from id counts")
    for graph_path in graph_paths:
        if context.is_selected(f"{graph_path.name}, anomalies"):
            report_injected_triples(context, graph_path)
    if context.is_selected("planted log, anomalies"):
        report_anomalous_week(context)


def get_dataset_name(path):
    """Return the file name of `path` without any of its suffixes."""
    return path.name.split(".")[0]


def report_fits(context, name, metric, *arguments):
    """Run `dbtf` with `arguments` for each seed, and add the row `name` with the summary's values of `metric`."""
    if not context.is_selected(name):
        return
    results = [run_fit(context, "dbtf", *arguments, seed) for seed in context.seed_options]
    values = ", ".join(f"{result.summary[metric]:,}" for result in results)
    context.add_row(name, metric, values, format_seconds(max(result.seconds for result in results)))


def compute_rarity_scores(events, modes):
    """Return a baseline anomaly score for each of `events`: the negated sum of the log counts of its ids in `modes`."""
    return -sum(np.log(events.groupby(mode)[mode].transform("size")) for mode in modes).to_numpy()


def report_auc(context, name, anomalies, baseline_scores, is_anomalous):
    """Add the row `name`, with the AUC of the "score" column of `anomalies` and the AUC of `baseline_scores`."""
    model_auc = compute_auc(anomalies["score"].to_numpy(), is_anomalous)
    baseline_auc = compute_auc(baseline_scores, is_anomalous)
    context.add_row(name, f"{model_auc:.3f}", f"{baseline_auc:.3f}")


def report_injected_triples(context, graph_path):
    """Add random triples to the graph at `graph_path`, and report how well the anomaly scores detect them.

    The ids are drawn uniformly, and then in proportion to their counts, which the rarity baseline cannot detect.
    """
    modes = ["head", "relation", "tail"]
    triples = pd.read_csv(graph_path, sep="\t", names=modes, quoting=3)
    rng = np.random.default_rng(0)
    id_populations = {
        "uniform": {mode: triples[mode].unique() for mode in modes},
        "count-weighted": triples,
    }
    for distribution, population in id_populations.items():
        injected_triples = pd.DataFrame({mode: rng.choice(population[mode], INJECTED_TRIPLE_COUNT) for mode in modes})
        anomalies = mpifact.explain(mpifact.dbtf(pd.concat([triples, injected_triples])), list="anomalies")
        matches = anomalies.merge(triples.drop_duplicates(), how="left", indicator=True)
        is_injected = matches["_merge"].eq("left_only").to_numpy()
        name = f"{get_dataset_name(graph_path)}, {distribution} ids"
        report_auc(context, name, anomalies, compute_rarity_scores(anomalies, modes), is_injected)


def report_anomalous_week(context):
    """Report how well the anomaly scores detect `ANOMALOUS_WEEK` in a planted log, by event and by week."""
    model = mpifact.dbtf(create_planted_log(), modes="host,port,when:week")
    events = mpifact.explain(model, list="anomalies")
    weeks = mpifact.explain(model, list="anomalies", by="when")
    count_deviations = (weeks["ones"] - weeks["ones"].median()).abs().to_numpy()
    for name, anomalies, baseline_scores in (
        ("Anomalous week, by event", events, compute_rarity_scores(events, model.names)),
        ("Anomalous week, by week", weeks, count_deviations),
    ):
        report_auc(context, name, anomalies, baseline_scores, anomalies["when"].eq(ANOMALOUS_WEEK).to_numpy())
