"""Finds the files in which a sandbox's layer differs from the real project.

A copy holds every file. An overlay holds only those that were written, and marks a deleted one with a device file.
"""

import contextlib
import filecmp
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from playhead.replay.report import ChangedFile, FileChange

_OPAQUE_ATTRIBUTE = "user.overlay.opaque"  # an overlay sets it on a folder that was deleted and created again


class _FolderPair(NamedTuple):
    """One folder as it really is, and as the layer has it. A side that has no such folder is None."""

    path: Path
    real: Path | None
    layered: Path | None
    is_whole: bool
    """Whether the layer has all of the folder's entries, so that a missing one was deleted."""


class _Entries(NamedTuple):
    """What a folder holds, by name. A symbolic link counts as a file."""

    files: dict[str, Path]
    folders: dict[str, Path]
    names: set[str]


def find_changes(project: Path, layer: Path, is_copy: bool) -> list[ChangedFile]:
    """List the changed files, sorted by path. All changes inside a `.git` folder count as one change of that folder."""
    changes: dict[str, FileChange] = {}
    for path, change in _compare_trees(_FolderPair(Path(), project, layer, is_whole=is_copy)):
        if ".git" in path.parent.parts:
            repository = Path(*path.parts[: path.parts.index(".git")])
            changes[f"{path_as_text(repository / '.git')}/"] = "modified"
        else:
            changes[path_as_text(path)] = change
    return [ChangedFile(path, change) for path, change in sorted(changes.items())]


def _compare_trees(top: _FolderPair) -> Iterator[tuple[Path, FileChange]]:
    pending = [top]
    while pending:
        pair = pending.pop()
        real = _read_entries(pair.real)
        layered = _read_entries(pair.layered)
        is_whole = pair.is_whole or pair.layered is None or _is_opaque(pair.layered)
        names = layered.names | real.names if is_whole else layered.names

        for name in names:
            path = pair.path / name
            if change := _compare_files(real.files.get(name), layered.files.get(name)):
                yield path, change
            if name in real.folders or name in layered.folders:
                pending.append(_FolderPair(path, real.folders.get(name), layered.folders.get(name), is_whole))


def _read_entries(folder: Path | None) -> _Entries:
    """List a folder. One that cannot be read counts as empty."""
    entries = _Entries({}, {}, set())
    if folder is None:
        return entries
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        for entry in found:
            entries.names.add(entry.name)
            if entry.is_dir(follow_symlinks=False):
                entries.folders[entry.name] = Path(entry.path)
            elif entry.is_symlink() or entry.is_file():
                entries.files[entry.name] = Path(entry.path)
    return entries


def _is_opaque(folder: Path) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(folder, _OPAQUE_ATTRIBUTE) == b"y"
    return False


def _compare_files(real: Path | None, layered: Path | None) -> FileChange | None:
    if real and layered:
        return None if _are_same(real, layered) else "modified"
    if layered:
        return "added"
    if real:
        return "deleted"
    return None


def _are_same(real: Path, layered: Path) -> bool:
    """Return whether two files have the same mode and content. One that cannot be read counts as changed."""
    try:
        mode = real.lstat().st_mode
        if mode != layered.lstat().st_mode:
            return False
        if stat.S_ISLNK(mode):
            return real.readlink() == layered.readlink()
        return filecmp.cmp(real, layered)
    except OSError:
        return False


def path_as_text(path: Path) -> str:
    """Return a path as text that JSON can hold, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")
