"""Keeps the keys in a home and the keys in its store the same, for as long as `playhead serve` runs."""

import logging
import threading
from collections.abc import Callable

from playhead.config.home import Home
from playhead.config.key_file import FileVersion, KeyFile
from playhead.journal.folder import DiskReserve
from playhead.schemas.errors import PlayheadError
from playhead.schemas.keys import Key, merge_keys
from playhead.store.database import ClickHouse
from playhead.store.keys import get_stored_keys, store_keys

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1.0
_STOP_TIMEOUT_SECONDS = 5.0


def sync_keys(home: Home, database: ClickHouse) -> None:
    """Give the home and the store each the keys and revocations that only the other has."""
    stored = get_stored_keys(database)
    saved = save_keys(home, KeyFile(home), stored)
    store_keys(database, set(merge_keys(stored, saved)) - set(stored))


def save_keys(home: Home, file: KeyFile, keys: list[Key]) -> list[Key]:
    """Add keys and revocations to the home, and return all that it has. The disk reserve helps on a full disk."""
    try:
        return file.merge(keys)
    except PlayheadError:
        reserve = DiskReserve(home)
        if not reserve.is_disk_low():
            raise
    with reserve.released():
        return file.merge(keys)


class KeySync:
    """Runs `sync_keys` in a thread of its own, so that a backlog in the journal cannot delay a revocation.

    `get_database` returns None until the store is open.
    """

    def __init__(self, home: Home, get_database: Callable[[], ClickHouse | None]) -> None:
        self._home = home
        self._file = KeyFile(home)
        self._get_database = get_database
        self._synced: tuple[ClickHouse, FileVersion | None] | None = None
        self._is_failing = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="key sync", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Sync once more, and stop. It does not wait long for a store that hangs."""
        self._stopping.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopping.wait(_INTERVAL_SECONDS)
            try:
                self._sync_if_needed()
            except Exception as error:
                self._report(error)
            else:
                self._is_failing = False

    def _sync_if_needed(self) -> None:
        database = self._get_database()
        if database is None:
            return
        state = (database, self._file.version())
        if state == self._synced and not database.is_shared:  # Nobody else can write to the embedded store.
            return
        sync_keys(self._home, database)
        self._synced = state

    def _report(self, error: Exception) -> None:
        """Log a failure once. A server without keys leaves it to the recorder to report an outage."""
        if not self._is_failing and self._file.version() is not None:
            is_unexpected = not isinstance(error, PlayheadError)
            log.warning("changes to keys are not being shared: %s", error, exc_info=is_unexpected)
        self._is_failing = True
