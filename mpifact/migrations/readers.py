"""Read the input of a resumed run into the rows that the earlier release assigned, so that its factors still apply."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import pyarrow as pa

from mpifact.common import format_truncated_list, log
from mpifact.io import bounds, numbering
from mpifact.io.options import InputSpec, Origin, ReadOptions
from mpifact.io.reader_rules import ReaderRules
from mpifact.io.tensor_input import TensorInput
from mpifact.storage import arrow, ids, ordering


class Version2Rules(ReaderRules):
    """The rules for a run that release 0.3.0 started.

    That release read every label column as a mode and sorted some dates differently. Its checkpoints and models store
    their ids, which define the row order. The checksum of the entries then verifies that the input is unchanged.
    """

    version = 2
    detects_counts = False

    def __init__(self, saved_ids: Sequence[ids.Ids]) -> None:
        """`saved_ids` has the ids of each mode of the main tensor, followed by the ids of any coupled tensor."""
        self._saved_ids = list(saved_ids)

    def adapt_options(self, read_options: ReadOptions, input_spec: InputSpec) -> tuple[ReadOptions, InputSpec]:
        return read_options, dataclasses.replace(input_spec, row_id_policy="literal")

    def assign_rows(
        self, source: TensorInput, observed_ids: list[pa.Array], input_spec: InputSpec, entry_count: int
    ) -> list[ids.Ids]:
        if len(self._saved_ids) < len(observed_ids):  # The input differs, so the identity check will reject it.
            return super().assign_rows(source, observed_ids, input_spec, entry_count)
        for unsaved_ids in self._find_unsaved_ids(observed_ids):
            if len(unsaved_ids):
                labels = format_truncated_list(unsaved_ids.cast(arrow.TEXT).to_pylist())
                log.warning(f"excluding {labels} in {source.name}: the resumed run has no rows for these ids")
        return self._saved_ids[: len(observed_ids)]

    def get_coupled_rules(self, main_order: int) -> Self:
        return type(self)(self._saved_ids[main_order:])

    def merge_coupled_ids(self, main_ids: ids.Ids, new_ids: pa.Array, date_format: str | None) -> ids.Ids:
        return main_ids  # The saved ids of the shared mode already include the coupled tensor's ids.

    def _find_unsaved_ids(self, observed_ids: list[pa.Array]) -> list[pa.Array]:
        """Return, for each mode, the ids in `observed_ids` that match no saved id."""
        return [
            arrow.filter_by_mask(observed, ids.find_rows(saved, observed) == ids.UNSEEN)
            for saved, observed in zip(self._saved_ids, observed_ids, strict=False)
        ]


class Version1Rules(Version2Rules):
    """The rules for a run that release 0.2.0 started.

    Its checkpoints have no ids, so the ids are computed as in 0.2.0: sorted bytewise, with no aliases merged, and with
    no rows for empty time bins or for the shape in a text file's header. That release had no events or unknown cells.
    """

    version = 1
    detects_events = False
    detects_unknown_cells = False

    def adapt_options(self, read_options: ReadOptions, input_spec: InputSpec) -> tuple[ReadOptions, InputSpec]:
        if input_spec.kind == "ones" and read_options.modes:  # Release 0.2.0 ignored every column that --modes omits.
            read_options = dataclasses.replace(read_options, value=read_options.value or "none")
        return super().adapt_options(read_options, input_spec)

    def find_first_id(self, source: TensorInput, observed_ids: list[pa.Array]) -> int:
        declared = source.first_source.declared
        if source.read_options.shape and declared and declared.is_sptensor:
            return 0
        return super().find_first_id(source, observed_ids)

    def assign_rows(
        self, source: TensorInput, observed_ids: list[pa.Array], input_spec: InputSpec, entry_count: int
    ) -> list[ids.Ids]:
        # Release 0.2.0 excluded no id, so an unsaved id means a different input. Its new row fails the identity check.
        if len(self._saved_ids) >= len(observed_ids) and not any(map(len, self._find_unsaved_ids(observed_ids))):
            return self._saved_ids[: len(observed_ids)]
        mode_parts = numbering.list_id_parts(source, observed_ids)
        first_id = self.find_first_id(source, observed_ids)
        shape = source.read_options.shape or ()
        bounds.check_row_memory(sum(shape), source.comm)
        for mode, length in enumerate(shape):
            mode_parts[mode] = [ids.create_range(first_id, length), observed_ids[mode]]
        numbering.add_row_numbers(source, mode_parts, observed_ids)
        shared_modes = numbering.find_shared_modes(source, observed_ids, source.read_options, input_spec)
        return numbering.merge_id_parts(mode_parts, shared_modes, _merge_bytewise)

    def merge_coupled_ids(self, main_ids: ids.Ids, new_ids: pa.Array, date_format: str | None) -> ids.Ids:
        return _merge_bytewise([main_ids, new_ids]) if len(new_ids) else main_ids


def _merge_bytewise(parts: list[pa.Array]) -> ids.Ids:
    return ordering.sort_bytewise(ids.try_cast_to_integers(ids.compute_union(parts)))


def create_version_1_origin(saved_options: dict[str, Any]) -> Origin:
    """Return the `Origin` of a version 1 model, which has only `saved_options`: the read options of its fit."""
    mode_columns = ReadOptions(modes=saved_options["modes"]).mode_columns
    column_indices = [int(name) - 1 for name, _ in mode_columns if name.strip().isdecimal()]
    has_column_indices = bool(mode_columns) and len(column_indices) == len(mode_columns)
    value = (saved_options["value"] or "").strip()
    return Origin(
        columns=column_indices if has_column_indices else None,
        value=None if value.isdecimal() else value or None,
        value_column=int(value) - 1 if value.isdecimal() else None,
        units=[unit for _, unit in mode_columns],
        date_format=saved_options["date_format"],
        has_only_modes=bool(mode_columns) and not value,
    )
