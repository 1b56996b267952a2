"""Properties of the partition plan."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mpifact.storage.partitioning import plan_partitions

ENTRY_COUNTS = st.one_of(st.integers(0, 5), st.integers(0, 1000))


@settings(max_examples=300)
@given(
    st.lists(st.tuples(ENTRY_COUNTS, ENTRY_COUNTS), min_size=1, max_size=30), st.integers(1, 9), st.sampled_from([0, 3])
)
def test_partitions_are_balanced_and_only_split_rows_cross_processes(rows, process_count, row_cost):
    offsets = [np.r_[0, np.cumsum(column)] for column in zip(*rows, strict=True)]
    plan = plan_partitions(offsets, process_count, row_cost)
    expected_ends = [len(rows), *(starts[-1] for starts in offsets)]
    for bounds, end in zip([plan.row_bounds, *plan.entry_bounds], expected_ends, strict=True):
        assert (bounds[0], bounds[-1]) == (0, end)
        assert (np.diff(bounds) >= 0).all()
    work = np.diff(plan.entry_bounds).sum(axis=0) + row_cost * np.diff(plan.row_bounds)
    assert work.max() <= 1.01 * work.mean() + 2 * row_cost + 1

    for starts, bounds in zip(offsets, plan.entry_bounds, strict=True):
        entry_rows = np.repeat(np.arange(len(rows)), np.diff(starts))
        entry_processes = np.repeat(np.arange(process_count), np.diff(bounds))
        row_owners = np.searchsorted(plan.row_bounds, entry_rows, "right") - 1
        assert set(entry_rows[entry_processes != row_owners]) <= set(plan.split_rows)
    assert set(plan.split_rows + 1) <= set(plan.row_bounds)
