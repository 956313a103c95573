"""Imports tapes and backups into the store, and writes backups of it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.formatting import format_count
from playhead.analysis.runs import step_numbers
from playhead.cli.inputs import load_home_and_config, open_store
from playhead.config.home import Home
from playhead.formats.backup import BackupReader, count_replaced_runs, write_backup
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape
from playhead.journal.entries import EventEntry
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.recorder.deletion import get_retention_start
from playhead.recorder.interventions import append_to_journal, import_recordings
from playhead.recorder.on_demand import JournalSync, open_synced_store
from playhead.recorder.reindex import iter_run_groups
from playhead.render.terminal import print_message, print_warning, progress_bar
from playhead.replay.recordings import (
    apply_redaction,
)
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config
from playhead.store.database import Database
from playhead.store.filters import MAX_RUNS, RunFilter
from playhead.store.read import DamagedError, get_events_without_run, get_recording, get_recordings, get_run
from playhead.store.runs import list_runs

_MAX_ITEMS_LISTED = 20

# A backup is imported in batches, because the journal holds whole requests, which are far larger than a tape.
_MAX_BATCH_BYTES = 64 * 2**20
_MAX_BATCH_RUNS = 200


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


def export_backup(path: Path, wanted: RunFilter | None = None) -> int:
    """Write the runs that match a filter, or else the whole store, to a backup. Returns the number of runs.

    Damaged runs are left out. They cause an error only after the backup of the others has been written.
    """
    runs_in_old_backup = count_replaced_runs(path)
    damaged: list[str] = []
    with open_store() as database, write_backup(path) as backup:
        selected = None
        if wanted:
            selected = _find_runs(database, wanted)
            if not selected:
                raise PlayheadError("no run matches, so nothing was written. Try the filters on `playhead runs`.")
        batches = list(iter_run_groups(database, selected))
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
        # Reports of comparisons and experiments belong to no run, and may quote runs that were not selected.
        backup.finish([] if wanted else get_events_without_run(database))

    print_message(f"Wrote {format_count(backup.run_count, 'run')} to {path}.")
    if damaged:
        raise PlayheadError(
            f"the backup lacks {format_count(len(damaged), 'damaged run')}. Import them from an earlier backup."
        )
    return backup.run_count


def _find_runs(database: Database, wanted: RunFilter) -> set[str]:
    run_ids: set[str] = set()
    cursor: str | None = ""
    while cursor is not None:
        page = list_runs(database, dataclasses.replace(wanted, limit=MAX_RUNS, cursor=cursor))
        run_ids.update(run.id for run in page.runs)
        cursor = page.next
    return run_ids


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
