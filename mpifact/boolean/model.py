"""A fitted Boolean model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpifact.common import Array, log
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.tensor_input import Data
from mpifact.models.fitted_model import FittedModel
from mpifact.models.tensor_view import TensorView
from mpifact.parallel.communicator import Communicator
from mpifact.storage.store import Chunk
from mpifact.storage.unknown_cells import swap_modes


@dataclass(frozen=True)
class BooleanScore:
    error: int
    precision: float
    recall: float

    @classmethod
    def from_counts(cls, true_positives: int, covered_count: int, one_count: int) -> BooleanScore:
        """Return the score of a model that covers `covered_count` cells and `true_positives` of `one_count` ones."""
        return cls(
            error=one_count + covered_count - 2 * true_positives,
            precision=true_positives / max(covered_count, 1),
            recall=true_positives / max(one_count, 1),
        )


class FittedBooleanModel(FittedModel):
    family = "BooleanModel"
    min_score = 0.0
    empty_list_hint = (
        "a Boolean model suggests only the cells of its blocks that the data lacks; to rank all missing links, "
        "fit sals --implicit"
    )

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec("ones", self.reference_schema, keep_unknown=None)

    @cached_property
    def expanded_factors(self) -> list[Array]:
        """The factors. In an undirected model, the blocks' columns are followed by the transposed blocks' columns."""
        if not self.undirected_modes:
            return self.factors
        transposes = swap_modes(self.factors, self.undirected_modes)
        return [np.hstack(columns) for columns in zip(self.factors, transposes, strict=True)]

    @cached_property
    def row_masks(self) -> list[Array]:
        """The bit-packed rows of each of `expanded_factors`, followed by an empty row for unseen ids."""
        return [np.pad(np.packbits(factor, axis=1), ((0, 1), (0, 0))) for factor in self.expanded_factors]

    @cached_property
    def known_cell_counts(self) -> Array:
        """The number of known cells in each block."""
        if "zeros" in self.arrays.unverified:
            return self.arrays["blocks"][:, 0] + self.arrays["zeros"]
        # A model file without "zeros" is from a release that had no unknown cells.
        return np.prod([factor.sum(axis=0, dtype=float) for factor in self.factors], axis=0)

    def is_canonical(self, cells: Sequence[Array]) -> Array:
        """Return a mask of `cells` that selects one order of each undirected pair, or every cell if directed."""
        if not self.undirected_modes:
            return np.ones(len(cells[0]), bool)
        first_mode, second_mode = self.undirected_modes
        return cells[first_mode] < cells[second_mode]

    def compute_score(self, data: Data, read_options: ReadOptions, comm: Communicator) -> BooleanScore:
        """Return the score on `data`. A 1-valued training cell absent from `data` is excluded, not counted as 0."""
        with self.open_tensor(data, comm, read_options) as tensor:
            with comm.propagate_errors():
                training = self.find_training_tensor()
                if not training:
                    log.warning(
                        "the training data is unavailable, so its covered ones count as false positives "
                        "unless the scored data lists them"
                    )
                elif training.store.path == tensor.store.path:
                    tensor = training
                counts = np.zeros(4)
                for chunk in tensor.store.iterate_local_chunks(comm):
                    counts += self._count_chunk(chunk, tensor, training)
                if training and training.store.unknown_count:
                    # The summary's count of covered cells already excludes the unknown cells of the training data.
                    counts[3] -= self._count_covered_unknown_cells(training, comm)
            one_count, true_positives, listed_training_count, unknown_count = comm.allreduce_sum(counts).tolist()
        covered_count = self.summary["covered_cells"]
        if training:
            training_true_positives = (self.summary["entries"] + covered_count - self.summary["error"]) // 2
            covered_count -= training_true_positives - listed_training_count
        covered_count -= unknown_count
        return BooleanScore.from_counts(round(true_positives), round(covered_count), round(one_count))

    def _count_chunk(self, chunk: Chunk, tensor: TensorView, training: TensorView | None) -> Array:
        """Return the counts in `chunk` of (ones, covered ones, covered `training` ones, covered unknown cells)."""
        chunk = chunk.select(self.is_canonical(chunk.coordinates))
        cells = tensor.to_model_rows(chunk)
        is_one = chunk.values_or_ones > 0
        is_covered = self.estimate_cells(cells) > 0
        true_positives = int(is_one[is_covered].sum())
        training_count = 0
        if training is tensor:
            training_count = true_positives
        elif training:
            training_count = int(training.contains_cells([rows[is_covered] for rows in cells]).sum())
        return np.array([is_one.sum(), true_positives, training_count, (~is_one)[is_covered].sum()])

    def _count_covered_unknown_cells(self, training: TensorView, comm: Communicator) -> int:
        """Return the number of covered unknown cells in this process's chunks of `training`."""
        count = 0
        for chunk in training.store.iterate_local_chunks(comm):
            cells = training.to_model_rows(chunk.select_boolean_cells(True))
            count += int(self.estimate_cells(cells)[self.is_canonical(cells)].sum())
        return count

    def get_cp_rows(self, mode: int, rows: Array) -> Array:
        return self.expanded_factors[mode][rows] * (rows >= 0)[:, None].astype(float)

    def create_ranking_row_getter(self, ranked_mode: int) -> Callable[[int, Array], Array]:
        """Return `get_cp_rows` with the rows of `ranked_mode` weighted by -log(1 - density) of each block.

        `to_score` then gives the probability that at least one block that covers a cell sets the cell to 1.
        """
        densities = (self.arrays["blocks"][:, 0] + 1) / (self.known_cell_counts + 2)
        weights = np.tile(-np.log1p(-densities), 2 if self.undirected_modes else 1)
        return lambda mode, rows: self.get_cp_rows(mode, rows) * (weights if mode == ranked_mode else 1)

    def to_score(self, value: Array) -> Array:
        return -np.expm1(-value)

    def estimate_cells(self, rows: Sequence[Array]) -> Array:
        common_blocks = self.row_masks[0].take(rows[0], axis=0)
        for masks, mode_rows in zip(self.row_masks[1:], rows[1:], strict=True):
            common_blocks &= masks.take(mode_rows, axis=0)
        return np.asarray(common_blocks.any(axis=1), np.uint8)
