"""Sets disk space aside while the disk fills up, so that `delete` and `stop` still work once it is full.

The journal's folder: who writes in it, which files they have, and how far the recorder has got.
"""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct, field

from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.schemas.runs import Placement


class WriterPosition(Struct):
    """How much of one writer's files is in the store, and what that writer has begun and not ended."""

    file: int = 0
    offset: int = 0
    calls: set[str] = field(default_factory=set)
    processes: set[str] = field(default_factory=set)  # the runs whose command has not exited

    @property
    def has_loose_ends(self) -> bool:
        return bool(self.calls or self.processes)


class Checkpoint(Struct):
    writers: dict[str, WriterPosition] = field(default_factory=dict)
    placed: dict[str, Placement] = field(default_factory=dict)  # choices for steps that may be partly stored


class Drops(Struct, frozen=True):
    """The calls that were relayed and not recorded."""

    count: int = 0
    last: datetime | None = None
    why: str = ""  # of the last

    def packed(self) -> bytes:
        """Always of one length, so that writing it again needs no room."""
        return b"%20d %-100.100b" % (self.count, self.why.encode("ascii", "replace"))


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """An OS lock, which ends with its process however that ends. None if another holds it."""
    lock = filelock.FileLock(path, thread_local=False, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return None
    return lock


class JournalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._probing = threading.Lock()

    def lock_of(self, writer: str) -> Path:
        return self.path / f"{writer}.lock"

    def folder_of(self, writer: str) -> Path:
        return self.path / f"writer-{writer}"

    def file_of(self, writer: str, number: int) -> Path:
        return self.folder_of(writer) / f"{number:08d}.log"

    def drops_of(self, writer: str) -> Path:
        return self.path / f"{writer}.dropped"

    @property
    def damaged(self) -> Path:
        return self.path / "damaged"

    def writers(self) -> list[str]:
        """A writer takes its lock before it makes its folder, so none that is listed is still starting."""
        return sorted(path.name.removeprefix("writer-") for path in self.path.glob("writer-*"))

    def files(self, writer: str) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(int(path.stem) for path in self.folder_of(writer).glob("*.log") if path.stem.isdigit())
        return []

    def is_alive(self, writer: str) -> bool:
        with self._probing:  # two threads that probe at once would each take the other for the writer
            if not self.folder_of(writer).exists():
                return False
            lock = try_lock(self.lock_of(writer))
            if lock:
                lock.release()
            return lock is None

    def remove(self, writer: str) -> None:
        with self._probing:
            shutil.rmtree(self.folder_of(writer), ignore_errors=True)
            self.lock_of(writer).unlink(missing_ok=True)
        if not _drops_in(self.drops_of(writer)).count:
            self.drops_of(writer).unlink(missing_ok=True)

    def size(self) -> int:
        """The bytes of all writers' files."""
        size = 0
        for writer in self.writers():
            with contextlib.suppress(OSError), os.scandir(self.folder_of(writer)) as files:
                for file in files:
                    with contextlib.suppress(FileNotFoundError):
                        size += file.stat().st_size
        return size

    def drops(self) -> Drops:
        each = [one for one in map(_drops_in, self.path.glob("*.dropped")) if one.count]
        latest = max(each, key=lambda one: one.last or 0, default=Drops())
        return Drops(sum(one.count for one in each), latest.last, latest.why)

    def set_aside(self) -> int:
        """How many entries could not be stored."""
        return sum(1 for _ in self.damaged.glob("*"))

    def acknowledged(self) -> Checkpoint:
        """Without it all files are read again, which changes nothing in the store."""
        try:
            return msgspec.json.decode((self.path / "acknowledged.json").read_bytes(), type=Checkpoint)
        except (FileNotFoundError, msgspec.DecodeError):
            return Checkpoint()

    def acknowledge(self, state: Checkpoint) -> None:
        with atomic_write(self.path / "acknowledged.json", 0o600) as file:
            file.write(msgspec.json.encode(state))


def _drops_in(path: Path) -> Drops:
    try:
        text = path.read_text("ascii")
        return Drops(int(text[:20]), datetime.fromtimestamp(path.stat().st_mtime, UTC), text[20:].strip())
    except (FileNotFoundError, ValueError):
        return Drops()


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
