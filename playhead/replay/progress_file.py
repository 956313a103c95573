"""Appends to the file in which a batch keeps its progress, and adds up the spending that is noted there.

The file holds one JSON value per line, and only its owner can read it. Several processes may append to it at once.
"""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError


def append_progress(path: Path, line: object) -> None:
    """Add a line to a progress file, and create the file if it is missing."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            # The newline comes first, so that a line that was cut short cannot damage this one.
            file.write(b"\n" + jsontext.dumps(line))
    except OSError as error:
        raise PlayheadError(f"cannot write to {path}: {error.strerror}. Free some space.") from None


class _SpendingLine(Struct, omit_defaults=True):
    """A change in the amount spent, and in the number of calls whose cost is unknown. Other lines read as none."""

    spent: float = 0.0
    unknown: int = 0


class SpendingLedger:
    """What all the processes of a comparison have spent or reserved, according to its progress file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_bytes = 0
        self._total = _SpendingLine()

    @property
    def spent(self) -> float:
        self._catch_up()
        return self._total.spent

    @property
    def unknown_calls(self) -> int:
        self._catch_up()
        return self._total.unknown

    def note_spending(self, amount: float, unknown: int) -> None:
        """Add to the amount spent, and to the number of calls whose cost is unknown. Either may be negative."""
        append_progress(self._path, _SpendingLine(amount, unknown))

    def _catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(self._read_bytes)
            for text in file:
                try:
                    line = jsontext.decode(text, _SpendingLine)
                except (ValueError, msgspec.ValidationError):
                    if not text.endswith(b"\n"):  # another process may still be writing it
                        return
                    line = _SpendingLine()
                self._total.spent += line.spent
                self._total.unknown += line.unknown
                self._read_bytes += len(text)
