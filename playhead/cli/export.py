"""`playhead export`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from playhead.cli.options import RUN, AsJsonOption, CommandArgument, Many
from playhead.cli.terminal import out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.replay.suites.adding import Suite
    from playhead.schemas.recording import Recording

_MOST_LISTED = 20


def export(
    name: Annotated[str, typer.Argument(metavar="RUN", help=RUN)] = "",
    command: CommandArgument = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Write every run to one zip file, as a backup.")] = False,
    suite: Annotated[Path | None, typer.Option(metavar="FILE", help="Add it to this suite, as a case.")] = None,
    redact: Annotated[
        Many, typer.Option(metavar="NAME|REGEX", help="Also remove this: email, card, keys, or a pattern.")
    ] = None,
    as_json: AsJsonOption = False,
) -> None:
    """Write a run to a tape or a suite, or back up all runs."""
    if everything:
        from playhead.cli.backup import export_all

        if name or suite or redact or not output:
            raise PlayheadError("--all takes only the file to write, as in: playhead export --all -o backup.zip")
        runs = export_all(output)
        return out_json({"runs": runs}) if as_json else None
    if not name:
        raise PlayheadError("name a run, as in `playhead export last -o run.jsonl`, or give --all.")
    return _export_one(name, command, output, suite, redact, as_json)


def _export_one(
    name: str,
    command: Many,
    output: Path | None,
    suite: Path | None,
    redact: Many,
    as_json: bool,
) -> None:
    from playhead.analysis.runs import numbers_of
    from playhead.analysis.wording import counted
    from playhead.cli.stored import home_and_config, open_store
    from playhead.replay.cleaning import as_recorded_now
    from playhead.replay.recordings import check_playable
    from playhead.replay.suites.adding import Suite, tape_name
    from playhead.schemas.files import check_writable
    from playhead.schemas.tape_writer import check_tape_path, write_tape
    from playhead.store.handshakes import get_playable
    from playhead.store.listing import resolve_run
    from playhead.store.reading import get_run

    if not (output or suite) or (command and not suite):
        raise PlayheadError(
            "name the tape with -o run.jsonl, or a suite with --suite FILE, which may be given a command."
        )
    if suite:
        check_writable(suite)
    tapes = (suite or Path()).parent / "tapes"  # a suite's is made when it is first needed, also if -o names it
    if output and not (suite and output.parent.resolve() == tapes.resolve() and not tapes.exists()):
        check_tape_path(output)
    if output and suite and output.resolve() == suite.resolve():
        raise PlayheadError("-o names the suite itself. Name another file for the tape, or leave it out.")
    cases = Suite(suite) if suite else None
    with open_store() as database:
        run = get_run(database, resolve_run(database, name, replays=not suite))
        recording = get_playable(database, run.id)
    numbers = numbers_of(recording)
    if cases:
        check_playable(recording)
    if cases:
        recording = _cleaned(recording, [*(redact or ()), "keys"])
    elif redact:
        recording = _cleaned(recording, redact)
    else:  # the run may have been stored under other settings
        recording = as_recorded_now(recording, home_and_config()[1].redact)
    tape = output or tapes / f"{tape_name(recording.run)}.jsonl"
    tape.parent.mkdir(exist_ok=True)
    write_tape(recording, numbers, tape)
    unfinished = "; it is still running, so the tape may lack its end" if run.status == "running" else ""
    say(f"wrote run {run.id} to {tape}: {counted(run.step_count, 'step')}{unfinished}")
    if cases:
        _add(cases, recording, tape, command or [])
    if as_json:
        out_json(run.summary())


def _cleaned(recording: "Recording", asked: list[str]) -> "Recording":
    from playhead.replay.cleaning import Cleaned, cleaned, marked
    from playhead.replay.plan import ReplayContext
    from playhead.schemas.config import Preset, RedactSettings
    from playhead.schemas.patterns import pattern_problem

    settings, known = ReplayContext(os.environ).config().redact, get_args(Preset)
    patterns = [one for one in asked if one not in known]
    for pattern in patterns:
        if problem := pattern_problem(pattern or ".*"):
            raise PlayheadError(f"--redact '{pattern}' {problem}. Correct it.")
    presets: Any = tuple(one for one in known if one in (*asked, *settings.presets_in_force))
    wanted = RedactSettings((*settings.patterns, *patterns), presets, keys=False)
    recording, removed = cleaned(recording, wanted, os.environ)
    for one in removed[:_MOST_LISTED]:
        say(str(one))
    if len(removed) > _MOST_LISTED:
        say(f"removed {len(removed) - _MOST_LISTED} more")
    if not removed:
        say("found no key or other secret to remove")
    for preset in (one for one in known if one not in presets):
        if left := cleaned(recording, RedactSettings(presets=(preset,), keys=False), {})[1]:
            say(f"left {left[0].what} ({left[0].hint}) in it, {len(left)} in all; --redact {preset} removes those")
    return marked(recording, Cleaned(presets, len(patterns)))


def _add(suite: "Suite", recording: "Recording", tape: Path, command: list[str]) -> None:
    from playhead.replay.recordings import ended_run
    from playhead.schemas.config import Config

    run = ended_run(recording, Config())
    if suite.has(tape):
        say(f"{suite.path} has a case with this tape already")
        return
    suite.add(run, tape, command or run.command or [], is_given=bool(command))
    say(f"added it to {suite.path}")
    if not (command or run.command or suite.has_a_command):
        say('The suite needs your agent at its top, as in: command = ["python", "agent.py", "{input}"]')
    if run.cause:
        path, agent = shlex.quote(str(tape)), shlex.join(command or run.command or ["CMD"])
        say(
            "This run failed, and a test that repeats the failure would pass. Fix the agent, then record the fix:\n"
            f"  playhead replay {path} --live-from miss --save {path} -- {agent}"
        )
