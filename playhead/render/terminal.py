"""Terminal output: printing, layout (tables, labelled fields, progress bars) and CSV.

Recorded text is untrusted. Everything here shows escape sequences as text, so that a terminal does not obey them.
"""

import contextlib
import csv
import io
import itertools
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from playhead.schemas import jsontext

Field = tuple[str, str]
"""A label and its text, which make one line of `format_fields`."""

# Control characters other than tab and newline, lone surrogates, and the marks that reverse the direction of text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")

_COLUMN_GAP = "  "
_MIN_LAST_COLUMN_WIDTH = 30

_FORMULA_START = re.compile(r"[\t\r\n]|[\s\x00-\x1f\u200b\ufeff]*[=+\-@＝＋－＠]")
# A spreadsheet whose list separator is a semicolon or a tab starts a new cell there, and at the end of a line.
# The dash of a list item does not match, unless its line has a character that a formula could use to make a call.
_FORMULA_AFTER_SEPARATOR = re.compile(
    r'([;\t\r\n])(?=[ "]{0,99}[=+\-@＝＋－＠])(?![ ]*- [^(|!&;\t\r\n]*+(?:[\r\n]|\Z))'
)


def print_result(text: str = "") -> None:
    """Print a command's result on stdout."""
    _write_line(text, sys.stdout)


def print_message(text: str) -> None:
    """Print a message on stderr, which leaves stdout to the result or to the user's own program.

    A closed stderr is not an error.
    """
    with contextlib.suppress(OSError):
        _write_line(text, sys.stderr)


def print_warning(text: str) -> None:
    """Print a message on stderr, marked as a warning from Playhead."""
    print_message(f"playhead: warning: {text}")


def print_json(value: object) -> None:
    """Print a value on stdout as one line of UTF-8 JSON."""
    text = jsontext.dumps(value).decode()
    escaped = _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    sys.stdout.buffer.write(escaped.encode() + b"\n")
    sys.stdout.buffer.flush()


def escape_controls(text: str) -> str:
    """Replace each control character with its Python escape, such as `\\x1b`."""
    text = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


def _write_line(text: str, stream: TextIO) -> None:
    # While a progress bar is shown, stderr is a wrapper that has no encoding.
    encoding = stream.encoding or "utf-8"
    printable = escape_controls(text).encode(encoding, "replace").decode(encoding)
    print(printable, file=stream, flush=True)


def terminal_width(default: int = 160) -> int:
    """Return the number of columns of the terminal, or `default` if there is no terminal."""
    return shutil.get_terminal_size((default, 0)).columns


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align rows in columns, with each row on one line. The last column is cut to fit the terminal."""
    lines = [_clean_cells(row) for row in rows]
    widths = _column_widths(lines)[:-1]
    used_width = sum(width + len(_COLUMN_GAP) for width in widths)
    last_width = max(_MIN_LAST_COLUMN_WIDTH, terminal_width(default=140) - used_width)

    formatted = []
    for *cells, last in lines:
        padded = map(set_cell_size, cells, widths)
        formatted.append(_COLUMN_GAP.join([*padded, _truncate(last, last_width)]).rstrip())
    return "\n".join(formatted)


def fits_terminal(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the rows, as a table, are narrow enough for the terminal."""
    return sum(width + len(_COLUMN_GAP) for width in _column_widths(rows)) <= terminal_width()


def _clean_cells(row: Sequence[str]) -> list[str]:
    return [escape_controls(" ".join(cell.split())) for cell in row]


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _truncate(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…"


def format_fields(fields: Iterable[Field], *, label_width: int | None = None, wrap: bool = False) -> list[str]:
    """Return an indented line for each field, with the texts aligned.

    Give `label_width` to align with lines that are printed separately. Without it, two spaces follow the longest
    label. With `wrap`, a long text wraps with a hanging indent.
    """
    fields = list(fields)
    if label_width is None:
        label_width = max((len(label) for label, _ in fields), default=0) + 1

    lines = []
    for label, text in fields:
        prefix = f"  {label:<{label_width}} "
        lines.append(wrap_text(text, prefix) if wrap else prefix + text)
    return lines


def wrap_text(text: str, prefix: str = "") -> str:
    """Put `prefix` before the text and wrap it to the terminal. In a pipe or a file, the text stays on one line."""
    width = terminal_width() if sys.stdout.isatty() else sys.maxsize
    return textwrap.fill(
        text,
        width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_local_time(moment: datetime) -> str:
    """Format a time briefly, in this machine's time zone: `12-24 18:00`."""
    return moment.astimezone().strftime("%m-%d %H:%M")


@contextlib.contextmanager
def progress_bar(noun: str, total: int) -> Iterator[Callable[[], None]]:
    """Show progress on stderr, and yield the function to call after each item. `noun` is a plural, such as "runs"."""
    if not sys.stderr.isatty():
        yield _ProgressLog(noun, total).advance
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (noun, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(noun, total=total)
        yield lambda: bar.advance(task)


@contextlib.contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Show the progress of work whose length is not known, and yield the function to call with each new status.

    A log cannot rewrite a line, so it gets every tenth status.
    """
    if not sys.stderr.isatty():
        numbers = itertools.count(1)

        def log(status: str) -> None:
            if next(numbers) % 10 == 0:
                print_message(status)

        yield log
        return

    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as spinner:
        yield lambda status: spinner.update(Text(status))


class _ProgressLog:
    """Prints a line after each tenth of the work, for logs that cannot show a bar. It is silent below ten items."""

    def __init__(self, noun: str, total: int) -> None:
        self._noun = noun
        self._total = total
        self._done = 0

    def advance(self) -> None:
        tenths_before = self._tenths_done()
        self._done += 1
        if self._total >= 10 and self._tenths_done() > tenths_before:
            print_message(f"{self._done} of {self._total} {self._noun}")

    def _tenths_done(self) -> int:
        return self._done * 10 // self._total


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield each row as a line of CSV. A quote goes before any text that a spreadsheet would run as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        writer.writerow(map(_csv_cell, row))
        yield buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()


def _csv_cell(value: object) -> object:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is None or is_number:
        return value
    text = value if isinstance(value, str) else jsontext.dumps(value).decode()
    quoted = _FORMULA_AFTER_SEPARATOR.sub(r"\1'", text)
    if _FORMULA_START.match(text):
        return "'" + quoted
    return quoted
