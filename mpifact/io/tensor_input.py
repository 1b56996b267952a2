"""Open the sources of any input, and distribute their spans round-robin over the processes."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpifact.common import expand_path, format_count, log
from mpifact.errors import InputError, require
from mpifact.io import batches, bounds
from mpifact.io.formats import files
from mpifact.io.formats.arrays import open_object
from mpifact.io.formats.table_copies import TableCopy
from mpifact.io.inference import name_matching
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.source import Batch, SkipReason, Source, prefix_errors, read_or_locate_error
from mpifact.io.table_reader import create_table_sources
from mpifact.io.wide_reader import index_records
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow
from mpifact.storage.store_writer import MAX_BATCH_SIZE

Data = Any  # One or more paths, or an in-memory table, array or sparse tensor.

# The skip reasons for which a skipped row may have been intended as an entry.
_DATA_LOSS_REASONS = (SkipReason.NO_ID, SkipReason.NO_VALUE, SkipReason.LIKE_COMMENT)
_WARNING_REASONS = (*_DATA_LOSS_REASONS, SkipReason.UNKNOWN, SkipReason.NEGATIVE)


def get_input_paths(data: Data, comm: Communicator) -> list[Path] | None:
    """Return the paths in process 0's `data`, or None if `data` is an in-memory object. This is collective."""

    def parse_paths() -> list[Path] | None:
        items = data if isinstance(data, list) and data else [data]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return None
        return [expand_path(item) for item in items]

    return comm.run_on_root(parse_paths)


class UnknownCellsError(Exception):
    """A Boolean input has unknown cells. The caller must read it again with `InputSpec.keep_unknown` set."""


class NoEntriesError(InputError):
    """The entire input was read, and it has no entry with a value."""


