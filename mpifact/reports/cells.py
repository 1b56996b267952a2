"""Conversion of cell coordinates to labels for display."""

from collections.abc import Sequence

import pyarrow as pa

from mpifact.common import Array
from mpifact.models.fitted_model import FittedModel
from mpifact.storage import arrow
from mpifact.storage.ids import Ids

CellLabels = list[pa.Array]  # A column of ids or display labels for each mode.


def get_cell_labels(model: FittedModel, mode_ids: Sequence[Ids], rows: Sequence[Array]) -> CellLabels:
    """Return the display labels of the cells whose `rows` in each mode index `mode_ids`."""
    return [
        model.to_display_labels(mode, mode_ids[mode].take(arrow.from_numpy(mode_rows)))
        for mode, mode_rows in enumerate(rows)
    ]


def to_text_rows(cells: CellLabels) -> list[list[str]]:
    """Return a row of strings for each of `cells`."""
    return [list(map(str, cell)) for cell in zip(*(column.to_pylist() for column in cells), strict=True)]
