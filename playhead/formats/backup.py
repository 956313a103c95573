"""A whole store as one zip file: a tape for each run, and the events of no run. docs/formats.md describes it."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from playhead.formats.files import bounded_lines, check_writable, replacing, too_large
from playhead.formats.recording import Recording
from playhead.formats.tape import check_event, largest_tape, spelled_tape, tape_in
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event

_FORMAT = 1
_HEAD, _EVENTS = "playhead-backup.json", "events.jsonl"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, KeyError, RuntimeError)
_MEND = "Copy it again from where it was made, or use an earlier backup."


class _Head(Struct, frozen=True):
    format: int
    runs: int


class BackupWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.runs = 0
        self._archive = archive

    def add_run(self, recording: Recording, numbers: Mapping[str, int]) -> None:
        self.runs += 1
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", recording.run)[:60]
        self._add(f"runs/{self.runs:07d}-{name}.jsonl", spelled_tape(recording, numbers))

    def finish(self, events: Iterable[Event]) -> None:
        self._add(_EVENTS, (jsontext.dumps(event) + b"\n" for event in events))
        self._add(_HEAD, [jsontext.dumps(_Head(_FORMAT, self.runs))])

    def _add(self, name: str, lines: Iterable[bytes]) -> None:
        with self._archive.open(name, "w", force_zip64=True) as member:
            member.writelines(lines)


def is_a_backup(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a look at a pipe would use up its start
            with path.open("rb") as file:
                return file.read(4) == b"PK\x03\x04"
    return False


def runs_at(path: Path) -> int:
    """How many runs the backup has that a new one would replace. Any other file there is refused, a zip file too."""
    check_writable(path)
    if not (path.is_file() and path.stat().st_size):
        return 0
    try:
        with Backup(path) as backup:
            return len(backup.tapes)
    except PlayheadError:
        raise PlayheadError(f"{path} exists and is not a backup. Name another file, such as backup.zip.") from None


@contextlib.contextmanager
def writing_backup(path: Path) -> Iterator[BackupWriter]:
    with replacing(path, 0o600) as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            yield BackupWriter(archive)
        if file.seekable():  # before it takes the place of the last one
            file.flush()
            os.fsync(file.fileno())


class Backup(contextlib.ExitStack):
    """Reads one. If it was unpacked and zipped again, it may have a folder around it, and the system's own files."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        with self._reading(str(path)):
            self._archive = self.enter_context(zipfile.ZipFile(path))
            names = [name for name in self._archive.namelist() if not name.startswith("__MACOSX/")]
            if not (heads := [name for name in names if name.rpartition("/")[2] == _HEAD]):
                raise PlayheadError(f"{path} is a zip file, and no backup. Unpack it, and import the tape in it.")
            self._root = heads[0].removesuffix(_HEAD)
            with self._archive.open(heads[0]) as member:
                head = msgspec.json.decode(member.read(10_000), type=_Head)
        if head.format > _FORMAT:
            raise PlayheadError(f"{path} has format {head.format}, from a newer Playhead. Upgrade this one.")
        self.promised = head.runs
        self.tapes = sorted(name for name in names if re.fullmatch(rf"{re.escape(self._root)}runs/[^.].*\.jsonl", name))

    def run(self, tape: str) -> Recording:
        with self._reading(place := f"{tape} in {self._path}"), self._lines(tape) as lines:
            return tape_in(lines, place)

    def events(self) -> list[Event]:
        with self._reading(f"{_EVENTS} in {self._path}"), self._lines(self._root + _EVENTS) as lines:
            events = [jsontext.decode(line.encode(), Event) for line in lines if line.strip()]
            for event in events:
                check_event(event)
        return events

    @contextlib.contextmanager
    def _lines(self, name: str) -> Iterator[Iterator[str]]:
        place, limit = f"{name} in {self._path}", largest_tape()
        if self._archive.getinfo(name).file_size > limit:
            raise too_large(place, limit)
        with io.TextIOWrapper(self._archive.open(name), "utf-8-sig") as file:
            yield bounded_lines(file, place, limit)

    @contextlib.contextmanager
    def _reading(self, place: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise PlayheadError(f"{place} is damaged or cut short: {error}. {_MEND}") from None
