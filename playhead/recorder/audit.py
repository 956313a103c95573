"""Adds entries to the audit log. They go through the journal, so none is lost while the store is down."""

from playhead.config.home import Home
from playhead.journal.entries import EventEntry
from playhead.recorder.interventions import append_to_journal
from playhead.schemas.audit import AuditAction, Audited
from playhead.schemas.callers import Caller
from playhead.schemas.exchange import new_id, now


def record(home: Home, caller: Caller, action: AuditAction, target: str, project: str, detail: str = "") -> None:
    """Log that a caller has changed a run or a key of this project. `detail` must not quote a note or a run."""
    audited = Audited(caller.name, action, target, project, detail)
    append_to_journal(home, EventEntry(audited.as_event(None, now(), new_id())))
