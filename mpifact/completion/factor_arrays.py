"""Convert between this process's factor rows and the named arrays of a checkpoint or a model."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mpifact.common import Array
from mpifact.completion.factor_state import FactorState, Snapshot
from mpifact.storage.hdf5 import DistributedArray

TENSOR_PREFIXES = ("", "coupled_")


def _iterate_array_layout(state: FactorState, rank: int) -> Iterator[tuple[str, int, slice | int]]:
    """Yield each array's name, its mode's index, and the index of its columns in `Factors.local_columns`."""
    for tensor_index, tensor in enumerate(state.tensors):
        prefix = TENSOR_PREFIXES[tensor_index]
        for mode_number, mode_index in enumerate(tensor.modes, 1):
            yield f"{prefix}factors/{mode_number}", mode_index, slice(rank)
            yield f"{prefix}biases/{mode_number}", mode_index, rank + tensor_index


def export_snapshot(
    state: FactorState, snapshot: Snapshot, prefix: str = "", means: Sequence[float] = ()
) -> dict[str, DistributedArray]:
    """Return the arrays of `snapshot`, with `prefix` before their names. `means` defaults to the tensors' means."""
    arrays = export_variances(state, snapshot.variances, prefix)
    if snapshot.has_biases:
        means = means or [tensor.mean for tensor in state.tensors]
        for tensor_prefix, mean in zip(TENSOR_PREFIXES, means, strict=False):
            arrays[f"{prefix}{tensor_prefix}mean"] = DistributedArray.from_replicated(np.array([mean]), state.comm)
    rank = state.count_components(snapshot.columns)
    for name, mode_index, column_index in _iterate_array_layout(state, rank):
        if snapshot.has_biases or "factors" in name:
            mode = state.modes[mode_index]
            local_rows = snapshot.columns[mode_index][column_index].T
            arrays[prefix + name] = DistributedArray(local_rows, mode.owned_rows.start, mode.length)
    return arrays


def import_snapshot(state: FactorState, arrays: Mapping[str, Array], prefix: str) -> Snapshot:
    """Return this process's rows of the set of factors in `arrays` whose names start with `prefix`."""
    rank = arrays[f"{prefix}factors/1"].shape[1]
    columns = [
        np.zeros((rank + len(state.tensors), mode_columns.shape[1]), mode_columns.dtype)
        for mode_columns in state.factors.local_columns
    ]
    for name, mode_index, column_index in _iterate_array_layout(state, rank):
        if prefix + name in arrays:
            columns[mode_index][column_index] = arrays[prefix + name][state.modes[mode_index].owned_rows].T
    variances = import_variances(state, arrays, prefix) if prefix else []
    return Snapshot(columns, f"{prefix}biases/1" in arrays, variances)


def export_mode_rows(state: FactorState, name: str, local_rows: Sequence[Array]) -> dict[str, DistributedArray]:
    """Return the arrays `name`/1, `name`/2 and so on, given this process's rows for each of the first modes."""
    return {
        f"{name}/{mode.index + 1}": DistributedArray(rows, mode.owned_rows.start, mode.length)
        for mode, rows in zip(state.modes, local_rows, strict=False)
    }


def import_mode_rows(state: FactorState, name: str, arrays: Mapping[str, Array]) -> list[Array]:
    """Return the `local_rows` that `export_mode_rows` was given."""
    keys = [f"{name}/{mode.index + 1}" for mode in state.modes]
    return [
        np.array(arrays[key][mode.owned_rows]) for key, mode in zip(keys, state.modes, strict=True) if key in arrays
    ]


def export_variances(state: FactorState, variances: Sequence[Array], prefix: str = "") -> dict[str, DistributedArray]:
    return export_mode_rows(state, f"{prefix}variances", [mode_variances.T for mode_variances in variances])


def import_variances(state: FactorState, arrays: Mapping[str, Array], prefix: str = "") -> list[Array]:
    return [rows.T for rows in import_mode_rows(state, f"{prefix}variances", arrays)]


def rescale_columns(state: FactorState, columns: list[Array], value_ratios: Sequence[float]) -> None:
    """Change `columns` in place to the factors of tensors whose values are multiplied by `value_ratios`."""
    rank = state.count_components(columns)
    main_order = len(state.tensors[0].modes)
    main_ratio = value_ratios[0] ** (1 / main_order)
    for mode_index, mode_columns in enumerate(columns):
        if mode_index < main_order:
            mode_columns[:rank] *= main_ratio
        else:
            mode_columns[:rank] *= (value_ratios[1] / main_ratio) ** (1 / (len(columns) - main_order))
        mode_columns[rank:] *= [[ratio] for ratio in value_ratios]
