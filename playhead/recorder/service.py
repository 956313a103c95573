"""The recorder as `serve` runs it: a thread that keeps the store current, and outlasts its outages."""

import logging
import threading

from msgspec.structs import replace

from playhead.journal.folder import JournalFolder, try_lock
from playhead.recorder.alarms import Alarms
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.home import Home
from playhead.store.database import ClickHouse, StoreError
from playhead.store.engines import open_clickhouse

log = logging.getLogger(__name__)

_BATCH_SECONDS = 1.0  # an insert costs much the same for one row as for a thousand
_RETRY_SECONDS = 2.0
_CATCH_UP_SECONDS, _START_SECONDS = 3.0, 30.0


class RecorderService:
    def __init__(self, home: Home, config: Config) -> None:
        self.folder = JournalFolder(home.journal)
        self.problem: str | None = None  # why nothing is being stored
        self.home = home
        self.alarms = Alarms()
        self.config = self._recorders_config = config
        self._database: ClickHouse | None = None
        self._recorder: Recorder | None = None
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._stopping = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Drains the journal first, unless the store is down."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join()

    def configure(self, config: Config) -> None:
        """From any thread. The store stays the one that it began with."""
        self.config = replace(config, store=self.config.store)

    def hurry(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def current(self) -> ClickHouse:
        """The store, with the journal taken in: a client may ask for a step the moment that it has its reply."""
        ticket = self.hurry()
        with self._changed:
            seconds = _CATCH_UP_SECONDS if self._database else _START_SECONDS
            self._changed.wait_for(lambda: self._answered >= ticket or self.problem, seconds)
        if not self._database:
            raise StoreError(self.problem or "the store is still starting. Try again in a moment.")
        return self._database

    def _run(self) -> None:
        while not (lock := try_lock(self.home.recorder_lock)):  # a command has it, briefly
            with self._changed:
                if self._changed.wait_for(lambda: self._stopping, 0.05):
                    return
        try:
            while self._turn():
                pass
        finally:
            if self._database:
                self._database.close()
            lock.release()

    def _turn(self) -> bool:
        asked, stopping = self._asked, self._stopping
        self._drain()
        self.alarms.ring(even_early=stopping)
        with self._changed:
            self._answered = asked
            self._changed.notify_all()
            if self.problem and not stopping:
                return not self._changed.wait_for(lambda: self._stopping, _RETRY_SECONDS)
            self._changed.wait_for(lambda: self._stopping or self._asked > asked, _BATCH_SECONDS)
        return not stopping

    def _drain(self) -> None:
        config, before = self.config, self._recorders_config
        if (config.prices, config.rules) != (before.prices, before.rules):
            self._recorder, self._recorders_config = None, config
        try:
            self._database = self._database or open_clickhouse(self.home, config)
            self._recorder = self._recorder or Recorder(self.folder, self._database, config, self.alarms.see)
            while self._recorder.take_batch():
                pass
        except Exception as error:
            if not self.problem:
                unexpected = not isinstance(error, PlayheadError | OSError)
                log.error("%s\nCalls are still relayed, and wait in the journal.", error, exc_info=unexpected)
            self._recorder, self.problem = None, str(error) or repr(error)
        else:
            if self.problem:
                log.warning("the store is back, and has caught up with the journal")
            self.problem = None
