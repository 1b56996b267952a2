"""Convert SciPy, pydata/sparse and MATLAB sparse tensors to coordinate lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpifact.common import Array, format_count, log
from mpifact.errors import require


@dataclass(frozen=True)
class Coordinates:
    """A coordinate list. `columns` has each mode's ids, starting at `first_id`. `shape` is empty if undeclared."""

    columns: Sequence[Array]
    values: Array
    shape: Sequence[int] = ()
    first_id: int = 0


def convert_scipy(array: Any, name: str, sum_duplicates: bool, first_id: int) -> Coordinates:
    """Return the stored entries of a SciPy sparse `array`. `sum_duplicates` adds duplicate entries, as SciPy does."""
    entries = array.tocoo(copy=True)
    if array.format == "bsr":  # BSR blocks are padded with zeros.
        entries.eliminate_zeros()
    stored_count = entries.nnz
    if sum_duplicates:
        entries.sum_duplicates()
    if entries.nnz < stored_count and entries.dtype != bool:
        duplicates = format_count(stored_count - entries.nnz, "duplicate")
        log.warning(f"{name} has {duplicates}, summed as in SciPy; --duplicates chooses another rule")
    columns = [index.astype(np.int64) + first_id if first_id else index for index in entries.coords]
    return Coordinates(columns, entries.data, entries.shape, first_id)


def convert_pydata(arrays: Mapping[str, Any]) -> Coordinates:
    """Return the entries of a pydata/sparse COO or GCXS array, given the `arrays` that its save_npz writes."""
    fill_value = np.asarray(arrays["fill_value"]).item()
    require(
        not fill_value or fill_value != fill_value,
        f"a pydata/sparse array with fill_value={fill_value} is not supported, since absent cells must be 0 or NaN; "
        "convert it to a dense array",
    )
    shape = tuple(map(int, arrays["shape"]))
    columns = list(arrays["coords"]) if "coords" in arrays else _expand_gcxs(arrays, shape)
    return _check_bounds(Coordinates(columns, arrays["data"], shape))


def convert_sptensor(fields: Mapping[str, Any]) -> Coordinates:
    """Return the entries of MATLAB's `subs`, `vals` and optional `size`. Ids start at 1 unless a 0 occurs."""
    subscripts = fields["subs"]
    values = np.ravel(fields["vals"])
    require(
        subscripts.ndim == 2 and len(subscripts) == len(values) and not (subscripts % 1).any(),
        f"subs must have a row of integers for each of the {len(values):,} vals; its shape is {subscripts.shape}",
    )
    sizes = [np.ravel(fields[name]) for name in ("size", "siz", "shape") if name in fields]
    shape = tuple(map(int, sizes[0])) if sizes else ()
    return _check_bounds(Coordinates(list(subscripts.astype(np.int64).T), values, shape, int(subscripts.all())))


def _expand_gcxs(arrays: Mapping[str, Any], shape: tuple[int, ...]) -> list[Array]:
    """Return each mode's indices from the GCXS `arrays`. GCXS is CSR with the compressed axes as rows."""
    row_axes = arrays["compressed_axes"].tolist()
    column_axes = [axis for axis in range(len(shape)) if axis not in row_axes]
    row_lengths = np.diff(arrays["indptr"]).astype(np.int64)
    rows = np.repeat(np.arange(len(row_lengths)), row_lengths)
    row_indices = np.unravel_index(rows, [shape[axis] for axis in row_axes])
    column_indices = np.unravel_index(arrays["indices"].astype(np.int64), [shape[axis] for axis in column_axes])
    indices = dict(zip(row_axes + column_axes, row_indices + column_indices, strict=True))
    return [indices[axis] for axis in range(len(shape))]


def _check_bounds(entries: Coordinates) -> Coordinates:
    """Return `entries`. Raises InputError if `entries` are inconsistent with the declared shape."""
    order = len(entries.columns)
    require(
        len(entries.shape) in (0, order), f"the cells have {order} ids each, but the declared shape is {entries.shape}"
    )
    for mode, (column, length) in enumerate(zip(entries.columns, entries.shape, strict=False)):
        is_outside = (column < entries.first_id) | (column >= entries.first_id + length)
        require(
            not is_outside.any(), f"an id of mode {mode + 1} is out of range for the declared shape {entries.shape}"
        )
    return entries
