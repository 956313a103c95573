"""Takes the journal into the store, a batch at a time.

After it raises, make a new Recorder. It starts from what was acknowledged, exactly as it would after `kill -9`.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence

from playhead.config.home import Home
from playhead.journal.entries import ReindexEntry, RequestEntry
from playhead.journal.folder import DiskReserve, JournalFolder
from playhead.journal.reader import JournalReader
from playhead.recorder.batch_builder import BatchBuilder, DeferredCalls
from playhead.recorder.observers import Observer, StoredBatch
from playhead.recorder.peers import OutdatedError, Peers, Position
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.database import ClickHouse
from playhead.store.migrate import try_a_write
from playhead.store.peers import DONE
from playhead.store.write import Batch

log = logging.getLogger(__name__)

_BATCH_BYTES = 16 * 2**20  # of what is new; a batch takes many times its size in memory on its way in
_MOST_READ = 128 * 2**20  # a page waits for a whole batch
_BATCH_ENTRIES = 5000
_LISTEN_SECONDS, _RECONSIDER_SECONDS = 0.05, 0.5


class Recorder:
    """`on_wait` is called when a batch is stored but for the calls that wait for another recorder's.

    One that `is_lasting` has a proxy beside it.
    """

    def __init__(
        self,
        home: Home,
        database: ClickHouse,
        config: Config,
        observers: Sequence[Observer] = (),
        on_wait: Callable[[], None] = lambda: None,
        is_lasting: bool = False,
    ) -> None:
        self._home = home
        self._database = database
        self._config = config
        self._observers = observers
        self._on_wait = on_wait
        self._is_lasting = is_lasting
        self._most = _BATCH_ENTRIES
        self._most_bytes = min(_BATCH_BYTES, DiskReserve(home).largest_write)
        self._taken = 0  # the entries of the latest batch
        self._read_bytes = self._held_bytes = 0  # their size, and that of those which are held whole
        self.start_over()

    def start_over(self) -> None:
        """Forgets all that is not in the store or the journal."""
        self._tail, self._through = JournalReader(JournalFolder(self._home.journal)), 0
        self._peers = Peers(self._home, self._database, self._is_lasting)
        self._intake = BatchBuilder(self._tail, self._database, self._config, self._peers)

    def take_batch(self) -> bool:
        """Stores what the journal holds, up to a batch. Returns whether more may be waiting.

        A batch that meets a fault of ours is halved until one entry is left. That is set aside, so it blocks no others.
        """
        try:
            more, stored = self._take_batch()
        except OutdatedError:
            self.start_over()
            return True
        except (PlayheadError, OSError, MemoryError):
            raise
        except Exception:
            if not self._taken:
                raise
            if self._taken == 1:
                self._skip()
                log.exception("could not store an entry of the journal")
            self._most = self._taken // 2 or _BATCH_ENTRIES
            self.start_over()
            return True
        self._most = self._most if more else _BATCH_ENTRIES
        for observer in self._observers if stored.runs or stored.calls else ():
            try:
                observer(stored)
            except Exception:
                log.exception("could not report a batch, which is stored all the same")
        return more

    def leave(self) -> None:
        """With its journal drained and its proxy stopped. No other instance need wait for it."""
        self._peers.tell(self._peers.next_version(), Position(DONE), Batch())

    def _take_batch(self) -> tuple[bool, StoredBatch]:
        self._taken = self._read_bytes = self._held_bytes = 0
        room = DeferredCalls(self._intake, self._peers)
        self._intake.hear()
        more = self._read(room)
        self._intake.write(self._position(room))
        more = self._wait_for_peers(room, more)
        stored = self._intake.finish(self._position(room))
        self._peers.keep_in_touch(self._position(room))
        self._tail.acknowledge(stored.steps)
        return more, stored

    def _read(self, room: DeferredCalls) -> bool:
        """Returns whether the batch is full."""
        tail, began = self._tail, time.time_ns() // 1000
        with contextlib.closing(tail.read()) as entries:
            for progress, entry, length in entries:
                self._taken, self._read_bytes = self._taken + 1, self._read_bytes + length
                if not (waits := self._database.is_shared and room.keeps(progress, entry, tail.time)):
                    self._intake.take(progress, entry)
                self._held_bytes += length if waits or not isinstance(entry, RequestEntry) else 0
                if self._is_full() or isinstance(entry, ReindexEntry):
                    self._through = max(self._through, tail.time)
                    return True
        self._through = max(began, tail.time)  # or two that wait could each hold a call from past the other's end
        return False

    def _is_full(self) -> bool:
        size = self._held_bytes + self._intake.new_bytes
        return size >= self._most_bytes or self._read_bytes >= _MOST_READ or self._taken >= self._most

    def _wait_for_peers(self, room: DeferredCalls, is_full: bool) -> bool:
        """It reads on until another call has to wait, since the batch might otherwise never end."""
        considered, reads_on = time.monotonic(), not is_full
        while room:
            self._on_wait()
            self._peers.keep_in_touch(self._position(room))
            time.sleep(_LISTEN_SECONDS)
            if self._intake.hear() or time.monotonic() - considered > _RECONSIDER_SECONDS:
                room.reconsider()
                if reads_on and (waiting := len(room)):
                    is_full = self._read(room)
                    reads_on = not is_full and len(room) == waiting
                self._intake.write(self._position(room))
                considered = time.monotonic()
        return is_full

    def _position(self, room: DeferredCalls) -> Position:
        return Position(self._through, dict(room.held) if room else None)

    def _skip(self) -> None:
        try_a_write(self._database)  # if every write fails, the entry is not to blame and must wait
        self._tail.set_aside_latest()
        for progress in self._tail.progress.values():  # so that its reply is set aside too
            progress.calls.discard(self._intake.opened)
        self._tail.acknowledge(set())
