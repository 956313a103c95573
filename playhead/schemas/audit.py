"""The entries of the audit log, which says who changed what on a server."""

from datetime import datetime
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import asdict

from playhead.schemas.events import EventData, Resolved, Scored, ScoreRemoved, Stopped, get_author
from playhead.schemas.exchange import Event
from playhead.schemas.projects import project_of

AuditAction = Literal["score", "remove_score", "stop", "resolve", "resume", "delete", "create_key", "revoke_key"]


class Audited(EventData, frozen=True):
    """An entry of the audit log, in the journal or a backup. Its event has no run, so that it outlasts its target."""

    KIND: ClassVar[str] = "audit"

    by: str
    """The name of the key or the person."""
    action: AuditAction
    """What was done."""
    target: str
    """The id of the run, or the name of the key."""
    project: str
    """The project of that run or key."""
    detail: str = ""
    """Facts about the change."""


class AuditEntry(Struct, frozen=True):
    """One change that a person or a key has made."""

    id: str
    """The entry's id."""
    time: datetime
    """When the change was made."""
    by: str
    """The name of the key or the person. It is `owner` for `PLAYHEAD_TOKEN` and the server's own command line."""
    action: AuditAction
    """What was done."""
    target: str
    """The id of the run, or the name of the key."""
    project: str
    """The project of that run or key."""
    detail: str
    """Facts about the change, such as a score's name and verdict. It never holds a note or text from a run."""

    def as_event(self) -> Event:
        """Return the entry as a backup holds it."""
        return Audited(self.by, self.action, self.target, self.project, self.detail).as_event(None, self.time, self.id)


class AuditPage(Struct, frozen=True):
    """One page of the audit log."""

    entries: list[AuditEntry]
    """The entries, newest first."""
    next: str | None
    """The `cursor` of the next page. Null on the last page."""


def read_audit_entry(event: Event) -> AuditEntry | None:
    """Return what an event adds to the audit log, or None if it adds nothing.

    A signed event of a run is its own entry, so a crash cannot keep the change and lose who made it.
    """
    if not event.run:
        if audited := Audited.from_event(event):
            return AuditEntry(event.id, event.time, **asdict(audited))
        return None

    author = get_author(event)
    if author and (change := _describe_change(event)):
        action, detail = change
        return AuditEntry(event.id, event.time, author, action, event.run, project_of(event.run), detail)
    return None


def _describe_change(event: Event) -> tuple[AuditAction, str] | None:
    """Return an event's action and its detail. Notes are left out, since they may quote the run."""
    if score := Scored.from_event(event):
        return "score", _describe_score(score)
    if removal := ScoreRemoved.from_event(event):
        return "remove_score", removal.name
    if resolution := Resolved.from_event(event):
        return ("resume" if resolution.resume else "resolve"), ""
    if event.kind == Stopped.KIND:
        return "stop", ""
    return None


def _describe_score(score: Scored) -> str:
    facts = []
    if score.ok is not None:
        facts.append("passed" if score.ok else "failed")
    if score.value is not None:
        facts.append(f"{score.value:g}")
    return f"{score.name}: {', '.join(facts)}"
