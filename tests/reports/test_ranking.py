"""Ranked lists and ranking metrics, compared with sorting the dense estimates."""

import numpy as np
import pandas as pd
import pytest

import mpifact
from mpifact.errors import InputError
from tests.helpers import ROOT, run_cli

EVENTS = pd.read_csv(ROOT / "data/visits.csv")
FAST_FIT_OPTIONS = {"rank": 4, "lambda_": 0.1, "absent_weight": 0.2, "iterations": 3}


def compute_reference_metrics(scores, seen, targets, count):
    """Return recall, NDCG, MRR and hits. The last axis is the item mode, and each tied item adds 0.5 to the rank."""
    recalls = []
    gains = []
    ranks = []
    for context in zip(*np.nonzero(targets.any(axis=-1)), strict=True):
        other_scores = scores[context][~seen[context] & ~targets[context]]
        target_ranks = sorted(
            1 + np.sum(other_scores > score) + np.sum(other_scores == score) / 2
            for score in scores[context][targets[context]]
        )
        positions = [rank + index for index, rank in enumerate(target_ranks) if rank + index <= count]
        ideal_gain = sum(1 / np.log2(index + 2) for index in range(min(count, len(target_ranks))))
        recalls.append(len(positions) / len(target_ranks))
        gains.append(sum(1 / np.log2(1 + position) for position in positions) / ideal_gain)
        ranks += target_ranks
    return [np.mean(recalls), np.mean(gains), np.mean(1 / np.array(ranks)), np.mean(np.array(ranks) <= count)]


@pytest.mark.parametrize("shape", [(12, 9), (11, 3, 9), (9, 11, 4)])
@pytest.mark.parametrize("seed", [*(pytest.param(seed, marks=pytest.mark.mpi) for seed in range(3)), 3, 4, 5])
def test_metrics_match_reference_implementation(comm, shape, seed):
    rng = np.random.default_rng(seed)
    mode = seed % len(shape)
    count = 1 + seed
    seen = rng.random(shape) < 0.4
    targets = rng.random(shape) < 0.2
    model = mpifact.sals(seen, implicit=True, **FAST_FIT_OPTIONS)
    score = model.score(targets, mode=mode + 1, count=count, comm=comm.mpi_comm)
    longest_mode = max((other for other in range(len(shape)) if other != mode), key=shape.__getitem__)
    popularity_scores = np.broadcast_to(seen.sum(axis=longest_mode, keepdims=True), shape)
    for actual, scores in ((score, model.to_dense()), (score.popularity, popularity_scores)):
        arrays = (np.moveaxis(array, mode, -1) for array in (scores, seen, targets & ~seen))
        assert [actual.recall, actual.ndcg, actual.mrr, actual.hits] == pytest.approx(
            compute_reference_metrics(*arrays, count)
        )


def test_both_families_are_ranked_and_unseen_item_counts_as_miss():
    ones = [(user, item) for user in "abc" for item in "xyz" if (user, item) != ("a", "z")] + [("d", "w")]
    boolean_score = mpifact.dbtf(ones, rank=1).score([("a", "z"), ("a", "unknown")], mode=2, count=1)
    assert (boolean_score.recall, boolean_score.mrr, boolean_score.entries) == (0.5, 0.5, 2)
    ratings_model = mpifact.sals([("a", "x", 1), ("b", "x", 1), ("b", "y", 2), ("b", "z", 3)], rank=1)
    assert [ratings_model.score(test, mode=2).mrr for test in ([("a", "y", 9)], [("a", "z")])] == [0.5, 1]


@pytest.fixture(scope="module")
def weekly_model():
    return mpifact.sals(EVENTS, modes="plane,airport,date:week", **FAST_FIT_OPTIONS)


def test_top_excludes_items_seen_in_any_period(weekly_model):
    actual = weekly_model.top("airport", 3)
    assert actual.merge(EVENTS, on=["plane", "airport"]).empty
    assert actual.groupby(["plane", "date"]).size().eq(3).all()
    assert (
        weekly_model.top("airport", 99, context=EVENTS.loc[0, ["plane", "date"]])
        .merge(EVENTS, on=["plane", "airport"])
        .empty
    )


