"""Sets disk space aside while the disk fills up, so that `delete` and `stop` still work once it is full."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

import filelock

from playhead.journal.folder import try_lock
from playhead.schemas.home import Home

_LARGEST_RESERVE = 256 * 2**20
_LARGEST_WORKING_ROOM = 64 * 2**20
_NEEDED_BELOW = 2 * 2**30  # of free space; with more, there is no reserve
_ZEROS = bytes(2**16)


class DiskReserve:
    """The reserve is a file in the home. A process holds its lock while it resizes the file, or uses the space."""

    def __init__(self, home: Home) -> None:
        home.create()
        self._home = home
        self._path = home.reserve
        self._lock_path = home.reserve.with_suffix(".lock")
        self.full_size = min(_LARGEST_RESERVE, shutil.disk_usage(home.path).total // 5) or _LARGEST_RESERVE
        self._working_room = min(_LARGEST_WORKING_ROOM, self.full_size)
        # Of a journal file, and of a batch. For a moment a batch is on the disk three times.
        self.largest_write = self._working_room // 4

    def maintain(self) -> None:
        """Makes the reserve once the disk is low, and removes it once there is plenty of room. It never raises."""
        with contextlib.suppress(OSError):
            size = self._size()
            available = shutil.disk_usage(self._home.path).free + size
            if available > 2 * _NEEDED_BELOW:
                self._path.unlink(missing_ok=True)
            if available > _NEEDED_BELOW:
                return
            wanted = min(self.full_size, available // 4)  # other programs need the disk too
            if wanted > size and (lock := try_lock(self._lock_path)):
                self._grow_to(wanted)
                lock.release()

    def is_disk_low(self) -> bool:
        """Whether the free space is down to what the recorder needs to move the journal into the store."""
        return shutil.disk_usage(self._home.path).free < self._working_room

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Frees the space for the length of the block, and then takes back as much of it as is left."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a timeout means that another command has released it
                if size := self._size():
                    stack.enter_context(filelock.FileLock(self._lock_path, timeout=2, mode=0o600))
                    os.truncate(self._path, 0)
                    stack.callback(self._grow_to, size)
            yield

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _grow_to(self, size: int) -> None:
        with contextlib.suppress(OSError):
            size = min(size, self._size() + shutil.disk_usage(self._home.path).free)
            self._path.touch(0o600)
            with self._path.open("ab", buffering=0) as file:
                if sys.platform == "linux":  # zeros take no room on a file system that compresses
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    while file.tell() < size:
                        file.write(_ZEROS)
