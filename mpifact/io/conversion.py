"""Convert any supported input to a store."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mpifact
from mpifact.common import Array, format_count, log
from mpifact.errors import require
from mpifact.io.encoding import EncodedInput
from mpifact.io.formats import table_copies
from mpifact.io.formats.files import is_store
from mpifact.io.inference import name_matching
from mpifact.io.inference.audit import AuditChecks, audit_entries
from mpifact.io.options import InputSpec, ReadOptions, ReferenceSchema
from mpifact.io.reader_rules import ReaderRules
from mpifact.io.source import SkipReason
from mpifact.io.tensor_input import Data, TensorInput, UnknownCellsError, get_input_paths
from mpifact.parallel.communicator import Communicator
from mpifact.parallel.memory import get_memory_per_process
from mpifact.storage import arrow, ids
from mpifact.storage.progress import SETTINGS_STATE_KEY, ConversionProgress, ConversionState
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import Store
from mpifact.storage.store_writer import Workspace, compute_unknown_metadata, write_store

STORE_FILENAME = "tensor.h5"
COUPLED_STORE_FILENAME = "coupled.h5"
# The store metadata key for whether the values were checked for missing-value codes.
CODES_CHECKED_KEY = "codes_checked"

# Keys of `ConversionProgress.states`, which `EncodedInput` selects. The first is also the input's name in messages.
_MAIN_STATE_KEY = "the data"
_MARKED_STATE_KEY = "marked data"


@dataclasses.dataclass(frozen=True)
class ConversionTarget:
    """The location and settings of a new store, which is written to a new subdirectory of `directory`."""

    directory: Path
    is_resumable: bool = False  # Whether progress is saved, so that a later run can continue the conversion.
    rules: ReaderRules = dataclasses.field(default_factory=ReaderRules)


@dataclasses.dataclass(frozen=True)
class _ParsedTensor:
    """An input that has been parsed and has its rows assigned."""

    source: TensorInput
    encoded: EncodedInput
    mode_ids: list[ids.Ids]
    first_id: int  # The index base of integer ids.
    input_spec: InputSpec


class _BlankAttributeError(Exception):
    """Rows were skipped for a blank id, possibly in an attribute column. Parse again with `option_overrides`."""

    def __init__(self, option_overrides: dict[str, Any]) -> None:
        super().__init__(option_overrides)
        self.option_overrides = option_overrides


def create_workspace(progress: ConversionProgress, read_options: ReadOptions, comm: Communicator) -> Workspace:
    """Return a workspace with a budget of --memory megabytes or, by default, a quarter of a process's memory."""
    memory_bytes = read_options.memory * 10**6 if read_options.memory else get_memory_per_process(comm) // 4
    return Workspace(progress, memory_bytes)


def hash_conversion_inputs(
    inputs: Sequence[Data], read_options: ReadOptions, comm: Communicator, *settings: object
) -> str | None:
    """Return a hash of everything that a conversion depends on, or None if any of `inputs` is in memory.

    A file is identified by its path, size and timestamps.
    """
    input_paths = [get_input_paths(data, comm) or [] for data in inputs]
    if not all(input_paths):
        return None

    def compute_hash() -> str:
        signatures = [_list_file_signatures(paths) for paths in input_paths]
        dependencies = mpifact.__version__, signatures, dataclasses.replace(read_options, memory=None), settings
        return hashlib.sha256(repr(dependencies).encode()).hexdigest()

    return comm.run_on_root(compute_hash)


