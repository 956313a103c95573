"""Removes what the home's other files hold of runs that were deleted.

Other processes append to these files, so a line is overwritten with spaces where it stands.
"""

import contextlib
import re
from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path

import msgspec

from playhead.config.home import Home
from playhead.journal.folder import JournalFolder
from playhead.schemas.errors import PlayheadError
from playhead.store.delete import mentioned_in

_NOTE = re.compile(rb',"note":"(?:[^"\\]|\\.)*"')
_ID = re.compile(rb"(?=([0-9a-f]{16}))")


def erase_traces(home: Home, runs: set[str]) -> None:
    """A stop stays in force, without its note."""

    def is_theirs(document: bytes) -> bool:
        return not runs.isdisjoint(mentioned_in(document))

    def without_note(line: bytes) -> bytes:
        return _NOTE.sub(lambda note: b" " * len(note[0]), line)

    try:
        _overwrite(home.orders, is_theirs, without_note)
        for path in (*home.comparisons.glob("*.jsonl"), *home.experiments.glob("*.jsonl")):
            _overwrite(path, is_theirs, lambda line: b" " * len(line))
        for path in home.outbox.glob("*/**/*.json"):
            _overwrite(path, is_theirs, lambda line: b" " * len(line))
    except OSError as error:
        raise PlayheadError(f"cannot clear {error.filename}: {error.strerror}. Check its mode.") from None


def erase_set_aside(home: Home, runs: Collection[str], steps: set[str]) -> None:
    """The damaged entries in which one of these can still be made out."""
    for path in JournalFolder(home.journal).damaged.glob("*"):
        entry = path.read_bytes()
        has_the_step = any(id[1].decode() in steps for id in _ID.finditer(entry, 0, 1000))
        if has_the_step or any(_packed(run) in entry for run in runs):
            path.unlink(missing_ok=True)


def expire_set_aside(home: Home, before: datetime) -> None:
    for path in JournalFolder(home.journal).damaged.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < before.timestamp():
                path.unlink()


def _packed(run: str) -> bytes:
    return msgspec.msgpack.encode({"run": run})[1:]


def _overwrite(path: Path, is_theirs: Callable[[bytes], bool], blanked: Callable[[bytes], bytes]) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        at = 0
        for line in file.read().split(b"\n"):
            if is_theirs(line):
                file.seek(at)
                file.write(blanked(line))
            at += len(line) + 1
