"""Appends one process's entries to files of its own.

Tells a writer whether the journal has reached its cap, without making it wait for a look at the folder.
"""

import contextlib
import errno
import io
import logging
import os
import threading
import time
from pathlib import Path
from typing import Self

import filelock

from playhead.config.home import Home
from playhead.journal import frames
from playhead.journal.entries import UNRECORDED, AttemptEntry, EndEntry, Entry, EventEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import DiskReserve, Drops, JournalFolder, try_lock
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Checked
from playhead.schemas.exchange import new_id

_LOOK_SECONDS = 0.1
_LOOKS_ON_THE_WAY = 16  # from empty to full, since other processes write too


class SizeMonitor:
    def __init__(self, folder: JournalFolder, cap: int) -> None:
        self.cap = cap
        self._folder = folder
        self._written = self._written_then = 0
        self._size_then = folder.size()
        self._mutex = threading.Lock()
        self._is_watching = self._is_closed = False
        self.add(0)

    @property
    def size(self) -> int:
        return self._size_then + self._written - self._written_then

    def add(self, size: int) -> None:
        with self._mutex:
            self._written += size
            if not self._is_watching and self._is_due():
                self._is_watching = True
                threading.Thread(target=self._watch, name="journal gauge", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def _is_due(self) -> bool:
        is_stale = self._written - self._written_then >= self.cap // _LOOKS_ON_THE_WAY
        return not self._is_closed and (is_stale or self.size >= self.cap // 2)

    def _watch(self) -> None:
        """It goes on while the journal is nearly full, so that the first call after an outage finds room."""
        while True:
            began, written = time.monotonic(), self._written
            size = self._folder.size()
            with self._mutex:
                self._size_then, self._written_then = size, written
                if not self._is_due():
                    self._is_watching = False
                    return
            time.sleep(max(_LOOK_SECONDS, 20 * (time.monotonic() - began)))


log = logging.getLogger(__name__)

SEAL_BYTES = 16 * 2**20
SEAL_SECONDS = 5.0
_REMIND_SECONDS = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JournalWriter:
    """Writes are unbuffered, so what `append` took survives `kill -9`. They are not synced to the disk.

    At the `cap`, in bytes, no new call is recorded, nor on a disk that is almost full. A writer with no cap takes
    what a person has asked for, and may use the last of the disk. One that `is_vital` starts even on a full disk.
    """

    def __init__(self, home: Home, cap: int | None = None, is_vital: bool = False) -> None:
        home.create()
        self.dropped = 0
        self.unfiled = 0  # of those, the ones that no other process can learn of
        self._folder = JournalFolder(home.journal)
        self._gauge = SizeMonitor(self._folder, cap) if cap else None
        self._reserve = DiskReserve(home)
        self._is_disk_low = False
        self._id = new_id()
        self._mutex = threading.Lock()
        self._lock: filelock.BaseFileLock | None = None
        self._drops: io.FileIO | None = None
        self._why = ""
        self._file: io.FileIO | None = None
        self._number = self._size = 0
        self._timer: threading.Timer | None = None
        self._unrecorded: set[str] = set()  # calls in flight that are already counted as dropped
        self._owed: list[Entry] = []  # the ends of dropped calls, which would otherwise stay in flight
        self._has_joined = False
        self._quiet_until = 0.0
        try:
            self._join()
        except OSError as error:
            if not (is_vital and error.errno in _NO_ROOM):
                raise PlayheadError(
                    f"cannot write to {home.journal}: {error.strerror}. Free some space, or set PLAYHEAD_HOME."
                ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._mutex:
            self._seal()
            if self._drops:
                self._drops.close()
        if self._gauge:
            self._gauge.close()
        if self._lock:
            self._lock.release()

    def set_cap(self, cap: int) -> None:
        if self._gauge:
            self._gauge.cap = cap

    def append(self, entry: Entry) -> None:
        frame = frames.pack(entry, time.time_ns() // 1000)
        with self._mutex:
            try:
                while self._owed:
                    self._write(frames.pack(self._owed[-1], time.time_ns() // 1000))
                    self._owed.pop()
                if self._gauge and self._gauge.size >= self._gauge.cap and _starts_something(entry):
                    self._drop(entry, f"the journal is at its cap of {self._gauge.cap // 2**20:,} MB")
                elif self._gauge and _starts_something(entry) and self._must_leave_room():
                    self._drop(entry, "the disk is almost full")
                elif _call_of(entry) not in self._unrecorded:
                    self._write(frame)
            except OSError as error:
                self._take_back()
                self._drop(entry, f"the journal could not be written: {str(error.strerror).lower()}")
            if isinstance(entry, EndEntry) or (isinstance(entry, ResponseEntry) and entry.final):
                self._unrecorded.discard(entry.id)

    def _must_leave_room(self) -> bool:
        """The last of the disk is for the recorder, `delete` and `stop`. It is measured once for each file."""
        if self._is_disk_low or not self._file:
            self._reserve.maintain()
            self._is_disk_low = self._reserve.is_disk_low()
        return self._is_disk_low

    def _join(self) -> None:
        self._lock = self._lock or try_lock(self._folder.lock_of(self._id))
        self._drops = self._drops or _create(self._folder.drops_of(self._id))
        self._write_drops()  # now, while the disk has room for it
        self._folder.folder_of(self._id).mkdir(mode=0o700)
        self._has_joined = True

    def _write(self, frame: bytearray) -> None:
        file = self._file or self._begin()
        _write_all(file, frame)
        self._size += len(frame)
        if self._gauge:
            self._gauge.add(len(frame))
        largest = min(SEAL_BYTES, self._reserve.largest_write)
        if self._gauge:
            largest = min(largest, self._gauge.cap // 8)  # or no file could be removed before the cap is reached
        if self._size >= largest:
            self._seal()
            self._is_disk_low = True  # until it is measured: the next file may begin with a reply

    def _begin(self) -> io.FileIO:
        self._size = 0
        if not self._has_joined:
            self._join()
        self._number += 1
        self._file = _create(self._folder.file_of(self._id, self._number))
        _write_all(self._file, frames.FILE_START)
        self._size = len(frames.FILE_START)
        self._timer = threading.Timer(SEAL_SECONDS, self._seal_when_old, [self._file])
        self._timer.daemon = True
        self._timer.start()
        return self._file

    def _seal_when_old(self, file: io.FileIO) -> None:
        with self._mutex:
            if self._file is file:
                self._seal()

    def _seal(self) -> None:
        file, self._file = self._file, None
        if self._timer:
            self._timer.cancel()
        if file:
            with contextlib.suppress(OSError), file:  # a later file, or a free lock, seals it too
                _write_all(file, frames.pack(None, time.time_ns() // 1000))

    def _take_back(self) -> None:
        """Leaves no part of a frame behind."""
        with contextlib.suppress(OSError):
            if self._file and self._size:
                self._file.seek(self._file.truncate(self._size))
            elif self._file:
                self._seal()
                self._folder.file_of(self._id, self._number).unlink(missing_ok=True)

    def _drop(self, entry: Entry, why: str) -> None:
        if (call := _call_of(entry)) in self._unrecorded:
            return
        if isinstance(entry, EndEntry):
            self._owed.append(entry)
            return
        if isinstance(entry, AttemptEntry):
            self._owed.append(ResponseEntry(entry.id, None, fault=UNRECORDED))
        if isinstance(entry, ResponseEntry):  # past its terminal event, the answer itself is recorded
            self._owed.append(
                EndEntry(entry.id) if entry.offset else ResponseEntry(entry.id, entry.latency_ms, fault=UNRECORDED)
            )
        if call:
            self._unrecorded.add(call)
        self.dropped, self.unfiled, self._why = self.dropped + 1, self.unfiled + 1, why
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _REMIND_SECONDS
            log.error("%s. Calls are relayed, but not recorded in %s: %d so far.", why, self._folder.path, self.dropped)
        with contextlib.suppress(OSError, ValueError):
            self._write_drops()

    def _write_drops(self) -> None:
        if self._drops:
            self._drops.seek(0)
            self._drops.write(Drops(self.dropped, why=self._why).packed())
            self.unfiled = 0


def _starts_something(entry: Entry) -> bool:
    """What has begun may end, so that no call or command is recorded by half."""
    return isinstance(entry, RequestEntry) or (isinstance(entry, EventEntry) and entry.event.kind == Checked.KIND)


def _call_of(entry: Entry) -> str | None:
    if isinstance(entry, RequestEntry):
        return entry.exchange.id
    return entry.id if isinstance(entry, AttemptEntry | ResponseEntry | EndEntry) else None


def _create(path: Path) -> io.FileIO:
    return io.FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))


def _write_all(file: io.FileIO, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
