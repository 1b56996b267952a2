"""The result types of `explain`, and the base class of the per-family reports."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.errors import InputError, escape_control_characters, require
from mpifact.models.fitted_model import FittedModel
from mpifact.models.id_lookup import resolve_context
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.reports.cells import CellLabels
from mpifact.storage import arrow

DEFAULT_LIMIT = 8
CellList = tuple[list[str], Iterator[tuple[CellLabels, Array]]]  # Column names, and batches of labels and numbers.
# A mode's name, a component's top labels in that mode, and the count of omitted labels.
ModeMembers = tuple[str, list[str], int]


@dataclass(frozen=True)
class Component:
    """The description of one component, with its top labels in each mode."""

    title: str
    description: str
    modes: list[ModeMembers]


@dataclass(frozen=True)
class Listing:
    """A titled table of text."""

    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Explanation:
    components: list[Component]
    listings: list[Listing]

    def __str__(self) -> str:
        """Return the text, with control characters escaped so that a terminal does not interpret them."""
        lines = []
        for component in self.components:
            lines += [*_format_component(component), ""]
        for listing in self.listings:
            lines += [*_format_listing(listing), ""]
        return escape_control_characters("\n".join(lines))


def _format_component(component: Component) -> Iterator[str]:
    yield f"{component.title}: {component.description}"
    width = max(len(mode_name) for mode_name, _, _ in component.modes)
    for mode_name, labels, omitted_count in component.modes:
        text = ", ".join(f'"{label}"' if "," in label else label for label in labels)
        if omitted_count:
            text += f", and {omitted_count:,} more"
        yield f"  {mode_name:{width}}  {text}"


def _format_listing(listing: Listing) -> Iterator[str]:
    yield listing.title
    if not listing.rows:
        return
    widths = [max(map(len, column)) for column in zip(listing.header, *listing.rows, strict=True)]
    for row in [listing.header, *listing.rows]:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


class Report[F: FittedModel](ABC):
    """Produces the text, plots and exported arrays for a model. Each family has a subclass."""

    entry_noun: str  # The plural noun for the data's entries in the HTML report.
    components_heading: str

    def __init__(self, model: F) -> None:
        self.model = model

    def explain(self, cell: Sequence[Any] | None, limit: int, tensor: Any) -> Explanation:
        """Return the explanation of `cell` or, if `cell` is None, of the model and its errors on `tensor`."""
        require(limit > 0, f"--limit must be >= 1, got {limit}")
        model = self.model
        if cell is None:
            with model.open_tensor(tensor, Communicator.create_serial()) as training:
                return Explanation(self._describe_model(limit), self._create_listings(training, limit))
        rows = resolve_context(model, cell, range(len(model.shape)), must_exist=True).rows
        contributions = np.prod([model.get_cp_rows(mode, row)[0] for mode, row in rows.items()], axis=0)
        if model.undirected_modes:  # Each block has a second CP column for its transpose.
            contributions = contributions.reshape(2, -1).sum(axis=0)
        components = self._describe_components(limit)
        contributing = {column: component for column, component in components.items() if contributions[column]}
        return self._explain_cell(contributing, contributions)

    def create_cell_list(self, name: str, by: str | int | None, training: TensorView) -> CellList:
        """Return the untruncated list for `--list=name`, aggregated over the ids of the mode `by` if `by` is set."""
        raise InputError(f"--list requires a Boolean model and one of anomalies, uncovered or false; got {name!r}")

    def get_extra_arrays(self) -> dict[str, Array]:
        """Return the arrays to export in addition to the CP factors, by name."""
        return {}

    def create_dense_array(self) -> Array:
        """Return the array to export as .npy."""
        return self.model.to_dense()

    @abstractmethod
    def format_summary(self) -> tuple[str, list[tuple[str, str]]]:
        """Return a suffix for the report's subtitle, and the main metrics as (value, name) pairs."""

    @abstractmethod
    def iterate_plots(self, training: TensorView) -> Iterator[Any]:
        """Yield a (heading, caption, figure) tuple for each plot."""

    @abstractmethod
    def _describe_components(self, limit: int) -> dict[int, Component]:
        """Return the components, keyed by factor column, most important first, with at most `limit` labels per mode."""

    def _describe_model(self, limit: int) -> list[Component]:
        """Return the components to display for the model."""
        return list(self._describe_components(limit).values())

    @abstractmethod
    def _create_listings(self, training: TensorView, limit: int) -> list[Listing]:
        """Return the tables that follow the components, such as the `limit` largest errors on `training`."""

    @abstractmethod
    def _explain_cell(self, components: dict[int, Component], contributions: Array) -> Explanation:
        """Return a cell's explanation from its non-zero `components` and the `contributions` of the CP columns."""

    def _get_labels(self, mode: int, rows: Array) -> list[str]:
        return [str(label) for label in self.model.display_labels[mode].take(arrow.from_numpy(rows)).to_pylist()]
