"""Anomaly scores, explanations and test scores of a Boolean model."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

import mpifact
from tests.helpers import compute_cp_tensor, create_planted_blocks, run_cli


def compute_auc(scores, is_anomalous):
    return (
        mannwhitneyu(scores[is_anomalous], scores[~is_anomalous]).statistic / is_anomalous.sum() / (~is_anomalous).sum()
    )


def create_planted_log(seed=0, anomalous_weeks=(17,)):
    """Return an event log in which groups of hosts use groups of ports for ranges of weeks.

    Each of `anomalous_weeks` has the median event count, but its events pair the active hosts and ports at random.
    """
    rng = np.random.default_rng(seed)
    shape = (120, 40, 52)
    starts = rng.integers(0, 35, 8)
    weeks = (np.arange(52)[:, None] >= starts) & (np.arange(52)[:, None] < starts + 18)
    is_covered = compute_cp_tensor([rng.random((120, 8)) < 0.12, rng.random((40, 8)) < 0.15, weeks]) > 0
    log = is_covered & (rng.random(shape) < 0.85)
    log |= rng.random(shape) < 0.002
    for week in anomalous_weeks:
        hosts, ports, _ = np.nonzero(log)
        count = int(np.median(log.sum(axis=(0, 1))))
        log[:, :, week] = False
        log[rng.choice(hosts, count), rng.choice(ports, count), week] = True
    hosts, ports, weeks = np.nonzero(log)
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * weeks, "D")).astype(str)
    return pd.DataFrame({"host": hosts, "port": ports, "when": dates})


@pytest.fixture(scope="module")
def model():
    return mpifact.dbtf(create_planted_log(), modes="host,port,when:week", rank=8)


def test_anomalous_week_ranks_first_despite_normal_event_count(model):
    weeks = mpifact.explain(model, list="anomalies", by="when")
    events = mpifact.explain(model, list="anomalies")
    assert weeks["when"][0] == "2024-W18" and weeks["score"][0] > 2 * weeks["score"][1]
    assert weeks["ones"].sum() == len(events) == model.summary["entries"]
    assert events["score"].is_monotonic_decreasing
    is_anomalous = (events["when"] == "2024-W18").to_numpy()
    frequency_scores = -sum(np.log(events.groupby(mode)[mode].transform("size")) for mode in model.names).to_numpy()
    assert compute_auc(events["score"].to_numpy(), is_anomalous) > max(
        0.8, compute_auc(frequency_scores, is_anomalous) + 0.2
    )


@pytest.mark.parametrize(("unit", "rank"), [("day", "auto"), ("day", 8), ("weekday", 8)])
def test_burst_and_isolated_event_are_anomalous_even_when_covered(unit, rank):
    days = pd.date_range("2024-01-01", periods=28).astype(str)
    pairs = [(f"h{host}", f"s{service}") for host in range(12) for service in range(9) if host % 2 == service % 2]
    normal_events = [(*pair, day) for pair in pairs for day in days]
    burst = [(f"h{host}", f"s{service}", days[9]) for host in (0, 2) for service in (1, 3, 5)]
    anomalous_events = [*burst, ("h1", "telnet", days[20])]
    log = pd.DataFrame(normal_events + anomalous_events, columns=["host", "service", "when"])
    model = mpifact.dbtf(log, modes=f"host,service,when:{unit}", rank=rank)
    assert model.summary["error"] <= (rank == "auto")
    anomalies = mpifact.explain(model, list="anomalies")
    assert set(zip(anomalies["host"][:7], anomalies["service"][:7], strict=True)) == {
        cell[:2] for cell in anomalous_events
    }
    assert anomalies["score"][6] > anomalies["score"][7] + 1


def test_new_events_are_scored_against_training_data(model, tmp_path):
    normal_event = mpifact.explain(model, list="anomalies").iloc[-1]
    date = pd.Timestamp.fromisocalendar(2024, int(normal_event["when"][-2:]), 3).date()
    rows = ["host,port,when", f"{normal_event['host']},{normal_event['port']},{date}", f"999,999,{date}"]
    (tmp_path / "new.csv").write_text("\n".join(rows) + "\n")
    model.save(tmp_path / "model")
    lines = run_cli(
        "explain", tmp_path / "model", "--list=anomalies", f"--tensor={tmp_path}/new.csv"
    ).stdout.splitlines()
    assert lines[0].startswith("999,999,") and float(lines[0].split(",")[-1]) > 10
    assert float(lines[1].split(",")[-1]) == pytest.approx(normal_event["score"], abs=0.1)


def test_consecutive_times_display_as_range_and_report_has_timeline(model, tmp_path):
    for component, column in zip(mpifact.explain(model).components, model.factors[2].T, strict=True):
        weeks = model.labels[2][column > 0]
        if np.ptp(np.flatnonzero(column)) + 1 == len(weeks):
            assert component.modes[2] == ("when", [f"{weeks[0]} to {weeks[-1]}"], 0)
    assert " to 2024-W" in str(mpifact.explain(model))
    mpifact.report(model, tmp_path / "page.html")
    assert "<h2>Timeline</h2>" in (tmp_path / "page.html").read_text()


@pytest.mark.mpi
def test_score_does_not_count_training_ones_as_false_positives(comm):
    tensor = create_planted_blocks((15, 16, 17), 3, 0.4, 0.1, seed=0)[0]
    is_held_out = np.random.default_rng(0).random(tensor.shape) < 0.2
    model = mpifact.dbtf(tensor & ~is_held_out, rank=3)
    covered = model.to_dense() > 0
    score = model.score(tensor & is_held_out, comm=comm.mpi_comm)
    true_positives = np.sum(covered & tensor & is_held_out)
    false_positives = np.sum(covered & ~tensor)
    assert (score.error, score.precision) == (
        false_positives + np.sum(tensor & is_held_out) - true_positives,
        true_positives / (true_positives + false_positives),
    )


def test_top_logs_hint_for_empty_list(caplog):
    assert mpifact.dbtf([("a", "x"), ("b", "y")], rank=2).top(2, context="a").empty
    assert "this context has no candidates" in caplog.text and "implicit" in caplog.text


def test_tucker_model_is_explained_and_exported_as_groups_and_core(tmp_path):
    store = mpifact.generate("tucker", tmp_path / "t.h5", shape=(20, 21, 22), core=(2, 3, 2), factor_density=0.4)
    model = mpifact.dbtf(store.path, core=(2, 3, 2))
    explanation = mpifact.explain(model, limit=99)
    cells = np.argwhere(model.core) + 1
    first_group = explanation.components[0]
    column = model.tucker_factors[0][:, int(first_group.title.removeprefix("mode 1 group ")) - 1]
    assert first_group.modes[0][1] == list(map(str, np.flatnonzero(column)))
    assert sorted(row[:3] for row in explanation.listings[0].rows) == [
        [f"group {index}" for index in cell] for cell in cells
    ]
    mpifact.export(model, tmp_path / "m.npz")
    mpifact.export(model, tmp_path / "m.csv")
    np.testing.assert_array_equal(np.load(tmp_path / "m.npz")["core"], model.core)
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "m.core.csv"), cells)
    assert pd.read_csv(tmp_path / "m.groups.csv")["group 1"].sum() == sum(
        factor[:, 0].sum() for factor in model.tucker_factors
    )
