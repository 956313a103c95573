"""Sends a journal's runs to a store that does not read that journal, such as a server's."""

from collections.abc import Iterator

import filelock

from playhead.config.home import Home
from playhead.formats.recording import Recording
from playhead.journal import frames
from playhead.journal.entries import AttemptEntry, EndEntry, Entry, EventEntry, RequestEntry, ResponseEntry
from playhead.journal.folder import JournalFolder
from playhead.operations.store import Store
from playhead.operations.transfer import REPORT_KINDS, import_batch
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Event
from playhead.session.session import RunBuffer

_RUNS_PER_REQUEST = 20


def upload_journal(home: Home, store: Store) -> None:
    """Send what each finished writer has recorded, and then remove its files. Sending twice changes nothing."""
    folder = JournalFolder(home.journal)
    with filelock.FileLock(home.recorder_lock):
        for writer in folder.writers():
            if folder.is_alive(writer):
                continue
            recordings, reports = _assemble(_read_entries(folder, writer))
            for start in range(0, len(recordings), _RUNS_PER_REQUEST):
                _send(store, recordings[start : start + _RUNS_PER_REQUEST], [])
            if reports:
                _send(store, [], reports)
            folder.remove(writer)


def _send(store: Store, recordings: list[Recording], reports: list[Event]) -> None:
    if problem := store.perform(import_batch, recordings, reports).problem:
        raise PlayheadError(problem)


def _read_entries(folder: JournalFolder, writer: str) -> Iterator[Entry]:
    for number in folder.file_numbers(writer):
        path = folder.file_path(writer, number)
        with path.open("rb", buffering=0) as file:
            for frame in list(frames.walk(file, 0, path.stat().st_size, True)):
                if frame.kind != frames.SEAL and (entry := frames.unpack(file, frame)):
                    yield entry


def _assemble(entries: Iterator[Entry]) -> tuple[list[Recording], list[Event]]:
    """Return the runs of one writer, and the latest form of each of its reports. Its calls all have a run's label."""
    buffers: dict[str, RunBuffer] = {}
    buffer_of_call: dict[str, RunBuffer] = {}
    reports: dict[str, Event] = {}

    def get_buffer(run: str) -> RunBuffer:
        if run not in buffers:
            buffers[run] = RunBuffer(Recording(run), journal=None)
        return buffers[run]

    for entry in entries:
        match entry:
            case EventEntry(event) if event.run:
                get_buffer(event.run).append(entry)
            case EventEntry(event) if event.kind in REPORT_KINDS:
                reports[event.id] = event
            case RequestEntry(exchange) if exchange.labels.run:
                buffer_of_call[exchange.id] = get_buffer(exchange.labels.run)
                buffer_of_call[exchange.id].append(entry)
            case AttemptEntry() | ResponseEntry() | EndEntry() if entry.id in buffer_of_call:
                buffer_of_call[entry.id].append(entry)

    for buffer in buffers.values():
        buffer.end_open_calls()
    return [buffer.recording for buffer in buffers.values()], list(reports.values())
