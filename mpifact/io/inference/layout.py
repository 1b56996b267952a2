"""Infer the layout of a text table: its dialect, width, first row, header and comment lines."""

from collections import Counter
from dataclasses import dataclass, replace

from mpifact.io.formats.dialect import SPACED_COMMENT_PATTERN, WHITESPACE, Dialect, Row
from mpifact.io.formats.preambles import read_preamble
from mpifact.io.inference.column_sample import SAMPLE_ROWS, Column
from mpifact.io.inference.header_row import has_header, is_unambiguous_header
from mpifact.io.inference.name_matching import is_column_name
from mpifact.io.options import InputSpec, ReadOptions
from mpifact.io.parsing.numbers import is_missing, parse_candidates, strip_flag
from mpifact.io.source import DeclaredMetadata, SkipReason

_MAX_TITLE_ROWS = 50  # The maximum number of rows above the table, such as its title and export date.
_MAX_FULL_WIDTH_TITLE_ROWS = 10
_COMMENT_PREFIX_CHARACTERS = "#% "


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: list[Column]
    field_count: int  # The most common number of fields in a line, including trailing empty fields.
    declared: DeclaredMetadata | None
    header: list[str] | None = None  # The header cells, verbatim.
    is_no_header_assumed: bool = False  # Whether the first row is read as data for lack of header evidence.
    data_start_line: int = 0  # The index of the line of the first entry.
    table_start_line: int = 0  # The index of the line of the header, or else of the first entry.

    def matches_width(self, row: Row) -> bool:
        """Return whether `row` has a cell for each column, and only empty cells after the last column."""
        return row.trimmed_length <= len(self.columns) <= len(row.cells)

    def classify_comment(self, row: Row) -> SkipReason | None:
        """Return the reason to skip `row`, or None if it is data.

        A line that starts with # or % is a comment, unless its width and cell types match the data.
        """
        if not row.has_comment_prefix:
            return None
        first_column = self.columns[0]
        unprefixed_cell = row.cells[0].lstrip(_COMMENT_PREFIX_CHARACTERS)
        has_numeric_ids = first_column.is_numeric and not first_column.has_non_numeric_cells
        if self.declared or not self.matches_width(row) or (has_numeric_ids and parse_candidates(unprefixed_cell)):
            return SkipReason.COMMENT
        is_hashtag = not SPACED_COMMENT_PATTERN.match(row.cells[0])
        if is_hashtag and not (has_numeric_ids and len(first_column.cells) > 2):
            return None
        if self.dialect.separator == WHITESPACE:
            return SkipReason.COMMENT
        other_cells = list(zip(row.cells[1:], self.columns[1:], strict=False))
        type_matches = [
            column.matches_type(cell) for cell, column in other_cells if column.is_numeric and not is_missing(cell)
        ]
        if not all(type_matches):
            return SkipReason.COMMENT
        is_commented_out_entry = unprefixed_cell in first_column.counts
        resembles_data = type_matches or any(cell in column.counts for cell, column in other_cells)
        return None if resembles_data and not is_commented_out_entry else SkipReason.LIKE_COMMENT

    def with_rows(self, rows: list[Row]) -> Layout:
        """Return a copy with unnamed columns, filled from the `rows` that match the layout's width."""
        width = len(self.columns)
        row_cells = [row.cells for row in rows if len(row.cells) == width or self.matches_width(row)]
        return replace(self, columns=[Column("", [cells[index] for cells in row_cells]) for index in range(width)])

    def __str__(self) -> str:
        clauses = [str(self.dialect)]
        if self.header:
            clauses.append("a header")
        elif self.is_no_header_assumed:
            clauses.append("no header (assumed; see --header)")
        else:
            clauses.append("no header")
        if self.table_start_line:
            clauses.append(f"starting at line {self.table_start_line + 1}")
        return ", ".join(clauses)


