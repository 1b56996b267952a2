"""The stage that begins a search on values, by holding out the validation entries."""

from collections.abc import Iterable

import numpy as np

from mpifact.completion.context import FitContext
from mpifact.completion.penalty import Penalty
from mpifact.completion.selection.candidates import Candidate, ValueSelection, count_validation_entries
from mpifact.completion.selection.split import ValidationSplit, plan_split
from mpifact.completion.settings import MIN_ENTRIES_FOR_VALIDATION
from mpifact.completion.stage import Stage
from mpifact.runtime.solver import Step

_DISTINCT_SAMPLE_SIZE = 10**4


class HoldOut(Stage):
    """Loads the training and validation entries. If there are too few of either, the search stages are skipped."""

    def is_needed(self, context: FitContext) -> bool:
        """Return whether the entries suffice for validation. Exact repeats are held out together and count once."""
        if context.dataset.store.entries < MIN_ENTRIES_FOR_VALIDATION:
            return False
        sample = context.dataset.sample
        entries = sample.select(np.arange(0, len(sample), len(sample) // _DISTINCT_SAMPLE_SIZE + 1))
        distinct_entries = set(zip(*entries.coordinates, entries.values_or_ones, strict=True))
        return len(distinct_entries) >= MIN_ENTRIES_FOR_VALIDATION

    def run_steps(self, context: FitContext, stage_state: None) -> Iterable[Step]:
        dataset = context.dataset
        evaluation_data = context.evaluation_data
        if evaluation_data.validation:
            split = ValidationSplit(0.0)
        else:
            split = plan_split(dataset.store, dataset.sample, evaluation_data.query, dataset.seed, context.comm)
        context.load_entries(split)
        if context.state.entry_counts[0] and count_validation_entries(context):
            unscored = Candidate(Penalty.from_settings(context.settings))
            context.run.selection = ValueSelection(best=unscored, baseline=unscored)
        return ()
