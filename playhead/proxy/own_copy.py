"""A process's own copy of the run that it records."""

from playhead.journal.entries import (
    AttemptEntry,
    EndEntry,
    Entry,
    EventEntry,
    RequestEntry,
    ResponseEntry,
    Sink,
    interruption,
    with_attempt,
    with_reply,
)
from playhead.schemas.events import EventData
from playhead.schemas.exchange import Exchange, now
from playhead.schemas.pieces import SplitBody, cut
from playhead.schemas.recording import Recording, with_request_body


class RunBuffer:
    """Keeps what goes to the journal, so that a summary or a tape never waits for the store."""

    def __init__(self, recording: Recording, journal: Sink | None) -> None:
        self.recording = recording
        self._journal = journal
        self._open: dict[str, tuple[Exchange, SplitBody]] = {}

    def note(self, data: EventData, id: str | None = None) -> None:
        self.append(EventEntry(data.as_event(self.recording.run, now(), id)))

    def end_open_calls(self) -> None:
        """One is left if the proxy stopped while a large request was still being written down."""
        for id, (exchange, _) in list(self._open.items()):
            if exchange.in_flight:
                self.append(interruption(id))

    def append(self, entry: Entry) -> None:
        if self._journal:
            self._journal.append(entry)
        match entry:
            case EventEntry() if entry.event.run:  # a policy's text belongs to the store, and to no run
                self.recording.events.append(entry.event)
            case RequestEntry(exchange):
                self._open[exchange.id] = with_request_body(exchange, b""), cut(exchange.request.body)
            case AttemptEntry():
                exchange, body = self._open[entry.id]
                self._open[entry.id] = with_attempt(exchange, entry), body
            case ResponseEntry():
                exchange, body = self._open.pop(entry.id)
                exchange = with_reply(exchange, entry)
                self.recording.add(exchange, body)
                if not entry.final:
                    self._open[entry.id] = exchange, body
            case EndEntry():
                del self._open[entry.id]
