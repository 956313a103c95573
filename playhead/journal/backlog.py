"""How far the store is behind the journal."""

from collections import Counter

from playhead.journal import frames
from playhead.journal.folder import JournalFolder, WriterPosition
from playhead.journal.tail import frames_in, unread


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
