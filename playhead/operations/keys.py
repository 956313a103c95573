"""What commands do with a server's keys. `KeyManager` keeps each to the caller's project.

It may open the embedded store itself, so a command calls these before it reads anything through the same `Store`.
"""

from playhead.operations.local import LocalStore
from playhead.recorder.keys import KeyManager
from playhead.schemas.callers import Permission
from playhead.schemas.keys import ChangedKey, CreatedKey, Key, KeyList, KeySummary, NewKey


def create_key(store: LocalStore, new: NewKey) -> CreatedKey:
    return _open_keys(store).create(new)


def list_keys(store: LocalStore) -> KeyList:
    return _open_keys(store).summarize()


def revoke_key(store: LocalStore, name: str, project: str | None) -> ChangedKey:
    return _open_keys(store).revoke(name, project)


def get_keys_for_backup(store: LocalStore) -> list[Key]:
    """Return the keys' hashes. A caller who could not restore them gets none."""
    if not store.caller.may(Permission.MANAGE):
        return []
    return _open_keys(store).read_for_backup()


def restore_keys(store: LocalStore, keys: list[Key]) -> list[KeySummary] | None:
    """Add a backup's keys, and return those that work only now. Returns None to the admin of one project."""
    if keys and store.caller.project is not None:
        return None
    return _open_keys(store).restore(keys)


def _open_keys(store: LocalStore) -> KeyManager:
    return KeyManager(store.home, store.config, store.caller)
