"""Descriptions of the parameters that several public functions share, for insertion into their docstrings."""

import inspect
from collections.abc import Callable
from typing import Any

PARAMETER_DOCS = {
    "data": """
        data : path, list of paths, DataFrame, Series, DataArray, array, list of tuples or sparse tensor
            The input tensor. A path is read in parallel; an in-memory object is taken from process 0.
            A `(coords, values)` pair lists the entries in coordinate (COO) format.""",
    "fitting": """
        rank : int or "auto"
            The number of components. For `sals` and `cdtf`, None means "auto", or 10 if a penalty is given. A rank
            above 128 is an upper bound unless `lambda_` is given: components that do not improve the fit are zero.
        iterations : int
            The maximum number of outer iterations.
        tolerance : float
            The convergence threshold: stop when the relative decrease in the loss is below it. 0 runs every iteration.
        seed : int
            The random seed.""",
    "completion": """
        test : as `data`, optional
            A test set, on which the error is reported. It never influences the fit.
        validation : as `data`, optional
            A validation set for selecting the rank and other hyperparameters, instead of entries held out from `data`.
            It is not fitted.
        query : as `data`, optional
            Cells to predict. The estimates are written to estimate.out in `output`, and the held-out entries are
            sampled to resemble these cells.
        coupled : as `data`, optional
            A second tensor to factorize jointly. Its first mode shares a factor matrix with `coupled_mode`.
        model : "parafac" or "bias", optional
            The bias model adds a global mean and a bias for each id. It is the default when priors are learned.
        lambda_ : float, optional
            The regularization strength for the factors. Priors and the noise variance are learned instead, unless
            `lambda_`, `lambda_bias`, `weighted`, `pooling` or `penalty="l1"` is given.
        lambda_bias : float, optional
            The regularization strength for the biases. By default it is selected automatically.
        weighted : bool, optional
            Use weighted-lambda regularization: multiply each row's lambda by its number of entries.
        pooling : float, optional
            Shrink each factor row towards this fraction of its mode's mean row, instead of towards 0.
        penalty : "l2" or "l1"
            The regularization norm. "l1" gives sparse factors, and requires `cdtf` or `subset=1`.
        nonneg : bool
            Constrain the factors and biases to be non-negative. It requires `cdtf` or `subset=1`.
        init : "spectral", "random", path or CompletionModel
            The initialization of the factors. "spectral" uses eigenvectors of the data. "random", with `model` and its
            lambdas given, runs exactly the published algorithm. A fitted model or its result directory is a warm
            start: the fit reuses its factors, rank and hyperparameters.
        implicit : bool, optional
            Fit implicit feedback: each row is an event, and each absent cell is a zero with a low weight. This is the
            default if the data has no values, or if every value is 1.
        absent_weight : float, optional
            The weight of an absent cell's zero, relative to 1 for a listed cell. For implicit feedback it is selected
            automatically by default.
        inner : int
            The number of inner iterations over the modes for each subset of columns.
        single : bool
            Use single-precision (32-bit) arithmetic.
        coupled_mode : str or int
            The mode that is shared with `coupled`, by name or 1-based index.
        coupled_shape : sequence of int, optional
            The length of each mode of the coupled tensor, like `shape` for the main tensor.
        coupled_weight : float
            The weight of the coupled tensor's squared errors in the loss.
        range : (low, high) or "none", optional
            Clip estimates to these bounds, either of which may be None. By default the bounds are inferred from the
            values, such as 1 and 5 for ratings.""",
    "output": """
        output : path, optional
            The result directory. Checkpoints are written to it during the fit.
        force : bool
            Overwrite a finished result in `output`.
        text : bool
            Also write the factors as text files.
        resume : bool
            Resume from the checkpoint in `output`, or start a new fit if there is none.
        checkpoint_interval : float, optional
            The number of seconds between checkpoints.
        verbose : bool
            Log every step.""",
    "reading": """
        modes : str or sequence, optional
            The id columns, by name or 1-based index. "when:month" bins a time column by month.
        value : str or int, optional
            The value column, or "none". For a file that contains several arrays, the name of the array.
        wide : bool
            The data is in wide format: a matrix with a column for each id of the last mode.
        long : bool
            The data is in long format: a row for each cell.
        baskets : bool
            The data is in basket (transaction) format: each line lists the items of one row of a binary matrix.
        missing : float, str or a sequence of them, optional
            Missing-value codes, which may include infinities. "age:999" applies to one column, and "none" disables
            the detection of other numeric codes.
        strip_flags : bool
            Parse a number with a trailing flag, such as "82.5 b" or "78.1*", as the number.
        blank_is_zero : bool
            Read an empty value as 0 instead of as missing.
        shape : sequence of int, optional
            The length of each mode. Integer ids get a row even if they do not occur in the data.
        empty_bins : "keep" or "drop", optional
            Whether time bins with no entry get a row. By default they do, but it is an error if nearly all are empty.
        duplicates : "keep", "mean", "sum" or "last"
            How to aggregate the values of a duplicated cell.
        same_ids : str or sequence, optional
            Modes that share one set of ids, or "none". By default, two modes share them if most of their ids overlap.
        sheet : str, optional
            The worksheet to read from a workbook. The default is the first visible, non-empty sheet.
        header : bool, optional
            Whether the first row of a text file contains the column names.
        separator : str, optional
            The column delimiter of a text file.
        decimal : "." or ",", optional
            The decimal mark.
        date_format : str, optional
            The format of dates and times, such as "%d/%m/%Y". For numeric timestamps: "seconds", "milliseconds",
            "microseconds", "nanoseconds" or "spreadsheet".
        encoding : str
            The character encoding of a text file.
        memory : int, optional
            The memory limit for conversion, in megabytes per process. Data beyond it spills to disk.""",
    "labels": """
        labels : dict, optional
            Display names for ids. It maps a mode to a dictionary, or to a file or table with ids in the first column
            and names in the second.""",
    "comm": """
        comm : MPI communicator, optional
            The call is collective over this communicator. The default is all the processes that were launched.""",
}


def insert_parameter_docs[F: Callable[..., Any]](function: F) -> F:
    """Return `function` with each docstring placeholder, such as {reading}, replaced from `PARAMETER_DOCS`."""
    function.__doc__ = inspect.cleandoc(function.__doc__ or "")
    for name, text in PARAMETER_DOCS.items():
        function.__doc__ = function.__doc__.replace(f"{{{name}}}", inspect.cleandoc(text))
    return function
