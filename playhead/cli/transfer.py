"""Copies runs between the store and files, for `playhead export` and `playhead import`."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple, get_args

from playhead.analysis.formatting import format_count
from playhead.analysis.runs import step_numbers
from playhead.cli.inputs import load_home_and_config, open_store
from playhead.config.home import Home
from playhead.evals.suites.file import SuiteEditor, tape_name
from playhead.formats.backup import BackupReader, count_replaced_runs, write_backup
from playhead.formats.files import check_writable
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.formats.tape import check_tape_path, read_tape, write_tape
from playhead.journal.entries import EventEntry
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.recorder.deletion import get_retention_start
from playhead.recorder.interventions import append_to_journal, import_recordings
from playhead.recorder.on_demand import JournalSync, open_synced_store
from playhead.recorder.reindex import iter_run_groups
from playhead.render.terminal import print_message, print_warning, progress_bar
from playhead.replay.options import ReplayContext
from playhead.replay.recordings import (
    Cleaned,
    RemovedSecret,
    apply_redaction,
    check_playable,
    mark_as_cleaned,
    read_ended_run,
    remove_secrets,
)
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config, Preset, RedactSettings, pattern_problem
from playhead.store.database import Database
from playhead.store.read import DamagedError, get_events_without_run, get_recording, get_recordings, get_run
from playhead.store.runs import resolve_run
from playhead.store.versions import get_playable

_PRESETS: tuple[Preset, ...] = get_args(Preset)
_MAX_ITEMS_LISTED = 20

# A backup is imported in batches, because the journal holds whole requests, which are far larger than a tape.
_MAX_BATCH_BYTES = 64 * 2**20
_MAX_BATCH_RUNS = 200


def export_run(
    name: str, output: Path | None, suite_path: Path | None, command: list[str], redact: list[str]
) -> RunSummary:
    """Write a stored run to a tape, and add a case for it to a suite if one is named."""
    tapes_folder = (suite_path or Path()).parent / "tapes"
    _check_export_paths(output, suite_path, tapes_folder)
    suite = SuiteEditor(suite_path) if suite_path else None
    with open_store() as database:
        run = get_run(database, resolve_run(database, name, replays=suite is None))
        recording = get_playable(database, run.id)
    numbers = step_numbers(recording)

    if suite:
        check_playable(recording)
        recording = _redact(recording, [*redact, "keys"])  # a suite's tapes end up in version control
    elif redact:
        recording = _redact(recording, redact)
    else:
        _, config = load_home_and_config()
        recording = apply_redaction(recording, config.redact)  # it may have been stored under other settings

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


def _redact(recording: Recording, requested: list[str]) -> Recording:
    """Remove the requested presets and patterns along with those of the settings, and report what was removed."""
    configured = ReplayContext(os.environ).config().redact
    patterns = [item for item in requested if item not in _PRESETS]
    for pattern in patterns:
        if problem := pattern_problem(pattern or ".*"):  # an empty pattern is refused, as ".*" is
            raise PlayheadError(f"--redact '{pattern}' {problem}. Correct the pattern.")
    enabled = {*requested, *configured.active_presets}
    presets = tuple(preset for preset in _PRESETS if preset in enabled)

    settings = RedactSettings((*configured.patterns, *patterns), presets, keys=False)
    recording, removed = remove_secrets(recording, settings, os.environ)
    _report_removed(removed)
    for preset in _PRESETS:
        if preset not in presets:
            _report_remaining(recording, preset)
    return mark_as_cleaned(recording, Cleaned(presets, len(patterns)))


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
    print_message(f"Added a case for it to {suite.path}.")
    if not (command or suite.has_command):
        print_message('Put your agent\'s command at the top of the suite: command = ["python", "agent.py", "{input}"]')
    if run.cause:
        path = shlex.quote(str(tape))
        print_message(
            "This run failed, so the test would pass as long as the agent fails in the same way. "
            "Fix the agent, then record the fix:\n"
            f"  playhead replay {path} --live-from miss --save {path} -- {shlex.join(command or ['CMD'])}"
        )


def import_tape(tape: Path) -> RunSummary:
    """Add a tape's run to the store, and warn if the store already had other versions of its steps."""
    home, config = load_home_and_config()
    recording = apply_redaction(read_tape(tape), config.redact)
    import_recordings(home, [recording])
    with open_store() as database:
        run = get_run(database, recording.run)
        stored = get_recording(database, run.id, verify=False)

    print_message(f"Imported run {run.id} ({format_count(run.step_count, 'step')}).")
    if _is_expiring(recording, config):
        print_warning("this run is older than keep_days, so it will expire soon.")
    if differing := _count_differing_calls(recording, stored):
        print_warning(
            f"the tape differs in {format_count(differing, 'step')} from the stored run. Playhead kept what was stored."
        )
    return run.summary()


def _count_differing_calls(imported: Recording, stored: Recording) -> int:
    stored_bodies = {call.id: _comparable_bodies(call, request) for call, request in stored.calls()}
    count = 0
    for call, request in imported.calls():
        if call.response and stored_bodies.get(call.id) != _comparable_bodies(call, request):
            count += 1
    return count


