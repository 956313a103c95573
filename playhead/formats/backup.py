"""Reads and writes backups: zip files with a tape for each run, the events that belong to no run, and the keys.

`docs/formats.md` describes the format.
"""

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

from playhead.formats.files import atomic_write, check_writable, read_bounded_lines, too_large_error
from playhead.formats.recording import Recording
from playhead.formats.tape import check_event, max_tape_bytes, parse_tape, serialize_tape
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event
from playhead.schemas.keys import Key

_FORMAT = 1
_MANIFEST_NAME = "playhead-backup.json"
_EVENTS_NAME = "events.jsonl"
_KEYS_NAME = "keys.jsonl"
_MAX_MANIFEST_BYTES = 10_000
_ZIP_SIGNATURE = b"PK\x03\x04"
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, KeyError, RuntimeError)


class _Manifest(Struct, frozen=True):
    """The member that marks a zip file as a backup. Its count reveals a backup that has lost runs."""

    format: int
    runs: int


class BackupWriter:
    """Fills a new backup. Add the runs, and then call `finish`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.run_count = 0
        self._archive = archive

    def add_run(self, recording: Recording, numbers: Mapping[str, int]) -> None:
        """Add a run's tape. `numbers` maps the id of each exchange to its step number."""
        self.run_count += 1
        safe_name = re.sub(r"[^A-Za-z0-9_-]+", "-", recording.run)[:60]
        self._add_member(f"runs/{self.run_count:07d}-{safe_name}.jsonl", serialize_tape(recording, numbers))

    def add_keys(self, keys: list[Key]) -> None:
        """Add the server's keys, which are only hashes. A server without keys gets no such member."""
        if keys:
            self._add_member(_KEYS_NAME, (jsontext.dumps(key) + b"\n" for key in keys))

    def finish(self, events: Iterable[Event]) -> None:
        """Add the events that belong to no run, and the manifest."""
        self._add_member(_EVENTS_NAME, (jsontext.dumps(event) + b"\n" for event in events))
        self._add_member(_MANIFEST_NAME, [jsontext.dumps(_Manifest(_FORMAT, self.run_count))])

    def _add_member(self, name: str, lines: Iterable[bytes]) -> None:
        with self._archive.open(name, "w", force_zip64=True) as member:
            member.writelines(lines)


@contextlib.contextmanager
def write_backup(path: Path) -> Iterator[BackupWriter]:
    """Start a backup that replaces `path` only if the block completes."""
    with atomic_write(path, 0o600) as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            yield BackupWriter(archive)
        if file.seekable():  # The new backup must be on the disk before it replaces the previous backup.
            file.flush()
            os.fsync(file.fileno())


class BackupReader(contextlib.ExitStack):
    """Reads a backup. Use it in a `with` statement.

    A backup that was unpacked and zipped again may have a folder around it, and files that the system added.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        with _reporting_damage(str(path)):
            self._archive = self.enter_context(zipfile.ZipFile(path))
            names = [name for name in self._archive.namelist() if not name.startswith("__MACOSX/")]
            manifest_name = self._find_manifest(names)
            with self._archive.open(manifest_name) as member:
                manifest = msgspec.json.decode(member.read(_MAX_MANIFEST_BYTES), type=_Manifest)
        if manifest.format > _FORMAT:
            raise PlayheadError(f"{path} has format {manifest.format}, from a newer Playhead. Upgrade this one.")

        self._root = manifest_name.removesuffix(_MANIFEST_NAME)
        tape_name = re.compile(rf"{re.escape(self._root)}runs/[^.].*\.jsonl")
        self.tapes = sorted(name for name in names if tape_name.fullmatch(name))
        """The names of the tapes in the archive, oldest run first."""
        self.expected_runs = manifest.runs
        """How many runs the backup had when it was written."""

    def read_run(self, tape: str) -> Recording:
        """Read one of `tapes`."""
        with self._open_lines(tape) as lines:
            return parse_tape(lines, f"{tape} in {self._path}")

    def read_events(self) -> list[Event]:
        """Read the events that belong to no run."""
        with self._open_lines(self._root + _EVENTS_NAME) as lines:
            events = [jsontext.decode(line.encode(), Event) for line in lines if line.strip()]
            for event in events:
                check_event(event)
        return events

    def read_keys(self) -> list[Key]:
        """Read the server's keys, including the revoked ones."""
        name = self._root + _KEYS_NAME
        if name not in self._archive.namelist():
            return []
        with self._open_lines(name) as lines:
            return [jsontext.decode(line.encode(), Key) for line in lines if line.strip()]

    def _find_manifest(self, names: list[str]) -> str:
        for name in names:
            if name.rpartition("/")[2] == _MANIFEST_NAME:
                return name
        raise PlayheadError(f"{self._path} is a zip file, but not a backup. Unpack it, and import the tape in it.")

    @contextlib.contextmanager
    def _open_lines(self, name: str) -> Iterator[Iterator[str]]:
        place = f"{name} in {self._path}"
        limit = max_tape_bytes()
        with _reporting_damage(place):
            if self._archive.getinfo(name).file_size > limit:
                raise too_large_error(place, limit)
            with io.TextIOWrapper(self._archive.open(name), "utf-8-sig") as file:
                yield read_bounded_lines(file, place, limit)


@contextlib.contextmanager
def _reporting_damage(place: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise PlayheadError(
            f"{place} is damaged or cut short: {error}. Copy it again from where it was made, or use an earlier backup."
        ) from None


def looks_like_backup(path: Path) -> bool:
    """Whether the path is a zip file. This is always false for a pipe, because reading its first bytes would consume
    them.
    """
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    except OSError:
        return False


def count_replaced_runs(path: Path) -> int:
    """Count the runs in the backup that a new backup at `path` would replace.

    Raises `PlayheadError` if any other kind of file is there, even another zip file.
    """
    check_writable(path)
    if not path.is_file() or path.stat().st_size == 0:
        return 0
    try:
        with BackupReader(path) as backup:
            return len(backup.tapes)
    except PlayheadError:
        raise PlayheadError(f"{path} exists and is not a backup. Name another file, such as backup.zip.") from None
