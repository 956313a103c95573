"""The .env file that a command may load.

Loaders leave a variable alone if it is set, and a private proxy sets the base URLs. Unless the file's own URL is
followed, its key and the prompts would go to the built-in provider.
"""

import contextlib
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

_LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Dotenv:
    path: Path | None = None
    values: Mapping[str, str] = field(default_factory=dict)


def find_dotenv(command: Sequence[str], folder: Path) -> Dotenv:
    """The nearest one above the command's script, where python-dotenv looks, or else above the current folder."""
    scripts = [(folder / argument).parent for argument in command[1:] if argument.endswith(".py")]
    for start in [*scripts[:1], folder]:
        with contextlib.suppress(OSError, ValueError):
            for place in (start.resolve(), *start.resolve().parents):
                if (path := place / ".env").is_file():
                    return Dotenv(path, _read(path))
    return Dotenv()


def _read(path: Path) -> dict[str, str]:
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # a line that it cannot parse is the command's business
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        values = dotenv_values(stream=io.StringIO(file.read(_LARGEST_FILE)))
    return {name: value for name, value in values.items() if value}
