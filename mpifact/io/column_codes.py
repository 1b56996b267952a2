"""Apply `--missing=COLUMN:VALUE`: a sentinel that marks a missing value in one column, and is valid in the others."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.errors import require
from mpifact.io import batches
from mpifact.io.inference import name_matching
from mpifact.io.inference.schema import ColumnScanner, Schema
from mpifact.io.table import Table
from mpifact.storage import arrow, ids


class ColumnCodes:
    """The per-column missing-value codes of a table. In a long table, COLUMN may also be an id, such as a variable."""

    def __init__(self, codes: Sequence[tuple[str, float]], table: Table, schema: Schema) -> None:
        self._mode_columns = [] if schema.is_wide else [mode.column for mode in schema.modes]
        self._column_codes: list[tuple[int, float]] = []
        self._id_codes: list[tuple[str, float]] = []
        value_names = [table.get_column_name(column_index) for column_index in schema.value_columns]
        for name, code in codes:
            value_index = name_matching.find_name_index(value_names, name)
            if value_index is None:
                self._id_codes.append((name, code))
            else:
                self._column_codes.append((value_index, code))

    def check_names(self, scan_columns: ColumnScanner) -> None:
        """Raise InputError if a code names neither a value column nor an id that `scan_columns` finds."""
        for name, code in self._id_codes:
            id_batches = scan_columns(self._mode_columns) if self._mode_columns else ()
            name_ids = arrow.from_strings([name])
            is_id = any(ids.find_rows(name_ids, labels).max(initial=-1) == 0 for labels in id_batches)
            require(is_id, f"--missing sets {code:g} for {name!r}, which is neither a column of values nor an id")

    def mask_codes(self, values: Array, labels: Sequence[pa.DictionaryArray]) -> Array:
        """Return the matrix `values` with the codes replaced by NaN. `labels` has the ids of its rows."""
        if not (self._column_codes or self._id_codes):
            return values
        masked = values.copy()
        for value_index, code in self._column_codes:
            masked[_match_code(values[:, value_index], code), value_index] = np.nan
        if self._mode_columns:
            for name, code in self._id_codes:
                has_id = batches.find_rows_with_ids(labels, [[name]] * len(labels))
                masked[has_id[:, None] & _match_code(values, code)] = np.nan
        return masked


def _match_code(values: Array, code: float) -> Array:
    """Return whether each of `values` equals `code`, in double or single precision."""
    return (values == code) | (values == float(np.float32(code)))
