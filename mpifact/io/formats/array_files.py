"""Load the array formats that a library parses in one call: NumPy, MATLAB and MatrixMarket."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from mpifact.errors import InputError, raise_if_ambiguous, require
from mpifact.io.formats import coordinates
from mpifact.io.formats.blocks import File, is_seekable, open_decompressed
from mpifact.io.options import ReadOptions

_MAX_BANNER_BYTES = 200
# The exceptions that NumPy, SciPy and Arrow raise for a malformed file.
_LIBRARY_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    RuntimeError,  # Raised by zipfile for an encrypted member or an unknown compression method.
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
)


@contextmanager
def wrap_library_errors(format_name: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Convert _LIBRARY_ERRORS and `extra_errors` to an InputError that names `format_name`."""
    try:
        yield
    except InputError:
        raise
    except (*_LIBRARY_ERRORS, *extra_errors) as error:
        raise InputError(f"the file is truncated, corrupt or not {format_name}; create it again ({error})") from None


def load_npy(file: File, read_options: ReadOptions) -> Any:
    with wrap_library_errors("a NumPy array"), open_decompressed(file) as stream:
        return np.load(str(file), mmap_mode="r") if is_seekable(file) else np.load(stream)


def load_npz(file: File, read_options: ReadOptions) -> Any:
    """Return a pydata/sparse or SciPy sparse array, the arrays `coords` and `values`, or a dense array."""
    with wrap_library_errors("a NumPy archive"), open_decompressed(file) as stream:
        arrays = np.load(stream)
        if {"data", "shape", "fill_value"} <= set(arrays):
            return coordinates.convert_pydata(arrays)
        if "format" in arrays:
            from scipy import sparse

            stream.seek(0)
            data = sparse.load_npz(stream)
            if hasattr(data, "check_format"):
                data.check_format()
            return data
        if "coords" in arrays:
            return arrays["coords"], _select_values(arrays, read_options)
        return _select_tensor(arrays, read_options) if "subs" in arrays else select_array(arrays, read_options)


def _select_values(arrays: Mapping[str, Any], read_options: ReadOptions) -> Any:
    """Return the array that has a value for each row of `coords`, or None if there is none."""
    if read_options.value is not None:
        return None if read_options.value.casefold() == "none" else select_array(arrays, read_options)
    if "values" in arrays:
        return arrays["values"]
    other_names = [name for name in arrays if name not in ("coords", "shape")]
    candidates = [
        name for name in other_names if arrays[name].shape in [(length,) for length in arrays["coords"].shape]
    ]
    raise_if_ambiguous(
        candidates,
        f"the archive contains coords and {', '.join(candidates)}, but no array named values; name it with --value, "
        "or pass --value=none",
    )
    return None


def load_mat(file: File, read_options: ReadOptions) -> Any:
    from scipy import io

    with wrap_library_errors("a MATLAB file", io.matlab.MatReadError), open_decompressed(file) as stream:
        variables = io.loadmat(stream, spmatrix=False)
        return _select_tensor(
            {name: array for name, array in variables.items() if not name.startswith("__")}, read_options
        )


def _select_tensor(arrays: Mapping[str, Any], read_options: ReadOptions) -> Any:
    """Return the result of `select_array`, or a sparse tensor from the arrays or struct fields `subs` and `vals`."""
    sptensors = {
        name: {field: array[field].item() for field in array.dtype.names}
        for name, array in arrays.items()
        if {"subs", "vals"} <= set(array.dtype.names or ()) and array.size == 1
    }
    if "subs" in arrays and "vals" in arrays:
        sptensors["vals"] = dict(arrays)
    if read_options.value in sptensors:
        return coordinates.convert_sptensor(sptensors[read_options.value])
    if read_options.value is not None or not sptensors:
        return select_array(arrays, read_options)
    names = [*sptensors, *(name for name, array in arrays.items() if name != "subs" and _is_tensor(array))]
    raise_if_ambiguous(len(names) > 1, f"the file contains the tensors {', '.join(names)}; name one with --value")
    return coordinates.convert_sptensor(sptensors[names[0]])


def _is_tensor(array: Any) -> bool:
    """Return whether `array` is numeric and has at least two axes longer than 1."""
    return array.dtype.kind in "biuf" and sum(length > 1 for length in array.shape) > 1


def select_array(arrays: Mapping[str, Any], read_options: ReadOptions) -> Any:
    """Return the element of `arrays` that --value names, or else the only array that could be a tensor."""
    name_list = ", ".join(arrays) or "no arrays"
    if read_options.value is not None:
        require(
            read_options.value in arrays, f"--value names {read_options.value!r}, but the input contains {name_list}"
        )
        return arrays[read_options.value]
    candidates = [array for array in arrays.values() if _is_tensor(array)]
    if not candidates and len(arrays) == 1:
        candidates = [array for array in arrays.values() if array.dtype.kind in "biuf"]
    require(candidates, f"no array is numeric with 2 or more modes; the input contains {name_list}")
    require(len(candidates) == 1, f"the input contains the arrays {name_list}; name one with --value")
    return candidates[0]


def is_general_coordinate_matrix(file: File) -> bool:
    """Return whether the MatrixMarket `file` has one line for each entry, so that the text reader can parse it."""
    with open_decompressed(file) as stream:
        banner = stream.readline(_MAX_BANNER_BYTES).lower().split()
    supported_banners = [[b"coordinate", field, b"general"] for field in (b"real", b"integer", b"pattern")]
    return banner[2:] in supported_banners


def load_matrix_market(file: File, read_options: ReadOptions) -> Any:
    from scipy import io

    with wrap_library_errors("MatrixMarket"), open_decompressed(file) as stream:
        is_pattern = b"pattern" in stream.readline(_MAX_BANNER_BYTES).lower()
    with wrap_library_errors("MatrixMarket", MemoryError), open_decompressed(file) as stream:
        matrix = io.mmread(stream, spmatrix=False)
    if isinstance(matrix, np.ndarray):
        return matrix
    return coordinates.convert_scipy(
        matrix.astype(bool) if is_pattern else matrix, str(file), sum_duplicates=False, first_id=1
    )
