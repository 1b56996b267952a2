"""Detect the separator and quoting of delimited text, and split its lines into cells."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mpifact.io.parsing.numbers import is_missing, parse_candidates
from mpifact.storage import limits

WHITESPACE = " "  # The separator that matches any run of spaces and tabs.
# The candidate separators, in descending order of precedence.
SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", ",": "commas", "::": "::", "|": "bars", WHITESPACE: "spaces"}
SPACED_COMMENT_PATTERN = re.compile(r"\s*[#%]+(\s|$)")
# The fraction of the best separator's score that a separator's score must exceed to remain a candidate.
CANDIDATE_SCORE_RATIO = 0.6

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE}
_SAMPLE_LINES = 100  # The number of lines from each end of the sample that dialect detection uses.
_SAMPLE_COLUMNS = 50
_MAX_CANDIDATE_WIDTHS = 4


class Row(NamedTuple):
    line_index: int  # The index of the row's first line.
    cells: list[str]

    @property
    def trimmed_length(self) -> int:
        """The number of cells, excluding trailing empty cells."""
        length = len(self.cells)
        while length and not self.cells[length - 1]:
            length -= 1
        return length

    @property
    def nonempty_count(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_comment_prefix(self) -> bool:
        """Whether the first cell starts with # or %, and is not a missing-value token such as #N/A."""
        return self.cells[0].startswith(("#", "%")) and not is_missing(self.cells[0])


@dataclass(frozen=True)
class Dialect:
    separator: str
    allows_quotes: bool

    @classmethod
    def from_separator(cls, separator: str, lines: list[str]) -> Dialect:
        """Return the dialect with `separator`, whose quoting is detected from `lines`."""
        separator = _SEPARATOR_ALIASES.get(separator, separator)
        if separator == "\t":
            return cls(separator, _is_quoted_tsv(lines))
        return cls(separator, allows_quotes=len(separator) == 1)

    @classmethod
    def from_lines(cls, lines: list[str]) -> Dialect:
        """Return the dialect under which most `lines` have equal field counts and few cells contain a separator."""
        lines = lines[:_SAMPLE_LINES] + lines[_SAMPLE_LINES:][-_SAMPLE_LINES:]
        if _are_space_separated_numbers(lines):
            return cls(WHITESPACE, allows_quotes=True)
        separators = [separator for separator in SEPARATOR_NAMES if any(separator in line for line in lines)]
        dialects = [cls.from_separator(separator, lines) for separator in separators]
        rows = {dialect: dialect.split_lines(lines) for dialect in dialects}
        scores = {dialect: _compute_width_consistency(rows[dialect]) for dialect in dialects}
        # Labels often contain spaces, and title lines contain any character, so precedence breaks approximate ties.
        candidates = [dialect for dialect in dialects if scores[dialect] > CANDIDATE_SCORE_RATIO * max(scores.values())]
        if candidates and candidates[0].separator in ("\t", WHITESPACE):
            return candidates[0]
        return max(
            (dialect for dialect in candidates if dialect.separator != WHITESPACE),
            key=lambda dialect: scores[dialect] - _compute_unsplit_fraction(rows[dialect]),
            default=cls(",", allows_quotes=True),
        )

    def split_lines(self, lines: list[str]) -> list[Row]:
        """Return the rows in `lines`, with stripped cells. A quoted cell may span several lines."""
        if self.separator == WHITESPACE:
            lines = [" ".join(line.split()) for line in lines]
        if not self.allows_quotes:
            return [
                Row(line_index, [cell.strip() for cell in line.split(self.separator)])
                for line_index, line in enumerate(lines)
            ]
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))
        reader = csv.reader((line + "\n" for line in lines), delimiter=self.separator)
        rows = []
        line_index = 0
        try:
            for cells in reader:
                rows.append(Row(line_index, [cell.strip() for cell in cells] or [""]))
                line_index = reader.line_num
        except csv.Error:  # An unclosed quote, which the block parser reports with its line number.
            rows.append(Row(line_index, [lines[line_index]]))
        return rows

    @property
    def quote_separator(self) -> bytes | None:
        """The separator that precedes a cell's opening quote, or None if quoting is disabled."""
        return self.separator.encode() if self.allows_quotes else None

    def __str__(self) -> str:
        return f"separated by {SEPARATOR_NAMES.get(self.separator, self.separator)}"


def _is_quoted_tsv(lines: list[str]) -> bool:
    """Return whether a CSV writer quoted the tab-separated `lines`. In knowledge graphs, quotes are literal."""
    if not any('"' in line for line in lines):
        return False
    cells = {cell.strip() for line in lines for cell in line.split("\t")}
    quoted_cells = {cell for cell in cells if re.fullmatch(r'"([^"]|"")*"', cell)}
    unquoted_text = {cell for cell in cells - quoted_cells if not is_missing(cell) and not parse_candidates(cell)}
    has_escaped_quote = any('""' in cell[1:-1] for cell in quoted_cells)
    has_literal_quote = any('"' in cell for cell in unquoted_text)
    return bool(quoted_cells) and ((has_escaped_quote and not has_literal_quote) or not unquoted_text)


def _are_space_separated_numbers(lines: list[str]) -> bool:
    """Return whether most of `lines` consist of several numbers, separated by spaces in at least one line."""
    numeric_lines = [line for line in lines if len(line.split()) > 1 and all(map(parse_candidates, line.split()))]
    return 2 * len(numeric_lines) > len(lines) and any(" " in line.strip() for line in numeric_lines)


def _compute_width_consistency(rows: list[Row]) -> float:
    """Return the largest fraction of `rows` that share a field count above 1, allowing for trailing separators."""
    widths = Counter(len(row.cells) for row in rows if row.trimmed_length > 1).most_common(_MAX_CANDIDATE_WIDTHS)
    match_counts = [sum(row.trimmed_length <= width <= len(row.cells) for row in rows) for width, _ in widths]
    return max(match_counts, default=0) / len(rows)


def _compute_unsplit_fraction(rows: list[Row]) -> float:
    """Return the fraction of the nonempty cells of `rows` that contain a separator or a quote and are not numbers."""
    cells = [cell for row in rows for cell in row.cells[:_SAMPLE_COLUMNS] if cell]
    unsplit_count = sum(bool(re.search(r'[\t;,|"]|::', cell)) and not parse_candidates(cell) for cell in cells)
    return unsplit_count / max(len(cells), 1)
