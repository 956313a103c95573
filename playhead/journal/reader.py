"""How far the store is behind the journal.

Reads the journal for the one recorder of a home: all writers' entries, merged by time.
"""

import contextlib
import copy
import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from playhead.formats.files import atomic_write
from playhead.journal import frames
from playhead.journal.entries import Entry
from playhead.journal.folder import Checkpoint, JournalFolder, WriterPosition
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Placement

log = logging.getLogger(__name__)


class LocatedFrame(NamedTuple):
    time: int
    writer: str
    number: int
    frame: frames.Frame | None  # None after the last frame of a writer that has died


class JournalReader:
    def __init__(self, folder: JournalFolder) -> None:
        self._folder = folder
        self.stored = folder.acknowledged()
        self.progress = copy.deepcopy(self.stored.writers)  # as it will stand once what was read is stored
        self.time = 0  # when the entry that was handed out last was written, in microseconds
        self._is_saved = True
        self._gone: set[str] = set()
        self._latest: tuple[Path, frames.Frame] | None = None

    def read(self) -> Generator[tuple[WriterPosition, Entry | None, int], None, None]:
        """Each new entry with its writer's progress and its size. None says that the writer has died.

        Progress moves as entries are handed out, so the caller may stop after any of them.
        """
        writers = self._folder.writers()
        self._gone = self.progress.keys() - set(writers)
        sources = [unread(self._folder, name, self.progress.setdefault(name, WriterPosition())) for name in writers]
        merged = heapq.merge(*sources, key=lambda found: found.time)
        for (writer, number), in_one_file in itertools.groupby(merged, lambda found: (found.writer, found.number)):
            yield from self._entries(writer, number, in_one_file)

    def _entries(
        self, writer: str, number: int, found: Iterator[LocatedFrame]
    ) -> Iterator[tuple[WriterPosition, Entry | None, int]]:
        progress, path, file = self.progress[writer], self._folder.file_of(writer, number), None
        with contextlib.ExitStack() as opened:
            for time, _, _, frame in found:
                self.time = time
                if frame is None:
                    self._gone.add(writer)
                    self._latest = None
                    yield progress, None, 0
                elif frame.kind == frames.SEAL:
                    progress.file, progress.offset = number + 1, 0
                else:
                    file = file or opened.enter_context(path.open("rb", buffering=0))
                    entry = frames.unpack(file, frame) if frame.kind != frames.DAMAGE else None
                    if not entry:
                        self._set_aside(path, frame)
                    progress.file, progress.offset = number, frame.end
                    if entry:
                        self._latest = path, frame
                        yield progress, entry, frame.end - frame.start

    def set_aside_latest(self) -> None:
        """Keeps the bytes of the entry that was handed out last, which the store will not get."""
        if self._latest:
            self._set_aside(*self._latest)

    def remember(self, placed: dict[str, Placement]) -> None:
        """Notes where steps will go before any of them is stored, so that a second reading chooses the same."""
        if placed.keys() - self.stored.placed.keys():
            self.stored.placed |= placed
            self._save()

    def acknowledge(self, done: set[str]) -> None:
        """All that was read is in the store, the steps in `done` among it. Files that hold nothing else are removed."""
        placed = {step: placement for step, placement in self.stored.placed.items() if step not in done}
        if self.progress != self.stored.writers or placed != self.stored.placed or not self._is_saved:
            self.stored = Checkpoint(copy.deepcopy(self.progress), placed)
            self._save()
        for writer, progress in self.progress.items():
            for number in self._folder.files(writer):
                if number < progress.file:
                    self._folder.file_of(writer, number).unlink(missing_ok=True)
        for writer in self._gone:
            self._folder.remove(writer)
            del self.progress[writer]
        self._gone = set()
        if not self._is_saved:
            self._folder.acknowledge(self.stored)
            self._is_saved = True

    def _save(self) -> None:
        """If the journal has filled the disk, only going on can make room. A crash would then read more again."""
        self._is_saved = False
        with contextlib.suppress(PlayheadError):
            self._folder.acknowledge(self.stored)
            self._is_saved = True

    def _set_aside(self, path: Path, frame: frames.Frame) -> None:
        self._folder.damaged.mkdir(mode=0o700, exist_ok=True)
        kept = self._folder.damaged / f"{path.parent.name}-{path.stem}-{frame.start}.bin"
        with path.open("rb") as file, atomic_write(kept, 0o600) as copied:
            file.seek(frame.start)
            copied.write(file.read(frame.end - frame.start))
        log.warning("set aside %d bytes of the journal that cannot be stored, in %s", frame.end - frame.start, kept)


def unread(folder: JournalFolder, writer: str, progress: WriterPosition) -> Iterator[LocatedFrame]:
    alive = folder.is_alive(writer)  # asked first: what a dead writer's files hold now is all they ever will
    first, offset, time = progress.file, progress.offset, 0
    numbers = [number for number in folder.files(writer) if number >= first]
    for number in numbers:
        finished = not alive or number != numbers[-1]
        for frame in frames_in(folder.file_of(writer, number), offset if number == first else 0, finished):
            time = frame.time or time
            yield LocatedFrame(time, writer, number, frame)
    if not alive:
        yield LocatedFrame(time, writer, 0, None)


def frames_in(path: Path, offset: int, finished: bool) -> list[frames.Frame]:
    """As a list, so that no file stays open while thousands of writers are merged."""
    with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        if frames.is_newer(file):
            raise PlayheadError(f"{path} was written by a newer Playhead. Upgrade this one; the file is left as it is.")
        return list(frames.walk(file, offset, file.seek(0, 2), finished))
    return []


class Backlog:
    """It remembers what each finished file holds, since an outage can leave thousands."""

    def __init__(self, folder: JournalFolder) -> None:
        self._folder = folder
        self._counted: dict[tuple[str, int, int], Counter[bytes]] = {}

    def pending(self) -> int:
        """How many entries are not yet stored. A call in flight is not one."""
        folder, counted, count = self._folder, {}, 0
        stored = folder.acknowledged().writers
        for writer in folder.writers():
            progress, alive, kinds = stored.get(writer, WriterPosition()), folder.is_alive(writer), Counter[bytes]()
            numbers = [number for number in folder.files(writer) if number >= progress.file]
            for number in numbers:
                offset, finished = progress.offset * (number == progress.file), not alive or number != numbers[-1]
                if (found := self._counted.get(key := (writer, number, offset))) is None:
                    found = Counter(frame.kind for frame in frames_in(folder.file_of(writer, number), offset, finished))
                if finished:
                    counted[key] = found
                kinds += found
            cut_off = 0 if alive else kinds[frames.OPENING] + len(progress.calls) + len(progress.processes)
            count += max(kinds[frames.ENTRY], cut_off)
        self._counted = counted
        return count


def oldest_unstored(folder: JournalFolder) -> int | None:
    """The time of the first entry that the store lacks, in microseconds. The end of a writer that has died counts."""
    stored, times = folder.acknowledged().writers, []
    for writer in folder.writers():
        progress = stored.get(writer, WriterPosition())
        for found in unread(folder, writer, progress):
            if found.frame.kind in (frames.OPENING, frames.ENTRY) if found.frame else progress.has_loose_ends:
                times.append(found.time or _last_written(folder, writer))
                break
    return min(times, default=None)


def _last_written(folder: JournalFolder, writer: str) -> int:
    """A death has no time of its own."""
    try:
        return folder.folder_of(writer).stat().st_mtime_ns // 1000
    except FileNotFoundError:
        return 0
