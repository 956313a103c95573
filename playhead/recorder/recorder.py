"""Move the journal into the store, one batch at a time.

A crash at any point is harmless. The recorder notes each step's run in the journal's folder before it writes any of the
step, and every table replaces rows by key. After a crash, the recorder therefore reads the same entries again and
writes the same rows.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from playhead.config.home import Home
from playhead.journal.entries import ReindexEntry, RequestEntry
from playhead.journal.folder import DiskReserve, JournalFolder
from playhead.journal.reader import JournalReader
from playhead.recorder.batch_builder import BatchBuilder
from playhead.recorder.causes import CauseUpdater
from playhead.recorder.deferred import DeferredCalls
from playhead.recorder.observers import Observer, StoredBatch
from playhead.recorder.peers import OutdatedError, Peers, Position
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.database import ClickHouse
from playhead.store.migrate import check_writable

log = logging.getLogger(__name__)

# These limits keep the recorder's memory independent of the size of the backlog.
_MAX_BATCH_BYTES = 16 * 2**20  # of new content. A batch needs many times its size in memory while it is written
_MAX_READ_BYTES = 128 * 2**20  # including repeated content, because a page has to wait for a whole batch
_MAX_BATCH_ENTRIES = 5000

_PEER_POLL_SECONDS = 0.05
_RECONSIDER_SECONDS = 0.5


class Recorder:
    """Reads a home's journal in batches, and writes them to the store.

    After a method has raised, create a new Recorder. It continues from the last acknowledged position, exactly as it
    would after `kill -9`.

    `observers` are shown each batch once it is stored. `on_wait` is called repeatedly while a batch's remaining calls
    wait for another recorder. `has_proxy` says that this recorder belongs to a running `serve`, so that other recorders
    must expect more calls from it.
    """

    def __init__(
        self,
        home: Home,
        database: ClickHouse,
        config: Config,
        observers: Sequence[Observer] = (),
        on_wait: Callable[[], None] = lambda: None,
        has_proxy: bool = False,
    ) -> None:
        self._home = home
        self._database = database
        self._config = config
        self._observers = observers
        self._on_wait = on_wait
        self._has_proxy = has_proxy
        self._max_entries = _MAX_BATCH_ENTRIES  # lowered while an entry that cannot be stored is being isolated
        self._max_bytes = min(_MAX_BATCH_BYTES, DiskReserve(home).largest_write)
        # The size of the current batch
        self._entry_count = 0
        self._read_bytes = 0
        self._unsplit_bytes = 0  # of the entries that are kept whole: all except requests that were split into pieces
        self.start_over()

    def start_over(self) -> None:
        """Forget everything that is not in the store or the journal."""
        self._journal = JournalReader(JournalFolder(self._home.journal))
        self._read_through = 0  # the journal has been read up to this time, in microseconds
        self._peers = Peers(self._home, self._database, self._has_proxy)
        self._causes = CauseUpdater(self._database, self._has_proxy)
        self._builder = BatchBuilder(self._journal, self._database, self._config, self._peers, self._causes)

    def take_batch(self) -> bool:
        """Store the next batch of the journal. Returns whether more may be waiting."""
        try:
            has_more, stored = self._store_batch()
        except OutdatedError:
            self.start_over()
            return True
        except (PlayheadError, OSError, MemoryError):
            raise
        except Exception:
            if not self._entry_count:
                raise
            self._isolate_failing_entry()
            return True
        if not has_more:
            self._max_entries = _MAX_BATCH_ENTRIES
        if stored.runs or stored.calls:
            self._notify_observers(stored)
        return has_more

    def announce_exit(self) -> None:
        """Tell other recorders not to wait for this one, once its proxy has stopped and its journal is stored."""
        self._peers.announce_exit()

    def _store_batch(self) -> tuple[bool, StoredBatch]:
        self._entry_count = 0
        self._read_bytes = 0
        self._unsplit_bytes = 0
        deferred = DeferredCalls(self._builder, self._peers)

        self._builder.sync_with_peers()
        is_full = self._read_entries(deferred)
        self._builder.write(self._get_position(deferred))
        is_full = self._store_deferred(deferred, is_full)

        stored = self._builder.finish(self._get_position(deferred))
        self._peers.publish_position_if_due(self._get_position(deferred))
        self._journal.acknowledge(stored.step_ids)
        return is_full, stored

    def _read_entries(self, deferred: DeferredCalls) -> bool:
        """Add journal entries to the batch until it is full or none are left. Returns whether it is full."""
        started = time.time_ns() // 1000
        with contextlib.closing(self._journal.read()) as entries:
            for writer, entry, size in entries:
                self._entry_count += 1
                self._read_bytes += size
                is_deferred = self._database.is_shared and deferred.defer(writer, entry, self._journal.entry_time)
                if not is_deferred:
                    self._builder.add(writer, entry)
                if is_deferred or not isinstance(entry, RequestEntry):
                    self._unsplit_bytes += size
                if self._is_full() or isinstance(entry, ReindexEntry):
                    self._read_through = max(self._read_through, self._journal.entry_time)
                    return True
        # The last entry may be later than `started`. If its time did not count, two waiting recorders could each hold a
        # call from after the other's position, and neither could go on.
        self._read_through = max(started, self._journal.entry_time)
        return False

    def _is_full(self) -> bool:
        return (
            self._unsplit_bytes + self._builder.new_bytes >= self._max_bytes
            or self._read_bytes >= _MAX_READ_BYTES
            or self._entry_count >= self._max_entries
        )

    def _store_deferred(self, deferred: DeferredCalls, is_full: bool) -> bool:
        """Wait for other recorders until every deferred call is stored. Returns whether the batch has become full.

        New entries are stored meanwhile, but only until one of them is deferred too. Otherwise the batch might never
        end.
        """
        may_read_more = not is_full
        reconsidered_at = time.monotonic()
        while deferred:
            self._on_wait()
            self._peers.publish_position_if_due(self._get_position(deferred))
            time.sleep(_PEER_POLL_SECONDS)
            has_updates = self._builder.sync_with_peers()
            if not has_updates and time.monotonic() - reconsidered_at <= _RECONSIDER_SECONDS:
                continue

            deferred.reconsider()
            if may_read_more and deferred:
                deferred_count = len(deferred)
                is_full = self._read_entries(deferred)
                may_read_more = not is_full and len(deferred) == deferred_count
            self._builder.write(self._get_position(deferred))
            reconsidered_at = time.monotonic()
        return is_full

    def _get_position(self, deferred: DeferredCalls) -> Position:
        if not deferred:
            return Position(self._read_through)
        return Position(self._read_through, dict(deferred.held_responses))

    def _isolate_failing_entry(self) -> None:
        """Handle a bug that some entry of the batch has triggered, so that it does not block the other entries.

        Each failure halves the next batch. Once a single entry fails, it is set aside.
        """
        if self._entry_count > 1:
            self._max_entries = self._entry_count // 2
        else:
            self._set_aside_latest_entry()
            log.exception("could not store an entry of the journal")
            self._max_entries = _MAX_BATCH_ENTRIES
        self.start_over()

    def _set_aside_latest_entry(self) -> None:
        check_writable(self._database)  # if every write fails, the entry is not to blame and must stay
        self._journal.set_aside_latest()
        # If the entry was a request, forget its call, so that its response is set aside too.
        for writer in self._journal.positions.values():
            writer.calls.discard(self._builder.latest_request_id)
        self._journal.acknowledge(set())

    def _notify_observers(self, stored: StoredBatch) -> None:
        for observer in self._observers:
            try:
                observer(stored)
            except Exception:
                log.exception("a batch was stored, but could not be reported to alerts, metrics or telemetry")
