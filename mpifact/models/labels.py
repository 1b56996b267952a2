"""Display labels, which replace ids in the output of `top`, `similar`, `explain` and `report`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.errors import require
from mpifact.io.inference.name_matching import resolve_mode
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing.typed_cells import format_cell
from mpifact.io.tensor_input import TensorInput, get_input_paths
from mpifact.models.fitted_model import CELLS_PER_BATCH, FittedModel
from mpifact.models.id_lookup import to_list
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids

Labels = str | Sequence[str] | Mapping[str | int, Any] | None


def apply_labels[M: FittedModel](model: M, labels: Labels) -> M:
    """Return a copy of `model` that displays `labels`: MODE:FILE strings, or a mapping from mode to label table."""
    if not labels:
        return model
    if isinstance(labels, Mapping):
        tables = list(labels.items())
    else:
        tables = [_split_mode_and_path(model, argument) for argument in to_list(labels)]
    labelled_model = copy.copy(model)
    labelled_model.cache = {"original": model}
    labelled_model.custom_labels = {}
    for mode_name, table in tables:
        require(
            not isinstance(table, str) or table,
            f"--labels takes a mode and a file, as in item:titles.csv; got no file for {mode_name!r}",
        )
        mode = resolve_mode(model.names, str(mode_name), "--labels")
        labelled_model.custom_labels[mode] = _align_labels(model.ids[mode], table, mode_name)
        paths = get_input_paths(table, Communicator.create_serial()) or ()
        labelled_model.source_paths = [*labelled_model.source_paths, *paths]
    return labelled_model


def _align_labels(mode_ids: ids.Ids, table: Any, mode_name: str | int) -> pa.Array:
    """Return the label in `table` for each of `mode_ids`, or the id itself if `table` does not list it."""
    table_ids, labels = _read_labels(table)
    indices = np.full(len(mode_ids) + 1, -1)  # The extra last element is the write target for unseen ids (row -1).
    indices[ids.find_rows(mode_ids, table_ids)] = np.arange(len(table_ids))
    indices = indices[:-1]
    require(indices.max() >= 0, f"the first column of the labels for {mode_name} has none of that mode's ids")
    indices = np.where(indices < 0, len(table_ids) + np.arange(len(mode_ids)), indices)
    return pa.concat_arrays([labels, mode_ids.cast(arrow.TEXT)]).take(arrow.from_numpy(indices))


def _split_mode_and_path(model: FittedModel, argument: str) -> tuple[str, str]:
    """Return the mode name and the path in a MODE:FILE `argument`. Either may contain a colon."""
    matching_names = (name for name in model.names if argument.startswith(f"{name}:"))
    mode_name = max(matching_names, key=len, default=argument.partition(":")[0])
    return mode_name, argument[len(mode_name) + 1 :]


def _read_labels(table: Any) -> tuple[pa.Array, pa.Array]:
    """Return the ids and the labels: the first two columns of `table`, or its keys and values if it is a mapping."""
    if hasattr(table, "items") and not hasattr(table, "columns"):
        table_ids = arrow.from_strings([format_cell(key) for key, _ in table.items()])
        labels = arrow.from_strings([format_cell(label) for _, label in table.items()])
        return table_ids, labels
    read_options = ReadOptions(modes=("1", "2"), value="none", long=True)
    source = TensorInput(table, read_options, InputSpec("ones"), Communicator.create_serial(), "the labels")
    batches = list(filter(None, source.iterate_batches(CELLS_PER_BATCH)))
    table_ids = pa.concat_arrays([batch.ids[0].cast(arrow.TEXT) for batch in batches])
    labels = pa.concat_arrays([batch.ids[1].cast(arrow.TEXT) for batch in batches])
    return table_ids, labels
