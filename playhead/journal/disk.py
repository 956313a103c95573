"""Keeps the journal from filling the disk: watches its size, and holds space back for the commands that free some."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

import filelock

from playhead.config.home import Home

_MIN_MEASURE_PAUSE_SECONDS = 0.1
_PAUSE_PER_MEASURE_TIME = 20  # So that measuring a folder with many files takes at most 5% of a core.
_MEASUREMENTS_PER_CAP = 16

_MAX_RESERVE_BYTES = 256 * 2**20
_MAX_WORKING_ROOM_BYTES = 64 * 2**20
_LOW_DISK_BYTES = 2 * 2**30
_ZEROS = bytes(2**16)


class SizeMonitor:
    """Estimates the journal's size for a writer, which must not wait for the folder to be measured.

    The estimate is the last measurement plus what this writer has added since. Other processes write and remove files
    too, so a thread measures again after each sixteenth of the cap. Above half the cap it measures continuously, so
    that the first call after an outage finds the room that the recorder has made.
    """

    def __init__(self, measure: Callable[[], int], cap: int) -> None:
        self.cap = cap
        self._measure = measure
        self._measured_size = measure()
        self._written = 0
        self._written_when_measured = 0
        self._mutex = threading.Lock()
        self._is_measuring = False
        self._is_closed = False
        self.add(0)  # Starts the thread if the journal is half full already.

    @property
    def size(self) -> int:
        return self._measured_size + self._written - self._written_when_measured

    def add(self, size: int) -> None:
        """Count bytes that the writer has just written."""
        with self._mutex:
            self._written += size
            if not self._is_measuring and self._needs_measuring():
                self._is_measuring = True
                threading.Thread(target=self._keep_measuring, name="journal size", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def _needs_measuring(self) -> bool:
        if self._is_closed:
            return False
        is_stale = self._written - self._written_when_measured >= self.cap // _MEASUREMENTS_PER_CAP
        return is_stale or self.size >= self.cap // 2

    def _keep_measuring(self) -> None:
        while True:
            started = time.monotonic()
            written = self._written
            size = self._measure()
            with self._mutex:
                self._measured_size = size
                self._written_when_measured = written
                if not self._needs_measuring():
                    self._is_measuring = False
                    return
            elapsed = time.monotonic() - started
            time.sleep(max(_MIN_MEASURE_PAUSE_SECONDS, _PAUSE_PER_MEASURE_TIME * elapsed))


class DiskReserve:
    """A file in the home that holds disk space back, so that `playhead delete` and `stop` work on a full disk.

    It is made once less than 2 GB is free, and removed once more than 4 GB is. It takes at most 256 MB, a fifth of the
    disk and a quarter of the free space. A process holds the reserve's lock while it resizes it or uses its space.
    """

    def __init__(self, home: Home) -> None:
        home.create()
        self._home = home
        self._path = home.reserve
        self._lock_path = home.reserve.with_suffix(".lock")
        fifth_of_disk = shutil.disk_usage(home.path).total // 5  # Some file systems report a size of 0.
        self.full_size = min(_MAX_RESERVE_BYTES, fifth_of_disk) or _MAX_RESERVE_BYTES
        self._working_room = min(_MAX_WORKING_ROOM_BYTES, self.full_size)
        self.largest_write = self._working_room // 4
        """The most bytes in a journal file or in a batch. For a moment, a batch is on the disk three times."""

    def maintain(self) -> None:
        """Make, grow or remove the reserve, as the free space requires. This never raises."""
        with contextlib.suppress(OSError):
            size = self._size()
            available = self._free_bytes() + size
            if available > 2 * _LOW_DISK_BYTES:
                self._path.unlink(missing_ok=True)
            wanted = min(self.full_size, available // 4)  # Other programs need the disk too.
            if available > _LOW_DISK_BYTES or wanted <= size:
                return
            with filelock.FileLock(self._lock_path, blocking=False, mode=0o600):  # Its `Timeout` is an `OSError`.
                self._grow_to(wanted)

    def is_disk_low(self) -> bool:
        """Whether the free space is down to the 64 MB that the recorder needs to move the journal into the store."""
        return self._free_bytes() < self._working_room

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Free the reserve's space while the block runs, and then take back as much of it as is left."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A timeout means that another command has released it already.
                size = self._size()
                if size:
                    stack.enter_context(filelock.FileLock(self._lock_path, timeout=2, mode=0o600))
                    os.truncate(self._path, 0)
                    stack.callback(self._grow_to, size)
            yield

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._home.path).free

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _grow_to(self, size: int) -> None:
        with contextlib.suppress(OSError):
            size = min(size, self._size() + self._free_bytes())
            self._path.touch(0o600)
            with self._path.open("ab", buffering=0) as file:
                if sys.platform == "linux":  # Written zeros would take no room on a file system that compresses.
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    while file.tell() < size:
                        file.write(_ZEROS)
