"""Conversion of the ids in a user's cell or context to model rows."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mpifact.common import log
from mpifact.errors import require
from mpifact.io.parsing.time_binning import TimeBinner
from mpifact.io.parsing.typed_cells import format_cell
from mpifact.models.contexts import Contexts
from mpifact.models.fitted_model import FittedModel
from mpifact.storage import arrow, ids


def to_list(value: Any) -> list[Any]:
    """Return the elements of `value` if it is a list, tuple or array, and otherwise `[value]`."""
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def resolve_context(model: FittedModel, context: Any, modes: Sequence[int], must_exist: bool = False) -> Contexts:
    """Return the context that has the ids in `context` for `modes`. Times are binned as in training.

    `context` is a sequence, a mapping keyed by mode name, or a single id. An unseen id raises InputError if
    `must_exist`, and otherwise logs a warning.
    """
    mode_names = [model.column_names[mode] for mode in modes]
    values = [context[name] for name in mode_names if name in context] if hasattr(context, "keys") else to_list(context)
    require(
        len(values) == len(modes),
        f"pass one id for each of: {', '.join(mode_names)}; got {len(values)} (quote an id that contains a comma)",
    )
    context_ids = {}
    rows = {}
    for mode, mode_name, value in zip(modes, mode_names, values, strict=True):
        id_text = _normalize_id(model, mode, value)
        row = _find_row(model, mode, id_text)
        if row == ids.UNSEEN:
            message = f"{mode_name} has no id {id_text!r}"
            require(not must_exist, message)
            log.warning(f"{message}, treating it as an unseen id")
            context_ids[mode] = arrow.from_strings([id_text])
        else:
            context_ids[mode] = model.ids[mode][row : row + 1]
        rows[mode] = np.array([row])
    return Contexts(context_ids, rows)


def has_ids(model: FittedModel, values: Sequence[Any], modes: Sequence[int]) -> bool:
    """Return whether each of `values` is an id of the corresponding mode in `modes`."""
    pairs = zip(modes, values, strict=True)
    return all(_find_row(model, mode, format_cell(value).strip()) >= 0 for mode, value in pairs)


def _normalize_id(model: FittedModel, mode: int, value: Any) -> str:
    """Return `value` as text, or the label of its time bin if `mode` is binned."""
    origin = model.reference_schema.origin
    text = format_cell(value).strip()
    unit = origin.get_unit(mode)
    if not unit:
        return text
    times = arrow.from_strings([text])
    return TimeBinner(unit, [text], origin.date_format, None, [times].copy).compute_labels(times)[0].as_py()


def _find_row(model: FittedModel, mode: int, id_text: str) -> int:
    """Return the row of `id_text` in `mode`, or UNSEEN.

    The first lookup in a mode hashes all its ids. That would dominate repeated calls, so later lookups use binary
    search over a cached sort order.
    """
    cache_key = ("id_sort_order", mode)
    mode_ids = model.ids[mode]
    if cache_key in model.cache:
        if model.cache[cache_key] is None:
            model.cache[cache_key] = arrow.to_numpy(pc.sort_indices(mode_ids.cast(arrow.TEXT)))
        order = model.cache[cache_key]
        index = bisect.bisect_left(order, id_text, key=lambda row: str(mode_ids[row].as_py()), hi=len(order) - 1)
        if str(mode_ids[order[index]].as_py()) == id_text:
            return int(order[index])
    model.cache.setdefault(cache_key, None)
    return int(ids.find_rows(mode_ids, arrow.from_strings([id_text]))[0])
