"""Rows as CSV in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from playhead.schemas import jsontext

_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\u200b\ufeff]*[=+\-@＝＋－＠]")
# Where the list separator is a semicolon or a tab, a spreadsheet takes those, and a line's end, to start a cell.
# A list's dash is left alone if nothing in its line could make a call.
_INNER_FORMULA = re.compile(r'([;\t\r\n])(?=[ "]{0,99}[=+\-@＝＋－＠])(?![ ]*- [^(|!&;\t\r\n]*+(?:[\r\n]|\Z))')


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line)
    for row in rows:
        writer.writerow(map(_cell, row))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def _cell(value: object) -> object:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = value if isinstance(value, str) else jsontext.dumps(value).decode()
    return "'" * bool(_FORMULA.match(text)) + _INNER_FORMULA.sub(r"\1'", text)