def infer_layout(
    lines: list[str],
    is_entire_file: bool,
    is_frostt: bool,
    read_options: ReadOptions,
    input_spec: InputSpec,
    first_part: Layout | None,
) -> Layout | None:
    """Return the layout of a text that starts with `lines`, or None if it has only blank lines and comments.

    `first_part` is the layout of the first part of a multi-part table, if this text is a later part.
    """
    declared, preamble_length = read_preamble(lines, is_frostt)
    lines = lines[preamble_length : preamble_length + SAMPLE_ROWS + _MAX_TITLE_ROWS]
    dialect = _infer_dialect(lines, read_options, input_spec, first_part)
    rows = [Row(preamble_length + index, cells) for index, cells in dialect.split_lines(lines) if any(cells)]
    layout = _create_initial_layout(rows, dialect, declared, first_part)
    if layout is None:
        return None
    if any(row.has_comment_prefix for row in rows):
        rows = [_uncomment_header(row, rows, layout) for row in rows]
        rows = [row for row in rows if not layout.classify_comment(row)]
    if not rows:
        return None
    start = _find_table_start(rows, layout, read_options, is_entire_file and len(lines) < SAMPLE_ROWS)
    first_row = rows[start]
    body = layout.with_rows(rows[start + 1 :])
    if start and _is_header_without_row_names(rows[start - 1], first_row, body, read_options):
        start -= 1
        first_row = Row(rows[start].line_index, ["", *rows[start].cells])
        body = layout.with_rows(rows[start + 1 :])
    is_header: bool | None = False
    if layout.matches_width(first_row) and not (declared and declared.shape):
        first_part_header = [column.name for column in first_part.columns] if first_part else None
        cells = first_row.cells[: len(layout.columns)]
        is_header = has_header(cells, _strip_flags(body.columns), read_options, input_spec, first_part_header)
    layout = replace(layout, table_start_line=first_row.line_index)
    if is_header:
        return _apply_header(layout, first_row, rows[start + 1 :])
    layout = layout.with_rows(rows[start:])
    return replace(layout, is_no_header_assumed=is_header is None, data_start_line=first_row.line_index)


def _create_initial_layout(
    rows: list[Row], dialect: Dialect, declared: DeclaredMetadata | None, first_part: Layout | None
) -> Layout | None:
    """Return a layout with the width and a provisional sample of `rows`, or None if all of them are comments."""
    unprefixed_rows = [row for row in rows if not row.has_comment_prefix]
    data_rows = unprefixed_rows
    if not data_rows and not declared:
        data_rows = [row for row in rows if not SPACED_COMMENT_PATTERN.match(row.cells[0])]
    if not data_rows:
        return None
    field_count, width = _infer_width(data_rows, declared, first_part)
    layout = Layout(dialect, [Column("", [])] * width, field_count, declared)
    may_have_header = len(unprefixed_rows) > 1 and not parse_candidates(unprefixed_rows[0].cells[-1])
    return layout.with_rows(unprefixed_rows[1:] if may_have_header else unprefixed_rows)


def _apply_header(layout: Layout, header_row: Row, body_rows: list[Row]) -> Layout:
    """Return `layout` with column names from `header_row`, and cells from the `body_rows` that do not repeat it."""
    width = len(layout.columns)
    header = header_row.cells[:width]
    body = layout.with_rows([row for row in body_rows if row.cells[:width] != header])
    columns = [replace(column, name=" ".join(cell.split())) for column, cell in zip(body.columns, header, strict=True)]
    header_line_count = 1 + sum(cell.count("\n") for cell in header_row.cells)
    return replace(layout, columns=columns, header=header, data_start_line=header_row.line_index + header_line_count)


def _strip_flags(columns: list[Column]) -> list[Column]:
    """Return `columns` with the flags removed from flagged numbers, whether or not --strip-flags is given."""
    return [
        Column("", list(map(strip_flag, column.cells))) if column.has_flagged_numbers else column for column in columns
    ]


