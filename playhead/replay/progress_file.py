"""Appends to the file in which a batch keeps its progress, and adds up the spending that is noted there.

The file holds one JSON value per line, and only its owner can read it. Several processes may append to it at once.
"""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from playhead.replay.budget import TotalCost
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
    """What a call adds to the totals as it is sent, or as it ends. Other lines add nothing."""

    spent: float = 0.0
    """Costs and reservations."""
    unknown: int = 0
    """Calls whose cost is not known, or not yet."""
    known: float = 0.0
    """Costs alone."""
    unpriced: int = 0
    """Calls that have ended with an unknown cost."""


class ProgressLedger:
    """What all the processes of a comparison have spent or reserved, according to its progress file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_bytes = 0
        self._total = _SpendingLine()

    @property
    def spent(self) -> float:
        self._catch_up()
        return self._total.spent

    def spending(self, is_running: bool = False) -> TotalCost:
        """Return what the calls have cost. While the work `is_running`, its calls in flight do not count yet."""
        self._catch_up()
        if not self._total.unknown:
            total = round(self._total.spent, 10) + 0.0  # adding zero turns -0.0 into 0.0
            return TotalCost(total, total)
        known = round(self._total.known, 10)
        if is_running and not self._total.unpriced:
            return TotalCost(known, known)
        return TotalCost(None, known)

    def reserve(self, amount: float) -> None:
        """Count an amount for a call that is about to be sent."""
        append_progress(self._path, _SpendingLine(spent=amount, unknown=1))

    def settle(self, reserved: float, cost: float | None) -> None:
        """Replace a call's reservation by its cost. If the cost is unknown, the reservation stays."""
        if cost is None:
            append_progress(self._path, _SpendingLine(unpriced=1))
        else:
            append_progress(self._path, _SpendingLine(spent=cost - reserved, unknown=-1, known=cost))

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
                self._total.known += line.known
                self._total.unpriced += line.unpriced
                self._read_bytes += len(text)
