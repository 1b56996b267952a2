"""Read a store as an input, for concatenation with other files or conversion with different read options."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpifact.errors import require
from mpifact.io import batches
from mpifact.io.options import InputSpec, Origin, ReadOptions
from mpifact.io.parsing.numbers import validate_values
from mpifact.io.source import Batch, RowSpan, SkipReason, Source, create_row_splitter
from mpifact.storage import arrow
from mpifact.storage.store import Store


def get_origin(store: Store) -> Origin:
    return Origin(**store.metadata.get("origin", {}))


def open_store(path: Path, read_options: ReadOptions, input_spec: InputSpec) -> Source:
    """Return the source that reads the entries of the store at `path`."""
    store = Store(path)
    require(
        not (read_options.modes or read_options.value),
        "--modes and --value do not apply to a store, whose columns were chosen when it was converted",
    )
    keep_unknown = False if read_options.blank_is_zero else input_spec.keep_unknown
    has_unknown_cells = bool(store.unknown_count)
    has_values = bool(keep_unknown) if has_unknown_cells else not store.is_boolean

    def read_batch(span: RowSpan) -> Batch:
        chunks = list(store.iterate_chunks(0, span.start, span.stop))
        skipped = Counter({SkipReason.UNKNOWN: int(has_unknown_cells and keep_unknown is None)})
        if has_unknown_cells and not has_values:
            chunks = [chunk.select_boolean_cells(False) for chunk in chunks]
        columns = []
        for mode, mode_ids in enumerate(store.ids):
            row_indices = np.concatenate([chunk.coordinates[mode] for chunk in chunks], dtype=np.int64)
            encoded_rows = arrow.dictionary_encode(arrow.from_numpy(row_indices))
            columns.append(batches.replace_labels(encoded_rows, mode_ids.take(encoded_rows.dictionary)))
        values = None
        if has_values:
            values = validate_values(np.concatenate([chunk.values_or_ones for chunk in chunks]), read_options)
        return batches.create_batch(columns, values, skipped)

    origin = get_origin(store)
    origin = replace(origin, how="a store", missing=(*(origin.missing or ()), *(read_options.missing or ())))
    iter_spans = create_row_splitter(store.entries, "entry")
    first_id = int(store.metadata.get("first_id", 0))
    return Source(
        str(path), list(store.names), has_values, origin, iter_spans, read_batch, first_id, store.ids, store=store
    )