@pytest.mark.parametrize("week", [None, 1])
def test_top_by_user_averages_or_fixes_remaining_modes(weekly_model, week):
    planes, airports, weeks = weekly_model.labels
    scores = weekly_model.to_dense().mean(axis=2) if week is None else weekly_model.to_dense()[:, :, week]
    scores[pd.crosstab(EVENTS["plane"], EVENTS["airport"]).loc[planes, airports] > 0] = -np.inf
    actual = weekly_model.top("airport", 1, by="plane", context=week and "2013-01-09")
    assert list(actual) == (["plane", "airport", "date", "score"] if week else ["plane", "airport", "score"])
    assert list(actual["plane"]) == list(planes)
    np.testing.assert_allclose(actual["score"], scores.max(axis=1))
    assert len(weeks) == 3


def test_top_preserves_order_of_contexts_file(weekly_model, tmp_path):
    planes = [weekly_model.labels[0][9], "unseen plane", weekly_model.labels[0][2]]
    expected = pd.concat([weekly_model.top("airport", 2, by="plane", context=plane) for plane in planes[::2]])
    weekly_model.save(tmp_path / "model")
    for header in ("", "Plane\n"):
        (tmp_path / "planes.csv").write_text(header + "\n".join(planes))
        process = run_cli(
            "top", tmp_path / "model", "--mode=airport", "--by=plane", "-n", 2, f"--contexts={tmp_path}/planes.csv"
        )
        lines = [line.split(",")[:2] for line in process.stdout.splitlines()]
        assert lines[:2] + lines[4:] == expected[["plane", "airport"]].to_numpy().tolist()
        assert [line[0] for line in lines[2:4]] == ["unseen plane"] * 2
    assert len(weekly_model.top("airport", 2, by="plane", contexts=planes)) == 6
    assert len(weekly_model.top("airport", 2, contexts=EVENTS[["date", "plane"]][:5])) == 10


@pytest.mark.accuracy
def test_rare_item_ranks_last():
    rng = np.random.default_rng(0)
    rows = [
        (user, item, rng.normal(3 + item / 20, 0.2)) for user in range(200) for item in range(10) if rng.random() < 0.6
    ]
    model = mpifact.sals([*rows, (0, 99, 5.0), (1, 99, 5.0)], rank=1)
    actual = model.top(2, 99, context=5)
    assert actual["mode 2"].iloc[-1] == 99
    assert actual["score"].iloc[-1] == pytest.approx(model.predict([(5, 99)])[0]) == actual["score"].max()


def test_similar_matches_cosine_similarity_of_dense_slices(weekly_model):
    slices = np.moveaxis(weekly_model.to_dense(), 1, 0).reshape(weekly_model.shape[1], -1)
    cosines = slices @ slices[4] / np.linalg.norm(slices, axis=1) / np.linalg.norm(slices[4])
    actual = weekly_model.similar("airport", weekly_model.labels[1][4], 3)
    assert list(actual["airport"]) == list(weekly_model.labels[1][np.argsort(-cosines)[1:4]])
    np.testing.assert_allclose(actual["score"], np.sort(cosines)[-2:-5:-1])


def test_labels_replace_ids_in_top_explain_and_report(weekly_model, tmp_path):
    file = ROOT / "data/airports.csv"
    names = pd.read_csv(file, index_col=0)["destination"]
    unlabelled = weekly_model.top("airport", 2, by="plane")
    for labels in (f"airport:{file}", {"airport": names}, {2: names.reset_index()}):
        assert list(weekly_model.top("airport", 2, by="plane", labels=labels)["airport"]) == list(
            names[unlabelled["airport"]]
        )
    partly_labelled = weekly_model.top(
        "airport", 2, by="plane", labels={"airport": {unlabelled["airport"][0]: "named"}}
    )
    assert list(partly_labelled["airport"][:2]) == ["named", unlabelled["airport"][1]]
    assert "Hartsfield" in str(mpifact.explain(weekly_model, labels={"airport": file}, limit=99))
    mpifact.report(weekly_model, tmp_path / "page.html", labels={"airport": dict.fromkeys(names.index, "<b>")})
    html = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;" in html
    assert "<h1>plane × airport × date</h1>" in html  # noqa: RUF001
    with pytest.raises(InputError, match="none of that mode's ids"):
        weekly_model.top("airport", labels={"plane": file})