def _infer_dialect(
    lines: list[str], read_options: ReadOptions, input_spec: InputSpec, first_part: Layout | None
) -> Dialect:
    """Return the dialect from --separator, or else from `first_part`, or else detected from `lines`."""
    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if not SPACED_COMMENT_PATTERN.match(line)] or lines
    if read_options.separator:
        dialect = Dialect.from_separator(read_options.separator, lines)
        # With a reference, --separator may describe only the training data.
        has_reference = input_spec.reference or input_spec.coupled_reference
        if not has_reference or any(dialect.separator in line for line in lines):
            return dialect
    if first_part and any(first_part.matches_width(row) for row in first_part.dialect.split_lines(lines[-1:])):
        return first_part.dialect
    dialect = Dialect.from_lines(lines)
    is_one_column = input_spec.reference and len(input_spec.reference.names) == 1
    if is_one_column and dialect.separator == WHITESPACE:  # The spaces are part of the ids.
        return Dialect(",", True)
    return dialect


def _infer_width(rows: list[Row], declared: DeclaredMetadata | None, first_part: Layout | None) -> tuple[int, int]:
    """Return the most common field count of `rows`, and the column count, which excludes trailing empty fields."""
    if declared and declared.shape:
        width = len(declared.shape) + declared.has_values
        return width, width
    frequencies = Counter(len(row.cells) for row in reversed(rows))
    field_count = max(frequencies, key=lambda count: (count > 1, frequencies[count]))
    width = max(row.trimmed_length for row in rows if len(row.cells) <= field_count)
    if first_part and width <= len(first_part.columns) <= field_count:
        width = len(first_part.columns)
    return field_count, width


def _uncomment_header(row: Row, rows: list[Row], layout: Layout) -> Row:
    """Return `row`, without its comment prefix if it is the header of `rows`.

    A header may start with # as a number sign, or so that other programs skip it.
    """
    if not row.has_comment_prefix or not layout.matches_width(row):
        return row
    if layout.declared or layout.dialect.separator == WHITESPACE:
        return row
    next_row = next((other for other in rows[:_MAX_TITLE_ROWS] if not other.has_comment_prefix), None)
    if next_row is None or next_row.line_index != row.line_index + 1 or not layout.matches_width(next_row):
        return row
    cells = [row.cells[0].lstrip(_COMMENT_PREFIX_CHARACTERS), *row.cells[1:]]
    if SPACED_COMMENT_PATTERN.match(row.cells[0] + ",") and not any(map(is_column_name, cells)):
        return row
    if _is_header(cells, layout.columns) and not _is_header(next_row.cells, layout.columns):
        return Row(row.line_index, cells)
    return row


def _is_header(cells: list[str], body: list[Column]) -> bool:
    """Return whether `cells`, truncated to the width of `body`, are an unambiguous header. Return False if `cells` is
    shorter than `body`."""
    return len(cells) >= len(body) and is_unambiguous_header(cells[: len(body)], body)


def _find_table_start(rows: list[Row], layout: Layout, read_options: ReadOptions, is_entire_file: bool) -> int:
    """Return the index of the first of `rows` after any titles and size lines.

    A row that may be a malformed entry is not skipped, so that the parser reports it.
    """
    full_width_indices = [
        index
        for index, row in enumerate(rows[:_MAX_TITLE_ROWS])
        if layout.matches_width(row) and row.nonempty_count > 1
    ]
    if not full_width_indices:
        return 0
    if read_options.header is not False:
        header_index = _find_header_below_titles(rows, full_width_indices, layout, read_options)
        if header_index is not None:
            return header_index
    start = full_width_indices[0]
    if _is_size_line(rows[start], layout.with_rows(rows[start + 1 :]).columns, is_entire_file):
        start += 1
    if start and (read_options.header or _is_header(rows[start].cells, layout.with_rows(rows[start + 1 :]).columns)):
        return start
    for index in range(full_width_indices[0]):
        if not _is_title_above_data(rows[index], len(rows) - start, is_entire_file, layout):
            return index
    return start


