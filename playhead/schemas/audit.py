"""The entries of the audit log, which says who changed what on a server."""

from datetime import datetime
from typing import ClassVar, Literal

from msgspec import Struct

from playhead.schemas.events import EventData

AuditAction = Literal["score", "remove_score", "stop", "resolve", "resume", "delete", "create_key", "revoke_key"]


class Audited(EventData, frozen=True):
    """An entry on its way through the journal. Its event has no run, so that it outlasts the run that it names."""

    KIND: ClassVar[str] = "audit"

    by: str
    action: AuditAction
    target: str
    project: str
    detail: str = ""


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
