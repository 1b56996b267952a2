"""The text columns of records that were folded in, for `fill` to return. They are cached and never saved."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.io.inference import name_matching
from mpifact.io.wide_reader import WideReader
from mpifact.storage import arrow, ids
from mpifact.storage.randomness import hash_coordinates

MEMO_KEY = "folded_text"  # The key of the list of FoldedText blocks in `FittedModel.cache`.


@dataclass(frozen=True)
class FoldedText:
    """A block of consecutive folded-in records: their ids in each row mode, and their cells keyed by column name."""

    record_ids: list[pa.Array]
    cells: dict[str, pa.Array]


def read_folded_text(
    wide_reader: WideReader, table_ids: Sequence[ids.Ids], model_ids: Sequence[ids.Ids]
) -> list[FoldedText]:
    """Return the non-value columns of the table in `wide_reader`. `table_ids` map to `model_ids` by index."""
    reader = wide_reader.reader
    columns = sorted(set(range(len(reader.table.columns))) - set(wide_reader.schema.value_columns))
    column_names = [name_matching.normalize_name(reader.table.get_column_name(index)) for index in columns]
    blocks = []
    for records in wide_reader.iterate_records():
        table_rows = [
            ids.find_column_rows(labels, column) for labels, column in zip(table_ids, records.record_ids, strict=False)
        ]
        record_ids = [labels.take(arrow.from_numpy(rows)) for labels, rows in zip(model_ids, table_rows, strict=False)]
        texts = reader.read_text(records.part, records.span, columns, len(records.values))
        record_rows = arrow.from_numpy(records.record_rows)
        cells = {name: text.take(record_rows) for name, text in zip(column_names, texts, strict=True)}
        blocks.append(FoldedText(record_ids, cells))
    return blocks


def get_folded_cells(
    blocks: Sequence[FoldedText], column_name: str, model_ids: Sequence[ids.Ids], model_rows: Sequence[Array]
) -> pa.Array:
    """Return the cell in `column_name` of each record in `model_rows`, or an empty cell if `blocks` lack it."""
    cells_by_key: dict[int, str] = {}
    for block in blocks:
        cells = block.cells.get(name_matching.normalize_name(column_name))
        if cells is not None:
            block_rows = [ids.find_rows(*pair) for pair in zip(model_ids, block.record_ids, strict=False)]
            cells_by_key.update(zip(_compute_keys(block_rows), cells.to_pylist(), strict=True))
    return arrow.from_strings(cells_by_key.get(key, "") for key in _compute_keys(model_rows))


def _compute_keys(rows: Sequence[Array]) -> list[int]:
    return list(hash_coordinates(0, [mode_rows.astype(np.int64) for mode_rows in rows]).tolist())
