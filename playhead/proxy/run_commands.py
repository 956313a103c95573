"""Delivers a person's stop and resolve commands to every proxy that shares a home folder.

The commands go through one append-only file, because `playhead run` has a proxy of its own and may have no `serve`
beside it. The file also makes a stop outlast a restart, and work while the store is down.
"""

import contextlib
import os
import threading
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import AwareDatetime


class RunCommand(Struct, frozen=True, omit_defaults=True):
    """One line of the file."""

    run: str
    kind: Literal["stop", "resolve", "resume", "watch"]
    """`resume` resolves the run and also lifts its stop. The recorder writes `watch` when a stopped run has made a
    call with no label, so that the proxies start to link such calls."""
    time: AwareDatetime
    note: str = ""


def append_run_command(path: Path, command: RunCommand) -> None:
    try:
        with open(path, "ab", opener=private_opener) as file:
            # The first newline keeps this line apart from an earlier one that was cut off.
            file.write(b"\n%b\n" % msgspec.json.encode(command))
    except OSError as error:
        raise PlayheadError(f"cannot write to {path}: {error.strerror}. Free some space, and try again.") from None


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open` that creates a file which only its owner can read."""
    return os.open(path, flags, 0o600)


class RunCommandLog:
    """Reads the file of run commands. Its methods reflect the file as of the last `refresh`."""

    def __init__(self, path: Path) -> None:
        self.last_stop_seen_at = float("-inf")
        """When it last read a `stop` or a `watch`, by the monotonic clock."""
        self._path = path
        self._lock = threading.Lock()
        self._inode = 0
        self._size = 0
        self._reset()

    def _reset(self) -> None:
        self._offset = 0
        self._stops: dict[str, RunCommand] = {}
        self._resumed_at: dict[str, datetime] = {}
        self._resolved_at: defaultdict[str, list[datetime]] = defaultdict(list)

    def stop_of(self, run: str) -> RunCommand | None:
        """Return the stop that is in force for a run, if there is one."""
        return self._stops.get(run)

    def resumed_at(self, run: str) -> datetime | None:
        return self._resumed_at.get(run)

    def resolved_before(self, run: str, moment: datetime) -> datetime | None:
        """Return the last time before `moment` at which the run was resolved."""
        earlier = [resolved for resolved in self._resolved_at.get(run, ()) if resolved < moment]
        return max(earlier, default=None)

    def is_newest(self, run: str, moment: datetime) -> bool:
        """Whether a command given at `moment` would be later than all of the run's existing commands."""
        times = list(self._resolved_at.get(run, ()))
        stop = self._stops.get(run)
        if stop:
            times.append(stop.time)
        return not times or max(times) < moment

    def refresh(self) -> None:
        """Read any new commands. If there are none, this costs one `stat`."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            self._catch_up(inode=0, size=0)
        except OSError:
            return
        else:
            self._catch_up(status.st_ino, status.st_size)

    def _catch_up(self, inode: int, size: int) -> None:
        if inode == self._inode and size == self._size:
            return
        with self._lock, contextlib.suppress(OSError):
            was_replaced = inode != self._inode or size < self._offset
            if was_replaced:
                self._reset()
            if size:
                self._read_new_lines()
            self._inode = inode
            self._size = size

    def _read_new_lines(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # It is still being written.
                    return
                self._offset += len(line)
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                    self._apply(msgspec.json.decode(line, type=RunCommand))

    def _apply(self, command: RunCommand) -> None:
        match command.kind:
            case "stop":
                self._stops[command.run] = command
                self.last_stop_seen_at = time.monotonic()
            case "watch":
                self.last_stop_seen_at = time.monotonic()
            case "resolve":
                self._resolved_at[command.run].append(command.time)
            case "resume":
                self._resolved_at[command.run].append(command.time)
                self._resumed_at[command.run] = command.time
                self._stops.pop(command.run, None)
