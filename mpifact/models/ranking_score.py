"""The result types of a ranking evaluation. `metrics.py` defines and computes the metrics."""

from dataclasses import dataclass

from mpifact.common import Array


@dataclass(frozen=True)
class RankingMetrics:
    recall: float
    ndcg: float
    mrr: float
    hits: float

    @classmethod
    def from_sums(cls, sums: Array) -> RankingMetrics:
        """Return the mean metrics for `sums`, a result of `metrics.compute_metric_sums`."""
        return cls(*(sums[2:] / sums[[0, 0, 1, 1]]).tolist())


@dataclass(frozen=True)
class RankingScore(RankingMetrics):
    """The metrics of lists of `count` items over `entries` test entries. An item unseen in training is a miss."""

    entries: int
    count: int
    popularity: RankingMetrics
