"""The store for a single command, with the journal taken in first."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from playhead.config.home import Home
from playhead.formats.recording import Recording
from playhead.journal.entries import Entry, EventEntry, ImportEntry
from playhead.journal.environment import in_environment
from playhead.journal.folder import DiskReserve, JournalFolder
from playhead.journal.reader import oldest_unstored
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import SEAL_SECONDS, JournalWriter
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.recorder import Recorder
from playhead.recorder.telemetry.exporter import Telemetry
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import MAX_NAME_LENGTH, MAX_NOTE_LENGTH, Scored
from playhead.schemas.exchange import new_id, now
from playhead.schemas.settings import Config, RedactSettings
from playhead.store.connection import Connection, connect
from playhead.store.database import Database
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 15, 600
_FULL_DISK_PATIENCE_SECONDS = 3
_STILL_FULL = (
    "the disk is still too full to store the rest of the journal. If that has calls of these runs, they will come "
    "back: free more space, and then delete the runs again."
)


@contextlib.contextmanager
def current_store(home: Home, config: Config) -> Iterator[Database]:
    """It holds all that was recorded before this call, whether or not a `serve` is running."""
    with visit(home, config) as store:
        yield store.database


@contextlib.contextmanager
def visit(home: Home, config: Config) -> Iterator["JournalSync"]:
    with contextlib.closing(Telemetry(os.environ)) as telemetry, connect(home, config) as connection:
        if connection.writable:
            expire(home, connection.writable, config.store.keep_days)
        (store := JournalSync(home, config, connection, telemetry)).catch_up()
        telemetry.end_runs(even_early=True)
        yield store


class JournalSync:
    """Takes the journal in, or waits for the process that does."""

    def __init__(self, home: Home, config: Config, connection: Connection, telemetry: Telemetry) -> None:
        self.database = connection.database
        self.folder = JournalFolder(home.journal)
        self._home = home
        self._reserve = DiskReserve(home)
        self._recorder = connection.writable and Recorder(home, connection.writable, config, [telemetry.observe])

    def catch_up(self, patient: bool = False) -> bool:
        """Stores all that was written before this call, and returns whether that could be done.

        It gives up on a full disk and, unless `patient`, on a recorder that stands still.
        """
        asked_at = time.time_ns() // 1000
        is_complete = self._take_in(self._recorder, asked_at) if self._recorder else self._wait(asked_at, patient)
        if not (is_complete or patient):
            log.warning("part of the journal is not in the store yet, so this may be incomplete")
        return is_complete

    def _oldest_before(self, moment: int) -> int | None:
        oldest = oldest_unstored(self.folder)
        return oldest if oldest is not None and oldest <= moment else None

    def _take_in(self, recorder: Recorder, until: int) -> bool:
        try:
            while recorder.take_batch() and self._oldest_before(until) is not None:
                pass
        except (PlayheadError, OSError):
            if not self._reserve.is_disk_low():
                raise
            recorder.start_over()
            return False
        return True

    def _wait(self, until: int, patient: bool) -> bool:
        last_seen, moved_at = None, time.monotonic()
        while (oldest := self._oldest_before(until)) is not None:
            if oldest != last_seen:
                last_seen, moved_at = oldest, time.monotonic()
            stalled_for = time.monotonic() - moved_at
            if stalled_for > _FULL_DISK_PATIENCE_SECONDS and self._reserve.is_disk_low():
                return False
            if stalled_for > _PATIENCE_SECONDS and not patient:
                return False
            if stalled_for > _LONG_PATIENCE_SECONDS:
                raise PlayheadError("the recorder is not taking in the journal. See what `playhead serve` reports.")
            if isinstance(self.database, RemoteDatabase):
                self.database.query("SELECT 1")  # it hurries the `serve`, and raises if that has stopped
            time.sleep(0.05)
        return True

    def _delete_stored(self, runs: list[str]) -> bool:
        if isinstance(self.database, RemoteDatabase):
            return self.database.delete(runs)
        is_swept = delete_runs(self._home, self.database, runs)
        if self._recorder:
            self._recorder.start_over()
        return is_swept

    def delete(self, runs: list[str]) -> bool:
        """Returns whether they are known to be off the disk, the journal's included."""
        is_caught_up = self.catch_up(patient=True)
        if not is_caught_up:
            self._delete_stored(runs)  # this may make the room that the journal is waiting for
            is_caught_up = self.catch_up(patient=True)
        folder = self.folder
        files = [folder.file_of(writer, number) for writer in folder.writers() for number in folder.files(writer)]
        is_swept = self._delete_stored(runs)
        if not is_caught_up:
            log.warning(_STILL_FULL)
            return is_swept
        deadline = time.monotonic() + SEAL_SECONDS + _PATIENCE_SECONDS
        while (is_left := any(file.exists() for file in files)) and time.monotonic() < deadline:
            time.sleep(0.1)  # a file goes only once its writer has sealed it
            if self._recorder:
                self._recorder.take_batch()
        return is_swept and not is_left


def import_recordings(home: Home, recordings: Iterable[Recording]) -> None:
    """Through the journal, like any call, so that it works whoever has the store open."""
    with JournalWriter(home) as journal:
        for recording in recordings:
            scrubber = Scrubber()
            for exchange in recording.exchanges():
                journal.append(ImportEntry(recording.run, scrubber.exchange(exchange)))
            for event in sorted(recording.events, key=lambda event: event.time):
                journal.append(EventEntry(event, is_imported=True))
    if journal.dropped:
        raise PlayheadError(f"part of the tape could not be written to {home.journal}. Free space, and import again.")


def scrubber_of_notes(redact: RedactSettings) -> Scrubber:
    """A person's or a checker's note may quote an error, or a customer."""
    return Scrubber(in_environment(os.environ), Redactor.of(redact))


def record_score(home: Home, run: str, score: Scored, redact: RedactSettings) -> None:
    scrubber = scrubber_of_notes(redact)
    score = replace(
        score, name=scrubber.text(score.name)[:MAX_NAME_LENGTH], note=scrubber.text(score.note)[:MAX_NOTE_LENGTH]
    )
    hand_over(home, EventEntry(score.as_event(run, now(), new_id())))


def hand_over(home: Home, *entries: Entry) -> None:
    """To whichever process is the recorder, now or next."""
    with JournalWriter(home) as journal:
        for entry in entries:
            journal.append(entry)
    if journal.dropped:
        raise PlayheadError(f"could not write to {home.journal}. Free some space, and try again.")
