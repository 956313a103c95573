"""How the shim finds the `run` or `replay` that it is under.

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

_CLOCK_SLACK_SECONDS = 60


class Host(NamedTuple):
    url: str
    is_replay: bool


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
def announced(host: Host) -> Iterator[bool]:
    """Yields whether a note could be left."""
    for folder in _folders():
        note = folder / str(os.getpid())
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder):
                continue
            note.write_text(f"{'replay' if host.is_replay else 'run'} {host.url}")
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
    if folders := [folder for folder in _folders() if _is_private(folder) and any(folder.iterdir())]:
        for pid, started in _ancestors():
            for note in (folder / str(pid) for folder in folders):
                with contextlib.suppress(OSError):
                    mode, _, url = note.read_text().partition(" ")
                    if note.stat().st_mtime >= started - _CLOCK_SLACK_SECONDS:  # or a killed namesake left it
                        return Host(url, mode == "replay")
    url, is_replay = os.environ.get("PLAYHEAD_URL", "").strip(), bool(os.environ.get("PLAYHEAD_REPLAY"))
    return Host(url, is_replay) if url or is_replay else None


def _ancestors() -> Iterator[tuple[int, float]]:
    """Each one's id and start, the nearest first."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and process.pid:
            yield process.pid, process.create_time()
            process = process.parent()
