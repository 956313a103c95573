"""Checks and writes the files that commands produce, such as reports."""

from pathlib import Path

from playhead.formats.files import atomic_write, check_writable
from playhead.formats.tape import starts_like_a_tape
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path | None]) -> None:
    """Refuse an output that cannot be written, or that would replace a tape, an input or another output.

    `outputs` maps each flag to its file. Call this before the work starts, so that a typo costs no time or money.
    """
    in_use = {path.resolve() for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path)
        if path.resolve() in in_use or starts_like_a_tape(path):
            raise PlayheadError(
                f"{flag} {path} would replace a tape, or another file that this command uses. Choose another name."
            )
        in_use.add(path.resolve())


def write_file(path: Path, data: bytes) -> None:
    """Replace a file atomically."""
    with atomic_write(path) as file:
        file.write(data)


def write_report(path: Path | None, report: object) -> None:
    """Write a report as JSON, if the user named a file for it."""
    if path:
        write_file(path, jsontext.dumps(report) + b"\n")
