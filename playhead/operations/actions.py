"""What commands do to runs: score, stop, resolve, delete and reindex them.

A server calls these functions with arguments from another machine, so each keeps to the caller's project itself.
"""

import re

from msgspec import Struct

from playhead.journal.entries import ReindexEntry
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.operations.local import LocalStore
from playhead.recorder import interventions
from playhead.schemas.callers import Caller, Permission
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored, ScoreRemoved
from playhead.schemas.exchange import find_run_id_problem
from playhead.schemas.projects import project_of, without_project
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.read import no_such_run
from playhead.store.runs import find_runs_to_delete, get_summary, resolve_run

_GENERATED_RUN_ID = re.compile("[0-9a-f]{16}")
_MIN_PREFIX_LENGTH = 4


class RunsToDelete(Struct, frozen=True, kw_only=True):
    """The runs' names, or else filters that they must all match. An empty value filters nothing."""

    names: list[str]
    tags: list[str]
    user: str
    session: str
    until: str
    older_than: str
    project: str | None


def get_caller(store: LocalStore) -> Caller:
    """Return who the store takes the command's user for."""
    return store.caller


def get_stored_label(store: LocalStore, label: str) -> str:
    """Return the id of a user or a session as it is stored, once the store's [redact] settings have applied."""
    return _build_scrubber(store).scrub_name(label)


def _build_scrubber(store: LocalStore) -> Scrubber:
    return Scrubber(redactor=Redactor.from_settings(store.config.redact))


def score_run(store: LocalStore, run_id: str, score: Scored) -> None:
    """Give a run a person's score."""
    run = get_summary(store.database(), run_id)
    as_person = Scored(score.ok, score.name, score.note, score.value, score.step)
    interventions.record_score(store.home, run.id, as_person, store.config.redact, store.caller)


def remove_score(store: LocalStore, run_id: str, removal: ScoreRemoved) -> None:
    """Remove one of a run's scores. Only an admin may remove that of an evaluator or a check."""
    needed = Permission.SCORE if removal.source == "person" else Permission.MANAGE
    if not store.caller.may(needed):
        raise PlayheadError(f"the role of '{store.caller.name}' may not remove this score. Ask an admin to do it.")
    run = get_summary(store.database(), run_id)
    interventions.remove_score(store.home, run.id, removal, store.config.redact, store.caller)


def stop_run(store: LocalStore, name: str, note: str) -> None:
    """Stop a run, given its whole id or label. This needs no database."""
    interventions.stop_run(store.home, _check_run_id(store, name), note, store.config.redact, store.caller)


def resolve_by_person(store: LocalStore, name: str, note: str, resume: bool) -> None:
    """Mark a run as dealt with, given its whole id or label. This needs no database."""
    interventions.resolve(store.home, _check_run_id(store, name), note, resume, store.config.redact, store.caller)


def _check_run_id(store: LocalStore, name: str) -> str:
    run_id = store.own_run_id(name)
    if find_run_id_problem(run_id):
        raise no_such_run(name[:200])
    return run_id


def select_runs_to_delete(store: LocalStore, selection: RunsToDelete) -> list[str]:
    """Return the ids of the runs that `playhead delete` was given or asked to find."""
    scrubber = _build_scrubber(store)
    # A tag's redacted form would match other people's runs too.
    if any(scrubber.scrub_text(tag) != tag for tag in selection.tags):
        raise PlayheadError(
            "your [redact] settings remove this tag's value before it is stored, so it cannot select runs. "
            "Name the runs instead, and tag future runs with an id that is not redacted."
        )
    database = confine(store.database(), selection.project)
    if selection.names:
        run_ids = [_resolve_strictly(database, scrubber.scrub_run_id(name)) for name in selection.names]
        return list(dict.fromkeys(run_ids))

    filters = (selection.tags, selection.older_than, selection.user, selection.session, selection.until)
    if not any(filters):
        raise PlayheadError("name the runs to delete, or select them with filters such as --user or --tag.")
    return find_runs_to_delete(database, *filters)


def _resolve_strictly(database: Database, name: str) -> str:
    """Return the id of the named run. Only a generated id may be shortened: job-1 must never delete job-12."""
    run = get_summary(database, resolve_run(database, name))
    label = without_project(run.id)
    if name in (run.id, label, "last"):
        return run.id
    named_by_agent = run.labelled and run.command is None
    if named_by_agent or not _GENERATED_RUN_ID.fullmatch(label) or len(without_project(name)) < _MIN_PREFIX_LENGTH:
        raise PlayheadError(f"there is no run '{name}'. If you mean '{run.id}', give its whole id.")
    return run.id


def delete_runs(store: LocalStore, run_ids: list[str]) -> bool:
    """Permanently delete runs. Returns whether they are known to be gone from the disk."""
    _check_access(store, run_ids)
    store.cancel_jobs(run_ids)
    return store.sync.delete(run_ids, store.caller)


def reindex_runs(store: LocalStore, run_ids: list[str]) -> bool:
    """Analyze runs again with the store's settings. Returns whether the recorder could do so."""
    _check_access(store, run_ids)
    damaged_before = store.sync.folder.count_damaged()
    interventions.append_to_journal(store.home, ReindexEntry(run_ids, store.config.prices, store.config.rules))
    store.sync.catch_up(patient=True)
    return store.sync.folder.count_damaged() <= damaged_before


def _check_access(store: LocalStore, run_ids: list[str]) -> None:
    for run_id in run_ids:
        # The empty id stands for what belongs to no run, such as reports.
        if not run_id or not store.caller.can_reach(project_of(run_id)):
            raise no_such_run(run_id[:200])
