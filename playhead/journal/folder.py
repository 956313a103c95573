"""The journal's folder: its layout, and how it is kept from filling the disk.

Each process that records is a writer with a random id:

    writer-ID/00000001.log  its entries, in numbered files (see `frames.py`)
    ID.lock                 an OS lock that it holds while it lives
    ID.dropped              how many calls it could not record, and why
    acknowledged.json       how much of each writer's files the store has
    damaged/                frames that could not be stored, kept for inspection
"""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct, field

from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.schemas.steps import Placement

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
    too, so a thread measures again each time this writer has written a sixteenth of the cap. Above half the cap, the
    thread measures continuously, so that the first call after an outage sees the space that the recorder has freed.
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
    """A file in Playhead's home that reserves disk space, so that `playhead delete` and `stop` work on a full disk.

    The file is created once less than 2 GB is free, and removed once more than 4 GB is free. It takes at most 256 MB, a
    fifth of the disk and a quarter of the free space. A process holds the reserve's lock while resizing the file or
    using its space.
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


_DROP_COUNT_WIDTH = 20


class WriterPosition(Struct):
    """How much of one writer's files is in the store, and what the writer had left unfinished at that point."""

    file: int = 0
    offset: int = 0
    calls: set[str] = field(default_factory=set)
    """The ids of the calls in flight."""
    processes: set[str] = field(default_factory=set)
    """The runs whose command has not exited."""

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self.calls or self.processes)


class Checkpoint(Struct):
    """The content of `acknowledged.json`: where the recorder resumes after a restart."""

    writers: dict[str, WriterPosition] = field(default_factory=dict)
    placed: dict[str, Placement] = field(default_factory=dict)
    """The run that was chosen for each step that may be only partly stored."""


class Drops(Struct, frozen=True):
    """The calls that were relayed but not recorded: how many, and when and why the last one was dropped."""

    count: int = 0
    last: datetime | None = None
    why: str = ""

    def to_bytes(self) -> bytes:
        """Encode the drops for a `.dropped` file. The length never changes, so that rewriting the file works on a full
        disk.
        """
        return b"%*d %-100.100b" % (_DROP_COUNT_WIDTH, self.count, self.why.encode("ascii", "replace"))

    @classmethod
    def from_file(cls, path: Path) -> "Drops":
        """Read a `.dropped` file. A missing or unreadable file counts as no drops."""
        try:
            text = path.read_text("ascii")
            modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
            return cls(int(text[:_DROP_COUNT_WIDTH]), modified, text[_DROP_COUNT_WIDTH:].strip())
        except (FileNotFoundError, ValueError):
            return cls()


class JournalFolder:
    """Names the files in the journal's folder, and answers questions about the writers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Two threads that probed a writer's lock at once would each mistake the other for the writer.
        self._probe_mutex = threading.Lock()

    def writer_folder(self, writer: str) -> Path:
        return self.path / f"writer-{writer}"

    def file_path(self, writer: str, number: int) -> Path:
        return self.writer_folder(writer) / f"{number:08d}.log"

    def lock_path(self, writer: str) -> Path:
        return self.path / f"{writer}.lock"

    def drops_path(self, writer: str) -> Path:
        return self.path / f"{writer}.dropped"

    @property
    def damaged(self) -> Path:
        """The folder for frames that could not be stored."""
        return self.path / "damaged"

    def writers(self) -> list[str]:
        """List the writers' ids. A writer takes its lock before it makes its folder, so no listed writer is still
        starting up.
        """
        return sorted(path.name.removeprefix("writer-") for path in self.path.glob("writer-*"))

    def file_numbers(self, writer: str) -> list[int]:
        try:
            return sorted(int(path.stem) for path in self.writer_folder(writer).glob("*.log") if path.stem.isdigit())
        except FileNotFoundError:
            return []

    def is_alive(self, writer: str) -> bool:
        with self._probe_mutex:
            if not self.writer_folder(writer).exists():
                return False
            lock = try_lock(self.lock_path(writer))
            if lock is None:
                return True
            lock.release()
            return False

    def remove(self, writer: str) -> None:
        """Remove a dead writer's files. If it dropped calls, the count stays, so that it is still reported."""
        with self._probe_mutex:
            shutil.rmtree(self.writer_folder(writer), ignore_errors=True)
            self.lock_path(writer).unlink(missing_ok=True)
        if Drops.from_file(self.drops_path(writer)).count == 0:
            self.drops_path(writer).unlink(missing_ok=True)

    def size(self) -> int:
        """Return the total size of all writers' files, in bytes."""
        return sum(_folder_size(self.writer_folder(writer)) for writer in self.writers())

    def drops(self) -> Drops:
        """Add up the calls that all writers have dropped."""
        all_drops = [Drops.from_file(path) for path in self.path.glob("*.dropped")]
        with_drops = [drops for drops in all_drops if drops.count]
        latest = max(with_drops, key=lambda drops: drops.last or 0, default=Drops())
        return Drops(sum(drops.count for drops in with_drops), latest.last, latest.why)

    def count_damaged(self) -> int:
        return len(list(self.damaged.glob("*")))

    def read_checkpoint(self) -> Checkpoint:
        """Read the recorder's position. If it is lost, all files are read again, which changes nothing in the store."""
        try:
            return msgspec.json.decode(self._checkpoint_path.read_bytes(), type=Checkpoint)
        except (FileNotFoundError, msgspec.DecodeError):
            return Checkpoint()

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        with atomic_write(self._checkpoint_path, 0o600) as file:
            file.write(msgspec.json.encode(checkpoint))

    @property
    def _checkpoint_path(self) -> Path:
        return self.path / "acknowledged.json"


def try_lock(path: Path) -> filelock.BaseFileLock | None:
    """Take an OS lock, or return None if it is held. The OS releases it when the process ends, even in a crash."""
    lock = filelock.FileLock(path, thread_local=False, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return None
    return lock


def _folder_size(path: Path) -> int:
    """Return the total size of a folder's files, skipping any that the recorder removes meanwhile."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(path) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
    return size
