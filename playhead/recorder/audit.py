"""Adds entries to the audit log. They go through the journal, so none is lost while the store is down.

Scores, stops and resolutions need no call here, because the recorder logs every event that has an author.
"""

import logging
from collections.abc import Iterable

from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.journal.folder import DiskReserve
from playhead.recorder.interventions import append_to_journal
from playhead.schemas.audit import AuditAction, Audited
from playhead.schemas.callers import Caller
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id, now
from playhead.schemas.projects import project_of

log = logging.getLogger(__name__)


def record(home: Home, caller: Caller, action: AuditAction, target: str, project: str, detail: str = "") -> None:
    """Log that a caller has changed a run or a key of this project. `detail` must not quote a note or a run."""
    _append(home, [Audited(caller.name, action, target, project, detail)])


def record_deletions(home: Home, caller: Caller, runs: Iterable[str]) -> None:
    """Log that a caller has deleted runs."""
    changes = [Audited(caller.name, "delete", run, project_of(run)) for run in runs]
    _append_even_on_a_full_disk(home, changes, f"a deletion by {caller.name}")


def record_revocation(home: Home, caller: Caller, key_name: str, project: str) -> None:
    """Log that a caller has revoked a key."""
    change = Audited(caller.name, "revoke_key", key_name, project)
    _append_even_on_a_full_disk(home, [change], f"a revocation by {caller.name}")


def _append_even_on_a_full_disk(home: Home, changes: list[Audited], description: str) -> None:
    """Use the disk reserve. The changes have already been made, so a failure is only a warning."""
    try:
        with DiskReserve(home).released():
            _append(home, changes)
    except PlayheadError as error:
        log.warning("the audit log lacks %s: %s", description, error)


def _append(home: Home, changes: Iterable[Audited]) -> None:
    append_to_journal(home, *(EventEntry(change.as_event(None, now(), new_id())) for change in changes))
