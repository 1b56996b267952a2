"""Prediction of the cells in a query."""

from collections.abc import Iterator

import numpy as np

from mpifact.common import Array
from mpifact.completion.model import FittedCompletionModel
from mpifact.io.options import ReadOptions
from mpifact.io.source import Batch
from mpifact.io.tensor_input import Data, TensorInput
from mpifact.models.fitted_model import FittedModel
from mpifact.parallel.communicator import Communicator
from mpifact.storage import ids


def predict_cells(model: FittedModel, cells: Data, read_options: ReadOptions, comm: Communicator, std: bool) -> Array:
    """Return the estimates of `cells` on every process. With `std`, a second column has the standard deviations."""
    is_integer_array = type(cells) is np.ndarray and cells.dtype.kind == "i" and cells.shape[1:] == (len(model.shape),)
    if is_integer_array and not any(model.reference_schema.origin.units) and not read_options.modes:
        estimate = model.create_std_estimator() if std else model.estimate_cells
        return estimate([ids.find_integer_rows(*pair) for pair in zip(model.ids, cells.T, strict=False)])
    rounds = answer_query(model, model.open_input(cells, "cells", read_options, comm), std)
    return np.concatenate(
        [batch for result in rounds for batch in comm.allgather(result and result[1]) if batch is not None]
    )


def answer_query(model: FittedModel, query: TensorInput, std: bool = False) -> Iterator[tuple[Batch, Array] | None]:
    """Return `model.iterate_estimates` for `query`, after folding in the new records of a wide query."""
    if isinstance(model, FittedCompletionModel) and not model.is_implicit and query.first_source.origin.form == "wide":
        from mpifact.completion.new_records import adapt_model, read_observations

        model = adapt_model(model, query, read_observations(query), are_all_new=False)
    return model.iterate_estimates(query, query.comm, model.create_std_estimator() if std else None)
