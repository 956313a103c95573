"""How the shim finds the `run` or `replay` that it is under, and `serve` the replay that a call comes from.

MCP clients start a server with little more than HOME and PATH. So a private proxy leaves a note under its process's
id, at a place that no variable decides, and the shim looks for the notes of its ancestors.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from playhead.client.address import in_replay, proxy_url

_CLOCK_SLACK_SECONDS = 60


class Host(NamedTuple):
    url: str
    is_replay: bool
    is_offline: bool = False

    @property
    def mode(self) -> str:
        if self.is_offline:
            return "offline"
        return "replay" if self.is_replay else "run"


def _folders() -> list[Path]:
    """The later ones serve where /tmp is read-only, or another user has taken the name."""
    at_home = [Path(home, ".cache", "playhead-hosts")] if (home := os.path.expanduser("~")) != "~" else []  # noqa: PTH111
    if sys.platform == "win32":
        return at_home
    return [Path(root, f"playhead-{os.getuid()}") for root in ("/tmp", "/dev/shm")] + at_home


def _is_private(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        found = folder.lstat()
        is_ours = sys.platform == "win32" or (found.st_uid == os.getuid() and not found.st_mode & 0o022)
        return stat.S_ISDIR(found.st_mode) and is_ours
    return False


@contextlib.contextmanager
def announced(host: Host, line: str = "") -> Iterator[bool]:
    """Yields whether a note could be left. With a `line`, the host is one of several in its process, and is found by
    the PLAYHEAD_URL that its command was started with.
    """
    for folder in _folders():
        note = folder / f"{os.getpid()}{line and '-'}{line}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder):
                continue
            note.write_text(f"{host.mode} {host.url}")
        except OSError:
            continue
        try:
            yield True
        finally:
            with contextlib.suppress(OSError):
                note.unlink()
        return
    yield False


def find_host() -> Host | None:
    """An ancestor beats PLAYHEAD_URL, which a client's config may set to a `serve` that a replay must not reach."""
    if (notes := dict(_notes())) and (host := _above(notes)):
        return host
    return Host(proxy_url(), in_replay()) if proxy_url() else None


def running_replays() -> dict[int, Host]:
    """By process id."""
    import psutil

    replays = {}
    for name, (host, written) in _notes():
        if host.is_replay and name.isdecimal():
            with contextlib.suppress(psutil.Error):
                if written >= psutil.Process(int(name)).create_time() - _CLOCK_SLACK_SECONDS:
                    replays[int(name)] = host
    return replays


def _notes() -> Iterator[tuple[str, tuple[Host, float]]]:
    """By process id, each host and when it wrote."""
    for note in (note for folder in _folders() if _is_private(folder) for note in folder.iterdir()):
        with contextlib.suppress(OSError, ValueError):
            mode, _, url = note.read_text().partition(" ")
            yield note.name, (Host(url, mode != "run", mode == "offline"), note.stat().st_mtime)


def _above(notes: dict[str, tuple[Host, float]]) -> Host | None:
    import psutil

    ancestors = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and process.pid:
            host, written = notes.get(str(process.pid), (None, 0.0))
            if host and written >= process.create_time() - _CLOCK_SLACK_SECONDS:  # or a killed namesake left it
                return host
            ancestors.append(process)
            process = process.parent()
    # A client that was put in the background has lost its parents, but still has the variable that they gave it.
    by_url = {host.url: host for host, _ in notes.values()}
    for process in ancestors:
        with contextlib.suppress(psutil.Error, OSError):
            if host := by_url.get(process.environ().get("PLAYHEAD_URL", "")):
                return host
    return None
