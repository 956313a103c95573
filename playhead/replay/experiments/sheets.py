"""A table as a spreadsheet saves it: with any separator, and with what people put around it."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.wording import clipped
from playhead.schemas.errors import PlayheadError

_SEPARATORS = (",", "\t", ";", "|")
_NONE = "\x1f"  # the separator of a single column, in which a comma is text
_HEAD_ROWS = 30


class Row(NamedTuple):
    line: int
    cells: dict[str, object]


class _Layout(NamedTuple):
    separator: str
    header: int  # its place among the rows that have something in them
    names: list[str]


def column_name(cell: str) -> str:
    return " ".join(cell.replace("\u200b", "").replace("\ufeff", "").split()).lower()


def read_sheet(text: str, path: Path, expected: Collection[str]) -> Iterator[Row]:
    """`expected` are the names by which the header is known. Each row has all of its columns, in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    told = re.match(r'"?sep=(.)"?[,;\t]*\n', text)
    text = "\n" + text[told.end() :] if told else text
    if not (layout := _layout(text, (told[1],) if told else _SEPARATORS, expected)):
        return
    names = layout.names
    if twice := next((name for name, same in itertools.groupby(sorted(names)) if name and len([*same]) > 1), None):
        raise PlayheadError(f"{path} has two columns named '{clipped(twice, 60)}'. Rename one.")
    for line, cells in _rows(text, layout.separator, path)[layout.header + 1 :]:
        if [column_name(cell) for cell in cells] == names:  # where two files were joined
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise PlayheadError(
                f"{path}, line {line} has more cells than the header's {len(names)}. "
                f"Put a text that holds {layout.separator!r} in double quotes, or name the column."
            )
        if len(cells) < len(names) and cells[0].startswith("#"):
            continue
        yield Row(line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name})


def _layout(text: str, separators: Collection[str], expected: Collection[str]) -> _Layout | None:
    """The header has the most of the expected names. Without any, it is the first row that is as wide as the rest."""
    rated = []
    for separator in separators:
        rows = [cells for _, cells in itertools.islice(_read(text, separator, strict=False), _HEAD_ROWS)]
        widths = [len(cells) for cells in rows]
        for place, cells in enumerate(rows):
            names = [column_name(cell) for cell in cells]
            known, fitting = len({*names} & {*expected}), widths[place + 1 :].count(len(cells))
            is_wide = sum(map(bool, names)) > 1 and 2 * fitting > len(rows) - place - 1 and place < len(rows) / 2
            rated.append(((known, is_wide, -place, len(cells)), _Layout(separator, place, names)))
    best = max(rated, key=lambda one: one[0])[1] if rated else None
    return best._replace(separator=_NONE) if best and len(best.names) == 1 else best


def _rows(text: str, separator: str, path: Path) -> list[tuple[int, list[str]]]:
    rows: list[tuple[int, list[str]]] = []
    try:
        rows += _read(text, separator, strict=True)
    except csv.Error as error:
        # What is not from a spreadsheet may take a quote for a character like any other.
        plain = [(number, line.split(separator)) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if separator == "\t" and len({len(cells) for _, cells in plain}) == 1:
            return plain
        raise PlayheadError(
            f"{path}, line {error.args[0]}: a cell starts with a double quote, and does not end with one. "
            'Put the whole cell in quotes, and write each quote inside it twice, as "".'
        ) from None
    return rows


def _read(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that have something in them, each with its first line. Its csv.Error holds the line at fault."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None
