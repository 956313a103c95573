"""Reads the journal for a home's single recorder, and measures how far the store lags behind the journal."""

import contextlib
import copy
import heapq
import itertools
import logging
import os
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from playhead.formats.files import atomic_write
from playhead.journal import frames
from playhead.journal.entries import Entry
from playhead.journal.folder import Checkpoint, JournalFolder, WriterPosition
from playhead.schemas.errors import PlayheadError
from playhead.schemas.steps import Placement

log = logging.getLogger(__name__)


class JournalItem(NamedTuple):
    """An entry as `JournalReader` yields it."""

    position: WriterPosition
    """The position of the entry's writer. The recorder notes unfinished calls and commands in it."""
    entry: Entry | None
    """None means that the writer has died, and all its entries have been read."""
    size: int


class _LocatedFrame(NamedTuple):
    """A frame with the file that it is in. A dead writer's last frame is followed by a marker whose `frame` is None."""

    time: int
    writer: str
    file_number: int
    frame: frames.Frame | None


class _UnreadFile(NamedTuple):
    """A journal file whose entries from `offset` on are not in the store yet. It is `finished` if its writer will add
    nothing.
    """

    path: Path
    number: int
    offset: int
    finished: bool


class JournalReader:
    """Yields the entries that are not in the store yet, from all writers, merged by time.

    Call `acknowledge` once they are stored. After a crash, everything since the last acknowledgement is read again.
    """

    def __init__(self, folder: JournalFolder) -> None:
        self._folder = folder
        self.checkpoint = folder.read_checkpoint()
        """What was last acknowledged."""
        self.positions = copy.deepcopy(self.checkpoint.writers)
        """How far each writer has been read."""
        self.entry_time = 0
        """When the most recently yielded entry was written, in microseconds."""
        self._is_saved = True
        self._dead_writers: set[str] = set()
        self._latest: tuple[Path, frames.Frame] | None = None

    def read(self) -> Generator[JournalItem, None, None]:
        """Yield the new entries. The positions advance with each entry, so the caller may stop after any entry."""
        writers = self._folder.writers()
        self._dead_writers = self.positions.keys() - set(writers)
        sources = []
        for writer in writers:
            position = self.positions.setdefault(writer, WriterPosition())
            sources.append(_unread_frames(self._folder, writer, position))
        merged = heapq.merge(*sources, key=lambda located: located.time)
        by_file = itertools.groupby(merged, key=lambda located: (located.writer, located.file_number))
        for (writer, number), located_frames in by_file:
            yield from self._read_file(writer, number, located_frames)

    def set_aside_latest(self) -> None:
        """Copy the most recently yielded entry to `damaged/`, because the store will not get it."""
        if self._latest:
            self._set_aside(*self._latest)

    def save_placements(self, placements: dict[str, Placement]) -> None:
        """Save which run each step goes to before storing it, so that a second reading makes the same choice."""
        if placements.keys() - self.checkpoint.placed.keys():
            self.checkpoint.placed |= placements
            self._try_to_save()

    def acknowledge(self, stored_steps: set[str]) -> None:
        """Record that every entry read so far is in the store, and remove the files that are fully stored.

        The placements of `stored_steps` are no longer needed.
        """
        placed = {step: placement for step, placement in self.checkpoint.placed.items() if step not in stored_steps}
        if Checkpoint(self.positions, placed) != self.checkpoint or not self._is_saved:
            self.checkpoint = Checkpoint(copy.deepcopy(self.positions), placed)
            self._try_to_save()
        self._remove_stored_files()
        if not self._is_saved:  # There may be room now. If not, the error goes to the caller.
            self._folder.write_checkpoint(self.checkpoint)
            self._is_saved = True

    def _read_file(self, writer: str, number: int, located_frames: Iterator[_LocatedFrame]) -> Iterator[JournalItem]:
        """Yield the entries of consecutive frames of one file, opening the file only if a frame has to be read."""
        position = self.positions[writer]
        path = self._folder.file_path(writer, number)
        file: BinaryIO | None = None
        with contextlib.ExitStack() as stack:
            for located in located_frames:
                self.entry_time = located.time
                frame = located.frame
                if frame is None:
                    self._dead_writers.add(writer)
                    self._latest = None
                    yield JournalItem(position, None, 0)
                    continue
                if frame.kind == frames.SEAL:
                    position.file = number + 1
                    position.offset = 0
                    continue

                if file is None:
                    file = stack.enter_context(path.open("rb", buffering=0))
                entry = frames.unpack(file, frame)
                if entry is None:
                    self._set_aside(path, frame)
                position.file = number
                position.offset = frame.end
                if entry is not None:
                    self._latest = path, frame
                    yield JournalItem(position, entry, frame.size)

    def _remove_stored_files(self) -> None:
        for writer, position in self.positions.items():
            for number in self._folder.file_numbers(writer):
                if number < position.file:
                    self._folder.file_path(writer, number).unlink(missing_ok=True)
        for writer in self._dead_writers:
            self._folder.remove(writer)
            del self.positions[writer]
        self._dead_writers = set()

    def _try_to_save(self) -> None:
        """Save the checkpoint if the disk has room.

        If the journal has filled the disk, the recorder must continue in order to free space. The only cost is that
        more entries are read again after a crash.
        """
        self._is_saved = False
        with contextlib.suppress(PlayheadError):
            self._folder.write_checkpoint(self.checkpoint)
            self._is_saved = True

    def _set_aside(self, path: Path, frame: frames.Frame) -> None:
        self._folder.damaged.mkdir(mode=0o700, exist_ok=True)
        target = self._folder.damaged / f"{path.parent.name}-{path.stem}-{frame.start}.bin"
        with path.open("rb") as source, atomic_write(target, 0o600) as destination:
            source.seek(frame.start)
            destination.write(source.read(frame.size))
        log.warning("set aside %d bytes of the journal that cannot be stored, in %s", frame.size, target)