def _list_file_signatures(paths: list[Path]) -> list[tuple[Path, int, int, int]]:
    """Return the absolute path, size, mtime and ctime of each file in or below `paths`."""
    signatures = []
    for path in paths:
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            status = file.stat()
            signatures.append((file.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return signatures


def _hash_if_resumable(
    target: ConversionTarget, inputs: Sequence[Data], read_options: ReadOptions, comm: Communicator, *settings: object
) -> str | None:
    if not target.is_resumable:
        return None
    return hash_conversion_inputs(inputs, read_options, comm, target.rules.version, *settings)


def open_or_convert(
    data: Data, target: ConversionTarget, read_options: ReadOptions, input_spec: InputSpec, comm: Communicator
) -> Store:
    """Return `data` opened as a store, if it is a store that satisfies `input_spec`, or else converted in `target`."""
    paths = get_input_paths(data, comm) or []
    if len(paths) == 1 and comm.run_on_root(lambda: is_store(paths[0])) and not _modifies_entries(read_options):
        with comm.propagate_errors():
            store = Store(paths[0])
        reference = input_spec.reference
        has_mode_order = not reference or name_matching.find_permutation(store.names, reference.names) is None
        drops_unknown_cells = store.unknown_count and read_options.blank_is_zero
        if has_mode_order and _is_compatible(store, input_spec) and not drops_unknown_cells:
            store.verify_version_1(comm)
            if not reference:
                log.info(f"reading {store.path}: {store}")
            return store
        if input_spec.kind == "ones" and not (input_spec.keep_counts or store.has_event_counts or store.is_boolean):
            _check_boolean_conversion(store, read_options)
    return convert_tensor(data, target, read_options, input_spec, comm)


def _modifies_entries(read_options: ReadOptions) -> bool:
    """Return whether `read_options` could change the modes or the entries of a store."""
    selections = read_options.modes, read_options.value, read_options.shape, read_options.same_ids, read_options.sheet
    return any(selections) or read_options.duplicates != "keep" or read_options.missing is not None


def _is_compatible(store: Store, input_spec: InputSpec) -> bool:
    """Return whether `store` has the kind of entries that `input_spec` requires. Warns if event counts were lost."""
    if store.unknown_count:
        return input_spec.kind == "either" or input_spec.keep_unknown is not False
    if store.is_boolean and (input_spec.keep_counts or input_spec.allow_events):
        if store.metadata["repeats"]:
            log.warning(f"{store.path} has no counts of its duplicate entries; to keep them, convert with --implicit")
        return True
    if input_spec.keep_counts:
        return store.has_event_counts
    return input_spec.kind == "either" or store.is_boolean == (input_spec.kind != "values")


def _check_boolean_conversion(store: Store, read_options: ReadOptions) -> None:
    """Warn that the values of `store` are converted to 1. Raises InputError if missing values would become 0."""
    require(
        not store.has_dense_origin or store.entries >= math.prod(store.shape) or read_options.blank_is_zero,
        f"{store.path} omits the missing values of the matrix that it was converted from; to keep them as unknown "
        "cells, convert the matrix with --boolean, or pass --blank-is-zero if they are zeros",
    )
    log.warning(f"{store.path} has values, and nonzero values are read as 1; if they are ids, convert with --boolean")


def convert_tensor(
    data: Data,
    target: ConversionTarget,
    read_options: ReadOptions,
    input_spec: InputSpec,
    comm: Communicator,
    **metadata: object,
) -> Store:
    """Return a new store of `data` in `target`, with the additional `metadata`.

    The input is parsed again if the first pass finds unknown cells, or blanks in an attribute column.
    """
    input_hash = _hash_if_resumable(target, [data], read_options, comm, input_spec, metadata)
    with ConversionProgress.resume_or_create(target.directory, input_hash, comm) as progress:
        workspace = create_workspace(progress, read_options, comm)
        saved_settings = progress.states[SETTINGS_STATE_KEY].metadata
        while True:
            current_options = dataclasses.replace(read_options, **saved_settings.get("columns", {}))
            current_spec = input_spec
            if _MARKED_STATE_KEY in progress.states:
                current_spec = dataclasses.replace(input_spec, keep_unknown=True)
            try:
                tensor = _parse_tensor(data, current_options, current_spec, target.rules, workspace, comm)
                store, _ = _write_tensor(STORE_FILENAME, tensor, workspace, metadata)
                return store
            except UnknownCellsError:
                progress.states.pop(_MAIN_STATE_KEY, None)
                progress.states[_MARKED_STATE_KEY] = ConversionState()
            except _BlankAttributeError as error:
                progress.states.pop(_MAIN_STATE_KEY, None)
                progress.states.pop(_MARKED_STATE_KEY, None)
                saved_settings["columns"] = error.option_overrides


def convert_coupled_tensors(
    data: Data,
    coupled_data: Data,
    target: ConversionTarget,
    mode: str,
    coupled_shape: tuple[int, ...] | None,
    read_options: ReadOptions,
    input_spec: InputSpec,
    comm: Communicator,
) -> tuple[list[Store], int]:
    """Return new stores of `data` and `coupled_data`, and the index of `mode` in the first store.

    `mode` and the first mode of `coupled_data` share one id list. Options in `read_options` that select columns or
    set lengths apply only to `data`.
    """
    input_hash = _hash_if_resumable(target, [data, coupled_data], read_options, comm, input_spec, mode, coupled_shape)
    with ConversionProgress.resume_or_create(target.directory, input_hash, comm) as progress:
        workspace = create_workspace(progress, read_options, comm)
        main = _parse_tensor(data, read_options, input_spec, target.rules, workspace, comm)
        mode_names = main.source.first_source.names
        origin = main.source.first_source.origin
        shared_mode = name_matching.resolve_mode(mode_names, mode, "--coupled-mode")
        main_ids = main.mode_ids[shared_mode]

        shared_origin = dataclasses.replace(origin, units=[origin.get_unit(shared_mode)])
        reference = ReferenceSchema([mode_names[shared_mode]], [main_ids], shared_origin)
        coupled = _parse_tensor(
            coupled_data,
            dataclasses.replace(read_options.get_format_options(), shape=coupled_shape, empty_bins="drop"),
            InputSpec("values", coupled_reference=reference, allow_events=True),
            target.rules.get_coupled_rules(len(mode_names)),
            workspace,
            comm,
            "the coupled data",
        )
        require(
            main.source.has_event_counts or not coupled.source.has_event_counts,
            f"{coupled.source.name} has no values, so it can be coupled only to event data; see --implicit",
        )
        is_new = ids.find_rows(main_ids, coupled.mode_ids[0]) == ids.UNSEEN
        require(
            not is_new.all(),
            f"the first mode of {coupled.source.name} has no id in common with mode {mode} of {main.source.name}; "
            "see --coupled-mode",
        )
        new_ids = arrow.filter_by_mask(coupled.mode_ids[0], is_new)
        shared_ids = target.rules.merge_coupled_ids(main_ids, new_ids, origin.date_format)
        main.mode_ids[shared_mode] = shared_ids
        coupled.mode_ids[0] = shared_ids

        main_store, attribute_modes = _write_tensor(STORE_FILENAME, main, workspace, {}, shared_mode)
        coupled_store, _ = _write_tensor(COUPLED_STORE_FILENAME, coupled, workspace, {}, 0)
        removed_mode_count = sum(attribute_mode < shared_mode for attribute_mode in attribute_modes)
        return [main_store, coupled_store], shared_mode - removed_mode_count


def _parse_tensor(
    data: Data,
    read_options: ReadOptions,
    input_spec: InputSpec,
    rules: ReaderRules,
    workspace: Workspace,
    comm: Communicator,
    role: str = _MAIN_STATE_KEY,
) -> _ParsedTensor:
    """Return `data` parsed into `workspace`, with rows assigned by `rules`. `role` names it in messages."""
    read_options, input_spec = rules.adapt_options(read_options, input_spec)
    # A resumed conversion must split the input at the same offsets, even with another memory budget.
    batch_size = workspace.progress.states[SETTINGS_STATE_KEY].metadata.setdefault("piece", workspace.batch_size)
    source = TensorInput(data, read_options, input_spec, comm, role, batch_size)
    encoded = EncodedInput(source, workspace, comm)
    observed_ids = encoded.collect_ids()
    mode_ids = rules.assign_rows(source, observed_ids, input_spec, encoded.count_entries())
    return _ParsedTensor(source, encoded, mode_ids, rules.find_first_id(source, observed_ids), input_spec)


def _select_audit_checks(tensor: _ParsedTensor, coupled_mode: int | None) -> AuditChecks:
    source = tensor.source
    read_options = source.read_options
    first_source = source.first_source
    is_inferred = tensor.input_spec.row_id_policy != "literal" and not tensor.input_spec.reference
    has_measurements = is_inferred and source.has_values and not (source.has_event_counts or source.marks_unknown_cells)
    has_fixed_ids = first_source.ids or first_source.declared or read_options.shape
    is_long_table = first_source.origin.form == "long" and not has_fixed_ids
    has_removable_modes = first_source.may_have_attributes and not read_options.same_ids
    return AuditChecks(
        codes=has_measurements and ReadOptions(missing=first_source.origin.missing).infers_codes,
        summaries=has_measurements and is_long_table,
        attributes=is_inferred and is_long_table and has_removable_modes,
        variable_modes=first_source.variable_modes,
        coupled_mode=coupled_mode,
    )


def _write_tensor(
    filename: str,
    tensor: _ParsedTensor,
    workspace: Workspace,
    metadata: dict[str, Any],
    coupled_mode: int | None = None,
) -> tuple[Store, list[int]]:
    """Audit `tensor` and write it to `filename`. Return the store, and the input modes removed as attributes."""
    source = tensor.source
    comm = source.comm
    entries = tensor.encoded.to_tensor(tensor.mode_ids)
    checks = _select_audit_checks(tensor, coupled_mode)
    entries, origin, corrections = audit_entries(
        entries, source.first_source.origin, source.name, checks, workspace, comm
    )
    if corrections.attribute_modes and coupled_mode is None and tensor.encoded.count_skipped(SkipReason.NO_ID):
        mode_columns = [str(column + 1) for column in origin.columns or ()]
        value_column = "none" if origin.value_column is None else str(origin.value_column + 1)
        raise _BlankAttributeError({"modes": mode_columns, "value": value_column})

    has_missing_rows = tensor.encoded.count_skipped(SkipReason.NO_VALUE) or source.marks_unknown_cells
    needs_copy = origin.form == "wide" or has_missing_rows or corrections.codes or corrections.summary_rows
    with comm.propagate_errors():
        copy_metadata, datasets = _copy_table(tensor, bool(needs_copy)) if comm.is_root else ({}, {})
    metadata = metadata | copy_metadata | {"first_id": tensor.first_id, "origin": dataclasses.asdict(origin)}
    if source.has_event_counts:
        metadata["counted"] = True
    else:
        metadata[CODES_CHECKED_KEY] = tensor.input_spec.row_id_policy != "literal"

    def compute_metadata(merged_records: list[SpooledArray]) -> dict[str, Any]:
        return metadata | (compute_unknown_metadata(merged_records, comm) if source.marks_unknown_cells else {})

    entries = dataclasses.replace(entries, compute_metadata=compute_metadata, arrays=datasets)
    path = workspace.progress.directory / filename
    store = write_store(path, entries, _select_duplicate_policy(source), workspace, comm)
    log.info(f"stored {store}{_format_duplicate_note(store, source)}")
    return store, corrections.attribute_modes


def _select_duplicate_policy(source: TensorInput) -> str:
    """Return the policy by which `write_store` merges the entries of one cell."""
    if source.has_event_counts:
        return "net"
    if source.marks_unknown_cells:
        return "least"
    return source.read_options.duplicates


def _format_duplicate_note(store: Store, source: TensorInput) -> str:
    """Return a suffix for a log message that says how duplicate entries were handled, or "" if there were none."""
    duplicate_count = store.metadata["repeats"]
    if not duplicate_count:
        return ""
    if source.has_event_counts:
        action = "counted"
    elif store.metadata["duplicates"] == "keep":
        action = "kept as separate observations"
    elif store.metadata["duplicates"] == "merge":
        action = "merged"
    else:
        action = f"merged by {source.read_options.duplicates}"
    return f"; {format_count(duplicate_count, 'repeat')} {action}"


def _copy_table(tensor: _ParsedTensor, needs_copy: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metadata and the datasets of a copy of the input table, which `fill` reads.

    Both results are empty unless the input is a store that has a copy, or is a single table and `needs_copy` is true.
    """
    source = tensor.source
    first_source = source.first_source
    if source.has_event_counts or tensor.input_spec.reference or tensor.input_spec.coupled_reference:
        return {}, {}
    if first_source.store and len(source.sources) == 1:
        return table_copies.get_copy(first_source.store)
    if needs_copy and source.is_one_table:
        return table_copies.create_copy(first_source.reader.parts.tables, source.read_options)
    return {}, {}
