"""A small biclique cover: blocks that cover all of a matrix's ones and no zero (after Ene et al., SACMAT 2008).

Duplicate rows and columns are merged. A block is forced if, for some uncovered 1-valued cell, it contains every
uncovered 1-valued cell that could share a block with that cell; selecting a forced block preserves optimality. When no
block is forced, the block that covers the most ones is selected. Sets are integer bitsets.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from mpifact.boolean.factors import to_bitset
from mpifact.common import Array

_MAX_ROW_VISITS = 3 * 10**7  # The number of row visits after which no retry starts, at effort 1.
_MAX_RETRIES = 20  # The maximum number of randomized attempts after the first, at effort 1.


def find_biclique_cover(costs: Array, effort: float, rng: np.random.Generator) -> list[Array]:
    """Return a Boolean array of shape (block count, mode length) for each of the two modes.

    `costs` is -1 at a one, 1 at a zero and 0 at an unknown cell.
    """
    unique_costs, row_inverse = np.unique(costs, axis=0, return_inverse=True)
    unique_costs, column_inverse = np.unique(unique_costs, axis=1, return_inverse=True)
    is_transposed = len(unique_costs) > unique_costs.shape[1]
    matrix = _BitsetMatrix(unique_costs.T if is_transposed else unique_costs)
    best_blocks = [matrix.compute_closure(ones) for ones in matrix.row_ones if ones]
    for attempt in range(1 + int(_MAX_RETRIES * effort)):
        if attempt and matrix.visit_count > effort * _MAX_ROW_VISITS:
            break
        blocks, is_optimal = matrix.find_cover(rng if attempt else None)
        best_blocks = min(best_blocks, blocks, key=len)
        if is_optimal:
            break
    rows = np.array([[not block & ~allowed for allowed in matrix.allowed_columns] for block in best_blocks])
    column_count = len(matrix.allowed_rows)
    columns = np.array([[block >> column & 1 for column in range(column_count)] for block in best_blocks], bool)
    if is_transposed:
        rows, columns = columns, rows
    return [rows[:, row_inverse.ravel()], columns[:, column_inverse.ravel()]]


class _BitsetMatrix:
    """A cell is allowed if it is a one or unknown. A block is a bitset of columns, with every row that allows them."""

    def __init__(self, costs: Array) -> None:
        self.row_ones = [to_bitset(np.flatnonzero(row)) for row in costs < 0]
        # For each row, a bitset of its allowed columns.
        self.allowed_columns = [to_bitset(np.flatnonzero(row)) for row in costs <= 0]
        # For each column, the indices of its allowed rows.
        self.allowed_rows = [np.flatnonzero(column <= 0).tolist() for column in costs.T]
        self.visit_count = 0

    def list_rows(self, block: int) -> list[int]:
        return [row for row in self.allowed_rows[block.bit_length() - 1] if not block & ~self.allowed_columns[row]]

    def compute_closure(self, block: int) -> int:
        """Return `block` extended with every column that all of its rows allow."""
        columns = -1
        for row in self.list_rows(block):
            columns &= self.allowed_columns[row]
        return columns

    def find_cover(self, rng: np.random.Generator | None) -> tuple[list[int], bool]:
        """Return the blocks of a cover, and whether all were forced, in which case no cover is smaller."""
        uncovered = self.row_ones.copy()
        blocks: list[int] = []
        is_optimal = True

        def add_block(block: int) -> None:
            block = self.compute_closure(block)
            blocks.append(block)
            for row in self.list_rows(block):
                uncovered[row] &= ~block

        while any(uncovered):
            previous_count = len(blocks)
            for block in self._iterate_forced_blocks(uncovered):
                add_block(block)
            if len(blocks) == previous_count:
                add_block(self._select_greedy_block(uncovered, rng))
                is_optimal = False
        return self._remove_redundant_blocks(blocks), is_optimal

    def _select_greedy_block(self, uncovered: list[int], rng: np.random.Generator | None) -> int:
        """Return the candidate block with the most `uncovered` ones. With `rng`, the counts are randomly scaled."""
        row_closures = {self.compute_closure(columns) for columns in uncovered if columns}
        column_closures = {self.compute_closure(column_bit) for column_bit in _iterate_bits(_compute_union(uncovered))}
        candidates = sorted(row_closures | column_closures)
        gains = np.array(
            [sum((uncovered[row] & block).bit_count() for row in self.list_rows(block)) for block in candidates], float
        )
        self.visit_count += sum(len(self.allowed_rows[block.bit_length() - 1]) for block in candidates)
        if rng:
            gains *= rng.random(len(gains)) ** 2
        return candidates[np.argmax(gains)]

    def _iterate_forced_blocks(self, uncovered: list[int]) -> Iterator[int]:
        """Yield the forced blocks. The caller may update `uncovered` between iterations."""
        for row, allowed in enumerate(self.allowed_columns):
            for column_bit in _iterate_bits(uncovered[row]):
                if not column_bit & uncovered[row]:
                    continue
                required_columns = 0
                common_columns = allowed
                for other_row in self.allowed_rows[column_bit.bit_length() - 1]:
                    self.visit_count += 1
                    if compatible_ones := uncovered[other_row] & allowed:
                        required_columns |= compatible_ones
                        common_columns &= self.allowed_columns[other_row]
                        if required_columns & ~common_columns:
                            break
                else:
                    yield required_columns

    def _remove_redundant_blocks(self, blocks: list[int]) -> list[int]:
        """Remove from `blocks`, last first, each block whose ones the other blocks cover. Return `blocks`."""
        blocks_by_row: list[set[int]] = [set() for _ in self.row_ones]
        for block in blocks:
            for row in self.list_rows(block):
                blocks_by_row[row].add(block)
        for block in reversed(blocks.copy()):
            rows = self.list_rows(block)
            if not any(self.row_ones[row] & ~_compute_union(blocks_by_row[row] - {block}) for row in rows):
                blocks.remove(block)
                for row in rows:
                    blocks_by_row[row].remove(block)
        return blocks


def _compute_union(bitsets: Iterable[int]) -> int:
    union = 0
    for bitset in bitsets:
        union |= bitset
    return union


def _iterate_bits(bitset: int) -> Iterator[int]:
    """Yield each set bit of `bitset` as a power of two, lowest first."""
    while bitset:
        yield bitset & -bitset
        bitset &= bitset - 1
