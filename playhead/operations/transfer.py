"""Moves whole runs out of a store and into it, for tapes and backups."""

from msgspec import Struct
from msgspec.structs import replace

from playhead.formats.pieces import SplitBody
from playhead.formats.projects import move_to_project
from playhead.formats.recording import Recording
from playhead.formats.tape import check_event
from playhead.journal.entries import EventEntry
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.operations.local import LocalStore
from playhead.recorder.deletion import get_retention_start
from playhead.recorder.interventions import append_to_journal, import_recordings
from playhead.replay.recordings import apply_redaction
from playhead.schemas.budgets import period_start
from playhead.schemas.callers import Permission
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event, Exchange, new_id, now
from playhead.schemas.projects import project_of, without_project
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config
from playhead.store import spending
from playhead.store.audit import iter_audit_log
from playhead.store.database import Database
from playhead.store.read import (
    DamagedError,
    find_steps_outside,
    get_events_without_run,
    get_recording,
    get_recordings,
    get_run,
    get_step_ids,
)
from playhead.store.versions import get_playable

REPORT_KINDS = ("comparison", "experiment")


class IntactRuns(Struct, frozen=True):
    """The result of reading some runs for a backup."""

    recordings: list[Recording]
    damaged: dict[str, str]
    """What is wrong with each run that was left out, by its id."""


class ImportedTape(Struct, frozen=True):
    """The result of importing one tape."""

    run: RunSummary
    is_expiring: bool
    differing_calls: int
    """How many of the tape's calls the store already had in another version."""


class ImportedBatch(Struct, frozen=True):
    """The result of importing a part of a backup."""

    expiring_runs: int
    problem: str | None


def get_exportable(store: LocalStore, run_id: str) -> Recording:
    """Return a run for a tape, redacted with the store's settings. It may have been stored under other settings."""
    return apply_redaction(get_playable(store.database(), run_id), store.config.redact)


def read_intact_runs(database: Database, run_ids: list[str]) -> IntactRuns:
    """Read and verify runs, and leave out those that are damaged."""
    try:
        recordings = get_recordings(database, run_ids, verify=True).values()
    except DamagedError as error:
        if len(run_ids) == 1:
            return IntactRuns([], {run_ids[0]: str(error)})
        result = IntactRuns([], {})
        for run_id in run_ids:  # one at a time, to find the damaged ones
            one = read_intact_runs(database, [run_id])
            result.recordings.extend(one.recordings)
            result.damaged.update(one.damaged)
        return result
    # An empty recording is a run that was deleted after the backup began.
    return IntactRuns([recording for recording in recordings if len(recording) or recording.events], {})


def get_other_events(store: LocalStore) -> list[Event]:
    """Return what a backup holds besides runs: reports, policies and, for an admin, the audit log and spending."""
    events = get_events_without_run(store.database())
    if store.caller.may(Permission.MANAGE):
        events += [entry.as_event() for entry in iter_audit_log(store.database())]
        this_month = spending.list_records(store.database(), period_start("month", now().date()))
        events += [record.as_event(None, now(), new_id()) for record in this_month]
    return events


def import_run(store: LocalStore, recording: Recording) -> ImportedTape:
    """Add a tape's run to the store."""
    recordings, problem = _prepare_runs(store, [recording])
    if problem:
        raise PlayheadError(problem)
    [recording] = recordings
    import_recordings(store.home, recordings)
    store.sync.catch_up()
    run = get_run(store.database(), recording.run)
    stored = get_recording(store.database(), run.id, verify=False)
    return ImportedTape(run.summary(), _is_expiring(recording, store.config), _count_differing_calls(recording, stored))


def import_batch(store: LocalStore, recordings: list[Recording], events: list[Event]) -> ImportedBatch:
    """Add some of a backup's runs to the store, and its events that belong to no run."""
    entries = _prepare_events(store, events)
    recordings, problem = _prepare_runs(store, recordings)
    folder = store.sync.folder
    damaged_before = folder.count_damaged()
    import_recordings(store.home, recordings)
    append_to_journal(store.home, *entries)
    store.sync.catch_up(patient=True)

    if folder.count_damaged() > damaged_before:
        damage = f"some steps could not be stored. Playhead put them in {folder.damaged}."
        problem = "\n".join(filter(None, [problem, damage]))
    return ImportedBatch(sum(_is_expiring(recording, store.config) for recording in recordings), problem)


def _prepare_events(store: LocalStore, events: list[Event]) -> list[EventEntry]:
    """Check and redact the events that belong to no run.

    A project's admin adds only reports, to that project. Everything else belongs to the whole server.
    """
    if store.caller.project is not None:
        reports = [event for event in events if event.kind in REPORT_KINDS]
        events = [replace(report, run=None, id=store.own_run_id(without_project(report.id))) for report in reports]
    try:
        for event in events:
            check_event(replace(event, id=without_project(event.id)))
    except ValueError as error:
        raise PlayheadError(f"an event of the backup is damaged: {error}. Use another backup.") from None
    scrubber = Scrubber(redactor=Redactor.from_settings(store.config.redact))
    return [EventEntry(scrubber.scrub_event(event), is_imported=True) for event in events]


def _prepare_runs(store: LocalStore, recordings: list[Recording]) -> tuple[list[Recording], str | None]:
    """Redact runs, and move them into the caller's project if they have one. Also returns why any are left out.

    Two projects may use one label, and a run that moved onto its namesake could never be parted from it again.
    """
    recordings = [apply_redaction(recording, store.config.redact) for recording in recordings]
    project = store.caller.project
    if project is None:
        return recordings, None

    prepared = {recording.run: recording for recording in _find_own_runs(store, project, recordings)}
    to_move = [recording for recording in recordings if recording.run not in prepared]
    left_out = []
    for recording in to_move:
        moved = move_to_project(recording, project)
        if moved.run in prepared or _has_other_run_with_same_id(store.database(), moved):
            left_out.append(recording.run)
        else:
            prepared[moved.run] = moved

    problem = None
    if left_out:
        problem = (
            f"Playhead left out {', '.join(left_out)}, since the project {project} has a different run with the same "
            "label. Import with PLAYHEAD_TOKEN, which keeps each run in its own project."
        )
    return list(prepared.values()), problem


def _find_own_runs(store: LocalStore, project: str, recordings: list[Recording]) -> list[Recording]:
    """Return the recordings that can keep their ids.

    A tape whose run was renamed by hand still has another project's step ids, and would divert that project's scores.
    """
    named_as_own = [recording for recording in recordings if project_of(recording.run) == project]
    step_ids = [call.id for recording in named_as_own for call, _ in recording.calls()]
    taken = find_steps_outside(store.sync.database, project, step_ids)
    return [recording for recording in named_as_own if not any(step in recording for step in taken)]


def _has_other_run_with_same_id(database: Database, recording: Recording) -> bool:
    """Return whether the store has a run with this recording's id, but with none of its steps."""
    stored_steps = get_step_ids(database, [recording.run])
    if not stored_steps or not len(recording):
        return False
    return not any(step in recording for step in stored_steps)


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
