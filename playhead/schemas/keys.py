"""Keys, which give a service or a person a role in one project of a shared server.

A key's secret is shown once, and only its hash is kept. The only change that a key can undergo is to be revoked. So any
two lists of keys can be merged, in any order, and an old list can never bring a revoked key back.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct, convert

from playhead.schemas.callers import Caller, Role
from playhead.schemas.exchange import AwareDatetime
from playhead.schemas.projects import NAME_PATTERN

KEY_PREFIX = "phk_"
"""How every secret starts. It tells a Playhead key from a provider's, and lets redaction find it."""

KEY_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

_RANDOM_BYTES = 24

SECRET_PATTERN = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{{2 * _RANDOM_BYTES}}}")


class Key(Struct, frozen=True):
    """A key as it is stored."""

    id: str
    """Tells the key from an earlier one of the same name. It is no secret."""
    name: Annotated[str, Meta(pattern=rf"\A{KEY_NAME_PATTERN}\Z")]
    """No other active key of the project has this name."""
    role: Role
    project: Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
    digest: str
    """The SHA-256 of the secret."""
    created_at: AwareDatetime
    created_by: str
    day_budget_usd: float | None = None
    month_budget_usd: float | None = None
    revoked_at: AwareDatetime | None = None

    @property
    def caller(self) -> Caller:
        return Caller(self.name, self.role, self.project)

    @property
    def is_active(self) -> bool:
        return self.revoked_at is None


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_hex(_RANDOM_BYTES)


def hash_secret(secret: str) -> str:
    """Return the digest under which a key is stored. A secret is too long to guess, so a fast hash is safe."""
    return hashlib.sha256(secret.encode("utf-8", "replace")).hexdigest()


def merge_keys(*lists: Iterable[Key]) -> list[Key]:
    """Return every key once, the oldest first. A key that any list has revoked is revoked."""
    merged: dict[str, Key] = {}
    for keys in lists:
        for key in keys:
            known = merged.get(key.digest)
            if known is None or (known.is_active and not key.is_active):
                merged[key.digest] = key
    return sorted(merged.values(), key=lambda key: (key.created_at, key.id))


class NewKey(Struct, frozen=True):
    """A key to create."""

    KIND: ClassVar[str] = "key"

    name: str
    """A name that no active key of the project has: up to 64 letters, digits, `.`, `-` and `_`."""
    role: Role = "send"
    """What the key may do."""
    project: str | None = None
    """The only project that the key can reach. By default it is the caller's own, or else `default`."""
    day_budget_usd: float | None = None
    """The most that the key's calls may cost in a day, in US dollars."""
    month_budget_usd: float | None = None
    """The most that the key's calls may cost in a month, in US dollars."""


class KeySummary(Struct, frozen=True):
    """A key as admins see it, with neither its secret nor its hash."""

    name: str
    """The key's name."""
    role: Role
    """What the key may do."""
    project: str
    """The only project that the key can reach."""
    day_budget_usd: float | None
    """The most that its calls may cost in a day. Null for no limit."""
    month_budget_usd: float | None
    """The most that its calls may cost in a month. Null for no limit."""
    created_at: datetime
    """When it was created."""
    created_by: str
    """The key or the person who created it."""
    revoked_at: datetime | None
    """When it was revoked. Null while it is active."""

    @classmethod
    def of(cls, key: Key) -> Self:
        return convert(key, cls, from_attributes=True)

    def describe_budgets(self) -> str:
        """Return the budgets in words, such as "$2.50 a day"."""
        budgets = {"day": self.day_budget_usd, "month": self.month_budget_usd}
        parts = [f"{_format_budget(usd)} a {period}" for period, usd in budgets.items() if usd is not None]
        return ", ".join(parts) or "none"


def _format_budget(usd: float) -> str:
    if round(usd, 2) == usd:
        return f"${usd:,.2f}"
    return f"${usd:g}"


class KeyList(Struct, frozen=True):
    """The keys that an admin can manage."""

    keys: list[KeySummary]
    """The keys, active and revoked, oldest first."""
    warning: str | None = None
    """Why the list may lack changes that other instances have made. Null if it is complete."""


class ChangedKey(KeySummary, frozen=True):
    """A key that has just been created or revoked."""

    warning: str | None = None
    """What an admin should know: that other instances lack the change, or that a new project already has runs."""


class CreatedKey(ChangedKey, frozen=True, kw_only=True):
    """A new key, with its secret."""

    key: str
    """The secret. Playhead does not keep it, and cannot show it again."""