def _find_header_below_titles(
    rows: list[Row], full_width_indices: list[int], layout: Layout, read_options: ReadOptions
) -> int | None:
    """Return the index of a header below titles that are padded to the table's width, or None if there is none."""
    for title_count, index in enumerate(full_width_indices[1:], 1):
        row = rows[index]
        previous_row = rows[index - 1]
        if read_options.header or not any(map(parse_candidates, row.cells)) or is_column_name(row.cells[0]):
            body = layout.with_rows(rows[index + 1 :]).columns
            titles = [rows[title_index] for title_index in full_width_indices[:title_count]]
            if all(_is_title_above_header(title, row, previous_row, body, read_options) for title in titles):
                return index
        is_inside_data = row.nonempty_count == previous_row.nonempty_count == len(layout.columns)
        if is_inside_data or title_count > _MAX_FULL_WIDTH_TITLE_ROWS:
            break
    return None


def _is_size_line(row: Row, body: list[Column], is_entire_file: bool) -> bool:
    """Return whether `row`, which has an entry's field count, holds the mode lengths and the entry count of `body`."""
    *lengths, entry_count = (int(cell) if cell.isdecimal() else -1 for cell in row.cells[: len(body)])
    if len(body) < 3 or not all(column.is_numeric for column in body) or not 10 <= len(body[0].cells) <= entry_count:
        return False
    if is_entire_file:
        is_count_plausible = entry_count == len(body[0].cells)
    else:
        is_count_plausible = entry_count > 100 * max(body[-1].numbers, default=0)
    return is_count_plausible and all(
        column.is_integer and length >= max(column.numbers, default=0)
        for length, column in zip(lengths, body, strict=False)
    )


def _is_title_above_header(
    row: Row, header: Row, row_before_header: Row, body: list[Column], read_options: ReadOptions
) -> bool:
    """Return whether `row`, which has as many fields as `header`, is a title above it."""
    has_fewer_cells = row.nonempty_count < header.nonempty_count
    is_short = has_fewer_cells and (bool(row.cells[0]) or row.nonempty_count < len(body) - 1)
    if is_short and read_options.header and not _is_header(row.cells, body):
        return True
    if not body[0].cells or not _is_header(header.cells, body):
        return False
    name_count = sum(map(is_column_name, row.cells))
    header_name_count = sum(map(is_column_name, header.cells))
    has_blank_line = row_before_header.line_index < header.line_index - 1
    is_separate = (has_blank_line and name_count <= header_name_count) or header_name_count > max(name_count, 1)
    has_data_label = any(
        column.is_text and cell in column.counts for cell, column in zip(row.cells, body, strict=False)
    )
    return is_short or (is_separate and not has_data_label)


def _is_title_above_data(row: Row, entry_count: int, is_entire_file: bool, layout: Layout) -> bool:
    """Return whether `row`, which is too short or too long, is a title or a count above `entry_count` entries."""
    cells = [cell for cell in row.cells if cell]
    if all(map(str.isdecimal, cells)):
        is_count = any(int(cell) == entry_count or (not is_entire_file and int(cell) > entry_count) for cell in cells)
        return is_count or (len(row.cells) == 1 and not layout.matches_width(row))
    aligned_cells = [(cell, column) for cell, column in zip(row.cells, layout.columns, strict=False) if cell]
    if any(column.is_numeric and not column.matches_type(cell) for cell, column in aligned_cells):
        return True
    self_count = 1 if layout.matches_width(row) else 0  # A row that matches the width is itself in the sample.
    has_data_label = any(sum(column.counts[cell] for column in layout.columns) > self_count for cell in cells)
    return not has_data_label and not any(column.is_numeric for _, column in aligned_cells)


def _is_header_without_row_names(row: Row, next_row: Row, body: Layout, read_options: ReadOptions) -> bool:
    """Return whether `row` is a header with no cell for the column of row names, as R's write.table writes it."""
    columns = body.columns
    if read_options.header is False or row.line_index != next_row.line_index - 1:
        return False
    if not 2 <= row.nonempty_count == len(row.cells) == len(columns) - 1:
        return False
    has_names = is_unambiguous_header(["", *row.cells], columns) and not any(map(parse_candidates, row.cells))
    # R's default row names count from 1, so the sample below `next_row` starts at 2.
    is_sentence = body.dialect.separator == WHITESPACE and columns[0].is_numeric and columns[0].cells[:1] != ["2"]
    return has_names and columns[0].is_unique and not is_sentence and not _is_header(next_row.cells, columns)
