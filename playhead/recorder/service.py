"""The recorder as `playhead serve` runs it: a thread that keeps the store up to date and outlasts its outages."""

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
from playhead.recorder.budgets import BudgetService
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.key_sync import KeySync
from playhead.recorder.metrics import MetricsObserver
from playhead.recorder.observers import HandoffObserver, StopReminder
from playhead.recorder.recorder import Recorder
from playhead.recorder.telemetry.exporter import Telemetry
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.database import ClickHouse, StoreError
from playhead.store.migrate import check_writable

log = logging.getLogger(__name__)

# An insert costs about the same for one row as for a thousand, so batches are rare unless a reader asks for one. Other
# instances on a shared server cannot ask, so there they are more frequent.
_BATCH_INTERVAL_SECONDS = 3.0
_SHARED_BATCH_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 2.0
_EXPIRY_INTERVAL_SECONDS = 60.0

_CATCH_UP_TIMEOUT_SECONDS = 3.0
_START_TIMEOUT_SECONDS = 30.0
_HANG_SECONDS = 10.0  # a server that has not responded for this long counts as down

_MISSING_SCHEMA_ERROR = re.compile(r"UNKNOWN_(?:DATABASE|TABLE)")  # ClickHouse's names for these errors


class RecorderService:
    """Runs a `Recorder` in a background thread. Its public methods may be called from any thread."""

    def __init__(self, home: Home, config: Config, environment: Mapping[str, str]) -> None:
        self.home = home
        self.config = config
        self.folder = JournalFolder(home.journal)
        self.backlog = Backlog(self.folder)
        self.reserve = DiskReserve(home)
        self.handoffs = HandoffObserver()
        self.budgets = BudgetService(home, config.budgets)
        self.metrics = MetricsObserver()
        self._stop_reminder = StopReminder(home.run_commands)
        self._telemetry = Telemetry(environment)

        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._write_lock = threading.Lock()  # held during a batch or a deletion
        self._recorder: Recorder | None = None
        self._recorder_config = config  # the settings with which the recorder was created
        self._database: ClickHouse | None = None  # set once it is migrated
        self._watched_database: ClickHouse | None = None  # the same, but set before the migration, which may hang

        # A reader takes a numbered ticket and waits until a batch that began after the ticket has ended.
        self._state_changed = threading.Condition()
        self._latest_ticket = 0
        self._served_ticket = 0
        self._is_stopping = False

        self._error: str | None = None
        self._was_down = False
        self._is_known_writable = False
        self._waited_for_peers_at = 0.0
        self._next_expiry_at = 0.0
        self._expiry_thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread.start()
        self.budgets.start(self)

    def stop(self) -> None:
        """Store the rest of the journal and stop. Gives up if the store is down, or after a 10 s wait for peers."""
        self.budgets.stop()
        with self._state_changed:
            self._is_stopping = True
            self._state_changed.notify_all()
        deadline = time.monotonic() + _HANG_SECONDS
        while self._thread.is_alive() and not self._describe_hang() and self._waited_for_peers_at < deadline:
            self._thread.join(0.1)
        if self.problem or self._thread.is_alive():
            reason = self.problem or "another instance on this store does not answer."
            log.warning("%s What is not stored stays in the journal, for the next start.", reason)
        self._telemetry.close()

    def configure(self, config: Config) -> None:
        """Apply new settings, except the store's settings, which cannot change while the service runs."""
        self.config = replace(config, store=self.config.store)
        self.budgets.settings = config.budgets

    @property
    def problem(self) -> str | None:
        """Why nothing is being stored, or None if all is well."""
        return self._error or self._describe_hang()

    def is_storing(self) -> bool:
        """Return whether the store accepts writes. Just after the start, this waits for the first attempt."""
        if not self._is_known_writable and not self.problem:
            with contextlib.suppress(StoreError):
                self.current_database()
        return self._is_known_writable and not self.problem

    def lag(self) -> float:
        """Return how many seconds the oldest unstored entry of the journal has been waiting."""
        oldest = oldest_unstored(self.folder)
        if oldest is None:
            return 0.0
        return max(0.0, time.time() - oldest / 10**6)

    def request_batch(self) -> int:
        """Ask for a batch now, without waiting for it. Returns the request's ticket."""
        with self._state_changed:
            self._latest_ticket += 1
            self._state_changed.notify_all()
            return self._latest_ticket

    def current_database(self) -> ClickHouse:
        """Return the store after waiting briefly for it to catch up, or raise StoreError if it is not available.

        A client may ask for a step the moment that it has received the step's response.
        """
        ticket = self.request_batch()
        timeout = _CATCH_UP_TIMEOUT_SECONDS if self._database else _START_TIMEOUT_SECONDS
        deadline = time.monotonic() + timeout
        with self._state_changed:
            while self._served_ticket < ticket and not self.problem and time.monotonic() < deadline:
                self._state_changed.wait(0.2)
        if not self._database or self._describe_hang():
            raise StoreError(self.problem or "the store is still starting. Try again in a moment.")
        return self._database

    def database(self) -> ClickHouse:
        """Like `current_database`, but without waiting for a healthy store to catch up."""
        if self._database and not self.problem:
            return self._database
        return self.current_database()

    def sync_budgets(self) -> None:
        """Send the store this instance's latest spending, so that a reader sees the calls that have just ended."""
        with contextlib.suppress(StoreError):  # A store that takes no writes can still be read.
            self.budgets.sync(self.database())

    def delete(self, runs: list[str]) -> bool:
        """Delete runs between two batches. Returns whether they are known to be gone from the store's disk."""
        database = self.current_database()
        with self._write_lock:
            self._recorder = None
            return delete_runs(self.home, database, runs)

    def _describe_hang(self) -> str | None:
        database = self._watched_database
        if database and database.is_shared and database.seconds_waited_by(self._thread) > _HANG_SECONDS:
            return f"{database.name} does not answer."
        return None

    # The rest runs in the recorder's thread.

    def _run(self) -> None:
        lock = self._wait_for_recorder_lock()
        if lock is None:
            return
        key_sync = KeySync(self.home, lambda: self._database)
        key_sync.start()
        try:
            while self._run_cycle():
                pass
            if self._recorder:
                with contextlib.suppress(StoreError):
                    self._recorder.announce_exit()
        finally:
            key_sync.stop()
            self._telemetry.end_runs(force=not self._error)
            if self._database:
                self._database.close()
            lock.release()

    def _wait_for_recorder_lock(self) -> filelock.BaseFileLock | None:
        """Take the lock, which a command may hold briefly. Returns None if the service is stopped first."""
        while True:
            try:
                if lock := try_lock(self.home.recorder_lock):
                    return lock
            except OSError as error:
                self._error = f"cannot write to {self.home.path}: {error.strerror}."
            if self._wait_for_stop(0.05):
                return None

    def _run_cycle(self) -> bool:
        """Store the journal, and then wait until it is time to do so again. Returns whether to continue."""
        ticket = self._latest_ticket
        is_last_cycle = self._is_stopping
        self.reserve.maintain()
        self._store_journal()
        self.handoffs.send_due(force=is_last_cycle)
        self._telemetry.end_runs(force=False)
        self._serve_tickets(ticket)
        if is_last_cycle:
            return False
        if self._error:
            return not self._wait_for_stop(_RETRY_INTERVAL_SECONDS)

        interval = _SHARED_BATCH_INTERVAL_SECONDS if self.config.store.url else _BATCH_INTERVAL_SECONDS
        with self._state_changed:
            self._state_changed.wait_for(lambda: self._is_stopping or self._latest_ticket > ticket, interval)
        return True

    def _wait_for_stop(self, seconds: float) -> bool:
        with self._state_changed:
            return self._state_changed.wait_for(lambda: self._is_stopping, seconds)

    def _serve_tickets(self, up_to: int) -> None:
        with self._state_changed:
            self._served_ticket = max(self._served_ticket, up_to)
            self._state_changed.notify_all()

    def _store_journal(self) -> None:
        """Store batches until the journal is empty or something fails."""
        try:
            while self._store_batch():
                self._error = None
        except Exception as error:
            self._handle_error(error)
            return
        if self._was_down:
            log.warning("the store is back, and has caught up with the journal")
        self._error = None
        self._was_down = False

    def _handle_error(self, error: Exception) -> None:
        if not self._error:  # an outage is logged once
            is_unexpected = not isinstance(error, PlayheadError | OSError)
            log.error("%s\nCalls are still relayed, and wait in the journal.", error, exc_info=is_unexpected)
        self._recorder = None
        self._error = str(error) or repr(error)
        self._was_down = True
        if self._database and _MISSING_SCHEMA_ERROR.search(self._error):
            self._database.close()
            self._database = None  # opening it again creates what is missing

    def _store_batch(self) -> bool:
        config = self.config
        with self._write_lock:
            if config.prices != self._recorder_config.prices or config.rules != self._recorder_config.rules:
                self._recorder = None
                self._recorder_config = config
            if not self._database:
                self._database = open_clickhouse(self.home, config, on_open=self._watch_database)
            database = self._database

            self._expire_if_due(database, config.store.keep_days)
            if not self._is_known_writable:  # otherwise a read-only store would look healthy until the first call
                check_writable(database)
                self._is_known_writable = True
            if not self._recorder:
                self._recorder = self._create_recorder(database, config)
            return self._recorder.take_batch()

    def _create_recorder(self, database: ClickHouse, config: Config) -> Recorder:
        observers = [self.handoffs.observe, self._stop_reminder.observe, self.metrics.observe, self._telemetry.observe]
        return Recorder(self.home, database, config, observers, on_wait=self._on_wait_for_peers, has_proxy=True)

    def _expire_if_due(self, database: ClickHouse, keep_days: int | None) -> None:
        if time.monotonic() < self._next_expiry_at or self._is_stopping:
            return
        self._next_expiry_at = time.monotonic() + _EXPIRY_INTERVAL_SECONDS
        if not database.is_shared:
            if expire(self.home, database, keep_days):
                self._recorder = None
            return
        # A server may take minutes, so expiry runs in a thread. All of the server's recorders, including this recorder,
        # then start over.
        is_running = self._expiry_thread is not None and self._expiry_thread.is_alive()
        if keep_days and not is_running:
            self._expiry_thread = threading.Thread(target=expire, args=(self.home, database, keep_days), daemon=True)
            self._expiry_thread.start()

    def _on_wait_for_peers(self) -> None:
        """Release the waiting readers, since a page should not wait for other instances."""
        self._waited_for_peers_at = time.monotonic()
        self._serve_tickets(self._latest_ticket)

    def _watch_database(self, database: ClickHouse) -> None:
        self._watched_database = database
