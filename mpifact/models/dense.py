"""Imputation into a dense array: the training tensor, or an array of new records."""

from typing import Any

import numpy as np

from mpifact.common import Array
from mpifact.io.options import ReadOptions
from mpifact.io.parsing.numbers import validate_values
from mpifact.io.tensor_input import TensorInput
from mpifact.models.filling import create_estimator, find_empty_columns, warn_empty_columns
from mpifact.models.fitted_model import CELLS_PER_BATCH, FittedModel
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids


def fill_training_array(model: FittedModel, std: bool = False) -> tuple[Array, Array]:
    """Return the filled training tensor and the mask of its observed cells. A duplicated cell gets its mean value.

    With `std`, a missing cell gets the standard deviation of its estimate, and an observed cell gets 0.
    """
    estimate = create_estimator(model, std)
    array = model.to_dense(lambda rows: estimate(rows)[:, int(std)])
    counts = np.zeros(array.shape, np.uint32)
    with model.open_tensor(None, Communicator.create_serial()) as training:
        if model.input_spec.kind == "ones" and not model.input_spec.keep_counts:
            return _fill_boolean_array(model, array, training)
        for chunk in training.iterate_chunks():
            chunk = chunk.select(~np.isin(chunk.values_or_ones, model.summary.get("missing_codes", ())))
            cells = tuple(training.to_model_rows(chunk))
            array[cells] *= counts[cells] > 0
            np.add.at(array, cells, 0.0 if std else chunk.values_or_ones)
            np.add.at(counts, cells, np.uint32(1))
    is_empty = find_empty_columns(model)
    array[..., is_empty] = np.nan
    if not std:
        warn_empty_columns(list(map(str, model.labels[-1][is_empty])))
    return np.divide(array, counts, out=array, where=counts > 1), counts > 0


def _fill_boolean_array(model: FittedModel, estimates: Array, training: TensorView) -> tuple[Array, Array]:
    """Return the Boolean tensor with `estimates` in its unknown cells, and the mask of its known cells.

    A cell that the store does not list is a known zero.
    """
    array = np.zeros_like(estimates)
    is_known = np.ones(estimates.shape, bool)
    for chunk in training.store.iterate_local_chunks(Communicator.create_serial()):
        array[*training.to_model_rows(chunk.select_boolean_cells(False))] = 1
        is_known[*training.to_model_rows(chunk.select_boolean_cells(True))] = False
    if model.undirected_modes:  # An undirected graph has no self-loops, so its diagonal is known.
        diagonal = np.diag_indices(model.shape[model.undirected_modes[0]])
        np.moveaxis(is_known, model.undirected_modes, (0, 1))[diagonal] = True
    return np.where(is_known, array, estimates), is_known


def fill_pivot_table(model: FittedModel, std: bool) -> Any:
    """Return a DataFrame with a column for each id of the last mode, and a row for each id tuple of the other modes."""
    import pandas as pd

    array, is_observed = fill_training_array(model, std)
    labels = model.labels
    origin = model.reference_schema.origin
    rows = pd.MultiIndex.from_product(labels[:-1], names=model.column_names[:-1])
    frame = pd.DataFrame(array.reshape(len(rows), -1), rows, pd.Index(labels[-1], name=model.column_names[-1]))
    if origin.form == "wide" and origin.header:  # Restore the column order of the input.
        header_rows = ids.find_rows(model.ids[len(labels) - 1], arrow.from_strings(origin.header))
        frame = frame.iloc[:, list(dict.fromkeys([*header_rows[header_rows >= 0], *range(frame.shape[1])]))]
    if len(labels) == 2:
        return frame.set_axis(rows.get_level_values(0))
    return frame[is_observed.any(axis=-1).ravel()] if origin.form == "wide" else frame


def fill_array(
    model: FittedModel, array: Any, cells: TensorInput, read_options: ReadOptions, with_deviations: bool
) -> tuple[Array, Array]:
    """Return an imputed copy of `array`, and its standard deviations. `cells` lists every cell of `array`."""
    dtype = np.result_type(array, 1.0) if hasattr(array, "dtype") else float
    numbers = np.ma.filled(np.ma.asarray(array, dtype), np.nan)
    values = validate_values(numbers.ravel(), read_options).copy()
    deviations = np.zeros(len(values))
    estimate = create_estimator(model, with_deviations)
    is_empty = find_empty_columns(model)
    offset = 0
    for batch in filter(None, cells.iterate_batches(CELLS_PER_BATCH)):
        missing = np.flatnonzero(np.isnan(values[offset : offset + len(batch)]))
        rows = [
            ids.find_column_rows(mode_ids, column)[missing]
            for mode_ids, column in zip(model.ids, batch.ids, strict=False)
        ]
        estimates = estimate(rows)
        estimates[is_empty[rows[-1]] & (rows[-1] >= 0)] = np.nan
        values[offset + missing], deviations[offset + missing] = estimates.T
        offset += len(batch)
    warn_empty_columns(list(map(str, model.labels[-1][is_empty])))
    return values.reshape(numbers.shape).astype(numbers.dtype), deviations.reshape(numbers.shape)
