"""Parse the header lines in which a sparse tensor file declares its shape and its entry count."""

from mpifact.errors import require
from mpifact.io.source import DeclaredMetadata
from mpifact.storage import limits

_MAX_PREAMBLE_LINES = 1000  # The maximum line count of a preamble, including comments and empty lines.
_MAX_DECLARATION_LINES = 4


def read_preamble(lines: list[str], is_frostt: bool) -> tuple[DeclaredMetadata | None, int]:
    """Return the metadata that `lines` declare, if any, and the number of lines in the preamble.

    Tensor Toolbox writes "sptensor", the order, the shape and the entry count on one line each. MatrixMarket writes a
    banner, and then the shape and the entry count on one line. A .tns file (`is_frostt`) may start with the order,
    optionally followed by the entry count, and then a line with the shape.
    """
    line_indices = [
        index
        for index, line in enumerate(lines[:_MAX_PREAMBLE_LINES])
        if line.strip() and not line.lstrip().startswith(("#", "%"))
    ]
    tokens = [lines[index].split() for index in line_indices[:_MAX_DECLARATION_LINES]]
    tokens += [[]] * (_MAX_DECLARATION_LINES - len(tokens))
    numbers = [list(map(int, line_tokens)) if all(map(str.isdecimal, line_tokens)) else [] for line_tokens in tokens]
    banner = lines[0].lower()
    if banner.startswith("%%matrixmarket"):
        require(
            len(numbers[0]) == 3,
            "a MatrixMarket banner must be followed by the row, column and entry counts, "
            f"got {' '.join(tokens[0])[:60]!r}",
        )
        *shape, entry_count = numbers[0]
        return _create_metadata(shape, entry_count, has_values="pattern" not in banner), line_indices[0] + 1
    if [token.lower() for token in tokens[0]] == ["sptensor"]:
        _, order_line, shape, count_line = numbers
        require(
            order_line == [len(shape)] and len(count_line) == 1,
            "the line 'sptensor' must be followed by the order, the shape and the entry count, on one line each",
        )
        return _create_metadata(shape, count_line[0], is_sptensor=not is_frostt), line_indices[3] + 1
    order_line, shape = numbers[:2]
    order = len(shape)
    if order >= 2 and len(order_line) in (1, 2) and order_line[0] == order and len(tokens[2]) == order + 1:
        return _create_metadata(shape, order_line[1] if len(order_line) == 2 else None), line_indices[1] + 1
    return (DeclaredMetadata() if is_frostt else None), 0


def _create_metadata(
    shape: list[int], entry_count: int | None, has_values: bool = True, is_sptensor: bool = False
) -> DeclaredMetadata:
    require(
        sum(shape) <= limits.MAX_ROWS,
        f"the declared shape has {sum(shape):,} rows in total; the limit is {limits.MAX_ROWS:,}",
    )
    return DeclaredMetadata(tuple(shape), entry_count, is_sptensor, has_values)
