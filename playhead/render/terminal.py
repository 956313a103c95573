"""Rows as aligned columns.

A progress bar on stderr, or a line for each tenth where that is no terminal.

Writes to the terminal. Recorded text may hold escape sequences, which must be shown and not obeyed.

Rows as CSV in which a spreadsheet finds no formula.
"""

import contextlib
import csv
import io
import itertools
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TextIO

from rich.cells import cell_len, set_cell_size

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


_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"  # a progress bar puts a stream with none in the place of stderr
    print(harmless(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def out(text: str = "") -> None:
    _write(text, sys.stdout)


def say(text: str) -> None:
    """Playhead speaks on stderr, since stdout belongs to the command or to the result. A closed one stops nothing."""
    with contextlib.suppress(OSError):
        _write(text, sys.stderr)


def out_json(value: object) -> None:
    from playhead.schemas import jsontext

    text = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", jsontext.dumps(value).decode())
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()


@contextlib.contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        done = itertools.count(1)

        def advance() -> None:
            if (count := next(done)) * 10 // total > (count - 1) * 10 // total and total >= 10:
                say(f"{count} of {total} {what}")

        yield advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (what, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.advance(task)


_NARROWEST_LAST = 30


def table(rows: Sequence[Sequence[str]]) -> str:
    """The last column gets the room that is left."""
    lines = [[harmless(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(lines[0]) - 1)]
    room = max(_NARROWEST_LAST, shutil.get_terminal_size((140, 0)).columns - sum(widths) - 2 * len(widths))
    return "\n".join(
        "  ".join([*map(set_cell_size, cells, widths), _fitted(last, room)]).rstrip() for *cells, last in lines
    )


def _fitted(text: str, room: int) -> str:
    return text if cell_len(text) <= room else set_cell_size(text, room - 1) + "…"


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%m-%d %H:%M")
