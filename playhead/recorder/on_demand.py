"""The store for a single command, with the journal taken in first."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from playhead.journal.backlog import oldest_unstored
from playhead.journal.entries import Entry, Imported, Noted
from playhead.journal.environment import in_environment
from playhead.journal.folder import JournalFolder
from playhead.journal.redaction.redactor import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import SEAL_SECONDS, JournalWriter
from playhead.recorder.deletion import delete_runs, expire
from playhead.recorder.recorder import Recorder
from playhead.recorder.telemetry.exporter import Telemetry
from playhead.schemas.config import Config, RedactSettings
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LONGEST_NAME, LONGEST_NOTE, Scored
from playhead.schemas.exchange import new_id, now
from playhead.schemas.home import Home
from playhead.schemas.recording import Recording
from playhead.store.connection import Connection, connect
from playhead.store.database import Database
from playhead.store.owner import ThroughOwner

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 15, 600


@contextlib.contextmanager
def current_store(home: Home, config: Config) -> Iterator[Database]:
    """It holds all that was recorded before this call, whether or not a `serve` is running."""
    with visit(home, config) as store:
        yield store.database


@contextlib.contextmanager
def visit(home: Home, config: Config) -> Iterator["Visit"]:
    with contextlib.closing(Telemetry(os.environ)) as telemetry, connect(home, config) as connection:
        if connection.writable:
            expire(home, connection.writable, config.store.keep_days)
        (store := Visit(home, config, connection, telemetry)).catch_up()
        telemetry.end_runs(even_early=True)
        yield store


class Visit:
    """Takes the journal in, or waits for the process that does."""

    def __init__(self, home: Home, config: Config, connection: Connection, telemetry: Telemetry) -> None:
        self.database = connection.database
        self.folder = JournalFolder(home.journal)
        self._home = home
        self._recorder = connection.writable and Recorder(home, connection.writable, config, [telemetry.observe])

    def catch_up(self, patient: bool = False) -> None:
        """With all that was written before this call. Unless `patient`, it gives up on a recorder that stands still."""
        asked_at, before, deadline = time.time_ns() // 1000, None, 0.0

        def left() -> int | None:
            oldest = oldest_unstored(self.folder)
            return oldest if oldest is not None and oldest <= asked_at else None

        if self._recorder:
            while self._recorder.take_batch() and left() is not None:
                pass
            return
        while (oldest := left()) is not None:
            if oldest != before:
                before, deadline = oldest, time.monotonic() + (_LONG_PATIENCE_SECONDS if patient else _PATIENCE_SECONDS)
            elif time.monotonic() > deadline and patient:
                raise PlayheadError("the recorder is not taking in the journal. See what `playhead serve` reports.")
            elif time.monotonic() > deadline:
                log.warning("part of the journal is not in the store yet, so this may be incomplete")
                return
            if isinstance(self.database, ThroughOwner):
                self.database.query("SELECT 1")  # it hurries the `serve`, and raises if that has stopped
            time.sleep(0.05)

    def delete(self, runs: list[str]) -> bool:
        """Returns whether they are known to be off the disk, the journal's included."""
        self.catch_up(patient=True)
        folder, database = self.folder, self.database
        files = [folder.file_of(writer, number) for writer in folder.writers() for number in folder.files(writer)]
        is_swept = (
            database.delete(runs) if isinstance(database, ThroughOwner) else delete_runs(self._home, database, runs)
        )
        if self._recorder:
            self._recorder.start_over()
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
                journal.append(Imported(recording.run, scrubber.exchange(exchange)))
            for event in sorted(recording.events, key=lambda event: event.time):
                journal.append(Noted(event, is_imported=True))
    if journal.dropped:
        raise PlayheadError(f"part of the tape could not be written to {home.journal}. Free space, and import again.")


def scrubber_of_notes(redact: RedactSettings) -> Scrubber:
    """A person's or a checker's note may quote an error, or a customer."""
    return Scrubber(in_environment(os.environ), Redactor.of(redact))


def record_score(home: Home, run: str, score: Scored, redact: RedactSettings) -> None:
    scrubber = scrubber_of_notes(redact)
    score = replace(score, name=scrubber.text(score.name)[:LONGEST_NAME], note=scrubber.text(score.note)[:LONGEST_NOTE])
    hand_over(home, Noted(score.as_event(run, now(), new_id())))


def hand_over(home: Home, *entries: Entry) -> None:
    """To whichever process is the recorder, now or next."""
    with JournalWriter(home) as journal:
        for entry in entries:
            journal.append(entry)
    if journal.dropped:
        raise PlayheadError(f"could not write to {home.journal}. Free some space, and try again.")
