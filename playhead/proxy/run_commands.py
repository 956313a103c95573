"""People's orders, to stop a run or to resolve it. They reach every proxy through one file, which only grows."""

import contextlib
import os
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Moment


class RunCommand(Struct, frozen=True, omit_defaults=True):
    run: str
    # To resume is to resolve too. `watch` is the recorder's: a stopped run has made a call with no label.
    kind: Literal["stop", "resolve", "resume", "watch"]
    time: Moment
    note: str = ""


def give(path: Path, order: RunCommand) -> None:
    try:
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(b"\n%b\n" % msgspec.json.encode(order))  # on a line of its own, even after one that was cut
    except OSError as error:
        raise PlayheadError(f"cannot write to {path}: {error.strerror}. Free some space, and try again.") from None


class RunCommandLog:
    """What the file held at the last `refresh`."""

    def __init__(self, path: Path) -> None:
        self.alerted_at = float("-inf")  # when it last read of a stop, by the monotonic clock
        self._path = path
        self._mutex = threading.Lock()
        self._file = self._size = self._offset = 0
        self._stops: dict[str, RunCommand] = {}
        self._resumed: dict[str, datetime] = {}
        self._resolved: dict[str, list[datetime]] = {}

    def stop_of(self, run: str) -> RunCommand | None:
        return self._stops.get(run)

    def resumed_at(self, run: str) -> datetime | None:
        return self._resumed.get(run)

    def resolved_before(self, run: str, moment: datetime) -> datetime | None:
        return max((at for at in self._resolved.get(run, ()) if at < moment), default=None)

    def is_news(self, run: str, moment: datetime) -> bool:
        """Whether an order of that time comes after all that the run has."""
        stop = self._stops.get(run)
        return all(at < moment for at in (*self._resolved.get(run, ()), *([stop.time] if stop else ())))

    def refresh(self) -> None:
        """It costs one `stat` unless there is news."""
        try:
            status = self._path.stat()
            file, size = status.st_ino, status.st_size
        except FileNotFoundError:
            file = size = 0
        except OSError:
            return
        if (file, size) != (self._file, self._size):
            with self._mutex, contextlib.suppress(OSError):
                if file != self._file or size < self._offset:
                    self._offset, self._stops, self._resumed, self._resolved = 0, {}, {}, {}
                if size:
                    self._read()
                self._file, self._size = file, size

    def _read(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    self._take(msgspec.json.decode(line, type=RunCommand))

    def _take(self, order: RunCommand) -> None:
        if order.kind == "stop":
            self._stops[order.run] = order
        if order.kind in ("stop", "watch"):
            self.alerted_at = time.monotonic()
            return
        self._resolved.setdefault(order.run, []).append(order.time)
        if order.kind == "resume":
            self._resumed[order.run] = order.time
            self._stops.pop(order.run, None)
