"""The file in which a comparison or an experiment notes its progress: private, and one JSON value a line."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError

_Line = TypeVar("_Line")


def lines_in(path: Path, kind: type[_Line]) -> Iterator[_Line]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, msgspec.ValidationError):  # one may have been cut short
                yield jsontext.decode(line, kind)


def append_line(path: Path, line: object) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(b"\n" + jsontext.dumps(line))
    except OSError as error:
        raise PlayheadError(f"cannot write to {path}: {error.strerror}. Free some space.") from None
