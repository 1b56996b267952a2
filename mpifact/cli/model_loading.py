"""Load the model that a command's <result> argument names."""

from typing import Any

from mpifact.api.results import open_result
from mpifact.completion.model import FittedCompletionModel
from mpifact.errors import InputError
from mpifact.io.options import ReadOptions
from mpifact.models.fitted_model import FittedModel
from mpifact.models.labels import apply_labels
from mpifact.parallel.communicator import Communicator


def load_model(keywords: dict[str, Any], comm: Communicator) -> FittedModel:
    """Return the model at `result`, with `fold_in` and `labels` applied. Removes those three keys from `keywords`."""
    with comm.propagate_errors():
        model = open_result(keywords.pop("result"))
        if fold_in_path := keywords.pop("fold_in", None):
            from mpifact.completion.fold_in import fold_in_data

            if not isinstance(model, FittedCompletionModel):
                raise InputError("--fold-in requires a model from sals or cdtf, got a Boolean model")
            format_options = ReadOptions.from_keywords(dict(keywords)).get_format_options()
            model = fold_in_data(model, fold_in_path, format_options)
        return apply_labels(model, keywords.pop("labels", None))
