"""The conversion rules that must not change while a run is in progress."""

from typing import Self

import pyarrow as pa

from mpifact.io import numbering
from mpifact.io.chronology import merge_ids
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.tensor_input import TensorInput
from mpifact.storage.ids import Ids


class ReaderRules:
    """The current conversion rules. To resume an earlier release's run, `migrations/readers.py` supplies a subclass."""

    # The rules version, which is saved with a run. Increment it, and add a migration, if an input gets different rows
    # or entries.
    version = 3
    detects_events = True  # Whether a completion fit may treat its input as events without --implicit.
    detects_counts = True  # Whether a completion fit checks for a value column that may count events.
    detects_unknown_cells = True  # Whether a Boolean fit keeps missing values as unknown cells.

    def adapt_options(self, read_options: ReadOptions, input_spec: InputSpec) -> tuple[ReadOptions, InputSpec]:
        """Return the ReadOptions and the InputSpec for parsing an input."""
        return read_options, input_spec

    def find_first_id(self, source: TensorInput, observed_ids: list[pa.Array]) -> int:
        """Return the index base of the integer ids in `source`."""
        return numbering.find_first_id(source, observed_ids)

    def assign_rows(
        self, source: TensorInput, observed_ids: list[pa.Array], input_spec: InputSpec, entry_count: int
    ) -> list[Ids]:
        """Return the ids of each mode in row order, given the `observed_ids` that occur in `source`."""
        first_id = self.find_first_id(source, observed_ids)
        mode_ids = numbering.build_mode_ids(source, observed_ids, first_id, source.read_options, input_spec)
        if not (input_spec.reference or input_spec.coupled_reference):
            numbering.check_ids(source, mode_ids, entry_count)
        return mode_ids

    def get_coupled_rules(self, main_order: int) -> Self:
        """Return the rules for a tensor that is coupled to one with `main_order` modes."""
        return self

    def merge_coupled_ids(self, main_ids: Ids, new_ids: pa.Array, date_format: str | None) -> Ids:
        """Return the ids of a shared mode: `main_ids`, and the `new_ids` that only the coupled tensor has."""
        return merge_ids([main_ids, new_ids], date_format)
