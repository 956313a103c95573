"""Finds and reads the dotenv files that a command may load."""

import contextlib
import io
import itertools
import logging
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.main import DotEnv

_LARGEST_FILE = 2**20
_SETTINGS_FOLDERS = ("config", "env")
_FILE_NAME = re.compile(r"\.env(?:[._-].+)?|.+\.env|\.flaskenv|\.dev\.vars")
_EXAMPLE = re.compile(r"example|sample|template|\.dist$|\.(?:bak|old|orig|swp)$|~$")


@dataclass(frozen=True)
class Dotenv:
    """The file `.env`, which every loader reads."""

    path: Path | None = None
    values: Mapping[str, str] = field(default_factory=dict)
    others: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)  # such as .env.local, which only some read

    @property
    def all_values(self) -> list[Mapping[str, str]]:
        return [self.values, *self.others.values()]


def find_dotenv(command: Sequence[str], folder: Path) -> Dotenv:
    """The nearest `.env` above the command's script, where python-dotenv looks, or else above the current folder.

    The other files are those that the command names, and those beside `.env`, the script, the current folder or above.
    """
    starts = [next(_scripts(command, folder), folder / "script").parent.resolve(), folder.resolve()]
    above = (place / ".env" for start in starts for place in (start, *start.parents))
    main = next(filter(_is_readable, above), None)
    near = [*starts, main.parent] if main else starts
    folders = [*near, *(place / name for place in near for name in _SETTINGS_FOLDERS)]
    folders += [place for start in starts for place in _own_folders_above(start)]
    candidates = [*_named_by(command, folder), *(path for one in dict.fromkeys(folders) for path in _files_in(one))]
    others = {path: _read(path) for path in dict.fromkeys(candidates) if path != main and _is_readable(path)}
    return Dotenv(main, _read(main) if main else {}, others)


def _own_folders_above(folder: Path) -> Iterator[Path]:
    """As far as the root of its repository. In a shared folder such as /tmp, anyone could name a base URL."""
    with contextlib.suppress(OSError):
        owner = folder.stat().st_uid
        for below, place in itertools.pairwise([folder, *folder.parents]):
            status = place.stat()
            if (below / ".git").exists() or status.st_uid != owner or status.st_mode & stat.S_IWOTH:
                return
            yield place


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 - this one never raises


def _files_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder))  # noqa: PTH208
        return [folder / name for name in names if _FILE_NAME.fullmatch(name) and not _EXAMPLE.search(name)]
    return []


def _named_by(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """As in `node --env-file=config/keys`, or `dotenv -f config/.env.staging run`."""
    for before, argument in itertools.pairwise(["", *command]):
        flag, _, name = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        if flag.startswith("--env-file") or _FILE_NAME.fullmatch(name.rpartition("/")[2]):
            yield folder.resolve() / name


def _scripts(command: Sequence[str], folder: Path) -> Iterator[Path]:
    """Named as app/main.py, or as a module: app.main, app.main:server or app."""
    for argument in command:
        module = argument.partition(":")[0].replace(".", "/")
        for name in [argument] if argument.endswith(".py") else [f"{module}.py", f"{module}/__main__.py"]:
            with contextlib.suppress(OSError):
                if (folder / name).is_file():
                    yield folder / name


def _read(path: Path) -> dict[str, str]:
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # a line that it cannot parse is the command's business
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = io.StringIO(file.read(_LARGEST_FILE))
    values = DotEnv(None, stream=text, override=False).dict()  # as load_dotenv() does: in ${X}, an exported X wins
    return {name: value for name, value in values.items() if value}
