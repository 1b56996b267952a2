"""A table that compares mpifact with baselines. Both operands of each ratio are measured in the same run."""

import statistics

from tests.benchmarks.context import format_seconds


class ComparisonTable:
    def __init__(self, context):
        self._context = context
        self._ratios = {}
        self._target_ratios = []
        context.start_table("Work", "mpifact", "Baseline", "Ratio", "Target")

    def measure_row(
        self, name, target_ratio, baseline_name, measure_pair, repeat_count=None, format_value=format_seconds
    ):
        """Measure and add the row `name`, unless `--only` excludes it.

        `measure_pair` returns mpifact's value and then the baseline's. It is called `repeat_count` times, which
        defaults to `--repeats`. The row has the median of each value and the median of the baseline / mpifact ratios.
        """
        context = self._context
        if not context.is_selected(name):
            return
        pairs = [measure_pair() for _ in range(repeat_count or context.repeat_count)]
        mpifact_median, baseline_median = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(baseline_value / mpifact_value for mpifact_value, baseline_value in pairs)
        self._ratios[f"{name}, {baseline_name}"] = ratio
        self._target_ratios.append(target_ratio)

        target_cell = f"{target_ratio:g}x"
        if ratio < target_ratio:
            target_cell += ", missed"
        baseline_cell = f"{baseline_name} {format_value(baseline_median)}"
        context.add_row(name, format_value(mpifact_median), baseline_cell, f"{ratio:.2f}x", target_cell)

    def plot_ratios(self):
        self._context.plot_bars(self._ratios, "baseline / mpifact, in time or memory", self._target_ratios)
