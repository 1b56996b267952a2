"""The implementation of `Model.fill`, which dispatches on the type of the data."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpifact.common import mute_log
from mpifact.completion.model import FittedCompletionModel
from mpifact.errors import InputError, require
from mpifact.io.options import InputSpec, Origin, ReadOptions
from mpifact.io.tensor_input import Data, TensorInput, get_input_paths
from mpifact.models import dense, filled_frames
from mpifact.models.filling import TableFiller
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel.communicator import Communicator


def copy_labelled_object(data: Any) -> Any:
    """Return a copy of `data` if it is a pandas or xarray object, or None. A store loses its dtypes and labels."""
    return data.copy() if hasattr(data, "iloc") or _is_data_array(data) else None


def _is_data_array(data: Any) -> bool:
    return hasattr(data, "dims") and not hasattr(data, "data_vars")


def fill_training_data(model: FittedModel, template: Any, with_deviations: bool, pivot: bool) -> list[Any]:
    """Return a list of the filled training data and, with `with_deviations`, the standard deviations.

    `template` is the pandas or xarray object that was fitted, or None.
    """
    origin = model.reference_schema.origin
    std_flags = [False, True] if with_deviations else [False]
    if not pivot:
        if _is_data_array(template):
            read_options = model.apply_training_options(ReadOptions())
            with mute_log():
                cells = model.open_input(template, "cells", read_options, Communicator.create_serial())
            return _fill_array(model, template, cells, read_options, with_deviations)
        if template is not None and origin.value_columns:
            filler = TableFiller.open_training_table(model, template)
            assert filler
            return filled_frames.fill_copy(filler, template, with_deviations)
        if filler := TableFiller.open_training_table(model):
            return filled_frames.create_frames(filler, with_deviations)
        if origin.form is None and all(name.isdecimal() for name in model.names):
            return [dense.fill_training_array(model, std)[0] for std in std_flags]
    return [dense.fill_pivot_table(model, std) for std in std_flags]


def fill_new_records(model: FittedModel, data: Data, read_options: ReadOptions, with_deviations: bool) -> list[Any]:
    """Return a list of `data`, filled from its observed values, and with `with_deviations` the standard deviations."""
    origin = model.reference_schema.origin
    is_unlabelled_matrix = isinstance(data, np.ndarray | list) and np.ndim(data) == 2
    if is_unlabelled_matrix and origin.form == "wide" and origin.header and len(model.shape) == 2:
        frames = fill_new_records(model, _add_column_names(data, origin), read_options, with_deviations)
        return [frame.to_numpy(float) for frame in frames]
    adapted_model, source = open_new_records(model, data, read_options)
    is_array = source.first_source.origin.form is None and get_input_paths(data, Communicator.create_serial()) is None
    if is_array:
        with mute_log():
            cells = source.reopen("cells", replace(source.read_options, wide=True))
        return _fill_array(adapted_model, data, cells, source.read_options, with_deviations)
    filler = TableFiller(adapted_model, source)
    if hasattr(data, "iloc"):
        return filled_frames.fill_copy(filler, data, with_deviations)
    return filled_frames.create_frames(filler, with_deviations)


def _add_column_names(matrix: Any, origin: Origin) -> Any:
    """Return `matrix` as a DataFrame with the names of the training table's value columns, in their order."""
    import pandas as pd

    header = origin.header or []
    indices = origin.value_columns or [index for index in range(len(header)) if index not in (origin.columns or ())]
    column_count = np.shape(matrix)[1]
    require(
        column_count == len(indices),
        f"the array has {column_count} columns, but the training table had {len(indices)} value columns",
    )
    return pd.DataFrame(matrix, columns=[header[index] for index in indices])


def open_new_records(model: FittedModel, data: Data, read_options: ReadOptions) -> tuple[FittedModel, TensorInput]:
    """Return `model` with the records of `data` folded in, and the input that reads them."""
    from mpifact.completion.fold_in import has_training_conflicts
    from mpifact.completion.new_records import adapt_model, read_observations

    if not isinstance(model, FittedCompletionModel) or model.is_implicit:
        raise InputError(
            "filling new records requires a completion model of explicit values; "
            "omit the table to fill the training data"
        )
    read_options = model.apply_training_options(read_options)
    input_spec = InputSpec("values", model.reference_schema, row_id_policy="numbered")
    source = TensorInput(data, read_options, input_spec, Communicator.create_serial())
    observations = read_observations(source)
    if observations.missing_codes:
        missing = (*(read_options.missing or ()), *observations.missing_codes)
        with mute_log():
            source = source.reopen("values", replace(read_options, missing=missing))
    origin = source.first_source.origin
    has_crossed_labels = origin.form == "wide" and len(origin.columns or ()) > 1
    are_all_new = origin.form != "long"
    if has_crossed_labels or _is_data_array(data):
        # A new record may reuse an id (a training station on a new date) unless it conflicts with the training data.
        are_all_new = has_training_conflicts(model, observations.mode_ids, observations.entries)
    return adapt_model(model, source, observations, are_all_new), source


def _fill_array(
    model: FittedModel, data: Any, cells: TensorInput, read_options: ReadOptions, with_deviations: bool
) -> list[Any]:
    array = data.to_numpy() if _is_data_array(data) else data
    values, deviations = dense.fill_array(model, array, cells, read_options, with_deviations)
    arrays = [values, deviations] if with_deviations else [values]
    return [data.copy(data=filled) if _is_data_array(data) else filled for filled in arrays]
