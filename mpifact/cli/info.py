"""The `mpifact info` command."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from mpifact.boolean import dbtf
from mpifact.boolean.settings import BooleanSettings
from mpifact.cli import console, options
from mpifact.common import format_bytes
from mpifact.completion.footprint import DEFAULT_PROFILE, estimate_footprint
from mpifact.completion.settings import CompletionSettings
from mpifact.errors import require
from mpifact.io.conversion import ConversionTarget, open_or_convert
from mpifact.io.inference.rules import DecisionRecord, trace_decisions
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.parallel.communicator import Communicator
from mpifact.runtime.output_directory import create_temporary_directory
from mpifact.runtime.settings import FitSettings
from mpifact.storage.store import Store

USAGE = f"""Show how a fit reads a file, its shape, and the memory that the fit needs. By default the fit is sals.
With --verbose, also show the rule and the reason for each decision about a table's header, form and columns.

Usage:
  mpifact info <tensor>... [options]

Describing:
  --rank=K             The rank for the memory estimate (default: {FitSettings.rank}).
  --boolean            Read as dbtf does: a listed cell is a one, unless its value is 0.
  --implicit           Read as sals --implicit does: each row is an event, and a cell's repeats are counted.
{options.READ_OPTIONS_HELP}"""

_PROCESS_COUNTS = (1, 4, 16, 64, 256)


def run_command(arguments: list[str]) -> None:
    keywords = options.parse_arguments(USAGE, arguments)
    comm = Communicator.from_mpi(None)
    input_spec = _select_input_spec(bool(keywords.get("boolean")), bool(keywords.get("implicit")))
    settings = FitSettings.from_keywords(keywords)
    read_options = ReadOptions.from_keywords(keywords)
    is_verbose = keywords.get("verbose", False)
    with create_temporary_directory(comm) as directory:
        with _print_decisions() if is_verbose else contextlib.nullcontext():
            store = open_or_convert(keywords["tensor"], ConversionTarget(directory), read_options, input_spec, comm)
        console.print_result(comm.run_on_root(lambda: "\n".join(_describe_store(store, settings))))


def _select_input_spec(is_boolean: bool, is_implicit: bool) -> InputSpec:
    """Return the `InputSpec` of dbtf if `is_boolean`, of sals --implicit if `is_implicit`, and otherwise of sals."""
    require(not (is_boolean and is_implicit), "pass only one of --boolean and --implicit")
    if is_boolean:
        return InputSpec("ones", keep_unknown=None)
    if is_implicit:
        return InputSpec("ones", keep_counts=True)
    return InputSpec("values", keep_unknown=None, allow_events=True)


def _print_decisions() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that prints each distinct inference decision immediately, before any error."""
    printed_records = set()

    def print_record(record: DecisionRecord) -> None:
        if record not in printed_records:
            printed_records.add(record)
            console.print_result(f"{record.decision:<8} {record.verdict} (rule {record.rule}): {record.reason}")

    return trace_decisions(print_record)


def _describe_store(store: Store, settings: FitSettings) -> Iterator[str]:
    """Yield the lines of the report on `store`, with the memory estimate for the rank in `settings`."""
    if store.is_boolean:
        kind = "Boolean"
    elif store.has_event_counts:
        kind = "events"
    else:
        kind = "valued"
    entry_count = store.entries - store.unknown_count
    unknown_suffix = f", and {store.unknown_count:,} unknown cells" if store.unknown_count else ""
    yield f"kind     {kind}"
    yield f"shape    {' x '.join(f'{length:,}' for length in store.shape)}"
    yield f"entries  {entry_count:,}{unknown_suffix}"
    yield f"density  {entry_count / math.prod(store.shape):.3g}"
    yield f"repeats  {store.metadata['repeats']:,} ({store.metadata['duplicates']})"
    for mode, (name, ids) in enumerate(zip(store.names, store.ids, strict=True)):
        counts = np.diff(store.read_offsets(mode))
        name_prefix = "" if name.isdecimal() else f"{name}: "
        yield (
            f"mode {mode + 1}   {name_prefix}{len(ids):,} ids, {ids[0]} to {ids[-1]}; "
            f"{np.count_nonzero(counts == 0):,} empty; entries per id: median {np.median(counts):,.0f}, "
            f"maximum {counts.max():,}"
        )
    if planted := store.metadata.get("planted"):
        yield f"planted  {planted['kind']}, with an {'RMSE' if store.has_values else 'error'} of {planted['error']:,}"
    yield f"memory   {_describe_memory(store, settings)}"


def _describe_memory(store: Store, settings: FitSettings) -> str:
    """Return the estimated memory per process of a fit of `store` with `settings`, for each of `_PROCESS_COUNTS`."""
    if store.is_boolean:
        command = "dbtf"
        footprint = dbtf.estimate_footprint(store, BooleanSettings(rank=settings.rank))
    else:
        command = "sals"
        footprint = estimate_footprint([store], CompletionSettings(rank=settings.rank), DEFAULT_PROFILE)
    estimates = ", ".join(
        f"{format_bytes(footprint.compute_bytes_per_process(count))} on {count}" for count in _PROCESS_COUNTS
    )
    if footprint.shared_bytes:
        estimates += f"; and {format_bytes(footprint.shared_bytes)} on each machine"
    return f"per process for {command} at rank {settings.rank}: {estimates}"
