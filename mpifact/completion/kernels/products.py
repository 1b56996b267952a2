"""The kernel that computes the estimates of a fitted model."""

from collections.abc import Callable
from functools import cache

import numpy as np

from mpifact.common import Array
from mpifact.jit.compiler import compile_kernel
from mpifact.jit.vectors import load, prefetch, store

MAX_LANES = 64  # The maximum number of components in one kernel call.
_PREFETCH_DISTANCE = 16  # The number of cells between the prefetch of a factor row and its use.


@cache
def create_row_product_kernel(lane_count: int) -> Callable[..., None]:
    @compile_kernel
    def multiply_rows(products: Array, factor: Array, unseen_row: Array, rows: Array, first_column: int) -> None:
        """Multiply `products[i]` by `lane_count` elements of `factor[rows[i]]`, starting at `first_column`.

        A negative index in `rows` selects `unseen_row`.
        """
        for cell in range(len(rows)):
            prefetch_row = rows[np.uint64(min(cell + _PREFETCH_DISTANCE, len(rows) - 1))]
            prefetch(factor, prefetch_row * factor.shape[1] + first_column, lane_count)
            offset = rows[cell] * factor.shape[1] + first_column
            row = load(unseen_row, first_column, lane_count) if rows[cell] < 0 else load(factor, offset, lane_count)
            store(products, cell * lane_count, load(products, cell * lane_count, lane_count) * row)

    return multiply_rows
