"""The store for a single command, with the journal taken in first."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from playhead.journal.entries import Entry, Imported, Noted
from playhead.journal.environment import in_environment
from playhead.journal.folder import JournalFolder
from playhead.journal.scrub import Scrubber
from playhead.journal.tail import pending
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LONGEST_NAME, LONGEST_NOTE, Scored
from playhead.schemas.exchange import new_id, now
from playhead.schemas.home import Home
from playhead.schemas.recording import Recording
from playhead.store.connection import Connection, connect
from playhead.store.database import Database

log = logging.getLogger(__name__)

_PATIENCE_SECONDS, _LONG_PATIENCE_SECONDS = 15, 600


@contextlib.contextmanager
def current_store(home: Home, config: Config) -> Iterator[Database]:
    """It holds all that was recorded before this call, whether or not a `serve` is running."""
    with connect(home, config) as connection:
        Intake(home, config, connection).catch_up()
        yield connection.database


class Intake:
    """Takes the journal in, or waits for the process that does."""

    def __init__(self, home: Home, config: Config, connection: Connection) -> None:
        self._folder = JournalFolder(home.journal)
        self._database = connection.database
        self._recorder = connection.writable and Recorder(self._folder, connection.writable, config)

    def set_aside(self) -> int:
        """How many entries could not be stored, so far."""
        return sum(1 for _ in self._folder.damaged.glob("*"))

    def catch_up(self, patient: bool = False) -> None:
        """With all that was written before this call. Unless `patient`, it gives up on a recorder that stands still."""
        asked_at, before, deadline = time.time_ns() // 1000, 0, 0.0
        if self._recorder:
            while self._recorder.take_batch() and pending(self._folder, asked_at):
                pass
            return
        while left := pending(self._folder, asked_at):
            if left != before:
                before, deadline = left, time.monotonic() + (_LONG_PATIENCE_SECONDS if patient else _PATIENCE_SECONDS)
            elif time.monotonic() > deadline and patient:
                raise PlayheadError("the recorder is not taking in the journal. See what `playhead serve` reports.")
            elif time.monotonic() > deadline:
                log.warning("%d journal entries are not in the store yet, so this may be incomplete", left)
                return
            if patient:
                self._database.query("SELECT 1")  # it hurries a `serve`, and raises if that has stopped
            time.sleep(0.05)


def import_recording(home: Home, recording: Recording) -> None:
    """Through the journal, like any call, so that it works whoever has the store open."""
    scrubber = Scrubber()
    with JournalWriter(home) as journal:
        for exchange in recording.exchanges():
            journal.append(Imported(recording.run, scrubber.exchange(exchange)))
        for event in sorted(recording.events, key=lambda event: event.time):
            journal.append(Noted(event))
    if journal.dropped:
        raise PlayheadError(f"part of the tape could not be written to {home.journal}. Free space, and import again.")


def record_score(home: Home, run: str, score: Scored) -> None:
    scrubber = Scrubber(in_environment(os.environ))  # a checker's note may quote an error
    score = replace(score, name=scrubber.text(score.name)[:LONGEST_NAME], note=scrubber.text(score.note)[:LONGEST_NOTE])
    hand_over(home, Noted(score.as_event(run, now(), new_id())))


def hand_over(home: Home, entry: Entry) -> None:
    """To whichever process is the recorder, now or next."""
    with JournalWriter(home) as journal:
        journal.append(entry)
    if journal.dropped:
        raise PlayheadError(f"could not write to {home.journal}. Free some space, and try again.")
