"""Infer whether a store that was read with a value column is an event log."""

import math

import numpy as np

from mpifact.errors import raise_if_ambiguous
from mpifact.io.formats.store_reader import get_origin
from mpifact.io.inference import name_matching
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Store

_MAX_RATING_LEVELS = 20  # The maximum number of distinct ratings. A column with more distinct integers may hold ids.
_MIN_REPEAT_FRACTION = 0.1  # The fraction of duplicate entries above which the value column may be a mode.
_MAX_EVENT_DENSITY = 0.5
_MIN_FRACTION_OF_ONES = 0.4  # The fraction of values equal to 1 above which the values may be event counts.


def find_event_evidence(store: Store, comm: Communicator) -> str | None:
    """Return a description of the evidence that `store` is an event log, or None if there is no such evidence."""
    if store.has_event_counts or not store.has_values:
        return "the data lists events"
    with comm.propagate_errors():
        has_other_values = any((values != 1).any() for values in store.iterate_local_values(comm))
    return None if comm.allreduce_scalar(has_other_values) else "every value is 1"


def check_values_are_not_ids(store: Store, seed: int, comm: Communicator) -> None:
    """Raise AmbiguousInputError if the values of `store` may be ids: they form a large, dense range of integers, and
    more than `_MIN_REPEAT_FRACTION` of the entries are duplicates."""
    origin = get_origin(store)
    if origin.value_column is None or name_matching.is_quantity_name(origin.value or ""):
        return
    if store.metadata["repeats"] <= _MIN_REPEAT_FRACTION * store.entries:
        return
    values = np.unique(store.sample_entries(seed, comm).values_or_ones)
    is_dense_range = not (values % 1).any() and values[0] >= 0 and values[-1] - values[0] < 2 * len(values)
    raise_if_ambiguous(
        is_dense_range and len(values) > max(_MAX_RATING_LEVELS, max(store.shape) / 5),
        f"the last column ({origin.value or origin.value_column + 1}) may be ids or values; pass --implicit "
        "if each row is an event, or name the column with --value",
    )


def check_values_are_not_counts(store: Store, seed: int, comm: Communicator) -> None:
    """Raise AmbiguousInputError if `store` is a sparse long table whose values may be counts: nonzero integers that
    have a count name or are often 1. An omitted cell may then have a count of 0 instead of a missing value."""
    origin = get_origin(store)
    is_sparse = store.entries - store.metadata["repeats"] < _MAX_EVENT_DENSITY * math.prod(store.shape)
    if not (origin.form == "long" and origin.value and is_sparse):
        return
    values = store.sample_entries(seed, comm).values_or_ones
    if values.all() and not (values % 1).any():
        is_mostly_ones = np.mean(values == 1) > _MIN_FRACTION_OF_ONES and values.min() > 0
        raise_if_ambiguous(
            name_matching.is_count_name(origin.value) or is_mostly_ones,
            f"column {origin.value} may hold event counts, since it has no 0 and most cells are absent; "
            "pass --implicit if absent cells have a count of 0, or --no-implicit to estimate their values",
        )
