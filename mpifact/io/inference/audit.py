"""Checks that need all entries of an input, and run before its store is written.

They detect missing-value codes and, in a long table, summary ids and columns that are not modes. Each correction is
logged.
"""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpifact.common import Array, format_count, format_truncated_list, log, sort_distinct
from mpifact.errors import raise_if_ambiguous, require
from mpifact.io.inference import name_matching
from mpifact.io.inference.dependencies import find_attributes
from mpifact.io.inference.missing_codes import find_missing_codes, report_codes
from mpifact.io.inference.summary_ids import find_summary_ids
from mpifact.io.options import Origin
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow
from mpifact.storage.randomness import create_rng
from mpifact.storage.records import get_record_values, to_chunk, to_records
from mpifact.storage.spool import SpooledArray
from mpifact.storage.store import Chunk
from mpifact.storage.store_writer import EncodedTensor, Workspace

_SAMPLE_SIZE = 2**15
# The number of copies of the minimum and of the maximum to sample. A random sample could miss a rare code.
_EXTREMES_PER_SHARD = 8
_METADATA_KEY = "corrections"


@dataclass(frozen=True)
class AuditChecks:
    """The checks to run. `coupled_mode` shares its ids with another tensor, so none of its ids is removed."""

    codes: bool
    summaries: bool
    attributes: bool
    variable_modes: Sequence[int]  # See `Source.variable_modes`.
    coupled_mode: int | None = None


@dataclass(frozen=True)
class Corrections:
    """The results of the checks. The field names are saved with a conversion's progress."""

    codes: list[float] = field(default_factory=list)
    # The summary row indices of each mode, including `attribute_modes`.
    summary_rows: list[list[int]] = field(default_factory=list)
    attribute_modes: list[int] = field(default_factory=list)


def audit_entries(
    entries: EncodedTensor,
    origin: Origin,
    source_name: str,
    checks: AuditChecks,
    workspace: Workspace,
    comm: Communicator,
) -> tuple[EncodedTensor, Origin, Corrections]:
    """Run `checks`, and return the corrected `entries` and `origin`, and the corrections.

    A resumed conversion loads the corrections from its saved metadata.
    """
    metadata = entries.state.metadata
    if _METADATA_KEY not in metadata:
        corrections = _Auditor(entries, source_name, workspace, comm).run_checks(checks)
        metadata[_METADATA_KEY] = dataclasses.asdict(corrections)
    corrections = Corrections(**metadata[_METADATA_KEY])
    modes = [mode for mode in range(len(entries.ids)) if mode not in corrections.attribute_modes]
    mode_ids = list(entries.ids)
    summary_ids = []
    for mode, rows in enumerate(corrections.summary_rows):
        is_summary = np.isin(np.arange(len(mode_ids[mode])), rows)
        summary_ids.append(arrow.filter_by_mask(mode_ids[mode], is_summary).cast(arrow.TEXT).to_pylist())
        if mode != checks.coupled_mode:
            mode_ids[mode] = arrow.filter_by_mask(mode_ids[mode], ~is_summary)
    origin = replace(
        origin,
        missing=(*(origin.missing or ()), *corrections.codes),
        summary_ids=[summary_ids[mode] for mode in modes] if summary_ids else origin.summary_ids,
    )
    if corrections.attribute_modes:
        attribute_names = format_truncated_list([entries.names[mode] for mode in corrections.attribute_modes])
        columns = origin.columns or []
        origin = replace(
            origin,
            how=f"{origin.how}; attributes and not modes: {attribute_names}",
            columns=[columns[mode] for mode in modes],
            attribute_columns=[columns[mode] for mode in corrections.attribute_modes],
            units=[origin.get_unit(mode) for mode in modes],
        )
    corrected = replace(entries, ids=[mode_ids[mode] for mode in modes], names=[entries.names[mode] for mode in modes])
    return corrected, origin, corrections