def _comparable_bodies(call: Exchange, request: SplitBody) -> object:
    """Return a value that is equal for two calls if their request and response bodies are."""
    response_body = call.response.body if call.response else None
    return request.gaps, request.hashes, response_body


def _is_expiring(recording: Recording, config: Config) -> bool:
    """Return whether any part of a recording is older than the store keeps."""
    if not config.store.keep_days:
        return False
    cutoff = get_retention_start(config.store.keep_days)
    times = [call.started_at for call, _ in recording.calls()] + [event.time for event in recording.events]
    return any(time < cutoff for time in times)


def export_backup(path: Path) -> int:
    """Write the whole store to a backup, and return the number of runs.

    Damaged runs are left out. They cause an error only after the backup of the others has been written.
    """
    runs_in_old_backup = count_replaced_runs(path)
    damaged: list[str] = []
    with open_store() as database, write_backup(path) as backup:
        batches = list(iter_run_groups(database, None))
        if runs_in_old_backup and not batches:
            raise PlayheadError(
                f"the store has no runs, so Playhead kept {path}, which has {runs_in_old_backup:,}. "
                "Check PLAYHEAD_HOME and PLAYHEAD_STORE_URL, or name another file."
            )
        with progress_bar("runs", sum(map(len, batches))) as advance:
            for batch in reversed(batches):
                for recording in _read_intact_runs(database, batch[::-1], damaged):
                    backup.add_run(recording, step_numbers(recording))
                    advance()
        backup.finish(get_events_without_run(database))

    print_message(f"Wrote {format_count(backup.run_count, 'run')} to {path}.")
    if damaged:
        raise PlayheadError(
            f"the backup lacks {format_count(len(damaged), 'damaged run')}. Import them from an earlier backup."
        )
    return backup.run_count


def _read_intact_runs(database: Database, run_ids: list[str], damaged: list[str]) -> list[Recording]:
    """Read and verify runs. The id of each run that is damaged is added to `damaged`."""
    try:
        recordings = get_recordings(database, run_ids, verify=True).values()
    except DamagedError as error:
        if len(run_ids) == 1:
            print_message(f"playhead: run {run_ids[0]}: {error}")
            damaged.extend(run_ids)
            return []
        intact = []
        for run_id in run_ids:  # one at a time, to find the damaged ones
            intact += _read_intact_runs(database, [run_id], damaged)
        return intact
    # An empty recording is a run that was deleted after the backup began.
    return [recording for recording in recordings if len(recording) or recording.events]


class _ImportedTapes(NamedTuple):
    """The result of importing the tapes of a backup."""

    runs: int
    expiring_runs: int
    problems: list[str]


def import_backup(path: Path) -> int:
    """Add a backup's runs to the store, and return their number.

    Tapes that cannot be read cause an error only after everything else has been imported.
    """
    home, config = load_home_and_config()
    with BackupReader(path) as backup, open_synced_store(home, config) as store:
        damaged_before = store.folder.count_damaged()
        imported = _import_tapes(backup, store, home, config)

        scrubber = Scrubber(redactor=Redactor.from_settings(config.redact))
        append_to_journal(
            home, *(EventEntry(scrubber.scrub_event(event), is_imported=True) for event in backup.read_events())
        )
        store.catch_up(patient=True)
        if store.folder.count_damaged() > damaged_before:
            imported.problems.append(f"some steps could not be stored. Playhead put them in {store.folder.damaged}.")

    print_message(f"Imported {format_count(imported.runs, 'run')} from {path}.")
    if imported.expiring_runs:
        print_warning(f"data older than keep_days will expire soon, in {format_count(imported.expiring_runs, 'run')}.")
    missing_tapes = backup.expected_runs - len(backup.tapes)
    if missing_tapes > 0:
        print_warning(f"the backup has lost {format_count(missing_tapes, 'tape')} since it was written.")
    if imported.problems:
        raise PlayheadError(_format_problems(imported.problems))
    return imported.runs


def _import_tapes(backup: BackupReader, store: JournalSync, home: Home, config: Config) -> _ImportedTapes:
    runs = 0
    expiring_runs = 0
    problems = []
    batch: list[Recording] = []
    batch_bytes = 0
    with progress_bar("runs", len(backup.tapes)) as advance:
        for number, tape in enumerate(backup.tapes, start=1):
            try:
                recording = apply_redaction(backup.read_run(tape), config.redact)
            except PlayheadError as error:
                problems.append(str(error))
            else:
                runs += 1
                batch.append(recording)
                batch_bytes += _request_bytes(recording)
                if _is_expiring(recording, config):
                    expiring_runs += 1

            is_full = batch_bytes > _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_RUNS
            if is_full or number == len(backup.tapes):
                import_recordings(home, batch)
                store.catch_up(patient=True)
                batch = []
                batch_bytes = 0
            advance()
    return _ImportedTapes(runs, expiring_runs, problems)


def _request_bytes(recording: Recording) -> int:
    return sum(sum(map(len, request.pieces)) for _, request in recording.calls())


def _format_problems(problems: list[str]) -> str:
    lines = problems[:_MAX_ITEMS_LISTED]
    if len(problems) > _MAX_ITEMS_LISTED:
        lines.append(f"and {len(problems) - _MAX_ITEMS_LISTED} more")
    return "\n".join(lines)
