"""Adds a run to a suite, as a tape that is fit to be committed."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from playhead.analysis.digests import label
from playhead.replay.suites.file import SuiteFile, read_suite
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import read_lines, replacing
from playhead.schemas.runs import Run


class Suite:
    """A suite file that may not exist yet. Its text is kept, comments and all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = read_suite(path) if path.exists() else SuiteFile()
        self._text = "".join(read_lines(path)) if path.exists() else ""

    def has(self, tape: Path) -> bool:
        return any((self.path.parent / case.tape).resolve() == tape.resolve() for case in self._file.case)

    @property
    def has_a_command(self) -> bool:
        return bool(self._file.command)

    def add(self, run: Run, tape: Path, command: Sequence[str], is_given: bool) -> None:
        """A recorded command is the case's only if the suite has none, or if it was given now."""
        folder = self.path.parent.resolve()
        is_its_own = tuple(command) != self._file.command and (is_given or not self._file.command)
        cwd = _relative(Path.cwd(), folder) if folder != Path.cwd() else None  # the command's paths start there
        case = case_text(run, _relative(tape.resolve(), folder), command if is_its_own else (), cwd)
        text = f"{self._text.rstrip()}\n\n{case}".lstrip()
        try:
            tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            raise PlayheadError(
                f"{self.path} has its cases in one list, so none can be added. Write each as [[case]]."
            ) from None
        with replacing(self.path) as file:
            file.write(text.encode())


def tape_name(run: str) -> str:
    return run if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,60}", run) else label(run)


def case_text(run: Run, tape: str, command: Sequence[str], cwd: str | None = None) -> str:
    names = dict.fromkeys(step.tool.name for step in run.steps if step.tool and step.tool.name)
    case: dict[str, Any] = {"name": " ".join(run.title.split())[:60] or run.id, "tape": tape}
    if command:
        case |= {"command": list(command)} | ({"cwd": cwd} if cwd else {})
    case |= {"calls": list(names)} if names else {}
    if run.exit_code is None and run.status != "failed" and not run.cause:  # or a crash at the end would pass
        case["exit_code"] = 0
    return "[[case]]\n" + "".join(f"{key} = {_in_toml(value)}\n" for key, value in case.items())


def _relative(path: Path, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _in_toml(value: str | int | list[str]) -> str:
    """tomli_w would give each word of a list a line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_in_toml, value))}]"
    return (
        tomli_w.dumps({"": jsontext.encodable(value) if isinstance(value, str) else value})
        .partition(" = ")[2]
        .rstrip("\n")
    )
