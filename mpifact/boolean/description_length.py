"""Minimum description length: the bits that encode a model, plus the bits that encode the data given the model."""

import math

import numpy as np

from mpifact.boolean.coverage import Cover


def compute_description_length(cover: Cover, known_cell_count: int) -> float:
    """Return the description length of `cover` in bits, for a tensor with `known_cell_count` known cells.

    Each factor column is encoded as a subset of its mode, the false positives as a subset of the covered cells, and
    the false negatives as a subset of the other cells. Components are unordered.
    """
    components = cover.components
    model_bits = -math.lgamma(len(components) + 1) / math.log(2)
    for length, columns in zip(cover.factors.shape, cover.factors.columns, strict=True):
        sizes = np.bitwise_count(columns[components]).sum(axis=1).tolist()
        model_bits += sum(compute_subset_bits(length, size) for size in sizes)
    true_positives, false_positives = (int(count) // cover.multiplicity for count in cover.covered_counts)
    false_negatives = cover.one_count // cover.multiplicity - true_positives
    covered_count = true_positives + false_positives
    uncovered_count = known_cell_count // cover.multiplicity - covered_count
    false_positive_bits = compute_subset_bits(covered_count, false_positives)
    false_negative_bits = compute_subset_bits(uncovered_count, false_negatives)
    return model_bits + false_positive_bits + false_negative_bits


def compute_subset_bits(set_size: int, subset_size: int) -> float:
    """Return the bits that encode `subset_size`, and then a subset of that size out of `set_size` elements.

    >>> round(compute_subset_bits(7, 2), 6) == round(math.log2(8 * 21), 6), round(compute_subset_bits(2**100, 1))
    (True, 200)
    """
    if set_size < 10**6 * max(subset_size, 1):
        log_falling_factorial = math.lgamma(set_size + 1) - math.lgamma(set_size - subset_size + 1)
    else:  # A difference of log-gamma values would suffer catastrophic cancellation.
        log_falling_factorial = subset_size * math.log(set_size - subset_size // 2)
    return math.log2(set_size + 1) + (log_falling_factorial - math.lgamma(subset_size + 1)) / math.log(2)
