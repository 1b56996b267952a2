"""The options of one benchmark `<part>`, and its output: a Markdown file of tables, and a plot."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from mpifact.common import ceil_div

LINE_STYLES = ("o-", "s--", "^-.", "v:")
PANELS_PER_ROW = 4


@dataclass
class BenchmarkContext:
    part: str
    output_directory: Path  # The directory of the output files and of the cached tensors.
    data_directory: Path | None
    row_pattern: str
    repeat_count: int
    large_entry_count: int
    peer_paths: dict[str, str | None]  # The binary, interpreter or checkout path by option name; None if omitted.
    _lines: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.output_directory.mkdir(parents=True, exist_ok=True)

    @property
    def result_directory(self):
        """The output directory of a fit. Each fit overwrites it."""
        return self.output_directory / "result"

    @property
    def seed_options(self):
        """One `--seed` option for each repetition."""
        return [f"--seed={seed}" for seed in range(self.repeat_count)]

    def is_selected(self, row_name):
        """Return whether `row_name` matches `--only`."""
        return re.search(self.row_pattern, row_name) is not None

    def require_data_directory(self):
        if self.data_directory is None:
            raise SystemExit(f"--data is required for the part {self.part!r}")

    def list_data_files(self, pattern):
        """Return the sorted paths in `--data` that match the glob `pattern`, or an empty list without `--data`."""
        if self.data_directory is None:
            return []
        return sorted(self.data_directory.glob(pattern))

    def start_table(self, *headings):
        self._write_line("")
        self.add_row(*headings)
        self._write_line("|---" * len(headings) + "|")

    def add_row(self, *cells):
        self._write_line(f"| {' | '.join(map(str, cells))} |")

    def _write_line(self, line):
        """Print `line` and rewrite the Markdown file, so that an interrupted run keeps its completed rows."""
        print(line, flush=True)
        self._lines.append(line)
        (self.output_directory / f"{self.part}.md").write_text("\n".join(self._lines).strip() + "\n")

    def plot_bars(self, values_by_name, axis_label, targets=None, scale="linear"):
        """Save a chart with a horizontal bar for each of `values_by_name`, and a marker at each of `targets`."""
        figure = Figure(figsize=(9, 1 + 0.3 * len(values_by_name)), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": axis_label, "xscale": scale})
        names = [name.replace("`", "") for name in values_by_name]
        bars = axes.barh(names, list(values_by_name.values()))
        axes.bar_label(bars, fmt="%.3g", padding=2)
        if targets:
            axes.scatter(targets, names, marker="|", s=250, color="black", zorder=2, label="target")
            axes.legend()
        axes.invert_yaxis()
        figure.savefig(self.output_directory / f"{self.part}.png")

    def plot_curves(self, panels):
        """Save a grid of line plots. Each of `panels` is a pair: axes properties, and (x, y) points by curve name."""
        row_count = ceil_div(len(panels), PANELS_PER_ROW)
        figure = Figure(figsize=(3.2 * PANELS_PER_ROW, 2.8 * row_count), layout="constrained")
        for panel_number, (properties, curves) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, PANELS_PER_ROW, panel_number, **properties)
            for (name, points), style in zip(curves.items(), itertools.cycle(LINE_STYLES)):
                axes.plot(*zip(*points, strict=True), style, label=name, markersize=4)
            axes.legend(fontsize="small")
        figure.savefig(self.output_directory / f"{self.part}.png")


def format_seconds(seconds):
    if seconds < 0.1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 999:
        return f"{seconds:.3g} s"
    return f"{seconds:,.0f} s"
