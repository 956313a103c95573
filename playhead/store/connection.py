"""One way for a command to reach the store, whoever has it open."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from playhead.journal.folder import try_lock
from playhead.schemas.config import Config
from playhead.schemas.home import Home
from playhead.store.database import ClickHouse, StoreError
from playhead.store.engines import open_clickhouse, unmigrated
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

_MENTION_AFTER, _GIVE_UP_AFTER = 5, 300


@dataclass(frozen=True)
class Connection:
    database: ClickHouse | RemoteDatabase
    writable: ClickHouse | None = None  # set when this process is, for now, the home's recorder


@contextlib.contextmanager
def connect(home: Home, config: Config, as_it_is: bool = False) -> Iterator[Connection]:
    """A server, the `serve` that owns the engine, or else the engine itself, queuing for its lock."""
    home.create()
    began, mentioned = time.monotonic(), False
    while not (lock := try_lock(home.recorder_lock)) and not config.store.url:
        if owner := RemoteDatabase.find(home):
            yield Connection(owner)
            return
        waited = time.monotonic() - began
        if waited > _GIVE_UP_AFTER:
            raise StoreError(f"another Playhead process has held {home.recorder_lock} for minutes. Stop it first.")
        if waited > _MENTION_AFTER and not mentioned:
            log.warning("waiting for another Playhead process to finish with the store")
            mentioned = True
        time.sleep(0.05)
    try:
        with contextlib.closing((unmigrated if as_it_is else open_clickhouse)(home, config)) as database:
            yield Connection(database, database if lock else None)
    finally:
        if lock:
            lock.release()
