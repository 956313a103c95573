"""`playhead reindex`.

`playhead import`.

`playhead export`.

`playhead delete`.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from playhead.cli.options import RUN, AsJsonOption, CommandArgument, ConfigFileOption, Many, TagsOption
from playhead.render.terminal import out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.store.database import Database

_MOST_SHOWN, _SHORTEST_PREFIX = 10, 4


def delete(
    names: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Ids, or `last`.")] = None,
    tag: TagsOption = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only runs that had ended by then, such as 30d or 2026-12-24.")
    ] = None,
    replays: Annotated[bool, typer.Option("--replays", help="Their replays too, which hold copies.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJsonOption = False,
) -> None:
    """Remove runs from the store and from its disk, for good."""
    from playhead.analysis.formatting import counted
    from playhead.cli.stored import home_and_config, open_store
    from playhead.journal.redaction import Redactor
    from playhead.journal.scrub import Scrubber
    from playhead.recorder.on_demand import visit
    from playhead.store.runs import replays_of, runs_like

    # An unset variable in a script must not widen what is deleted.
    if older_than == "" or not all(one.partition("=")[0].strip() for one in tag or ()):
        raise PlayheadError(
            "--tag or --older-than is empty. Give it a value, such as --tag user=42 or --older-than 30d."
        )
    if bool(names) == bool(tag or older_than):
        raise PlayheadError("name the runs to delete, or else choose them with --tag, --older-than or both.")
    home, config = home_and_config()
    scrubber = Scrubber(redactor=Redactor.of(config.redact))
    if any(scrubber.text(one) != one for one in tag or ()):
        raise PlayheadError(
            "[redact] removes such a tag before it is stored, so no run can be found by it. "
            "Name the runs, and tag later ones with an id that it leaves alone."
        )
    with open_store() as database:  # closed again before the question, which may be left unanswered
        named = [_meant(database, scrubber.run_id(name)) for name in names or ()]
        runs = list(dict.fromkeys(named)) or runs_like(database, tag or (), older_than or "")
        copies = replays_of(database, runs)
        runs, copies = (runs + copies, []) if replays else (runs, copies)
        if runs and not yes:
            _show(database, runs)
    if not runs:
        say("No run matches, so nothing was deleted.")
    else:
        if copies:
            staying = f"{counted(len(copies), 'replay')} with copies of the prompts will stay, such as {copies[0]}"
            say(f"{staying}. --replays takes those too.")
        if not yes:
            _confirm(counted(len(runs), "run"))
        with visit(home, config) as store:
            is_off_the_disk = store.delete(runs)
        later = "" if is_off_the_disk else ". The files that held them go within minutes."
        say(f"deleted {f'run {runs[0]}' if len(runs) == 1 else counted(len(runs), 'run')}{later}")
    if as_json:
        out_json({"deleted": runs, "replays_kept": copies})


def _meant(database: "Database", name: str) -> str:
    """A prefix stands only for an id that Playhead made: once job-1 is gone, it must not name job-12."""
    from playhead.store.runs import resolve_run, summary_of

    run = summary_of(database, resolve_run(database, name))
    is_made = re.fullmatch("[0-9a-f]{16}", run.id) and (run.command is not None or not run.labelled)
    if name not in (run.id, "last") and not (is_made and len(name) >= _SHORTEST_PREFIX):
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole id.")
    return run.id


def _show(database: "Database", runs: list[str]) -> None:
    from playhead.render.terminal import local_time, table
    from playhead.store.runs import summary_of

    shown = (summary_of(database, run) for run in runs[:_MOST_SHOWN])
    say(table([(run.id, local_time(run.started_at), run.status, run.title) for run in shown]))
    if len(runs) > _MOST_SHOWN:
        say(f"and {len(runs) - _MOST_SHOWN:,} more")


def _confirm(what: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise PlayheadError(f"this would delete {what} for good. Add --yes to do it.")
    if not typer.confirm(f"Delete {what} for good?", err=True):
        raise PlayheadError("nothing was deleted.")


if TYPE_CHECKING:
    from playhead.evals.suites.file import Suite
    from playhead.formats.recording import Recording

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
    from playhead.analysis.formatting import counted
    from playhead.analysis.runs import numbers_of
    from playhead.cli.stored import home_and_config, open_store
    from playhead.evals.suites.file import Suite, tape_name
    from playhead.formats.files import check_writable
    from playhead.formats.tape import check_tape_path, write_tape
    from playhead.replay.recordings import as_recorded_now, check_playable
    from playhead.store.read import get_run
    from playhead.store.runs import resolve_run
    from playhead.store.versions import get_playable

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
    from playhead.replay.options import ReplayContext
    from playhead.replay.recordings import Cleaned, cleaned, marked
    from playhead.schemas.settings import Preset, RedactSettings, pattern_problem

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
    from playhead.schemas.settings import Config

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


if TYPE_CHECKING:
    from playhead.formats.pieces import SplitBody
    from playhead.schemas.exchange import Exchange


def import_(
    tape: Annotated[Path, typer.Argument(metavar="FILE", help="A tape, or what `export --all` wrote.")],
    as_json: AsJsonOption = False,
) -> None:
    """Add the runs of a tape or a backup to the store. Their ids and bytes are kept."""
    from playhead.analysis.formatting import counted
    from playhead.cli.backup import import_all, is_too_old
    from playhead.cli.stored import home_and_config, open_store
    from playhead.formats.backup import is_a_backup
    from playhead.formats.tape import read_tape
    from playhead.recorder.on_demand import import_recordings
    from playhead.replay.recordings import as_recorded_now
    from playhead.store.read import get_recording, get_run

    if is_a_backup(tape):
        runs = import_all(tape)
        if as_json:
            out_json({"runs": runs})
        return
    home, config = home_and_config()
    recording = as_recorded_now(read_tape(tape), config.redact)
    import_recordings(home, [recording])
    with open_store() as database:
        run = get_run(database, recording.run)
        stored = {call.id: _bodies(call, body) for call, body in get_recording(database, run.id, verify=False).calls()}
    say(f"run {run.id} is in the store: {counted(run.step_count, 'step')}")
    if is_too_old(recording, config):
        say("playhead: warning: it is older than keep_days, and is about to expire")
    if edited := sum(stored.get(call.id) != _bodies(call, body) for call, body in recording.calls() if call.response):
        say(f"playhead: warning: the tape differs in {counted(edited, 'step')} from what is stored, which was kept")
    if as_json:
        out_json(run.summary())


def _bodies(exchange: "Exchange", request: "SplitBody") -> object:
    return request.gaps, request.hashes, exchange.response and exchange.response.body


def reindex(
    names: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="All runs if none is named.")] = None,
    config_file: ConfigFileOption = None,
) -> None:
    """Judge stored runs again, with today's settings."""
    from playhead.analysis.formatting import counted
    from playhead.config.home import Home
    from playhead.config.load import load_config
    from playhead.journal.entries import ReindexEntry
    from playhead.recorder.on_demand import hand_over, visit
    from playhead.recorder.reindex import in_portions, verdicts
    from playhead.render.terminal import progress_bar
    from playhead.store.runs import resolve_run

    home = Home.find(os.environ)
    config = load_config(home, os.environ, config_file)
    with visit(home, config) as store:
        database = store.database
        portions = list(in_portions(database, {resolve_run(database, name) for name in names} if names else None))
        before, set_aside = verdicts(database), store.folder.set_aside()
        with progress_bar("runs", total := sum(map(len, portions))) as advance:
            for portion in portions:
                hand_over(home, ReindexEntry(portion, config.prices, config.rules))
                store.catch_up(patient=True)
                for _ in portion:
                    advance()
        changed = sum(before.get(id, verdict) != verdict for id, verdict in verdicts(database).items())
    if store.folder.set_aside() > set_aside:
        raise PlayheadError("some runs met a fault of Playhead's, and are as they were. Name runs to find which.")
    say(f"read {counted(total, 'run')} again; the status or cause changed in {changed:,}")
