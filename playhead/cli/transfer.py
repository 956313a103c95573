"""Imports tapes and backups into the store, and writes backups of it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from playhead.analysis.formatting import format_count
from playhead.analysis.runs import step_numbers
from playhead.cli.inputs import open_store
from playhead.formats.backup import BackupReader, count_replaced_runs, write_backup
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape
from playhead.operations.keys import get_keys_for_backup, restore_keys
from playhead.operations.store import Store
from playhead.operations.transfer import get_other_events, import_batch, import_run, read_intact_runs
from playhead.recorder.reindex import iter_run_groups
from playhead.render.terminal import print_message, print_warning, progress_bar
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import RunSummary
from playhead.store.filters import MAX_RUNS, RunFilter
from playhead.store.runs import list_runs

_MAX_ITEMS_LISTED = 20

# A backup is imported in batches, because the journal holds whole requests, which are far larger than a tape.
_MAX_BATCH_BYTES = 64 * 2**20
_MAX_BATCH_RUNS = 200


def import_tape(tape: Path) -> RunSummary:
    """Add a tape's run to the store, and warn if the store already had other versions of its steps."""
    recording = read_tape(tape)
    with open_store() as store:
        imported = store.perform(import_run, recording)

    run = imported.run
    print_message(f"Imported run {run.id} ({format_count(run.step_count, 'step')}).")
    if imported.is_expiring:
        print_warning("this run is older than keep_days, so it will expire soon.")
    if imported.differing_calls:
        steps = format_count(imported.differing_calls, "step")
        print_warning(f"the tape differs in {steps} from the stored run. Playhead kept what was stored.")
    return run


def export_backup(path: Path, wanted: RunFilter | None = None) -> int:
    """Write the runs that match a filter, or else the whole store, to a backup. Returns the number of runs.

    Damaged runs are left out. They cause an error only after the backup of the others has been written.
    """
    runs_in_old_backup = count_replaced_runs(path)
    damaged: list[str] = []
    with open_store() as store, write_backup(path) as backup:
        keys = [] if wanted else store.perform(get_keys_for_backup)
        selected = None
        if wanted:
            selected = _find_runs(store, wanted)
            if not selected:
                raise PlayheadError("no run matches, so nothing was written. Try the filters on `playhead runs`.")
        batches = list(store.read(iter_run_groups, selected))
        if runs_in_old_backup and not batches:
            raise PlayheadError(
                f"the store has no runs, so Playhead kept {path}, which has {runs_in_old_backup:,}. "
                "Check PLAYHEAD_SERVER, PLAYHEAD_HOME and PLAYHEAD_STORE_URL, or name another file."
            )
        with progress_bar("runs", sum(map(len, batches))) as advance:
            for batch in reversed(batches):
                for recording in _read_intact_runs(store, batch[::-1], damaged):
                    backup.add_run(recording, step_numbers(recording))
                    advance()
        backup.add_keys(keys)
        # Reports of comparisons and experiments belong to no run, and may quote runs that were not selected.
        backup.finish([] if wanted else store.perform(get_other_events))

    print_message(f"Wrote {format_count(backup.run_count, 'run')} to {path}.")
    if damaged:
        raise PlayheadError(
            f"the backup lacks {format_count(len(damaged), 'damaged run')}. Import them from an earlier backup."
        )
    return backup.run_count


def _find_runs(store: Store, wanted: RunFilter) -> set[str]:
    run_ids: set[str] = set()
    cursor: str | None = ""
    while cursor is not None:
        page = store.read(list_runs, dataclasses.replace(wanted, limit=MAX_RUNS, cursor=cursor))
        run_ids.update(run.id for run in page.runs)
        cursor = page.next
    return run_ids


def _read_intact_runs(store: Store, run_ids: list[str], damaged: list[str]) -> list[Recording]:
    """Read and verify runs. The id of each run that is damaged is added to `damaged`."""
    intact = store.read(read_intact_runs, run_ids)
    for run_id, problem in intact.damaged.items():
        print_message(f"playhead: run {run_id}: {problem}")
        damaged.append(run_id)
    return intact.recordings


class _ImportedTapes(NamedTuple):
    """The result of importing the tapes of a backup."""

    runs: int
    expiring_runs: int
    problems: list[str]


def import_backup(path: Path) -> int:
    """Add a backup's runs to the store, and return their number.

    Tapes that cannot be read cause an error only after everything else has been imported.
    """
    with BackupReader(path) as backup, open_store() as store:
        _restore_keys(backup, store)
        imported = _import_tapes(backup, store)
        if problem := store.perform(import_batch, [], list(backup.read_events())).problem:
            imported.problems.append(problem)

    print_message(f"Imported {format_count(imported.runs, 'run')} from {path}.")
    if imported.expiring_runs:
        print_warning(f"data older than keep_days will expire soon, in {format_count(imported.expiring_runs, 'run')}.")
    missing_tapes = backup.expected_runs - len(backup.tapes)
    if missing_tapes > 0:
        print_warning(f"the backup has lost {format_count(missing_tapes, 'tape')} since it was written.")
    if imported.problems:
        raise PlayheadError(_format_problems(imported.problems))
    return imported.runs


def _restore_keys(backup: BackupReader, store: Store) -> None:
    added = store.perform(restore_keys, backup.read_keys())
    if added is None:
        print_warning("the backup's keys are left out, since only an admin of all projects can restore them.")
    elif added:
        print_warning(
            f"the backup has added {format_count(len(added), 'working key')}: {', '.join(key.name for key in added)}. "
            "Revoke any that you do not trust, or that were revoked after it was made."
        )


def _import_tapes(backup: BackupReader, store: Store) -> _ImportedTapes:
    runs = 0
    expiring_runs = 0
    problems = []
    batch: list[Recording] = []
    batch_bytes = 0
    with progress_bar("runs", len(backup.tapes)) as advance:
        for number, tape in enumerate(backup.tapes, start=1):
            try:
                recording = backup.read_run(tape)
            except PlayheadError as error:
                problems.append(str(error))
            else:
                runs += 1
                batch.append(recording)
                batch_bytes += _request_bytes(recording)

            is_full = batch_bytes > _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_RUNS
            if is_full or number == len(backup.tapes):
                result = store.perform(import_batch, batch, [])
                expiring_runs += result.expiring_runs
                if result.problem and result.problem not in problems:
                    problems.append(result.problem)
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
