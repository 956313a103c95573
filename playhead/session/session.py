"""A proxy of one's own around a command: what `run` and `replay` have in common.

A process's own copy of the run that it records.
"""

import contextlib
import logging
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.client.shim.hosts import Host, announced
from playhead.formats.pieces import SplitBody, cut
from playhead.formats.recording import Recording, with_request_body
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
from playhead.journal.scrub import Scrubber
from playhead.proxy.app import ProxyApp
from playhead.proxy.server import Server, listen, url_of
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import Transport
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas.events import EventData, Exited, Started
from playhead.schemas.exchange import Exchange, new_id, now
from playhead.schemas.settings import Config
from playhead.session.environment import pointed_at
from playhead.session.listener import SharedListener
from playhead.session.process import signals_held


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


log = logging.getLogger(__name__)

_KEPT_STDERR = 4000
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")


@dataclass(frozen=True)
class SessionResult:
    recording: Recording
    exit_code: int
    refused: int  # calls that never reached the source, such as those to an unknown upstream
    complaints: list[str]  # of hooks that could not use what a tape had


class ProxySession:
    """It records one new run.

    One scrubber serves all calls: a process may repeat a credential in another provider's prompt, or in a traceback.
    """

    def __init__(
        self,
        config: Config,
        source: Transport,
        journal: Sink | None,
        scrubber: Scrubber,
        steering: TransportStack | None,
        settings: Settings | None = None,
    ) -> None:
        """`settings` are for many proxies that share a Steering, which then adopts nothing."""
        self._source = source
        self._is_offline = source.is_replay and steering is None
        self._scrubber = scrubber
        self._copy = RunBuffer(Recording(new_id()), journal)
        self.run = self._copy.recording.run
        self._relay = ProxyApp(config, source, self._copy, self.run, scrubber, steering=steering, settings=settings)

    @property
    def hooks(self) -> set[str]:
        """The names of the hooks that have announced themselves."""
        return self._relay.reported.hooks

    @contextlib.contextmanager
    def serving(
        self,
        started: Started,
        paths: Mapping[str, str],
        environment: Mapping[str, str],
        listener: socket.socket | None = None,
    ) -> Iterator[dict[str, str]]:
        """Yields the environment with each variable in `paths` pointed at its path on the proxy."""
        source, server = self._source, Server(self._relay, grace=1, drain=self._relay.drain)
        listener = listener or listen("127.0.0.1", 0)
        url = url_of(listener)
        with listener, announced(Host(url, source.is_replay, self._is_offline)) as is_announced:
            if not is_announced:
                log.warning("neither /tmp nor ~/.cache is writable, so `playhead mcp` finds this only by PLAYHEAD_URL")
            thread = threading.Thread(target=server.run_on, args=(listener, source.close), daemon=True)
            with signals_held():
                self._note_the_start(started)
                thread.start()
            try:
                yield pointed_at(url, paths, environment, source.is_replay)
            finally:
                server.stop()
                thread.join()
        self._copy.end_open_calls()

    @contextlib.contextmanager
    def serving_on(
        self, board: SharedListener, started: Started, paths: Mapping[str, str], environment: Mapping[str, str]
    ) -> Iterator[dict[str, str]]:
        """As `serving`, beside other proxies of this process. Its source stays open."""
        is_replay = self._source.is_replay
        self._note_the_start(started)
        with board.line(self._relay) as url, announced(Host(url, is_replay), self.run):
            yield pointed_at(url, paths, environment, is_replay)
        self._copy.end_open_calls()

    def _note_the_start(self, started: Started) -> None:
        command = self._scrubber.command(started.command)
        tags, inherited, trial = map(self._scrubber.tags, (started.tags, started.inherited_tags, started.trial))
        self._copy.note(replace(started, command=command, tags=tags, inherited_tags=inherited, trial=trial))

    def outcome(self, code: int, stderr: bytes) -> SessionResult:
        """Notes the command's end."""
        said = _TERMINAL_CODES.sub("", stderr.decode("utf-8", "replace"))
        # Scrubbed before it is shortened, so that no key is cut in two.
        self._copy.note(Exited(code, self._scrubber.text(said, is_error=True)[-_KEPT_STDERR:]))
        return SessionResult(self._copy.recording, code, self._relay.refused.total(), self._relay.reported.complaints)
