"""Reads CSV as spreadsheets and people save it: with any separator, and with titles or blank lines around the table.

Where a file could be read in two ways, it is refused or the guess is reported. No row is dropped silently.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.formatting import shorten
from playhead.schemas.errors import PlayheadError

STANDARD_COLUMNS = ("id", "tier", "expected", "input")

_SEPARATORS = (",", "\t", ";", "|")
_NO_SEPARATOR = "\x1f"  # for a table with one column, in which a comma is just text
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n')  # Excel's way to name the separator
_MAX_HEADER_ROW = 30


class TableRow(NamedTuple):
    """A row's values by column name, and the line of the file on which it starts."""

    line: int
    values: dict[str, object]


class Table(NamedTuple):
    """The rows of a task file."""

    rows: list[TableRow]
    warning: str | None = None  # a guess about the header, for the user to check


class _RawRow(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    separator: str
    position: int  # among the rows that are not blank
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [normalize_column(cell) for cell in self.cells]


class _QuoteError(Exception):
    """A quoted cell is malformed."""

    def __init__(self, line: int) -> None:
        self.line = line


def normalize_column(name: str) -> str:
    """Return a column's name in lower case, without invisible characters or extra spaces."""
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return " ".join(visible.split()).lower()


def read_csv(text: str, path: Path, used_columns: Collection[str]) -> Table:
    """Parse a table whose lines end in `\\n`. `used_columns` are names that it should have, to find its header by."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separators: Sequence[str] = _SEPARATORS
    if declared := _SEPARATOR_LINE.match(text):
        separators = [declared[1]]
        text = "\n" + text[declared.end() :]  # the blank line keeps the line numbers right

    used = set(map(normalize_column, used_columns))
    header = _find_header(text, separators, used)
    if header is None:
        return Table([])
    names = header.names
    _check_unique(names, path)
    has_known_name = not used.union(STANDARD_COLUMNS).isdisjoint(names)

    # A lone name that Playhead does not know may be a title, so that table is still split.
    is_single_column = len(names) == 1 and has_known_name
    separator = _NO_SEPARATOR if is_single_column else header.separator
    skip_spaces = any(cell.startswith(" ") for cell in header.cells[1:])  # as in "id, input"
    raw_rows = _parse_strictly(text, separator, skip_spaces, path)

    # The header comes again wherever two files were joined.
    body = [row for row in raw_rows[header.position + 1 :] if list(map(normalize_column, row.cells)) != names]
    _check_widths(body, header, path)
    rows = [_name_cells(row, names) for row in body]
    if header.position == 0 and has_known_name:
        return Table(rows)

    guess = f"line {raw_rows[header.position].line} is read as the header"
    if header.position > 0:
        guess += ", and what is above it as a title"
    return Table(rows, f"{path}: {guess}: {shorten(', '.join(names), 200)}")


def _name_cells(row: _RawRow, names: Sequence[str]) -> TableRow:
    pairs = itertools.zip_longest(names, row.cells, fillvalue="")
    return TableRow(row.line, {name: cell for name, cell in pairs if name})


def _find_header(text: str, separators: Sequence[str], used: set[str]) -> _Header | None:
    """Try each separator on the first rows, and choose the earliest row that has the most known column names.

    If no row looks like a header, choose the first one, with the separator that gives it the most cells.
    """
    known = used.union(STANDARD_COLUMNS)
    candidates = []
    first_rows = []
    for separator in separators:
        rows = [row.cells for row in itertools.islice(_parse(text, separator), _MAX_HEADER_ROW)]
        for position, cells in enumerate(rows):
            header = _Header(separator, position, cells)
            if _may_be_header(header, rows[:position], used):
                candidates.append(header)
        if rows:
            first_rows.append(_Header(separator, 0, rows[0]))

    if candidates:
        return max(candidates, key=lambda header: (len(known.intersection(header.names)), -header.position))
    return max(first_rows, key=lambda header: len(header.cells), default=None)


def _may_be_header(header: _Header, rows_above: Sequence[list[str]], used: set[str]) -> bool:
    names = set(header.names) - {""}
    if used:
        return used <= names
    standard = names.intersection(STANDARD_COLUMNS)
    if not standard:
        return False
    # A single word such as "input" could also be a task's text, so it needs more evidence.
    is_widest_so_far = all(_count_filled(cells) < _count_filled(header.cells) for cells in rows_above)
    return len(standard) > 1 or standard == names or is_widest_so_far


def _count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _check_unique(names: Sequence[str], path: Path) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise PlayheadError(f"{path} has two columns named '{shorten(name, 60)}'. Rename one.")


def _check_widths(body: Sequence[_RawRow], header: _Header, path: Path) -> None:
    """Refuse a row with too many cells, because an unquoted separator has probably shifted its columns."""
    names = header.names
    # The first column may lack a name, as the index that pandas writes does.
    named_columns = {0} | {index for index, name in enumerate(names) if name}
    is_ragged = len({len(row.cells) for row in body}) > 1
    for row in body:
        has_unnamed_text = any(cell.strip() for index, cell in enumerate(row.cells) if index not in named_columns)
        if has_unnamed_text or (is_ragged and len(row.cells) > len(names)):
            raise PlayheadError(
                f"{path}, line {row.line} has more cells than the header has names ({shorten(', '.join(names), 100)}). "
                f"Put double quotes around text that contains {header.separator!r}, name the column, or remove a title."
            )


def _parse_strictly(text: str, separator: str, skip_spaces: bool, path: Path) -> list[_RawRow]:
    """Parse all rows, and refuse a quote that would silently change them."""
    # In a TSV file that no spreadsheet wrote, a quote may be a character like any other.
    unquoted_rows = _split_at_tabs(text) if separator == "\t" else None
    try:
        rows = list(_parse(text, separator, skip_spaces, strict=True))
    except _QuoteError as error:
        if unquoted_rows:
            return unquoted_rows
        raise _explain_quote(path, error.line, "does not end with one") from None
    if unquoted_rows:
        for row in rows:
            if any("\n" in cell for cell in row.cells):
                raise _explain_quote(path, row.line, "continues over the next lines")
    return rows


def _split_at_tabs(text: str) -> list[_RawRow] | None:
    """Split each line at its tabs, ignoring quotes. Return None unless all rows come out equally wide."""
    rows = [_RawRow(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    widths = {len(row.cells) for row in rows}
    return rows if len(widths) == 1 else None


def _explain_quote(path: Path, line: int, problem: str) -> PlayheadError:
    return PlayheadError(
        f"{path}, line {line}: a cell starts with a double quote, and {problem}. "
        'Put the whole cell in quotes, and write each quote inside it twice, as "". Or use JSON Lines.'
    )


def _parse(text: str, separator: str, skip_spaces: bool = False, strict: bool = False) -> Iterator[_RawRow]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=skip_spaces, strict=strict)
    line = 1
    try:
        for cells in reader:
            if _count_filled(cells):
                yield _RawRow(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise _QuoteError(line) from None
