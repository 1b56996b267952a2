"""The explanation and the report of a Boolean model."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mpifact.boolean import anomalies
from mpifact.boolean.model import FittedBooleanModel
from mpifact.common import Array, format_count, log
from mpifact.errors import require
from mpifact.io.inference.name_matching import normalize_name, resolve_mode
from mpifact.io.options import ReadOptions
from mpifact.models.contexts import find_time_modes
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.reports import boolean_lists
from mpifact.reports.cells import to_text_rows
from mpifact.reports.explanation import CellList, Component, Explanation, Listing, ModeMembers, Report
from mpifact.storage.ids import UNSEEN

_ERROR_LISTS = {"uncovered": boolean_lists.iterate_uncovered_ones, "false": boolean_lists.iterate_covered_zeros}
_TIME_MODE_NAMES = ("time", "hour", "day", "date", "week", "weekday", "month", "quarter", "year")
_MIN_RANGE_LENGTH = 3  # The minimum number of consecutive time ids that are displayed as a range, "first to last".


class BooleanReport(Report[FittedBooleanModel]):
    entry_noun = "ones"

    @property
    def components_heading(self) -> str:  # type: ignore[override]
        return "Groups" if self._tucker_factors else "Blocks"

    @cached_property
    def _tucker_factors(self) -> list[Array]:
        """The factors of a Tucker model, whose columns are displayed as groups; an empty list for CP."""
        return self.model.get_mode_arrays("tucker")

    @cached_property
    def _time_modes(self) -> list[int]:
        """The modes whose ids are in chronological order."""
        model = self.model
        modes_with_time_names = [
            mode
            for mode, name in enumerate(model.names)
            if normalize_name(name) in _TIME_MODE_NAMES and str(model.ids[mode][0])[:1].isdecimal()
        ]
        date_modes = find_time_modes(model.reference_schema.origin, model.reference_schema.ids)
        return sorted({*date_modes, *modes_with_time_names})

    def create_cell_list(self, name: str, by: str | int | None, training: TensorView) -> CellList:
        model = self.model
        require(by is None or name == "anomalies", f"--by requires --list=anomalies, got {name!r}")
        if name in _ERROR_LISTS:
            batches = _ERROR_LISTS[name](model, training)
            return model.column_names, ((cells, np.empty((len(cells[0]), 0))) for cells in batches)
        if name != "anomalies":
            return super().create_cell_list(name, by, training)
        for mode_name, rows in zip(model.column_names, training.model_rows, strict=True):
            if (rows == UNSEEN).all():
                log.warning(
                    f"every {mode_name} id in this data is unseen in training, so no block covers any cell, "
                    "and scores may tie"
                )
        if by is None:
            return [*model.column_names, "score"], boolean_lists.iterate_anomalous_ones(model, training)
        mode = resolve_mode(model.names, str(by), "--by")
        header = [model.column_names[mode], "ones", "uncovered", "score"]
        return header, iter([boolean_lists.rank_anomalous_ids(model, training, mode)])

    def get_extra_arrays(self) -> dict[str, Array]:
        if not self._tucker_factors:
            return {}
        groups = {f"groups_{mode}": factor for mode, factor in enumerate(self._tucker_factors, 1)}
        return groups | {"core": self.model.arrays["tucker/core"]}

    def format_summary(self) -> tuple[str, list[tuple[str, str]]]:
        summary = self.model.summary
        return "", [
            (f"{summary['error']:,}", "cells in error"),
            (f"{summary['entries']:,}", "with an empty model"),
            (_format_percent(summary["precision"]), "of covered cells are ones"),
            (_format_percent(summary["recall"]), "of the ones are covered"),
        ]

    def iterate_plots(self, training: TensorView) -> Iterator[Any]:
        from mpifact.reports import plots

        model = self.model
        caption = (
            "The ones, summed over the other modes, with ids sorted by block. "
            "Red lines separate the ids in blocks from the rest."
        )
        yield "The data, by block", caption, plots.plot_blocks(model, training)
        if self._time_modes:
            mode = self._time_modes[-1]
            statistics = np.zeros((model.shape[mode] + 1, 3))  # The extra last row is the write target for unseen ids.
            statistics[training.model_rows[mode]] = anomalies.score_ids(model, training, mode)
            caption = (
                "When each block is active; the number of ones, with uncovered ones in red; and the anomaly score."
            )
            figure = plots.plot_timeline(model.factors[mode], statistics[:-1], model.display_labels[mode])
            yield "Timeline", caption, figure
        yield from plots.iterate_progress_plots(model, "search")

    def _describe_model(self, limit: int) -> list[Component]:
        """Return the groups that the core of a Tucker model uses, or otherwise the blocks."""
        groups = []
        if self._tucker_factors:
            for mode, columns in enumerate(np.nonzero(self.model.arrays["tucker/core"])):
                groups += [self._describe_group(mode, column, limit) for column in np.unique(columns)]
        return groups or super()._describe_model(limit)

    def _describe_group(self, mode: int, column: int, limit: int) -> Component:
        rows = np.flatnonzero(self._tucker_factors[mode][:, column])
        title = f"{self.model.column_names[mode]} group {column + 1}"
        return Component(title, format_count(len(rows), "id"), [self._list_members(mode, rows, limit)])

    def _describe_components(self, limit: int) -> dict[int, Component]:
        block_count = self.model.summary["useful_components"]
        return {column: self._describe_block(column, limit) for column in range(block_count)}

    def _describe_block(self, column: int, limit: int) -> Component:
        members = [np.flatnonzero(factor[:, column]) for factor in self.model.factors]
        modes = [self._list_members(mode, rows, limit) for mode, rows in enumerate(members)]
        return Component(f"Block {column + 1}", self._format_block_statistics(column), modes)

    def _format_block_statistics(self, column: int) -> str:
        model = self.model
        one_count, exclusive_count = map(int, model.arrays["blocks"][column])
        shape = " x ".join(f"{np.count_nonzero(factor[:, column]):,}" for factor in model.factors)
        density = one_count / max(model.known_cell_counts[column], 1)
        return f"{shape}, {density:.0%} full; {format_count(one_count, 'one')}, {exclusive_count:,} in no other block"

    def _list_members(self, mode: int, rows: Array, limit: int) -> ModeMembers:
        """Return at most `limit` labels for `rows` of `mode`. In a time mode, one label can be a range of times."""
        is_break = np.diff(rows) > 1 if mode in self._time_modes else np.ones(max(len(rows) - 1, 0), bool)
        runs = np.split(rows, np.flatnonzero(is_break)[:limit] + 1)[:limit]
        ranges: list[Array] = []
        for run in runs:
            ranges.extend([run] if len(run) >= _MIN_RANGE_LENGTH else run[:, None])
        ranges = ranges[:limit]
        labels = [" to ".join(self._get_labels(mode, np.unique(range_rows[[0, -1]]))) for range_rows in ranges]
        return self.model.column_names[mode], labels, len(rows) - sum(map(len, ranges))

    def _list_core_entries(self) -> Listing:
        """Return a table row for each nonzero entry of the Tucker core, in block order.

        The blocks are sorted by importance and not by core index, so each entry is matched to its block by content.
        """
        model = self.model
        blocks_by_content = {
            np.concatenate([factor[:, block] for factor in model.factors]).tobytes(): block
            for block in range(model.rank)
        }
        rows_by_block = {}
        for cell in np.argwhere(model.arrays["tucker/core"]):
            columns = [factor[:, column] for factor, column in zip(self._tucker_factors, cell, strict=True)]
            block = blocks_by_content[np.concatenate(columns).tobytes()]
            rows_by_block[block] = [*(f"group {column + 1}" for column in cell), self._format_block_statistics(block)]
        rows = [rows_by_block[block] for block in sorted(rows_by_block)]
        return Listing("The core: the groups that go together", [*model.column_names, "block"], rows)

    def _create_listings(self, training: TensorView, limit: int) -> list[Listing]:
        model = self.model
        score = model.compute_score(training.store.path, ReadOptions(), Communicator.create_serial())
        one_count = sum(int(model.is_canonical(chunk.coordinates).sum()) for chunk in training.iterate_chunks())
        uncovered_count = round(one_count * (1 - score.recall))
        listings = [self._list_core_entries()] if self._tucker_factors else []
        listings.append(self._list_uncovered_ones(training, uncovered_count, limit))
        if training.is_training_data:
            listings.append(self._list_covered_zeros(training, score.error - uncovered_count, limit))
        return listings

    def _list_uncovered_ones(self, training: TensorView, total_count: int, limit: int) -> Listing:
        cells, scores = next(boolean_lists.iterate_anomalous_ones(self.model, training, limit, only_uncovered=True))
        rows = [[*cell, f"{score:.1f}"] for cell, [score] in zip(to_text_rows(cells), scores, strict=True)]
        header = [*self.model.column_names, "surprise in bits"]
        return Listing(f"Ones that no block covers: {total_count:,}", header, rows)

    def _list_covered_zeros(self, training: TensorView, total_count: int, limit: int) -> Listing:
        batches = boolean_lists.iterate_covered_zeros(self.model, training)
        text_batches = (to_text_rows([column[:limit] for column in cells]) for cells in batches)
        rows = list(itertools.islice(itertools.chain.from_iterable(text_batches), limit))
        return Listing(f"Zeros inside blocks: {total_count:,}", self.model.column_names, rows)

    def _explain_cell(self, components: dict[int, Component], contributions: Array) -> Explanation:
        title = f"{format_count(len(components), 'block')} over this cell"
        return Explanation(list(components.values()), [Listing(title, [], [])])


def _format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage. A value below 1 is never rounded up to 100%.

    >>> _format_percent(0.9996), _format_percent(1)
    ('99.9%', '100.0%')
    """
    return f"{fraction if fraction == 1 else min(fraction, 0.999):.1%}"
