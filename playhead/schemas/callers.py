"""Who is calling a server, and what they may do."""

import enum
from typing import Literal

from msgspec import Struct

from playhead.schemas.projects import DEFAULT_PROJECT

Role = Literal["send", "view", "admin"]


class Permission(enum.Enum):
    """A kind of action. Each value completes the sentence "This key may not …"."""

    SEND = "send calls or report on runs"
    SCORE = "score runs"
    READ = "read runs"
    MANAGE = "replay, stop or delete runs, or manage keys"


PERMISSIONS: dict[Role, frozenset[Permission]] = {
    "send": frozenset({Permission.SEND, Permission.SCORE}),
    "view": frozenset({Permission.READ, Permission.SCORE}),
    "admin": frozenset(Permission),
}


class Caller(Struct, frozen=True):
    """The key or the person behind a request."""

    name: str
    """The key's name, or the identity that single sign-on gave. The audit log records it."""
    role: Role
    """What the caller may do."""
    project: str | None
    """The only project that the caller can reach. Null for a caller who can reach them all."""

    def may(self, permission: Permission) -> bool:
        return permission in PERMISSIONS[self.role]

    def can_reach(self, project: str) -> bool:
        return self.project in (None, project)

    @property
    def sends_to(self) -> str:
        """The project that the caller's own calls are recorded in."""
        return self.project or DEFAULT_PROJECT


OWNER = Caller("owner", "admin", project=None)
"""Whoever has `PLAYHEAD_TOKEN`, or may use a server that has no token."""
