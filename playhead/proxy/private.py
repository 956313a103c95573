"""A proxy of one's own around a command: what `run` and `replay` have in common."""

import contextlib
import logging
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.client.shim.hosts import Host, announced
from playhead.journal.entries import Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy.command import signals_held
from playhead.proxy.own_copy import RunBuffer
from playhead.proxy.relay import ProxyApp
from playhead.proxy.server import Server, listen, url_of
from playhead.proxy.settings import Settings
from playhead.proxy.source import Transport
from playhead.proxy.steering import TransportStack
from playhead.proxy.switchboard import SharedListener
from playhead.proxy.variables import pointed_at
from playhead.schemas.config import Config
from playhead.schemas.exchange import new_id
from playhead.schemas.process import Exited, Started
from playhead.schemas.recording import Recording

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
