"""The store for a single command, with the journal taken in first."""

import contextlib
import logging
import time
from collections.abc import Iterator

from playhead.journal.entries import Imported, Noted
from playhead.journal.folder import JournalFolder
from playhead.journal.scrub import Scrubber
from playhead.journal.tail import pending
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config
from playhead.schemas.errors import PlayheadError
from playhead.schemas.home import Home
from playhead.schemas.recording import Recording
from playhead.store.connection import connect
from playhead.store.database import Database

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 15


@contextlib.contextmanager
def current_store(home: Home, config: Config) -> Iterator[Database]:
    """It holds all that was recorded before this call, whether or not a `serve` is running."""
    folder, asked_at = JournalFolder(home.journal), time.time_ns() // 1000
    with connect(home, config) as connection:
        if connection.writable:
            recorder = Recorder(folder, connection.writable, config.prices)
            while recorder.take_batch() and pending(folder, asked_at):
                pass
        else:
            _wait_for_the_recorder(folder, asked_at)
        yield connection.database


def _wait_for_the_recorder(folder: JournalFolder, asked_at: int) -> None:
    before, deadline = 0, 0.0
    while left := pending(folder, asked_at):
        if left != before:
            before, deadline = left, time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > deadline:
            log.warning("%d journal entries are not in the store yet, so this may be incomplete", left)
            return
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
