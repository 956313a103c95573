"""`playhead replay`."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import Command, ConfigFile, Upstreams
from playhead.cli.terminal import say
from playhead.schemas.errors import NotFoundError, PlayheadError

if TYPE_CHECKING:
    from playhead.schemas.recording import Recording

_MOST_MISSES_TOLD = 3
_SPARED = "  %s seemed to come from within a tool that the tape answered for, and went unchecked"
_UNCOMPARED = "  %s had an argument that is not JSON, of which only the type was compared"
_REDACTED = "  %s had a credential replaced: in a request it matched anything, and in a reply the agent got the mark"


def replay(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A tape, or a run's id, its prefix or `last`.")],
    command: Command = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="REGEX", help="Blank this text in both requests before matching.")
    ] = None,
    allow_tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let this tool run again in spite of its side effects.")
    ] = None,
    via: Annotated[
        list[str] | None, typer.Option(metavar="VAR=NAME", help="Point this variable at a service on the tape.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the verdict there, as JSON.")] = None,
    config_file: ConfigFile = None,
    upstream: Upstreams = None,
) -> None:
    """Run a command offline, answering its calls from a recording.

    Exits with 0 if it asks for the same as was recorded, and with 1 if not.
    """
    from playhead.journal.writer import JournalWriter
    from playhead.proxy.command import check_command
    from playhead.replay.explain import explain_miss
    from playhead.replay.offline import OfflineReplay
    from playhead.schemas import jsontext
    from playhead.schemas.config_file import load_config, parse_upstream_flags
    from playhead.schemas.files import check_writable, replacing
    from playhead.schemas.home import Home
    from playhead.schemas.tape_lines import TAPE_SUFFIXES
    from playhead.schemas.tape_reader import read_tape

    command = command or []
    check_command(command, "playhead replay trip.jsonl -- python agent.py")
    tape, home = Path(source), Home.find(os.environ)
    if report:
        check_writable(report)
        if report.resolve() == tape.resolve():
            raise PlayheadError(f"--report {report} would replace the tape. Name another file.")
    config = load_config(home, os.environ, config_file, parse_upstream_flags(upstream or []))
    is_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112 - these never raise
    is_tape = is_file or tape.suffix in TAPE_SUFFIXES
    recording = read_tape(tape) if is_tape else _stored(source)
    offline = OfflineReplay(recording, command, os.environ, ignore or [], via or [])
    for warning in offline.prepare(config, allow_tool or []):
        say(f"playhead: warning: {warning}")
    with contextlib.nullcontext() if is_tape else JournalWriter(home) as journal:
        result = offline.play(config, journal)
    for miss in list(dict.fromkeys(result.misses))[:_MOST_MISSES_TOLD]:
        say(f"\n{explain_miss(miss)}\n")
    say(f"replay {result.verdict}: {result.reason}")
    for steps, caveat in (
        (result.redacted_steps, _REDACTED),
        (result.spared_steps, _SPARED),
        (result.uncompared_steps, _UNCOMPARED),
    ):
        if steps:
            say(
                caveat
                % (f"step{'s' * (len(steps) > 1)} " + ", ".join(map(str, steps[:10])) + ", …" * (len(steps) > 10))
            )
    if result.run:
        say(f"  this replay of run {recording.run} is recorded as run {result.run}")
    if report:
        with replacing(report) as file:
            file.write(jsontext.dumps(result) + b"\n")
    raise typer.Exit(0 if result.verdict == "same" else 1)


def _stored(name: str) -> "Recording":
    from playhead.cli.stored import open_store
    from playhead.store.handshakes import get_playable
    from playhead.store.listing import resolve_run

    try:
        with open_store() as database:
            return get_playable(database, resolve_run(database, name, replays=False))
    except NotFoundError as error:
        raise PlayheadError(f"there is no file {name}, and {error}") from None
