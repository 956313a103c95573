"""Reads a CSV file as spreadsheets save it: with any separator, and with titles or blank lines around the table."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.wording import clipped
from playhead.schemas.errors import PlayheadError

OWN_COLUMNS = ("id", "tier", "expected", "input")

_SEPARATORS = (",", "\t", ";", "|")
_NONE = "\x1f"  # the separator of a single column, in which a comma is text
_HEAD_ROWS = 30


class CsvRow(NamedTuple):
    line: int
    cells: dict[str, object]


class Sheet(NamedTuple):
    rows: list[CsvRow]  # each has all columns, in lower case
    guess: str | None = None  # for the user to check


class _Header(NamedTuple):
    separator: str
    place: int  # among the rows that have something in them
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.cells]


def column_name(cell: str) -> str:
    return " ".join(cell.replace("\u200b", "").replace("\ufeff", "").split()).lower()


def read_sheet(text: str, path: Path, used: Collection[str]) -> Sheet:
    """`used` are the columns that it should have."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    told = re.match(r'"?sep=(.)"?[,;\t]*\n', text)
    text = "\n" + text[told.end() :] if told else text
    if not (header := _header(text, (told[1],) if told else _SEPARATORS, {*map(column_name, used)})):
        return Sheet([])
    names, known = header.names, {*OWN_COLUMNS, *map(column_name, used)}
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise PlayheadError(f"{path} has two columns named '{clipped(twice[0], 60)}'. Rename one.")
    is_spaced = any(cell.startswith(" ") for cell in header.cells[1:])  # as in "id, input"
    is_single = len(names) == 1 and names[0] in known  # otherwise it may be a title
    rows = _rows(text, _NONE if is_single else header.separator, is_spaced, path)
    header_line, body = rows[header.place][0], rows[header.place + 1 :]
    body = [(line, cells) for line, cells in body if [*map(column_name, cells)] != names]  # where files were joined
    _check_widths(body, header, path)
    found = [
        CsvRow(line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name})
        for line, cells in body
    ]
    if not header.place and not known.isdisjoint(names):
        return Sheet(found)
    above = ", and what is above it for a title" if header.place else ""
    return Sheet(found, f"{path}: line {header_line} is taken for the header{above}: {clipped(', '.join(names), 200)}")


def _header(text: str, separators: Collection[str], used: set[str]) -> _Header | None:
    """The row with all the used names, or else with Playhead's own: one of those alone may be a cell like any other.

    Of several, the one with the most of those names. Without any, the first row.
    """
    named, firsts = [], []
    for separator in separators:
        rows = [cells for _, cells in itertools.islice(_read(text, separator, False, strict=False), _HEAD_ROWS)]
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        for place, cells in enumerate(rows):
            header = _Header(separator, place, cells)
            names = {*header.names} - {""}
            known = len(names & {*used, *OWN_COLUMNS})
            is_likely = known > 1 or known == len(names) or max(widths[:place], default=0) < widths[place]
            if known and (used <= names if used else is_likely):
                named.append((known, -place, header))
        firsts += [_Header(separator, 0, rows[0])] if rows else []
    if named:
        return max(named, key=lambda one: one[:2])[2]
    return max(firsts, key=lambda one: len(one.cells), default=None)


def _check_widths(body: list[tuple[int, list[str]]], header: _Header, path: Path) -> None:
    """A separator inside a text moves the rest of its row. An unnamed first column is an index, as from pandas."""
    names, is_even = header.names, len({len(cells) for _, cells in body}) == 1
    for line, cells in body:
        unnamed = (cell for place, cell in enumerate(cells) if place and not any(names[place : place + 1]))
        if any(cell.strip() for cell in unnamed) or (len(cells) > len(names) and not is_even):
            raise PlayheadError(
                f"{path}, line {line} has more cells than the header has names ({clipped(', '.join(names), 100)}). "
                f"Put a text that holds {header.separator!r} in double quotes, name the column, or remove a title."
            )


def _rows(text: str, separator: str, is_spaced: bool, path: Path) -> list[tuple[int, list[str]]]:
    """Tabs that no spreadsheet wrote may have a quote as a character like any other."""
    plain = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    may_be_plain = separator == "\t" and len({len(cells) for _, cells in plain}) == 1
    try:
        rows = list(_read(text, separator, is_spaced, strict=True))
    except csv.Error as error:
        if may_be_plain:
            return plain
        line, what = error.args[0], "does not end with one"
    else:
        merged = [line for line, cells in rows if may_be_plain and "\n" in "".join(cells)]
        if not merged:
            return rows
        line, what = merged[0], "takes in the next lines"
    raise PlayheadError(
        f"{path}, line {line}: a cell starts with a double quote, and {what}. "
        'Put the whole cell in quotes, and write each quote inside it twice, as "". Or use JSON Lines.'
    )


def _read(text: str, separator: str, is_spaced: bool, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that have something in them, each with its first line. Its csv.Error holds the line at fault."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=is_spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None
