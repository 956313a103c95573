"""Appends one process's entries to its own journal files."""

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
from playhead.journal.entries import (
    UNRECORDED,
    AttemptEntry,
    EndEntry,
    Entry,
    EventEntry,
    RequestEntry,
    ResponseEntry,
    SpanEntry,
)
from playhead.journal.folder import DiskReserve, Drops, JournalFolder, SizeMonitor, try_lock
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Checked
from playhead.schemas.exchange import new_id

log = logging.getLogger(__name__)

# A file is sealed at this size or age. Only a sealed file can be removed once the store has it.
SEAL_BYTES = 16 * 2**20
SEAL_SECONDS = 5.0

_MIN_FILES_PER_CAP = 8  # With larger files, no file could be removed before the journal reached its cap.
_WARNING_INTERVAL_SECONDS = 60
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JournalWriter:
    """Writes entries to the journal. Use it in a `with` statement. Any thread may call `append`.

    Writes are unbuffered, so an entry survives `kill -9` once `append` returns. They are not synced to the disk.

    A writer with a `cap` records no new call while the journal has that many bytes or the disk is almost full. It
    counts the call as dropped instead. A writer with no cap is for operations that a person has asked for, and may use
    the last free space on the disk. With `is_vital`, the writer starts even on a full disk, and creates its files once
    there is room.
    """

    def __init__(self, home: Home, cap: int | None = None, is_vital: bool = False) -> None:
        home.create()
        self.dropped = 0
        """How many calls and events this writer could not record."""
        self.unsaved_drops = 0
        """How many drops are not saved in the writer's `.dropped` file, and are therefore unknown to other processes.
        """

        self._id = new_id()
        self._mutex = threading.Lock()
        self._folder = JournalFolder(home.journal)
        self._is_registered = False
        self._lock: filelock.BaseFileLock | None = None

        self._monitor = SizeMonitor(self._folder.size, cap) if cap else None
        self._reserve = DiskReserve(home)
        self._is_disk_low = False

        self._file: io.FileIO | None = None
        self._file_number = 0
        self._file_size = 0
        self._seal_timer: threading.Timer | None = None

        self._drops_file: io.FileIO | None = None
        self._drop_reason = ""
        self._dropped_calls: set[str] = set()  # those that are still in flight
        self._owed_endings: list[Entry] = []  # Without these, a half-recorded call would stay in flight for ever.
        self._next_warning_at = 0.0

        try:
            self._register()
        except OSError as error:
            can_wait_for_room = is_vital and error.errno in _DISK_FULL_ERRORS
            if not can_wait_for_room:
                raise PlayheadError(
                    f"cannot write to {home.journal}: {error.strerror}. Free some space, or set PLAYHEAD_HOME."
                ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._mutex:
            self._seal()
            if self._drops_file:
                self._drops_file.close()
        if self._monitor:
            self._monitor.close()
        if self._lock:
            self._lock.release()

    def set_cap(self, cap: int) -> None:
        """Change the cap. This does nothing if the writer has no cap."""
        if self._monitor:
            self._monitor.cap = cap

    def append(self, entry: Entry) -> bool:
        """Write an entry or count it as dropped, and return whether it was written. This never raises."""
        frame = frames.pack(entry, _now_us())
        is_written = False
        with self._mutex:
            try:
                self._write_owed_endings()
                if reason := self._reason_to_refuse(entry):
                    self._drop(entry, reason)
                elif _call_id(entry) not in self._dropped_calls:
                    self._write(frame)
                    is_written = True
            except OSError as error:
                self._remove_partial_frame()
                self._drop(entry, f"the journal could not be written: {str(error.strerror).lower()}")
            if isinstance(entry, EndEntry) or (isinstance(entry, ResponseEntry) and entry.final):
                self._dropped_calls.discard(entry.id)
        return is_written

    def _reason_to_refuse(self, entry: Entry) -> str | None:
        if self._monitor is None or not _is_new_work(entry):
            return None
        if self._monitor.size >= self._monitor.cap:
            return f"the journal is at its cap of {self._monitor.cap // 2**20:,} MB"
        # The last free space is kept for the recorder, `delete` and `stop`. While there is room, measure once per file.
        if self._is_disk_low or self._file is None:
            self._reserve.maintain()
            self._is_disk_low = self._reserve.is_disk_low()
        if self._is_disk_low:
            return "the disk is almost full"
        return None

    def _register(self) -> None:
        """Take this writer's lock and create its folder. After a failure, a second call does what is left."""
        if self._lock is None:
            self._lock = try_lock(self._folder.lock_path(self._id))
        if self._drops_file is None:
            self._drops_file = _create_private_file(self._folder.drops_path(self._id))
        self._save_drops()  # This claims the file's space while the disk still has some.
        self._folder.writer_folder(self._id).mkdir(mode=0o700)
        self._is_registered = True

    def _write_owed_endings(self) -> None:
        while self._owed_endings:
            self._write(frames.pack(self._owed_endings[-1], _now_us()))
            self._owed_endings.pop()

    def _write(self, frame: bytearray) -> None:
        _write_all(self._file or self._start_file(), frame)
        self._file_size += len(frame)
        max_file_size = min(SEAL_BYTES, self._reserve.largest_write)
        if self._monitor:
            self._monitor.add(len(frame))
            max_file_size = min(max_file_size, self._monitor.cap // _MIN_FILES_PER_CAP)
        if self._file_size >= max_file_size:
            self._seal()
            # Make the next new call measure the disk, even if a response has started the next file by then.
            self._is_disk_low = True

    def _start_file(self) -> io.FileIO:
        self._file_size = 0
        if not self._is_registered:
            self._register()
        self._file_number += 1
        self._file = _create_private_file(self._folder.file_path(self._id, self._file_number))
        _write_all(self._file, frames.FILE_START)
        self._file_size = len(frames.FILE_START)
        self._seal_timer = threading.Timer(SEAL_SECONDS, self._seal_if_current, [self._file])
        self._seal_timer.daemon = True
        self._seal_timer.start()
        return self._file

    def _seal_if_current(self, file: io.FileIO) -> None:
        with self._mutex:
            if self._file is file:
                self._seal()

    def _seal(self) -> None:
        if self._seal_timer:
            self._seal_timer.cancel()
        file = self._file
        if file is None:
            return
        self._file = None
        # The seal may fail. The reader also treats a file as finished once a later file exists or the lock is free.
        with contextlib.suppress(OSError), file:
            _write_all(file, frames.pack_seal(_now_us()))

    def _remove_partial_frame(self) -> None:
        """Undo a write that failed halfway."""
        if self._file is None:
            return
        with contextlib.suppress(OSError):
            if self._file_size:
                self._file.truncate(self._file_size)
                self._file.seek(self._file_size)
            else:  # Not even the file's first line was written.
                self._seal()
                self._folder.file_path(self._id, self._file_number).unlink(missing_ok=True)

    def _drop(self, entry: Entry, reason: str) -> None:
        """Give up on an entry, and on the rest of its call."""
        call_id = _call_id(entry)
        if call_id in self._dropped_calls:
            return
        if ending := _substitute_ending(entry):
            self._owed_endings.append(ending)
        if isinstance(entry, EndEntry):  # It will be written later, so nothing is lost.
            return
        if call_id:
            self._dropped_calls.add(call_id)

        self.dropped += 1
        self.unsaved_drops += 1
        self._drop_reason = reason
        if time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.error(
                "%s. Calls are relayed, but not recorded in %s: %d so far.", reason, self._folder.path, self.dropped
            )
        with contextlib.suppress(OSError, ValueError):
            self._save_drops()

    def _save_drops(self) -> None:
        if self._drops_file:
            self._drops_file.seek(0)
            self._drops_file.write(Drops(self.dropped, why=self._drop_reason).to_bytes())
            self.unsaved_drops = 0


def _is_new_work(entry: Entry) -> bool:
    """Whether a full journal refuses this entry. Entries that finish earlier work are always accepted, so that nothing
    is left half recorded.
    """
    if isinstance(entry, EventEntry):
        return entry.event.kind == Checked.KIND
    return isinstance(entry, RequestEntry | SpanEntry)


def _substitute_ending(entry: Entry) -> Entry | None:
    """Return a small entry that ends a call whose request is in the journal, as a substitute for a dropped entry."""
    match entry:
        case AttemptEntry():
            return ResponseEntry(entry.id, None, fault=UNRECORDED)
        case ResponseEntry(offset=0):
            return ResponseEntry(entry.id, entry.latency_ms, fault=UNRECORDED)
        case ResponseEntry() | EndEntry():  # The response is recorded up to its terminal event.
            return EndEntry(entry.id)
    return None


def _call_id(entry: Entry) -> str | None:
    if isinstance(entry, RequestEntry):
        return entry.exchange.id
    if isinstance(entry, AttemptEntry | ResponseEntry | EndEntry):
        return entry.id
    return None


def _now_us() -> int:
    return time.time_ns() // 1000


def _create_private_file(path: Path) -> io.FileIO:
    return io.FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))


def _write_all(file: io.FileIO, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        written = file.write(rest)
        rest = rest[written:]
