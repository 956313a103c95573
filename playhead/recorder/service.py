"""The recorder as `serve` runs it: a thread that keeps the store current, and outlasts its outages."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Mapping

import filelock
from msgspec.structs import replace

from playhead.config.home import Home
from playhead.journal.folder import DiskReserve, JournalFolder, try_lock
from playhead.journal.reader import Backlog, oldest_unstored
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.metrics import MetricsObserver
from playhead.recorder.observers import AlertObserver, StopReminder
from playhead.recorder.recorder import Recorder
from playhead.recorder.telemetry.exporter import Telemetry
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.database import ClickHouse, StoreError
from playhead.store.migrate import try_a_write

log = logging.getLogger(__name__)

# An insert costs much the same for one row as for a thousand, and whoever reads hurries the batch. Only the other
# instances on a server cannot.
_BATCH_SECONDS, _SHARED_BATCH_SECONDS = 3.0, 1.0
_RETRY_SECONDS = 2.0
_EXPIRY_SECONDS = 60.0
_CATCH_UP_SECONDS, _START_SECONDS = 3.0, 30.0
_SILENCE_SECONDS = 10.0  # after these, a server that has not answered counts as down


class RecorderService:
    def __init__(self, home: Home, config: Config, environment: Mapping[str, str]) -> None:
        self.folder = JournalFolder(home.journal)
        self.backlog = Backlog(self.folder)
        self.home = home
        self.reserve = DiskReserve(home)
        self.alarms = AlertObserver()
        self._stops = StopReminder(home.orders)
        self.traffic = MetricsObserver()
        self.config = self._recorders_config = config
        self._telemetry = Telemetry(environment)
        self._failure: str | None = None
        self._opening: ClickHouse | None = None
        self._database: ClickHouse | None = None  # once it is migrated
        self._recorder: Recorder | None = None
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._asked = self._answered = 0
        self._expires_at = self._waited_at = 0.0
        self._expiring: threading.Thread | None = None
        self._stopping = self._was_down = self._has_written = False

    @property
    def problem(self) -> str | None:
        """Why nothing is being stored."""
        return self._failure or self._silence()

    def is_storing(self) -> bool:
        """Just after the start, this waits for the first attempt to open the store and write to it."""
        if not (self._has_written or self.problem):
            with contextlib.suppress(StoreError):
                self.current()
        return self._has_written and not self.problem

    def lag(self) -> float:
        """For how many seconds the oldest entry of the journal has waited."""
        oldest = oldest_unstored(self.folder)
        return 0.0 if oldest is None else max(0.0, time.time() - oldest / 10**6)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Drains the journal first, unless the store is down."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        patience = time.monotonic() + _SILENCE_SECONDS
        while self._thread.is_alive() and not self._silence() and self._waited_at < patience:
            self._thread.join(0.1)
        if self.problem or self._thread.is_alive():
            why = self.problem or "another instance on this store does not answer."
            log.warning("%s What is not stored stays in the journal, for the next start.", why)
        self._telemetry.close()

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
        ticket, deadline = self.hurry(), time.monotonic() + (_CATCH_UP_SECONDS if self._database else _START_SECONDS)
        with self._changed:
            while not (self._answered >= ticket or self.problem) and time.monotonic() < deadline:
                self._changed.wait(0.2)
        if not self._database or self._silence():
            raise StoreError(self.problem or "the store is still starting. Try again in a moment.")
        return self._database

    def delete(self, runs: list[str]) -> bool:
        """Between two batches. Returns whether they are known to be off the store's disk."""
        database = self.current()
        with self._writing:
            self._recorder = None
            return delete_runs(self.home, database, runs)

    def _silence(self) -> str | None:
        store = self._opening
        if store and store.is_shared and store.has_kept_waiting(self._thread) > _SILENCE_SECONDS:
            return f"{store.name} does not answer."
        return None

    def _run(self) -> None:
        while not (lock := self._lock()):  # a command has it, briefly
            with self._changed:
                if self._changed.wait_for(lambda: self._stopping, 0.05):
                    return
        try:
            while self._turn():
                pass
            with contextlib.suppress(StoreError):
                if self._recorder:
                    self._recorder.leave()
        finally:
            self._telemetry.end_runs(even_early=not self._failure)
            if self._database:
                self._database.close()
            lock.release()

    def _lock(self) -> filelock.BaseFileLock | None:
        try:
            return try_lock(self.home.recorder_lock)
        except OSError as error:
            self._failure = f"cannot write to {self.home.path}: {error.strerror}."
            return None

    def _turn(self) -> bool:
        asked, stopping = self._asked, self._stopping
        self.reserve.maintain()
        self._drain()
        self.alarms.ring(even_early=stopping)
        self._telemetry.end_runs(even_early=False)
        self._answer(asked)
        with self._changed:
            if self._failure and not stopping:
                return not self._changed.wait_for(lambda: self._stopping, _RETRY_SECONDS)
            pause = _SHARED_BATCH_SECONDS if self.config.store.url else _BATCH_SECONDS
            self._changed.wait_for(lambda: self._stopping or self._asked > asked, pause)
        return not stopping

    def _answer(self, ticket: int) -> None:
        with self._changed:
            self._answered = max(self._answered, ticket)
            self._changed.notify_all()

    def _drain(self) -> None:
        try:
            while self._take_batch():
                self._failure = None
        except Exception as error:
            if not self._failure:
                unexpected = not isinstance(error, PlayheadError | OSError)
                log.error("%s\nCalls are still relayed, and wait in the journal.", error, exc_info=unexpected)
            self._recorder, self._failure, self._was_down = None, str(error) or repr(error), True
            if self._database and re.search(r"UNKNOWN_(?:DATABASE|TABLE)", self._failure):  # it is made again
                self._database.close()
                self._database = None
        else:
            if self._was_down:
                log.warning("the store is back, and has caught up with the journal")
            self._failure, self._was_down = None, False

    def _take_batch(self) -> bool:
        config, before = self.config, self._recorders_config
        with self._writing:
            if (config.prices, config.rules) != (before.prices, before.rules):
                self._recorder, self._recorders_config = None, config
            self._database = database = self._database or open_clickhouse(self.home, config, self._watch)
            if time.monotonic() >= self._expires_at and not self._stopping:
                self._expires_at = time.monotonic() + _EXPIRY_SECONDS
                self._expire(database, config.store.keep_days)
            if not self._has_written:  # or a store that takes no rows would look well until the first call
                try_a_write(database)
                self._has_written = True
            observers = self.alarms.observe, self._stops.observe, self.traffic.observe, self._telemetry.observe
            self._recorder = self._recorder or Recorder(
                self.home, database, config, observers, self._note_a_wait, is_lasting=True
            )
            return self._recorder.take_batch()

    def _expire(self, database: ClickHouse, keep_days: int | None) -> None:
        """A server may take minutes. Its recorders all hear of it afterwards, this one too."""
        if not database.is_shared:
            self._recorder = None if expire(self.home, database, keep_days) else self._recorder
        elif keep_days and not (self._expiring and self._expiring.is_alive()):
            self._expiring = threading.Thread(target=expire, args=(self.home, database, keep_days), daemon=True)
            self._expiring.start()

    def _note_a_wait(self) -> None:
        """A page does not wait for other instances."""
        self._waited_at = time.monotonic()
        self._answer(self._asked)

    def _watch(self, database: ClickHouse) -> None:
        self._opening = database
