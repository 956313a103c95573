"""The files that a command writes its results to."""

from pathlib import Path

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.files import check_writable, replacing
from playhead.schemas.tape_writer import starts_like_a_tape


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path | None]) -> None:
    """`outputs` are by their flag."""
    taken = {path.resolve() for path in inputs if path}
    for flag, path in outputs.items():
        if path:
            check_writable(path)
            if path.resolve() in taken or starts_like_a_tape(path):
                raise PlayheadError(
                    f"{flag} {path} would replace a tape, or another file of this command. Name another."
                )
            taken.add(path.resolve())


def write_file(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_report(path: Path | None, report: object) -> None:
    if path:
        write_file(path, jsontext.dumps(report) + b"\n")
