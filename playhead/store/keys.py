"""Read and write the store's copy of the keys, through which instances tell each other of changes."""

from collections.abc import Iterable

import msgspec

from playhead.schemas.keys import Key, merge_keys
from playhead.store.database import ClickHouse, Database

_COLUMNS = {"digest": "String", "is_revoked": "Bool", "record": "String"}


def get_stored_keys(database: Database) -> list[Key]:
    """Return all keys, including the revoked ones."""
    rows = database.query("SELECT record FROM access_keys")
    return merge_keys(msgspec.json.decode(record, type=Key) for (record,) in rows)


def store_keys(database: ClickHouse, keys: Iterable[Key]) -> None:
    """Add keys and revocations. To store a key as active again does not undo its revocation."""
    rows = [(key.digest, not key.is_active, msgspec.json.encode(key).decode()) for key in keys]
    database.insert("access_keys", _COLUMNS, rows)
