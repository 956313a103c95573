"""The journal's folder: who writes in it, which files they have, and how far the recorder has got."""

import contextlib
import os
import shutil
import threading
from datetime import UTC, datetime
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct, field

from playhead.schemas.files import replacing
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
        with replacing(self.path / "acknowledged.json", 0o600) as file:
            file.write(msgspec.json.encode(state))


def _drops_in(path: Path) -> Drops:
    try:
        text = path.read_text("ascii")
        return Drops(int(text[:20]), datetime.fromtimestamp(path.stat().st_mtime, UTC), text[20:].strip())
    except (FileNotFoundError, ValueError):
        return Drops()