class Backlog:
    """Counts the entries that the store lacks. It caches finished files, because an outage leaves thousands."""

    def __init__(self, folder: JournalFolder) -> None:
        self._folder = folder
        self._cache: dict[_UnreadFile, Counter[bytes]] = {}

    def pending(self) -> int:
        """Return how many entries wait to be stored. The request of a call in flight does not count."""
        positions = self._folder.read_checkpoint().writers
        new_cache = {}
        total = 0
        for writer in self._folder.writers():
            position = positions.get(writer, WriterPosition())
            is_alive = self._folder.is_alive(writer)
            kinds = Counter[bytes]()
            for file in _unread_files(self._folder, writer, position, is_alive):
                file_kinds = self._count_kinds(file)
                kinds += file_kinds
                if file.finished:
                    new_cache[file] = file_kinds
            total += _count_pending(kinds, position, is_alive)
        self._cache = new_cache
        return total

    def _count_kinds(self, file: _UnreadFile) -> Counter[bytes]:
        cached = self._cache.get(file)
        if cached is not None:
            return cached
        return Counter(frame.kind for frame in _list_frames(file))


def _count_pending(kinds: Counter[bytes], position: WriterPosition, is_alive: bool) -> int:
    if is_alive:
        return kinds[frames.ENTRY]
    # The recorder must also end each call and command that a dead writer left unfinished.
    unfinished = kinds[frames.REQUEST] + len(position.calls) + len(position.processes)
    return max(kinds[frames.ENTRY], unfinished)


def oldest_unstored(folder: JournalFolder) -> int | None:
    """Return the time of the first entry that the store lacks, in microseconds, or None if the store has every entry.

    The death of a writer that left work unfinished counts as an entry.
    """
    positions = folder.read_checkpoint().writers
    times = [_first_unstored(folder, writer, positions.get(writer, WriterPosition())) for writer in folder.writers()]
    return min((time for time in times if time is not None), default=None)


def _first_unstored(folder: JournalFolder, writer: str, position: WriterPosition) -> int | None:
    for located in _unread_frames(folder, writer, position):
        if located.frame is None:
            is_pending = position.has_unfinished_work
        else:
            is_pending = located.frame.kind in (frames.REQUEST, frames.ENTRY)
        if is_pending:
            return located.time or _last_modified(folder.writer_folder(writer))  # A writer's death has no timestamp.
    return None


def _last_modified(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns // 1000
    except FileNotFoundError:
        return 0


def _unread_frames(folder: JournalFolder, writer: str, position: WriterPosition) -> Iterator[_LocatedFrame]:
    # Check this before listing the files. If the writer is already dead, its files are complete.
    is_alive = folder.is_alive(writer)
    time = 0
    for file in _unread_files(folder, writer, position, is_alive):
        for frame in _list_frames(file):
            time = frame.time or time  # Damage has no time, so it keeps its place after the frame before it.
            yield _LocatedFrame(time, writer, file.number, frame)
    if not is_alive:
        yield _LocatedFrame(time, writer, 0, None)


def _unread_files(folder: JournalFolder, writer: str, position: WriterPosition, is_alive: bool) -> list[_UnreadFile]:
    numbers = [number for number in folder.file_numbers(writer) if number >= position.file]
    files = []
    for number in numbers:
        offset = position.offset if number == position.file else 0
        finished = not is_alive or number != numbers[-1]
        files.append(_UnreadFile(folder.file_path(writer, number), number, offset, finished))
    return files


def _list_frames(unread: _UnreadFile) -> list[frames.Frame]:
    """List a file's unread frames. The result is a list rather than an iterator, so that no file stays open while
    thousands of writers are merged.
    """
    try:
        with unread.path.open("rb", buffering=0) as file:
            if frames.has_newer_format(file):
                raise PlayheadError(
                    f"{unread.path} was written by a newer Playhead. Upgrade this one; the file is left as it is."
                )
            size = file.seek(0, os.SEEK_END)
            return list(frames.walk(file, unread.offset, size, unread.finished))
    except FileNotFoundError:
        return []