class _Auditor:
    """Runs the checks in sequence, and corrects the shards in place."""

    def __init__(self, entries: EncodedTensor, source_name: str, workspace: Workspace, comm: Communicator) -> None:
        self._entries = entries
        self._source_name = source_name
        self._workspace = workspace
        self._comm = comm
        self._shape = [len(labels) for labels in entries.ids]

    @property
    def _shards(self) -> list[SpooledArray]:
        return [shard.records for shard in self._entries.state.shards]

    def run_checks(self, checks: AuditChecks) -> Corrections:
        corrections = Corrections()
        sample = self._draw_sample() if checks.codes or checks.summaries else Chunk.concatenate([], len(self._shape))
        if checks.codes:
            codes = self._comm.run_on_root(
                lambda: find_missing_codes(sample, self._entries.ids, self._source_name, checks.variable_modes)
            )
            corrections = replace(corrections, codes=codes)
            self._remove_codes(codes)
            sample = sample.select(~np.isin(sample.values_or_ones, codes))
        if checks.summaries:
            is_summary = find_summary_ids(self._shards, self._entries.ids, sample, self._comm)
            if any(mask.any() for mask in is_summary):
                corrections = replace(corrections, summary_rows=[np.flatnonzero(mask).tolist() for mask in is_summary])
                self._remove_ids(is_summary, checks.coupled_mode)
        if checks.attributes:
            corrections = replace(corrections, attribute_modes=self._remove_attributes(checks.coupled_mode))
        return corrections

    def _count_entries(self) -> int:
        return int(self._comm.allreduce_scalar(sum(map(len, self._shards))))

    def _draw_sample(self) -> Chunk:
        """Return all of a small tensor's entries, or else a random sample of each shard and its extreme values."""
        fraction = _SAMPLE_SIZE / self._count_entries()
        chunks = []
        with self._comm.propagate_errors():
            for shard in filter(len, self._shards):
                chunk = to_chunk(shard[:])
                if fraction < 1:
                    values = np.ascontiguousarray(chunk.values_or_ones)
                    rng = create_rng(0, "audit", len(values))
                    random_indices = rng.integers(len(values), size=int(fraction * len(values)))
                    extreme_indices = [
                        np.flatnonzero(values == extreme)[:_EXTREMES_PER_SHARD]
                        for extreme in (values.min(), values.max())
                    ]
                    chunk = chunk.select(sort_distinct(np.concatenate([random_indices, *extreme_indices])))
                chunks.append(chunk)
        return Chunk.concatenate(
            [chunk for process_chunks in self._comm.allgather(chunks) for chunk in process_chunks], len(self._shape)
        )

    def _rewrite_shards(self, modes: Sequence[int], row_maps: dict[int, Array], codes: Sequence[float] = ()) -> int:
        """Keep only `modes`, renumber their rows by `row_maps`, and return the number of dropped entries.

        An entry is dropped if one of its rows maps to -1 or its value is in `codes`.
        """
        count_before = self._count_entries()
        with self._comm.propagate_errors():
            for shard in self._entries.state.shards:
                records = shard.records[:]
                coordinates = [
                    row_maps[mode][records[str(mode)]] if mode in row_maps else records[str(mode)] for mode in modes
                ]
                chunk = Chunk(coordinates, get_record_values(records))
                chunk = chunk.select(
                    np.all([~np.isin(chunk.values_or_ones, codes), *(rows >= 0 for rows in coordinates)], axis=0)
                )
                records = to_records(chunk.coordinates, chunk.values, [self._shape[mode] for mode in modes])
                shard.records = self._workspace.spool.add(records)
        return count_before - self._count_entries()

    def _remove_codes(self, codes: list[float]) -> None:
        if codes:
            cell_count = self._rewrite_shards(range(len(self._shape)), {}, codes)
            report_codes(codes, cell_count, self._source_name)

    def _remove_ids(self, is_summary: list[Array], coupled_mode: int | None) -> None:
        row_maps = {}
        for mode, is_removed in enumerate(is_summary):
            is_retained = ~is_removed | (mode == coupled_mode)
            row_maps[mode] = np.where(is_removed, -1, is_retained.cumsum() - 1)
            self._shape[mode] = int(is_retained.sum())
        row_count = self._rewrite_shards(range(len(self._shape)), row_maps)
        require(self._count_entries(), f"{self._source_name}: all its rows are summaries, such as totals")
        labels = [
            str(label)
            for ids, mask in zip(self._entries.ids, is_summary, strict=True)
            for label in arrow.filter_by_mask(ids, mask).to_pylist()
        ]
        log.warning(
            f"not fitting {format_count(row_count, 'summary row')} of {self._source_name}, computed from other rows: "
            f"{format_truncated_list(labels)}"
        )

    def _remove_attributes(self, coupled_mode: int | None) -> list[int]:
        """Remove the modes that are attributes, except `coupled_mode`, and return their indices."""
        mode_names = self._entries.names
        entry_count = self._count_entries()
        attributes = find_attributes(self._shards, self._shape, entry_count, self._comm)
        if coupled_mode is not None:
            attributes.pop(coupled_mode, None)
        for mode, determinant in attributes.items():
            name = mode_names[mode]
            if determinant is not None and self._shape[mode] < self._shape[determinant]:
                # Modes such as customer are the target of recommendations, even if a mode such as order determines
                # them.
                other_names = ",".join(other for other in mode_names if other != mode_names[determinant])
                raise_if_ambiguous(
                    name_matching.stem_name(name) in name_matching.USER_NAMES,
                    f"{self._source_name}: each {mode_names[determinant]} has just one {name}, so they should not both "
                    f"be modes; select the modes, as in --modes={shlex.quote(other_names)}",
                )
            reason = "is constant" if determinant is None else f"follows from {mode_names[determinant]}"
            log.warning(
                f"column {name} of {self._source_name} {reason}, so it is not a mode; --modes can name it as one"
            )
        if attributes:
            self._rewrite_shards([mode for mode in range(len(self._shape)) if mode not in attributes], {})
        return sorted(attributes)
