"""Keys, which give a service or a person a role in one project of a shared server.

A key's secret is shown once, and only its hash is kept. The only change that a key can undergo is to be revoked. So any
two lists of keys can be merged, in any order, and an old list can never bring a revoked key back.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable

from msgspec import Struct

from playhead.schemas.callers import Caller, Role
from playhead.schemas.exchange import AwareDatetime

KEY_PREFIX = "phk_"
"""How every secret starts. It tells a Playhead key from a provider's, and lets redaction find it."""

_RANDOM_BYTES = 24

SECRET_PATTERN = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{{2 * _RANDOM_BYTES}}}")


class Key(Struct, frozen=True):
    """A key as it is stored."""

    id: str
    """Tells the key from an earlier one of the same name. It is no secret."""
    name: str
    """No other active key of the project has this name."""
    role: Role
    project: str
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
            if known is None or known.is_active:
                merged[key.digest] = key
    return sorted(merged.values(), key=lambda key: (key.created_at, key.id))
