"""Open the store for a single command, after bringing it up to date with the journal.

If no `serve` is running, the command acts as the recorder itself. Otherwise it waits for the recorder of that `serve`.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from playhead.config.home import Home
from playhead.journal.folder import DiskReserve, JournalFolder
from playhead.journal.reader import oldest_unstored
from playhead.journal.writer import SEAL_SECONDS
from playhead.recorder import audit
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.recorder import Recorder
from playhead.recorder.telemetry.exporter import Telemetry
from playhead.schemas.callers import OWNER, Caller
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config
from playhead.store.connection import Connection, connect
from playhead.store.database import Database
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

# How long to wait for another process's recorder that is making no progress
_STALL_SECONDS = 15
_PATIENT_STALL_SECONDS = 600
_FULL_DISK_STALL_SECONDS = 3


@contextlib.contextmanager
def current_store(home: Home, config: Config) -> Iterator[Database]:
    """Open the store for reading, with everything that was recorded before this call."""
    with open_synced_store(home, config) as store:
        yield store.database


@contextlib.contextmanager
def open_synced_store(home: Home, config: Config) -> Iterator["JournalSync"]:
    """Like `current_store`, for a command that also needs to catch up again later or to delete runs."""
    with contextlib.closing(Telemetry(os.environ)) as telemetry, connect(home, config) as connection:
        if connection.writable:
            expire(home, connection.writable, config.store.keep_days)
        store = JournalSync(home, config, connection, telemetry)
        store.catch_up()
        telemetry.end_runs(force=True)
        yield store


def delete_permanently(home: Home, config: Config, runs: list[str], by: Caller = OWNER) -> bool:
    """Delete runs, for a command or for the dashboard. Returns whether they are known to be gone from the disk."""
    with open_synced_store(home, config) as store:
        return store.delete(runs, by)


class JournalSync:
    """An open store that can be brought up to date, either by this process or by waiting for the recorder's process."""

    def __init__(self, home: Home, config: Config, connection: Connection, telemetry: Telemetry) -> None:
        self.database = connection.database
        self.folder = JournalFolder(home.journal)
        self._home = home
        self._reserve = DiskReserve(home)
        self._recorder: Recorder | None = None
        if connection.writable:
            self._recorder = Recorder(home, connection.writable, config, [telemetry.observe])

    def catch_up(self, patient: bool = False) -> bool:
        """Store everything that was written to the journal before this call. Returns whether that succeeded.

        It gives up on a full disk. It also gives up, with a warning, on another process's recorder that has stalled
        for 15 seconds. A `patient` call waits ten minutes for that recorder, and then raises PlayheadError.
        """
        until = time.time_ns() // 1000
        if self._recorder:
            is_complete = self._record_until(self._recorder, until)
        else:
            is_complete = self._wait_for_recorder(until, patient)
        if not is_complete and not patient:
            log.warning("part of the journal is not in the store yet, so this may be incomplete")
        return is_complete

    def delete(self, runs: list[str], by: Caller = OWNER) -> bool:
        """Delete runs. Returns whether they are known to be gone from the disk, including the journal's files."""
        is_caught_up = self.catch_up(patient=True)
        if not is_caught_up:
            self._delete_from_store(runs)  # this may free the space that the recorder needs
            is_caught_up = self.catch_up(patient=True)

        journal_files = self._list_journal_files()
        is_gone_from_store = self._delete_from_store(runs)
        audit.record_deletions(self._home, by, runs)
        if not is_caught_up:
            log.warning(
                "the disk is still too full to store the rest of the journal. If the journal has calls of these runs, "
                "they will come back: free more space, and then delete the runs again."
            )
            return is_gone_from_store
        is_gone_from_journal = self._wait_for_removal(journal_files)
        return is_gone_from_store and is_gone_from_journal

    def _record_until(self, recorder: Recorder, until: int) -> bool:
        try:
            while recorder.take_batch() and self._find_oldest_unstored(until) is not None:
                pass
        except (PlayheadError, OSError):
            if not self._reserve.is_disk_low():
                raise
            recorder.start_over()
            return False
        return True

    def _wait_for_recorder(self, until: int, patient: bool) -> bool:
        previous_oldest = None
        progressed_at = time.monotonic()
        while (oldest := self._find_oldest_unstored(until)) is not None:
            if oldest != previous_oldest:
                previous_oldest = oldest
                progressed_at = time.monotonic()
            stalled_seconds = time.monotonic() - progressed_at
            if stalled_seconds > _FULL_DISK_STALL_SECONDS and self._reserve.is_disk_low():
                return False
            if stalled_seconds > _STALL_SECONDS and not patient:
                return False
            if stalled_seconds > _PATIENT_STALL_SECONDS:
                raise PlayheadError("the recorder is not storing the journal. Check the output of `playhead serve`.")
            if isinstance(self.database, RemoteDatabase):
                self.database.query("SELECT 1")  # any query makes `serve` store a batch, and raises if it has stopped
            time.sleep(0.05)
        return True

    def _find_oldest_unstored(self, until: int) -> int | None:
        """Return the time of the oldest entry that is not stored, ignoring entries written after `until`."""
        oldest = oldest_unstored(self.folder)
        if oldest is None or oldest > until:
            return None
        return oldest

    def _delete_from_store(self, runs: list[str]) -> bool:
        if isinstance(self.database, RemoteDatabase):
            return self.database.delete(runs)
        is_gone = delete_runs(self._home, self.database, runs)
        if self._recorder:
            self._recorder.start_over()
        return is_gone

    def _list_journal_files(self) -> list[Path]:
        files = []
        for writer in self.folder.writers():
            files += [self.folder.file_path(writer, number) for number in self.folder.file_numbers(writer)]
        return files

    def _wait_for_removal(self, journal_files: list[Path]) -> bool:
        """Wait until the recorder has removed these files, which it does once their writers have sealed them."""
        deadline = time.monotonic() + SEAL_SECONDS + _STALL_SECONDS
        while any(file.exists() for file in journal_files):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
            if self._recorder:
                self._recorder.take_batch()
        return True
