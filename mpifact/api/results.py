"""The public functions on results: `load`, `explain`, `report` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from mpifact.api.frames import create_cell_frame
from mpifact.api.keywords import PathLike
from mpifact.api.models import BooleanModel, CompletionModel, Model
from mpifact.api.parameters import insert_parameter_docs
from mpifact.boolean.model import FittedBooleanModel
from mpifact.common import expand_path
from mpifact.completion.model import FittedCompletionModel
from mpifact.io.tensor_input import Data
from mpifact.models.labels import Labels, apply_labels
from mpifact.models.serialization import read_model
from mpifact.parallel.communicator import Communicator
from mpifact.reports import exports, page
from mpifact.reports.boolean import BooleanReport
from mpifact.reports.completion import CompletionReport
from mpifact.reports.explanation import DEFAULT_LIMIT, Report
from mpifact.runtime.output_directory import MODEL_FILENAME
from mpifact.storage.hdf5_reader import SavedFile


def load(result: PathLike) -> BooleanModel | CompletionModel:
    """Load a saved model.

    Parameters
    ----------
    result : path
        A result directory, or the model.h5 file in it.

    Returns
    -------
    BooleanModel or CompletionModel

    Examples
    --------
    >>> _ = mpifact.dbtf([("ann", "tea"), ("bob", "tea")], rank=1, output="blocks")
    >>> mpifact.load("blocks")
    <BooleanModel of rank 1, shape 2 x 1>
    """
    fitted = open_result(result)
    return BooleanModel(fitted) if isinstance(fitted, FittedBooleanModel) else CompletionModel(fitted)


def open_result(result: PathLike) -> FittedBooleanModel | FittedCompletionModel:
    """Return the model in `result`, a result directory or a model file."""
    path = expand_path(result)
    file = SavedFile(path / MODEL_FILENAME if path.is_dir() else path, "model")
    if file.metadata.get("family") == FittedBooleanModel.family:
        return read_model(FittedBooleanModel, file)
    return read_model(FittedCompletionModel, file)


def create_report(model: Model[Any, Any], labels: Labels = None) -> Report[Any]:
    """Return the report object for the family of `model`, which displays `labels` instead of ids."""
    fitted = apply_labels(model._fitted, labels)
    return BooleanReport(fitted) if isinstance(fitted, FittedBooleanModel) else CompletionReport(fitted)


@insert_parameter_docs
def explain(
    model: Model[Any, Any],
    *,
    cell: Sequence[Any] | None = None,
    limit: int = DEFAULT_LIMIT,
    list: Literal["anomalies", "uncovered", "false"] | None = None,
    by: str | int | None = None,
    tensor: Data = None,
    labels: Labels = None,
) -> Any:
    """Describe a model's components by their labels, most important first, and list its largest errors.

    Parameters
    ----------
    model : BooleanModel or CompletionModel
        A fitted or loaded model.
    cell : sequence, optional
        An id for each mode. Describe only the components that contribute to that cell.
    limit : int
        The maximum number of labels for each mode of a component, and of rows in each table.
    list : "anomalies", "uncovered" or "false", optional
        For a Boolean model, return a complete list as a DataFrame. "anomalies" is all the ones, by descending anomaly
        score; "uncovered" is the false negatives (ones outside every block); and "false" is the false positives (zeros
        inside a block).
    by : str or int, optional
        Rank the ids of this mode by anomaly score, instead of single cells.
    tensor : path or object, optional
        The training data, if it has moved; or new events, to score as anomalies.
    {labels}

    Returns
    -------
    Explanation, or DataFrame
        Print an Explanation, or read its `components` and `listings`. With `list` or `by`, the result is a DataFrame.

    Examples
    --------
    >>> model = mpifact.dbtf([("ann", "tea"), ("bob", "tea")], rank=1)
    >>> mpifact.explain(model).components[0].modes[0]
    ('mode 1', ['ann', 'bob'], 0)
    """
    model_report = create_report(model, labels)
    if list is None and by is None:
        return model_report.explain(cell, limit, tensor)
    with model_report.model.open_tensor(tensor, Communicator.create_serial()) as training:
        header, batches = model_report.create_cell_list(list or "anomalies", by, training)
        return create_cell_frame(header, [*batches])


@insert_parameter_docs
def report(
    model: Model[Any, Any], output: PathLike, *, tensor: Data = None, force: bool = False, labels: Labels = None
) -> None:
    """Write a self-contained HTML report on a model.

    Parameters
    ----------
    model : BooleanModel or CompletionModel
        A fitted or loaded model.
    output : path
        The HTML file to write.
    tensor : path or object, optional
        The training data, if it has moved since the fit.
    force : bool
        Overwrite `output` if it exists.
    {labels}

    Returns
    -------
    None

    Examples
    --------
    >>> mpifact.report(mpifact.dbtf([("ann", "tea"), ("bob", "tea")], rank=1), "blocks.html")
    """
    page.write_report(create_report(model, labels), expand_path(output), tensor, force)


def export(model: Model[Any, Any], output: PathLike, *, force: bool = False) -> list[Path]:
    """Export a model for NumPy, Tensor Toolbox, pyttb or a spreadsheet.

    Parameters
    ----------
    model : BooleanModel or CompletionModel
        A fitted or loaded model.
    output : path
        Its extension selects the format: CP factors as .npz or .ktensor, a labelled table as .csv, or the imputed dense
        array as .npy. A .npy file cannot store labels, so NAME.labels.csv lists them unless they equal the indices.
        A Tucker model's groups and core are included in the .npz, or written to NAME.groups.csv and NAME.core.csv.
    force : bool
        Overwrite the files if they exist.

    Returns
    -------
    list of Path
        The files that were written.

    Examples
    --------
    >>> [file.name for file in mpifact.export(mpifact.dbtf([("ann", "tea")], rank=1), "likes.npy")]
    ['likes.npy', 'likes.labels.csv']
    """
    return exports.export_model(create_report(model), expand_path(output), force)
