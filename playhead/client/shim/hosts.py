"""Finds the host of a process: the `playhead run` or `playhead replay` that it was started under.

MCP clients start a server with little more than `HOME` and `PATH`, so the shim cannot rely on `PLAYHEAD_URL`. Instead,
each host leaves a note with its address in `/tmp/playhead-UID/PID`, and the shim looks for a note from one of its
ancestors. `playhead serve` reads the same notes to learn which replay a call comes from.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from playhead.client.address import in_replay, proxy_url

if TYPE_CHECKING:
    import psutil

_CLOCK_SLACK_SECONDS = 60


class Host(NamedTuple):
    """The private proxy of a `playhead run` or `playhead replay`."""

    url: str
    is_replay: bool
    is_offline: bool = False

    def to_text(self) -> str:
        """Return the text of this host's note."""
        if self.is_offline:
            return f"offline {self.url}"
        if self.is_replay:
            return f"replay {self.url}"
        return f"run {self.url}"

    @classmethod
    def from_text(cls, text: str) -> "Host":
        mode, _, url = text.partition(" ")
        return cls(url, is_replay=mode != "run", is_offline=mode == "offline")


class _Note(NamedTuple):
    """A note that a host has left."""

    host: Host
    written_at: float

    def is_from(self, process: "psutil.Process") -> bool:
        """Whether `process` wrote this note. An earlier process with the same id may have been killed and left the note
        behind.
        """
        return self.written_at >= process.create_time() - _CLOCK_SLACK_SECONDS


@contextlib.contextmanager
def announce_host(host: Host, suffix: str = "") -> Iterator[bool]:
    """Leave a note for this process while the block runs. Yields whether the note could be written.

    A process with several hosts gives each a `suffix`. Such a host is found by the `PLAYHEAD_URL` of its command.
    """
    name = str(os.getpid())
    if suffix:
        name += f"-{suffix}"
    path = _write_note(name, host)
    try:
        yield path is not None
    finally:
        if path:
            with contextlib.suppress(OSError):
                path.unlink()


def find_host() -> Host | None:
    """Return this process's host, or else the proxy that its environment names.

    A host among the ancestors takes precedence, because a client's config may set `PLAYHEAD_URL` to a `serve` that a
    replay must not reach.
    """
    if host := _find_ancestor_host():
        return host
    if proxy_url():
        return Host(proxy_url(), in_replay())
    return None


def running_replays() -> dict[int, Host]:
    """Return this user's running replays, by process id."""
    import psutil

    replays = {}
    for name, note in _read_notes():
        if not note.host.is_replay or not name.isdecimal():
            continue
        with contextlib.suppress(psutil.Error):
            if note.is_from(psutil.Process(int(name))):
                replays[int(name)] = note.host
    return replays


def _find_ancestor_host() -> Host | None:
    notes = dict(_read_notes())
    if not notes:  # This saves importing psutil while the client waits.
        return None
    import psutil

    ancestors = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and process.pid:
            note = notes.get(str(process.pid))
            if note and note.is_from(process):
                return note.host
            ancestors.append(process)
            process = process.parent()

    # A client that was put in the background has lost its parents, but still has the variable that they gave it.
    hosts_by_url = {note.host.url: note.host for note in notes.values()}
    for process in ancestors:
        with contextlib.suppress(psutil.Error, OSError):
            if host := hosts_by_url.get(process.environ().get("PLAYHEAD_URL", "")):
                return host
    return None


def _write_note(name: str, host: Host) -> Path | None:
    for folder in _note_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private_folder(folder):
                (folder / name).write_text(host.to_text())
                return folder / name
    return None


def _read_notes() -> Iterator[tuple[str, _Note]]:
    """Yield each note with its file's name."""
    for folder in filter(_is_private_folder, _note_folders()):
        for path in folder.iterdir():
            with contextlib.suppress(OSError, ValueError):
                yield path.name, _Note(Host.from_text(path.read_text()), path.stat().st_mtime)


def _note_folders() -> list[Path]:
    """List the folders to try. The later folders are fallbacks for when /tmp is read-only, or another user has taken
    the name.
    """
    folders = []
    if sys.platform != "win32":
        folders += [Path(root, f"playhead-{os.getuid()}") for root in ("/tmp", "/dev/shm")]
    with contextlib.suppress(RuntimeError):  # The user has no home folder.
        folders.append(Path.home() / ".cache" / "playhead-hosts")
    return folders


def _is_private_folder(folder: Path) -> bool:
    """Whether a path is a real folder, not a link, in which only this user can write."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    if not stat.S_ISDIR(status.st_mode):
        return False
    if sys.platform == "win32":
        return True
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not others_can_write
