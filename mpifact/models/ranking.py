"""The queries `top` and `similar`: their arguments, the contexts to rank, and the items to exclude."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpifact.common import ceil_div, format_count, log
from mpifact.errors import require
from mpifact.io.evaluation_data import warn_unseen_ids
from mpifact.io.inference.name_matching import resolve_mode
from mpifact.io.options import InputSpec, Origin, ReadOptions, ReferenceSchema
from mpifact.io.tensor_input import Data, TensorInput
from mpifact.models.contexts import Contexts, find_longest_history_mode, group_items_by_context
from mpifact.models.fitted_model import FittedModel
from mpifact.models.id_lookup import has_ids, resolve_context, to_list
from mpifact.models.scoring import ScoredCells, Scorer
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.storage import arrow, ids

_RESULTS_PER_BATCH = 2**18


@dataclass(frozen=True)
class TopQuery:
    """The validated arguments of `Model.top`."""

    model: FittedModel
    item_mode: int
    count: int
    by_modes: list[int]  # The modes whose id combinations each have a ranked list and a set of seen items.
    fixed_context: Contexts | None  # The `context` argument, which may cover a subset of the modes.
    context_table: Data  # The `contexts` argument of `Model.top`: a table of contexts to rank items for.
    includes_seen: bool
    tensor: Data

    @classmethod
    def from_arguments(
        cls,
        model: FittedModel,
        mode: str | int,
        count: int,
        by: Any,
        context: Any,
        contexts: Data,
        seen: bool,
        tensor: Data,
    ) -> TopQuery:
        check_count(count)
        item_mode = resolve_mode(model.names, str(mode), "--mode")
        _warn_if_bias_only(model, item_mode)
        other_modes = [other_mode for other_mode in range(len(model.shape)) if other_mode != item_mode]
        by_modes = other_modes
        if by is not None:
            names = by.split(",") if isinstance(by, str) else to_list(by)
            by_modes = sorted({resolve_mode(model.names, str(name), "--by") for name in names})
            require(
                by_modes and item_mode not in by_modes,
                f"--by must name modes other than the item mode ({model.column_names[item_mode]}), got {by!r}",
            )
        fixed_context = None
        if context is not None:
            fixed_context = resolve_context(model, context, _infer_context_modes(model, context, by_modes, other_modes))
            require(
                contexts is None or not set(by_modes) & set(fixed_context.rows),
                "with --contexts, --context must not set a mode that is in --by",
            )
        return cls(model, item_mode, count, by_modes, fixed_context, contexts, seen, tensor)

    @property
    def column_names(self) -> list[str]:
        """The names of the id columns in the output."""
        return [self.model.column_names[mode] for mode in sorted({self.item_mode, *self.by_modes, *self._fixed_modes})]

    @property
    def _fixed_modes(self) -> list[int]:
        return list(self.fixed_context.rows) if self.fixed_context else []

    @property
    def _batch_size(self) -> int:
        """The number of contexts that are ranked in one batch."""
        return ceil_div(_RESULTS_PER_BATCH, self.count)

    def iterate_rounds(self, comm: Communicator) -> Iterator[ScoredCells | None]:
        """Yield, for each round, this process's cells and scores, or None if it has no batch."""
        model = self.model
        fixed_context = self.fixed_context
        free_modes = [mode for mode in self.by_modes if mode not in self._fixed_modes]
        enumerates_contexts = free_modes and self.context_table is None
        needs_training = not self.includes_seen or self.tensor is not None or enumerates_contexts
        with model.open_tensor(self.tensor, comm) if needs_training else contextlib.nullcontext() as training:
            scorer = Scorer.get_or_create(model, self.item_mode, None if self.tensor is None else training)
            scorer.empty_list_count = 0

            def rank_items(contexts: Contexts) -> ScoredCells:
                if fixed_context and free_modes:
                    contexts = contexts.add_modes(fixed_context)
                excluded = []
                if training and not self.includes_seen:
                    excluded = scorer.find_seen_items(contexts, self.by_modes, training)
                return scorer.find_top_items(contexts, excluded, self.count)

            def read_and_rank(read_contexts: Callable[[], Contexts]) -> ScoredCells:
                return rank_items(read_contexts())

            if fixed_context and not free_modes:
                yield rank_items(fixed_context) if comm.is_root else None
            elif self.context_table is not None:
                for contexts in self._read_context_table(comm):
                    with comm.propagate_errors():
                        result = rank_items(contexts) if contexts else None
                    yield result
            else:
                assert training
                readers = self._iterate_context_readers(free_modes, scorer, training)
                yield from comm.run_round_robin(partial(read_and_rank, reader) for reader in readers)
        if model.empty_list_hint:
            empty_list_count = int(comm.allreduce_scalar(scorer.empty_list_count))
            if empty_list_count:
                subject = f"{format_count(empty_list_count, 'context')} had" if free_modes else "this context has"
                log.warning(f"{subject} no candidates: {model.empty_list_hint}")

    def _iterate_context_readers(
        self, modes: list[int], scorer: Scorer, training: TensorView
    ) -> Iterator[Callable[[], Contexts]]:
        """Yield functions that each return a batch of contexts over `modes`.

        The batches cover every id of a single mode, or every context that has a `training` entry, and then the new
        contexts that were folded in.
        """
        model = self.model
        if len(modes) == 1:
            rows = np.arange(training.store.shape[modes[0]])
            for start in range(0, len(rows), self._batch_size):
                yield partial(training.create_contexts, {modes[0]: rows[start : start + self._batch_size]})
        else:
            ordered_modes = order_modes_for_reading(modes, scorer.time_modes, model.shape)
            for reader in training.iterate_context_readers(ordered_modes, self.item_mode, self._batch_size):
                yield lambda reader=reader: reader()[0]  # type: ignore[misc]
        if "folded" in model.arrays.unverified:
            folded_rows, _ = group_items_by_context(list(model.arrays["folded"].T), modes, self.item_mode)
            folded_ids = {mode: model.ids[mode].take(arrow.from_numpy(folded_rows[mode])) for mode in modes}
            folded = Contexts(folded_ids, folded_rows)
            is_new = np.min([training.find_store_rows(mode, folded) for mode in modes], axis=0) < 0
            yield partial(folded.select, np.flatnonzero(is_new))

    def _read_context_table(self, comm: Communicator) -> Iterator[Contexts | None]:
        """Yield, for each round, this process's batch of `context_table`, whose columns are matched to `by_modes`."""
        mode_names = [self.model.names[mode] for mode in self.by_modes]
        mode_ids = [self.model.ids[mode] for mode in self.by_modes]
        training_origin = self.model.reference_schema.origin
        units = [training_origin.get_unit(mode) for mode in self.by_modes]
        schema = ReferenceSchema(mode_names, mode_ids, Origin(units=units, date_format=training_origin.date_format))
        table = self.context_table
        if isinstance(table, list | np.ndarray) and np.ndim(table[:1]) == 1 and len(self.by_modes) == 1:
            table = {mode_names[0]: table}  # A flat list holds ids, not file paths.
        source = TensorInput(table, ReadOptions(), InputSpec("cells", schema), comm, "the contexts")
        context_count = 0
        unseen_count = 0
        for batch in source.iterate_batches(self._batch_size):
            if not batch:
                yield None
                continue
            rows = [ids.find_column_rows(*pair) for pair in zip(mode_ids, batch.ids, strict=True)]
            context_count += len(batch)
            unseen_count += ids.count_unseen(rows)
            context_ids = dict(zip(self.by_modes, (column.dictionary_decode() for column in batch.ids), strict=True))
            yield Contexts(context_ids, dict(zip(self.by_modes, rows, strict=True)))
        require(
            comm.allreduce_scalar(context_count - unseen_count),
            f"{source.name}: none of its ids is in the model; expected ids of {', '.join(mode_names)}",
        )
        warn_unseen_ids(unseen_count, context_count, source.name, comm)


