"""Evidence, in bits, that a value is the sum or the mean of other values, its operands.

A match within rounding error scores log2(expected spread / observed error). So a sum of amounts that matches to the
cent is strong evidence, and 0 + 0 = 0 is none.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import Array
from mpifact.storage import arrow

_SUMMARY_WORDS = (
    "totals?|totale|totaal|sum|summe|somme|suma|all|overall|gesamt|insgesamt|итого|всего"
    "|averages?|avg|means?|moyenne|mittelwert|promedio"
)
_SUMMARY_LABEL = rf"(?i)(^|[^a-z])(sub|grand|row)?({_SUMMARY_WORDS})($|[^a-z])|合计|合計|总计|平均"
_MAX_DECIMALS = 6
_RESOLUTION_SAMPLE_SIZE = 200
_SINGLE_PRECISION = 1e-6  # The relative error of a sum that was computed in 32 bits.
_MISMATCH_BITS = 3  # The penalty, in bits, for a cell that does not match, such as a ratio in a row of totals.
# The minimum evidence for one cell, in bits. A weaker match, such as a rating of 3 with a mean of 3.2, is common by
# chance.
_MIN_CELL_BITS = 2
# The minimum operand count for an inexact match. A sum of this many operands far exceeds an ordinary value.
_MIN_OPERANDS_FOR_ESTIMATE = 5
_MAX_UNLISTED_FRACTION = 0.15  # The maximum fraction of a total that may come from rows that the table does not list.
_MIN_BITS_WITH_HINT = 6
_MIN_BITS_WITHOUT_HINT = 24


@dataclass(frozen=True)
class OperandSums:
    """For each candidate cell, sums over the cells that it may summarize."""

    count: Array
    total: Array
    squares: Array
    # The number of missing operands. It is 0 for a candidate with no hint, which must match exactly.
    missing_count: Array
    covers_mode: Array  # Whether the candidate has a hint, and the operands are all the other ids of its mode.


def has_summary_hint(labels: pa.Array) -> Array:
    """Return whether each label has a word such as "total" or "mean".

    >>> has_summary_hint(arrow.from_strings(["Subtotal:", "All stores", "Summer"])).tolist()
    [True, True, False]
    """
    if labels.type != arrow.TEXT:
        return np.zeros(len(labels), bool)
    return arrow.to_numpy(pc.match_substring_regex(labels, _SUMMARY_LABEL))


def find_resolution(values: Array) -> Array:
    """Return the unit of each value's last decimal: at most 1, and 0 if the value is not rounded.

    >>> find_resolution(np.array([20.0, 0.25, 1 / 3])).tolist()
    [1.0, 0.01, 0.0]
    """
    resolution = np.zeros(values.shape)
    for decimals in range(_MAX_DECIMALS, -1, -1):
        is_rounded = np.abs(values.round(decimals) - values) <= 1e-12 * np.abs(values)
        resolution[is_rounded] = 10.0**-decimals
    return resolution


def find_common_resolution(values: Array) -> float:
    """Return the resolution that `values` were rounded to. A few, such as means, may have more decimals."""
    resolutions = np.sort(find_resolution(values[:_RESOLUTION_SAMPLE_SIZE]))
    return float(resolutions[len(resolutions) // 3]) if len(resolutions) else 0.0


@np.errstate(all="ignore")
def compute_evidence(values: Array, operands: OperandSums, operand_resolution: float) -> Array:
    """Return the evidence, in bits, that each of `values` is the sum or the mean of its `operands`: -inf for a
    mismatch, and 0 if inconclusive. A summary may have been computed before some of its operands were removed."""
    mean = operands.total / operands.count
    deviation = np.sqrt((operands.squares / operands.count - mean**2).clip(min=0))
    magnitude = np.sqrt(operands.count * operands.squares.clip(min=0))
    noise = _SINGLE_PRECISION * (np.abs(values) + magnitude)
    resolution = find_resolution(values)
    # Small integers are counts or ratings, and were not rounded.
    rounding_error = np.minimum(
        operand_resolution * np.minimum(operands.count / 2, 1.2 * np.sqrt(operands.count)), magnitude / 100
    )
    min_error = np.maximum(np.minimum(resolution, operand_resolution) / 2, noise)
    sum_spread = np.maximum(deviation, np.abs(operands.total) / 2)

    def score_match(expected: Array, tolerance: Array, spread: Array, error_floor: Array) -> Array:
        error = np.abs(values - expected)
        bits = np.log2(np.fmax(spread / np.maximum(error, error_floor), 1))
        return np.where(error <= resolution / 2 + noise + tolerance, bits * (bits >= _MIN_CELL_BITS), -np.inf)

    has_enough_operands = operands.count >= np.maximum(_MIN_OPERANDS_FOR_ESTIMATE, 2 * operands.missing_count)
    full_count = operands.count + operands.missing_count * has_enough_operands
    missing_error = 3 * deviation * np.sqrt(full_count - operands.count)
    unlisted_error = _MAX_UNLISTED_FRACTION * np.abs(operands.total) * (operands.covers_mode & has_enough_operands)
    matches = [
        score_match(operands.total, rounding_error, sum_spread, min_error),
        score_match(mean, rounding_error / operands.count, deviation, min_error),
        score_match(
            mean * full_count, rounding_error + missing_error + unlisted_error, sum_spread, min_error + missing_error
        ),
        # Many non-summary values are within this tolerance of `mean`, so this match scores no evidence.
        score_match(mean, (rounding_error + missing_error) / full_count, 0 * deviation, min_error),
    ]
    return np.where(np.isnan(values) | (operands.count == 0), 0, np.max(matches, axis=0))


def compute_match_evidence(value: float, expected: float, spread: float) -> float:
    """Return the evidence, in bits, that `value` equals `expected`, on the same scale as `compute_evidence`."""
    if np.isnan(value):
        return 0.0
    tolerance = max(float(find_resolution(np.array([value]))[0]) / 2, _SINGLE_PRECISION * abs(value), 1e-300)
    if abs(value - expected) > tolerance * (1 + _SINGLE_PRECISION):
        return -np.inf
    bits = float(np.log2(max(spread, tolerance)) - np.log2(tolerance))
    return bits if bits >= _MIN_CELL_BITS else 0.0


def is_evidence_sufficient(bits: Array, match_count: Array, mismatch_count: Array, has_hint: Array) -> Array:
    """Return whether each candidate is a summary, given the total `bits` of its matching cells. The threshold for
    candidates in the mask `has_hint` rises with their count, since any of them may match by chance."""
    net_bits = bits - _MISMATCH_BITS * mismatch_count
    min_bits = _MIN_BITS_WITH_HINT + np.log2(max(int(np.count_nonzero(has_hint)), 1))
    passes_with_hint = (net_bits >= min_bits) & (match_count >= 2 * mismatch_count)
    passes_without_hint = (net_bits >= _MIN_BITS_WITHOUT_HINT) & (match_count > 1 + 10 * mismatch_count)
    return np.where(has_hint, passes_with_hint, passes_without_hint)