class TensorInput:
    """The opened sources of one tensor, validated to have the same modes."""

    def __init__(
        self,
        data: Data,
        read_options: ReadOptions,
        input_spec: InputSpec,
        comm: Communicator,
        role: str = "the data",
        batch_size: int = MAX_BATCH_SIZE,
    ) -> None:
        """Open `data`. This is collective.

        `role` names in-memory data in messages. A wide table is always read in spans of about `batch_size` cells.
        """
        self.read_options = read_options
        self.comm = comm
        self.role = role
        self.batch_size = batch_size
        self._data = data
        self._input_spec = input_spec
        sources = self._open_sources()
        self.first_source = sources[0]
        self.name = self.first_source.name
        if len(sources) > 1:
            self.name += f" and {len(sources) - 1} more"
        has_observed_values = self.first_source.has_values and input_spec.kind in ("values", "either")
        self.has_known_ids = input_spec.reference is not None or input_spec.row_id_policy == "literal"
        self.has_event_counts = input_spec.keep_counts or (input_spec.allow_events and not has_observed_values)
        self.marks_unknown_cells = bool(input_spec.keep_unknown)
        self.has_values = has_observed_values or self.has_event_counts or self.marks_unknown_cells
        for source in sources:
            self._validate_source(source)
        self.sources = [self._align_modes(source) for source in sources]
        descriptions = dict.fromkeys(source.origin.how for source in self.sources)
        log.info(f"reading {self.name}: {' / '.join(descriptions)}")

    @property
    def is_one_table(self) -> bool:
        """Whether all sources are parts of one table that this process can read."""
        reader = self.first_source.reader
        return bool(reader) and all(source.reader is reader for source in self.sources)

    def reopen(self, kind: Any, read_options: ReadOptions | None = None) -> TensorInput:
        """Return the same data, opened with `kind` as its `InputSpec.kind`, and optionally other `read_options`."""
        input_spec = replace(self._input_spec, kind=kind)
        return TensorInput(
            self._data, read_options or self.read_options, input_spec, self.comm, self.role, self.batch_size
        )

    def _open_sources(self) -> list[Source]:
        paths = get_input_paths(self._data, self.comm)
        if isinstance(self._data, TableCopy):
            sources = create_table_sources(self._data.tables, self.read_options, self._input_spec)
            return index_records(sources, self.batch_size, self.comm)
        if paths is None:
            opener = partial(open_object, self._data, self.role, self.read_options, self._input_spec)
            return [self._open_source(self.role, opener, is_root_only=True)]
        return self._open_files(paths)

    def _open_files(self, paths: list[Path]) -> list[Source]:
        with self.comm.propagate_errors():
            input_files = files.list_input_files(paths)
            table_files = [input_file for input_file in input_files if input_file.is_table]
            table_sources = files.open_tables(table_files, self.read_options, self._input_spec)
        indexed_sources = index_records(list(table_sources.values()), self.batch_size, self.comm)
        table_sources = dict(zip(table_sources, indexed_sources, strict=True))
        sources = []
        for input_file in input_files:
            name = str(input_file.file)
            if not input_file.is_table:
                opener = partial(files.open_array, input_file, self.read_options, self._input_spec)
                sources.append(self._open_source(name, opener, input_file.requires_serial_read))
            elif name in table_sources:  # An empty part of a table has no source.
                sources.append(table_sources[name])
        require(sources, f"{paths[0]}: it has no entries")
        return sources

    def _open_source(self, name: str, opener: Callable[[], Source], is_root_only: bool) -> Source:
        """Return the source from `opener`. If `is_root_only`, the other processes get a stub that has no spans."""
        source = cast(Source, None)
        with self.comm.propagate_errors(), prefix_errors(name):
            if self.comm.is_root or not is_root_only:
                [source] = index_records([opener()], self.batch_size, Communicator.create_serial())
        if is_root_only:
            stub = self.comm.run_on_root(lambda: _create_stub(source))
            return replace(source, is_root_only=True) if self.comm.is_root else stub
        if source.store:
            source.store.verify_version_1(self.comm)
        return source

    def _get_expected_mode_names(self) -> list[str]:
        reference = self._input_spec.reference
        return list(reference.names if reference else self.first_source.names)

    def _validate_source(self, source: Source) -> None:
        """Raise InputError if `source` is incompatible with the tensor's modes, its values or the read options."""
        reference = self._input_spec.reference
        order = len(source.names)
        expected_order = len(self._get_expected_mode_names())
        reference_name = "the tensor" if reference else self.first_source.name
        require(order == expected_order, f"{source.name} has {order} modes, but {reference_name} has {expected_order}")
        requires_values = self.has_values or self._input_spec.kind == "values"
        if requires_values and not (self.has_event_counts or self.marks_unknown_cells):
            require(source.has_values, f"{source.name} has no values; use dbtf for a Boolean tensor")
        if self.read_options.column_codes and not (reference or self._input_spec.coupled_reference):
            require(source.is_table, f"{source.name} is not a table, so --missing cannot name a column of it")
        shape = self.read_options.shape
        if shape:
            require(len(shape) == order, f"{source.name}: it has {order} modes, but --shape has {len(shape)} lengths")

    def _align_modes(self, source: Source) -> Source:
        """Return `source` with its modes in the tensor's order, if its mode names permute the tensor's mode names."""
        if self.read_options.modes:
            return source
        expected_names = self._get_expected_mode_names()
        permutation = name_matching.find_permutation(source.names, expected_names)
        if permutation is None:
            return source

        def read_permuted(span: Any) -> Batch:
            batch = source.read(span)
            return replace(batch, ids=[batch.ids[mode] for mode in permutation])

        ids = [source.ids[mode] for mode in permutation] if source.ids else []
        return replace(source, read=read_permuted, names=expected_names, ids=ids)

    def iterate_batches(self, batch_size: int) -> Iterator[Batch | None]:
        """Yield this process's batch, or None, in each round, in input order. All processes run the same rounds."""
        for batch in self.resume_batches(Counter(), batch_size):
            self.comm.stop_if_signalled()
            yield batch

    def resume_batches(self, counts: Counter[str], batch_size: int) -> Iterator[Batch | None]:
        """Yield the batches that the processes' `counts` do not record as read, and update `counts`.

        `batch_size` must equal the batch size of the run that produced `counts`.
        """
        first_row_number = int(self.comm.allreduce_scalar(counts["numbered"]))
        rounds = self._read_round_robin(batch_size, self._read_batch, counts)
        if any(source.has_numbered_rows for source in self.sources):
            rounds = self._offset_row_numbers(rounds, first_row_number)
        for batch in rounds:
            if batch is not None:
                counts.update({reason.name: count for reason, count in batch.skipped.items()})
                counts["entries"] += len(batch)
                counts["numbered"] += batch.unlabelled_row_count
            yield batch
        totals = sum(self.comm.allgather(counts), Counter[str]())
        skipped = Counter({reason: totals[reason.name] for reason in SkipReason})
        has_unknown_cells = skipped[SkipReason.UNKNOWN] or skipped[SkipReason.NO_VALUE]
        if has_unknown_cells and self._input_spec.kind == "ones" and self._input_spec.keep_unknown is None:
            raise UnknownCellsError
        self._log_skipped_rows(skipped)
        self._check_entry_count(totals["entries"], skipped)

    def raise_id_error(self, batch_size: int, mode: int, label: str, message: str) -> NoReturn:
        """Raise InputError with `message`, located at the first row whose id in `mode` is `label`.

        This method rereads the input, to locate an id that can be validated only after the entire input is read.
        """

        def read_and_check(source: Source, span: Any) -> Batch:
            batch = self._read_batch(source, span)
            is_match = pc.equal(batch.ids[mode].dictionary.cast(arrow.TEXT), arrow.to_text_scalar(label))
            require(not is_match.true_count, message)
            return batch

        for _ in self._read_round_robin(batch_size, read_and_check, Counter()):
            pass
        raise InputError(f"{self.name}: {message}")

    def _read_round_robin(
        self, batch_size: int, read: Callable[[Source, Any], Batch], counts: Counter[str]
    ) -> Iterator[Batch | None]:
        """Yield the result of `read` for this process's span in each round, skipping the spans recorded in `counts`."""

        def create_tasks(source: Source) -> Iterator[Callable[[], Batch]]:
            with prefix_errors(source.name):
                for span in source.spans(batch_size):
                    yield partial(read_or_locate_error, source.name, partial(read, source), span)

        source_groups = itertools.groupby(self.sources, lambda source: source.is_root_only)
        for group_index, (is_root_only, sources) in enumerate(source_groups):
            count_key = f"spans {group_index}"
            tasks = itertools.chain.from_iterable(map(create_tasks, sources))
            remaining_tasks = itertools.islice(tasks, int(self.comm.allreduce_scalar(counts[count_key])), None)
            for batch in self.comm.run_round_robin(remaining_tasks, root_only=is_root_only):
                counts[count_key] += batch is not None
                yield batch

    def _read_batch(self, source: Source, span: Any) -> Batch:
        """Return the validated entries in `span` of `source`, except entries with a summary id of the reference."""
        batch = source.read(span)
        bounds.check_id_bounds(batch, source, self.read_options)
        if self._input_spec.kind == "cells":  # Skipping a query row would misalign the estimates with the input.
            require(not batch.skipped[SkipReason.NO_ID], "an id is missing in 1 row; fill it in, or remove the row")
        elif self._input_spec.reference:
            batch = batches.drop_ids(batch, self._input_spec.reference.origin.summary_ids, SkipReason.TOTAL)
        if self.has_event_counts and batch.values is not None:
            batch.skipped[SkipReason.NEGATIVE] += int(np.count_nonzero(batch.values < 0))
        return self._convert_values(batch)

    def _convert_values(self, batch: Batch) -> Batch:
        """Return `batch` with values only if the tensor has values. Boolean and event tensors omit their zeros."""
        has_counts_or_marks = self.has_event_counts or self.marks_unknown_cells
        if batch.values is None:
            return replace(batch, values=np.ones(len(batch))) if has_counts_or_marks else batch
        if self.has_values and not has_counts_or_marks:
            return batch
        if self._input_spec.kind == "cells" or batch.values.all():
            return batch if has_counts_or_marks else replace(batch, values=None)
        nonzero_rows = np.flatnonzero(batch.values)
        skipped = batch.skipped + Counter({SkipReason.ZERO: len(batch) - len(nonzero_rows)})
        values = batch.values[nonzero_rows] if has_counts_or_marks else None
        return Batch([batches.select_rows(column, nonzero_rows) for column in batch.ids], values, skipped)

    def _offset_row_numbers(self, rounds: Iterator[Batch | None], first_number: int) -> Iterator[Batch | None]:
        """Yield `rounds` with each batch's local row numbers made global, starting at `first_number`."""
        for batch in rounds:
            row_count = 0 if batch is None else batch.unlabelled_row_count
            local_offset, round_count = self.comm.compute_offset_and_total(row_count)
            if batch is not None and row_count:
                offset = arrow.to_number_scalar(first_number + local_offset, pa.int64())
                row_ids = batches.replace_labels(batch.ids[0], pc.add(batch.ids[0].dictionary, offset))
                batch = replace(batch, ids=[row_ids, *batch.ids[1:]])
            first_number += round_count
            yield batch

    def _log_skipped_rows(self, skipped: Counter[SkipReason]) -> None:
        """Log the counts in `skipped`, with a warning for each reason that may affect the fit."""
        lost_count = sum(skipped[reason] for reason in _DATA_LOSS_REASONS)
        if lost_count:
            details = [reason.format_count(skipped[reason]) for reason in _DATA_LOSS_REASONS if skipped[reason]]
            log.warning(f"skipped {format_count(lost_count, 'row')} of {self.name}: {', '.join(details)}")
        if skipped[SkipReason.UNKNOWN]:
            unknown_cells = SkipReason.UNKNOWN.format_count(skipped[SkipReason.UNKNOWN])
            log.warning(f"{self.name} has {unknown_cells}, treated as 0")
        if skipped[SkipReason.NEGATIVE]:
            negative_rows = SkipReason.NEGATIVE.format_count(skipped[SkipReason.NEGATIVE])
            log.warning(f"netted {negative_rows} in {self.name} against the same cell's other counts")
        ignored = [
            reason.format_count(skipped[reason])
            for reason in SkipReason
            if skipped[reason] and reason not in _WARNING_REASONS
        ]
        if ignored:
            log.info(f"ignored in {self.name}: {', '.join(ignored)}")

    def _check_entry_count(self, entry_count: int, skipped: Counter[SkipReason]) -> None:
        """Raise InputError if `entry_count` is 0, or if the rows read do not match the count that the files declare."""
        declared_counts = [
            source.declared.entry_count
            for source in self.sources
            if source.declared and source.declared.entry_count is not None
        ]
        if len(declared_counts) == len(self.sources):
            row_count = entry_count + sum(skipped[reason] for reason in (*_DATA_LOSS_REASONS, SkipReason.ZERO))
            require(
                row_count == sum(declared_counts),
                f"{self.name}: it declares {format_count(sum(declared_counts), 'entry')} and lists {row_count:,}; "
                "it may be truncated",
            )
        if not entry_count:
            raise NoEntriesError(f"{self.name}: it has no {'ones' if self._input_spec.kind == 'ones' else 'entries'}")


def _create_stub(source: Source) -> Source:
    """Return a picklable copy of `source`, with its metadata but no spans, for the processes that cannot read it."""
    return replace(
        source, is_root_only=True, spans=_return_empty, read=_return_empty, reader=None, part=None, wide_reader=None
    )


def _return_empty(_: Any) -> Any:
    return ()