def check_count(count: int) -> None:
    require(count > 0, f"--count must be >= 1, got {count}")


def _warn_if_bias_only(model: FittedModel, item_mode: int) -> None:
    if not model.biases or model.rank:
        return
    has_item_biases = np.ptp(model.biases[item_mode]) > 1e-6 * abs(model.mean)
    consequence = "is the same for all contexts" if has_item_biases else "is arbitrary: all the estimates are equal"
    log.warning(
        f"this model has no components, so the item order {consequence}; if the data is a log of clicks or "
        "purchases, fit it with --implicit"
    )


def order_modes_for_reading(modes: Sequence[int], time_modes: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Return `modes` with the user mode first, so that a batch's seen items span few rows of the training tensor."""
    user_mode = find_longest_history_mode(modes, time_modes, shape)
    return [user_mode, *(mode for mode in modes if mode != user_mode)]


def _infer_context_modes(model: FittedModel, context: Any, by_modes: list[int], other_modes: list[int]) -> list[int]:
    """Return the modes that `context` has ids for: `other_modes`, `by_modes`, or `other_modes` minus `by_modes`."""
    if by_modes == other_modes:
        return other_modes
    if hasattr(context, "keys"):
        return [mode for mode in other_modes if model.column_names[mode] in context] or other_modes
    remaining_modes = [mode for mode in other_modes if mode not in by_modes]
    values = to_list(context)
    if len(values) != len(remaining_modes):
        return by_modes if len(values) == len(by_modes) else other_modes
    if (
        len(values) == len(by_modes)
        and not has_ids(model, values, remaining_modes)
        and has_ids(model, values, by_modes)
    ):
        return by_modes
    return remaining_modes


def find_similar_ids(model: FittedModel, mode: str | int, query_id: Any, count: int) -> tuple[str, ScoredCells]:
    """Return the column name of `mode`, and its `count` ids that are most similar to `query_id`."""
    check_count(count)
    item_mode = resolve_mode(model.names, str(mode), "--mode")
    row = resolve_context(model, [query_id], [item_mode], must_exist=True).rows[item_mode][0]
    return model.column_names[item_mode], Scorer.get_or_create(model, item_mode, None).find_nearest_items(row, count)
