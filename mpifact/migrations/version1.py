"""Convert a checkpoint from version 1 to version 2.

Version 1 has a solver's internal arrays and a journal: a list of the name and the result of each step.
"""

from typing import Any, NamedTuple

import numpy as np

from mpifact.common import Array

type Fields = dict[str, Any]
type Arrays = dict[str, Array]
type Journal = list[Any]

_FINAL_PHASE = "iterations"
# The name of each Boolean snapshot in version 1, and its prefix in version 2.
_BOOLEAN_PREFIXES = {"now": "", "best": "best/", "shortest": "best/"}


class _Iteration(NamedTuple):
    number: int
    elapsed_milliseconds: float
    result: Any


def migrate_checkpoint(metadata: Fields, arrays: Arrays, value_scales: list[float] | None) -> tuple[Fields, Arrays]:
    """Return the state and the arrays in version 2.

    `value_scales` holds the completion fit's scale factors, which version 1 also applied, or is None for DBTF.
    """
    saved_state = metadata["state"]
    journal = metadata["journal"]
    shapes = [fingerprint[0] for fingerprint in metadata["identity"]["data"]]
    if value_scales is None:
        return _migrate_boolean_state(saved_state, journal), _migrate_boolean_arrays(saved_state, arrays, shapes[0])

    state = {"units": value_scales, "errors": saved_state["errors"], "draws": saved_state["draws"]}
    if saved_state["held"] or "best/0" in arrays:
        # The selected penalty was not saved, so a tuned run repeats its search, even from its final iterations.
        state["phase"] = "choosing"
        snapshot_names = ["best", "lowest", "rival"]
    else:
        has_test_data = metadata["identity"]["test data"] is not None
        state |= _migrate_untuned_state(journal, value_scales[0], has_test_data)
        snapshot_names = ["previous"]
    migrated_arrays = _migrate_completion_arrays("now", arrays, shapes, saved_state["biased"])
    for name in snapshot_names:
        if f"{name}/0" in arrays:
            migrated_arrays |= _migrate_completion_arrays(name, arrays, shapes, saved_state["biased"])
    return state, migrated_arrays


def _list_iterations(journal: Journal) -> list[_Iteration]:
    """Return the completed iterations. In `journal`, each iteration has a result record and then a "seconds" record."""
    indices = [index for index, (name, _) in enumerate(journal) if name == "seconds"]
    elapsed_times = 1000 * np.cumsum([journal[index][1] for index in indices])
    return [
        _Iteration(number, float(elapsed_time), journal[index - 1][1])
        for number, (index, elapsed_time) in enumerate(zip(indices, elapsed_times, strict=True), start=1)
    ]


def _migrate_boolean_state(saved_state: Fields, journal: Journal) -> Fields:
    """Return the state of a Boolean fit. A result in `journal` is (rank, error, loss, uncovered fraction, bits)."""
    iterations = _list_iterations(journal)
    step_names = [name for name, _ in journal]
    search_phase = "Tucker search" if "start_tucker" in step_names else "search"
    covers = {}
    for name, prefix in _BOOLEAN_PREFIXES.items():
        if name in saved_state:
            hexadecimal_mask, covered_counts = saved_state[name]
            mask = int(hexadecimal_mask, 16)
            components = [index for index in range(mask.bit_length()) if mask >> index & 1]
            covers[prefix] = components, covered_counts
    return {
        "phase": _FINAL_PHASE if iterations else search_phase,
        "history": [
            {"iteration": number, "elapsed_time": elapsed_time, "error": result[1]}
            for number, elapsed_time, result in iterations
        ],
        "losses": [iteration.result[2] for iteration in iterations],
        "draws": sum(name in ("grow", "try_move") for name in step_names),
        "covers": covers,
        "ranks": _list_rank_scores(journal),
    }


def _list_rank_scores(journal: Journal) -> list[Fields]:
    """Return the result with the minimum description length at each rank in `journal`. Only a rank search saved it."""
    results = [result for name, result in journal if name == "_figures"]
    scores = [{"rank": rank, "bits": bits, "error": error} for rank, error, _, _, bits in results if bits]
    scores.sort(key=lambda score: (score["rank"], -score["bits"]))
    return list({score["rank"]: score for score in scores}.values())


def _migrate_boolean_arrays(saved_state: Fields, arrays: Arrays, shape: list[int]) -> Arrays:
    """Return the factor matrices of every snapshot, unpacked from the bit-packed columns in `arrays`."""
    factors = {}
    for name, prefix in _BOOLEAN_PREFIXES.items():
        if name in saved_state:
            for mode, length in enumerate(shape):
                packed_columns = arrays[f"{name}/{mode}"].view(np.uint8)
                columns = np.unpackbits(packed_columns, axis=1, count=length, bitorder="little")
                factors[f"{prefix}factors/{mode + 1}"] = columns.T
    return factors


def _migrate_completion_arrays(name: str, arrays: Arrays, shapes: list[list[int]], is_biased: bool) -> Arrays:
    """Return the factors and biases of the snapshot `name`. `is_biased` describes the current factors.

    Version 1 has one matrix per mode: the factor columns, and then one bias column for each tensor of `shapes`.
    """
    prefix = "" if name == "now" else f"{name}/"
    mode_count = sum(map(len, shapes)) - len(shapes) + 1
    matrices = [arrays[f"{name}/{mode}"] for mode in range(mode_count)]
    rank = matrices[0].shape[1] - len(shapes)
    main_order = len(shapes[0])
    if name not in ("now", "previous"):
        is_biased = any(matrix[:, rank:].any() for matrix in matrices)
    migrated = {}
    for mode, matrix in enumerate(matrices):
        is_coupled = mode >= main_order
        tensor_prefix = f"{prefix}coupled_" if is_coupled else prefix
        mode_number = mode - main_order + 2 if is_coupled else mode + 1
        migrated[f"{tensor_prefix}factors/{mode_number}"] = matrix[:, :rank]
        if is_biased:
            migrated[f"{tensor_prefix}biases/{mode_number}"] = matrix[:, rank + 1 if is_coupled else rank]
            if not is_coupled and matrix[:, rank + 1 :].any():  # The shared mode has the biases of both tensors.
                migrated[f"{prefix}coupled_biases/1"] = matrix[:, rank + 1]
    return migrated


def _migrate_untuned_state(journal: Journal, value_scale: float, has_test_data: bool) -> Fields:
    """Return the state of a completion fit without a search. Errors in `journal` are divided by `value_scale`."""
    history = []
    losses = []
    descent_streak = 0
    for number, elapsed_time, (loss_before, loss, training_rmse, test_rmse) in _list_iterations(journal):
        descent_streak = descent_streak + 1 if loss < loss_before or number == 1 else 0
        losses.append(loss)
        history.append(
            {
                "iteration": number,
                "elapsed_time": elapsed_time,
                "training_rmse": training_rmse * value_scale,
                "test_rmse": None if test_rmse is None else test_rmse * value_scale,
            }
        )
    mean_only_rmse, bias_only_rmse = next(result for name, result in journal if name == "fit_biases")
    split = "test" if has_test_data else "train"
    summary = {
        f"mean_only_{split}_rmse": mean_only_rmse * value_scale,
        f"bias_only_{split}_rmse": bias_only_rmse * value_scale,
    }
    if history:
        summary |= {"train_rmse": history[-1]["training_rmse"], "test_rmse": history[-1]["test_rmse"]}
    return {
        "phase": _FINAL_PHASE,
        "history": history,
        "losses": losses,
        "epochs": len(history),
        "streak": descent_streak,
        "summary": summary,
    }
