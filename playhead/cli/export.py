"""Turns stored runs into tapes, the cases of a suite or the tasks of an experiment, for `playhead export`."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from playhead.analysis.conversation import read_conversation
from playhead.analysis.formatting import format_count
from playhead.analysis.runs import step_numbers
from playhead.cli.inputs import load_home_and_config, open_store
from playhead.evals.suites.file import SuiteEditor, tape_name
from playhead.evals.suites.needs import find_needs
from playhead.formats.files import atomic_write, check_writable, read_lines
from playhead.formats.recording import Recording
from playhead.formats.tape import check_tape_path, starts_like_a_tape, write_tape
from playhead.operations.transfer import get_exportable
from playhead.render.terminal import print_message, print_warning, progress_bar
from playhead.replay.options import ReplayContext
from playhead.replay.recordings import (
    Cleaned,
    RemovedSecret,
    check_playable,
    mark_as_cleaned,
    read_ended_run,
    remove_secrets,
)
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.patterns import pattern_problem
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config, Preset, RedactSettings
from playhead.store.filters import RunFilter
from playhead.store.read import get_run
from playhead.store.runs import find_finished_runs, resolve_run
from playhead.wire.values import as_dict

_PRESETS: tuple[Preset, ...] = get_args(Preset)
_MAX_ITEMS_LISTED = 20


def export_run(
    name: str, output: Path | None, suite_path: Path | None, command: list[str], redact: list[str]
) -> RunSummary:
    """Write a stored run to a tape, and add a case for it to a suite if one is named."""
    tapes_folder = (suite_path or Path()).parent / "tapes"
    _check_export_paths(output, suite_path, tapes_folder)
    suite = SuiteEditor(suite_path) if suite_path else None
    with open_store() as store:
        run = store.read(get_run, store.read(resolve_run, name, replays=suite is None))
        recording = store.perform(get_exportable, run.id)
    numbers = step_numbers(recording)

    if suite:
        check_playable(recording)
        recording = _redact(recording, [*redact, "keys"])  # a suite's tapes end up in version control
    elif redact:
        recording = _redact(recording, redact)

    tape = output or tapes_folder / f"{tape_name(recording.run)}.jsonl"
    tape.parent.mkdir(exist_ok=True)
    write_tape(recording, numbers, tape)
    print_message(f"Wrote run {run.id} to {tape} ({format_count(run.step_count, 'step')}).")
    if run.status == "running":
        print_message("The run is still running, so the tape may lack its last steps.")
    if suite:
        _add_case(suite, recording, tape, command)
    return run.summary()


def _check_export_paths(output: Path | None, suite_path: Path | None, tapes_folder: Path) -> None:
    if suite_path:
        check_writable(suite_path)
    if output is None:
        return
    # A suite's folder of tapes is created when it is first needed, even if -o names a file in it.
    is_in_new_folder = output.parent.resolve() == tapes_folder.resolve() and not tapes_folder.exists()
    if not (suite_path and is_in_new_folder):
        check_tape_path(output)
    if suite_path and output.resolve() == suite_path.resolve():
        raise PlayheadError("-o names the suite itself. Name another file for the tape, or leave -o out.")


def _redaction_settings(requested: list[str]) -> RedactSettings:
    """Combine the presets and patterns of --redact with those of the settings."""
    configured = ReplayContext(os.environ).config().redact
    patterns = _requested_patterns(requested)
    for pattern in patterns:
        if problem := pattern_problem(pattern or ".*"):  # an empty pattern is refused, as ".*" is
            raise PlayheadError(f"--redact '{pattern}' {problem}. Correct the pattern.")
    enabled = {*requested, *configured.active_presets}
    presets = tuple(preset for preset in _PRESETS if preset in enabled)
    return RedactSettings((*configured.patterns, *patterns), presets, keys=False)


def _requested_patterns(requested: list[str]) -> list[str]:
    return [item for item in requested if item not in _PRESETS]


def _redact(recording: Recording, requested: list[str]) -> Recording:
    """Remove the requested presets and patterns along with those of the settings, and report what was removed."""
    settings = _redaction_settings(requested)
    recording, removed = remove_secrets(recording, settings, os.environ)
    _report_removed(removed)
    for preset in _PRESETS:
        if preset not in settings.presets:
            _report_remaining(recording, preset)
    return mark_as_cleaned(recording, Cleaned(settings.presets, len(_requested_patterns(requested))))


def _report_removed(removed: list[RemovedSecret]) -> None:
    if not removed:
        print_message("Found no key or other secret to remove.")
    for item in removed[:_MAX_ITEMS_LISTED]:
        print_message(str(item))
    if len(removed) > _MAX_ITEMS_LISTED:
        print_message(f"and {len(removed) - _MAX_ITEMS_LISTED} more")


def _report_remaining(recording: Recording, preset: Preset) -> None:
    """Tell the user about anything that a preset which is not in use would have removed."""
    _, matches = remove_secrets(recording, RedactSettings(presets=(preset,), keys=False), {})
    if matches:
        first = matches[0]
        print_message(
            f"The tape still contains {first.what} ({first.hint}), {len(matches)} in all. "
            f"Add --redact {preset} to remove them."
        )


def _add_case(suite: SuiteEditor, recording: Recording, tape: Path, given_command: list[str]) -> None:
    run = read_ended_run(recording, Config())
    if suite.uses_tape(tape):
        print_message(f"{suite.path} already has a case with this tape.")
        return

    command = given_command or run.command or []
    suite.add_case(run, tape, command, is_explicit=bool(given_command))
    suite.save()
    print_message(f"Added a case for it to {suite.path}.")
    _, config = load_home_and_config()
    for need in find_needs(recording, config, bool(command) or suite.has_command, suite.allowed_tools).describe():
        print_message(need)
    if run.cause:
        path = shlex.quote(str(tape))
        print_message(
            "This run failed, so the test would pass as long as the agent fails in the same way. "
            "Fix the agent, then record the fix:\n"
            f"  playhead replay {path} --live-from miss --save {path} -- {shlex.join(command or ['CMD'])}"
        )


def export_suite(wanted: RunFilter, limit: int | None, suite_path: Path, command: list[str], redact: list[str]) -> int:
    """Add a case to a suite for each matching run that it lacks, and return how many were added."""
    check_writable(suite_path)
    suite = SuiteEditor(suite_path)
    tapes_folder = suite_path.parent / "tapes"
    added: list[RunSummary] = []
    needs: list[str] = []
    _, config = load_home_and_config()
    for recording, numbers in _read_for_sharing(wanted, limit, redact):
        tape = tapes_folder / f"{tape_name(recording.run)}.jsonl"
        if suite.uses_tape(tape):  # The user may have recorded a fix on that tape since.
            continue
        try:
            check_playable(recording)
        except PlayheadError as error:
            print_warning(f"run {recording.run} is left out: {error}")
            continue
        tapes_folder.mkdir(exist_ok=True)
        write_tape(recording, numbers, tape)
        run = read_ended_run(recording, Config())
        suite.add_case(run, tape, command or run.command or [], is_explicit=bool(command))
        added.append(run.summary())
        has_command = bool(command or run.command) or suite.has_command
        needs += find_needs(recording, config, has_command, suite.allowed_tools).describe()

    if not added:
        print_message(f"{suite_path} is unchanged: none of the matching runs is new and can be replayed.")
        return 0
    suite.save()
    print_message(f"Added {format_count(len(added), 'case')} to {suite_path}, with tapes in {tapes_folder}.")
    for need in dict.fromkeys(needs):
        print_message(need)
    failed = [run for run in added if run.cause]
    if failed:
        print_message(
            f"{format_count(len(failed), 'run')} had failed, such as {failed[0].id}. Such a test passes as long as the "
            "agent fails in the same way. Fix the agent, and then run `playhead test --update`."
        )
    return len(added)


def export_tasks(wanted: RunFilter, limit: int | None, path: Path, redact: list[str]) -> int:
    """Add a task to a JSON Lines file for each matching run that it lacks, and return how many were added."""
    check_writable(path)
    lines = _read_task_lines(path)
    known_ids = [as_dict(jsontext.loads_or_none(line)).get("id") for line in lines]
    known_runs = {task_id for task_id in known_ids if isinstance(task_id, str)}

    new_lines = []
    for recording, _ in _read_for_sharing(wanted, limit, redact):
        if recording.run in known_runs:
            continue
        turns = read_conversation(read_ended_run(recording, Config()), recording).user_turns
        if not turns:
            print_warning(f"run {recording.run} is left out: it has no message from a user.")
            continue
        new_lines.append(jsontext.dumps({"id": recording.run, "input": turns[0], "turns": turns}).decode())

    if not new_lines:
        print_message(f"{path} is unchanged: none of the matching runs gives a new task.")
        return 0
    with atomic_write(path) as file:
        file.write("".join(f"{line}\n" for line in (*lines, *new_lines)).encode())
    print_message(f"Added {format_count(len(new_lines), 'task')} to {path}. Each has `id`, `input` and `turns`.")
    return len(new_lines)


def _read_task_lines(path: Path) -> list[str]:
    """Return the lines of an existing tasks file. Raises `PlayheadError` if the path is not for such a file."""
    if path.suffix.lower() != ".jsonl":
        raise PlayheadError("--tasks writes JSON Lines. Name a file such as tasks.jsonl.")
    if not path.exists():
        return []
    if starts_like_a_tape(path):
        raise PlayheadError(f"{path} is a tape. Name another file for the tasks.")
    return [line.removesuffix("\n") for line in read_lines(path)]


def _read_for_sharing(
    wanted: RunFilter, limit: int | None, redact: list[str]
) -> Iterator[tuple[Recording, dict[str, int]]]:
    """Yield each matching run that has ended, oldest first, with its steps' numbers.

    Keys are removed from it, since suites and tasks end up in version control.
    """
    settings = _redaction_settings([*redact, "keys"])
    mark = Cleaned(settings.presets, len(_requested_patterns(redact)))
    removed_count = 0
    with open_store() as store:
        run_ids = store.read(find_finished_runs, wanted, limit)
        if not run_ids:
            raise PlayheadError("no finished run matches, so nothing was written. Try the filters on `playhead runs`.")
        with progress_bar("runs", len(run_ids)) as advance:
            for run_id in reversed(run_ids):
                recording = store.perform(get_exportable, run_id)
                cleaned, removed = remove_secrets(recording, settings, os.environ)
                removed_count += len(removed)
                yield mark_as_cleaned(cleaned, mark), step_numbers(recording)
                advance()
    if removed_count:
        print_message(f"Removed {format_count(removed_count, 'secret')} from the runs.")
