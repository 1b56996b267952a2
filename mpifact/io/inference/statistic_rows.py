"""Find the rows of a matrix that hold a statistic of the other rows, such as their median or standard deviation.

The label says which statistic to check, and the row is a summary only if its values match.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.io.inference.summary_evidence import compute_match_evidence, is_evidence_sufficient
from mpifact.storage import arrow

NO_STATISTIC = -1
_MIN_OPERANDS = 3
# The maximum number of rows that are labelled as a statistic. With more rows, the labels are ordinary data.
_MAX_LABELLED_ROWS = 100

# A map from each label pattern to the functions that may have computed a row with a matching label.
_STATISTICS: dict[str, list[Callable[[Array], float]]] = {
    "median|m[eé]diane?a?|50%": [np.median],
    "min|minimum|lowest": [np.min],
    "max|maximum|highest": [np.max],
    "count|n|anzahl": [len, np.count_nonzero],
    r"sd|std|st(d|andard)?\W*dev(iation)?": [np.std, partial(np.std, ddof=1)],
    "var|variance": [np.var, partial(np.var, ddof=1)],
    "range": [np.ptp],
    "25%": [partial(np.quantile, q=0.25)],
    "75%": [partial(np.quantile, q=0.75)],
}
_FUNCTIONS = list(_STATISTICS.values())


def identify_statistics(labels: pa.Array) -> Array:
    """Return the index of the statistic that each label names, or NO_STATISTIC.

    >>> identify_statistics(arrow.from_strings(["Median sales", "Mad Max", "Max.", "Maxim"])).tolist()
    [0, -1, 2, -1]
    """
    statistics = np.full(len(labels), NO_STATISTIC, np.int8)
    if labels.type != arrow.TEXT:
        return statistics
    is_statistic = _match_labels(labels, "|".join(_STATISTICS))
    if not is_statistic.any():
        return statistics
    statistic_labels = arrow.filter_by_mask(labels, is_statistic)
    for index, pattern in enumerate(_STATISTICS):
        statistics[np.flatnonzero(is_statistic)[_match_labels(statistic_labels, pattern)]] = index
    return statistics


def _match_labels(labels: pa.Array, pattern: str) -> Array:
    """Return whether each label matches `pattern`, with at most one additional word."""
    return arrow.to_numpy(pc.match_substring_regex(labels, rf"(?i)^\W*({pattern})(\W+\pL*)?\W*$"))


def find_statistic_rows(values: Array, statistics: Array, has_summary_hint: Array) -> Array:
    """Return whether each row of `values` holds the statistic of its label, over the rows with an ordinary label.

    >>> values = np.array([[1.5, 20.25], [2.25, 44.5], [4.0, 31.75], [4.0, 44.5]])
    >>> find_statistic_rows(values, np.array([-1, -1, -1, 2]), np.zeros(4, bool)).tolist()
    [False, False, False, True]
    """
    is_summary = np.zeros(len(values), bool)
    labelled_rows = np.flatnonzero(statistics != NO_STATISTIC)
    if not 0 < len(labelled_rows) <= _MAX_LABELLED_ROWS:
        return is_summary
    operands = values[(statistics == NO_STATISTIC) & ~has_summary_hint]
    operand_columns = [column[~np.isnan(column)] for column in operands.T]
    column_indices = [index for index, column in enumerate(operand_columns) if len(column) >= _MIN_OPERANDS]
    if not column_indices:
        return is_summary
    for row in labelled_rows:
        for function in _FUNCTIONS[statistics[row]]:
            bits = np.array(
                [_score_cell(values[row, index], operand_columns[index], function) for index in column_indices]
            )
            totals = np.sum([bits.clip(min=0), bits > 0, bits < 0], axis=1)
            is_summary[row] |= is_evidence_sufficient(totals[0], totals[1], totals[2], has_hint=np.array(True))
    return is_summary


def _score_cell(value: float, operands: Array, function: Callable[[Array], float]) -> float:
    """Return the evidence, in bits, that `value` is `function(operands)`."""
    expected = float(function(operands))
    spread = max(float(operands.std()), abs(expected - float(operands.mean())))
    return compute_match_evidence(value, expected, spread)
