"""Conversion of results to pandas DataFrames."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.common import Array
from mpifact.models.fitted_model import FittedModel
from mpifact.storage import ids


def create_cell_frame(column_names: list[str], batches: list[tuple[list[pa.Array], Array]]) -> Any:
    """Return a DataFrame of `batches`, each a list of id columns and an array with a number or a row for each cell.

    It is built from blocks, because the DataFrame constructor takes longer than ranking one context's items.
    """
    import pandas as pd
    from pandas.api.internals import create_dataframe_from_blocks

    if not batches:
        return pd.DataFrame(columns=column_names)
    header = _create_header(tuple(column_names))
    blocks = []
    for chunks in zip(*(id_columns for id_columns, _ in batches), strict=True):
        column = pa.concat_arrays(ids.cast_to_common_type(chunks))
        if column.type == pa.int64():
            blocks.append(np.array(column)[None])
        else:
            blocks.append(pd.arrays.ArrowStringArray(column, dtype=header.dtype))
    numbers = np.concatenate([batch_numbers for _, batch_numbers in batches])
    blocks += [column[None] for column in np.atleast_2d(numbers.T)]
    indexed_blocks = [(block, np.array([index])) for index, block in enumerate(blocks)]
    return create_dataframe_from_blocks(indexed_blocks, pd.RangeIndex(len(numbers)), header.view())


@lru_cache
def _create_header(column_names: tuple[str, ...]) -> Any:
    import pandas as pd

    return pd.Index(column_names, pd.StringDtype("pyarrow", np.nan))


def create_factor_frame(model: FittedModel, mode: int) -> Any:
    """Return the factor matrix of `mode`, indexed by id, with columns numbered from 1 and then any biases."""
    import pandas as pd

    index = pd.Index(model.labels[mode], name=model.column_names[mode])
    frame = pd.DataFrame(np.array(model.factors[mode]), index, range(1, model.rank + 1))
    if model.biases:
        frame["bias"] = np.array(model.biases[mode])
    return frame
