"""The layout of the journal's folder.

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
import threading
from datetime import UTC, datetime
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct, field

from playhead.formats.files import atomic_write
from playhead.schemas.runs import Placement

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
        """Encode it for a `.dropped` file. The length never changes, so that rewriting it works on a full disk."""
        return b"%*d %-100.100b" % (_DROP_COUNT_WIDTH, self.count, self.why.encode("ascii", "replace"))

    @classmethod
    def from_file(cls, path: Path) -> "Drops":
        """Read a `.dropped` file. One that is missing or unreadable counts nothing."""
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
        """List the writers' ids. A writer takes its lock before it makes its folder, so none is still starting."""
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
    """Add up a folder's files, any of which the recorder may remove meanwhile."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(path) as files:
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                size += file.stat().st_size
    return size
