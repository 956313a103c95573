"""Assembles a proxy, and runs it. `serve`, `run`, replays and experiments all start their proxy here."""

import asyncio
import contextlib
import enum
import logging
import re
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from playhead.client.shim.hosts import Host, announce_host
from playhead.formats.pieces import SplitBody, split_body
from playhead.formats.recording import Recording, with_request_body
from playhead.journal.entries import (
    AttemptEntry,
    EndEntry,
    Entry,
    EventEntry,
    ExchangeAssembler,
    RequestEntry,
    ResponseEntry,
    Sink,
    SpanEntry,
    interruption,
)
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.access import Access
from playhead.proxy.admission import NO_WEBSOCKET, LocalServer
from playhead.proxy.app import ProxyApp
from playhead.proxy.forwarder import ResponseForwarder, start_capture
from playhead.proxy.ingest import HandoffCallback
from playhead.proxy.keys import KeyRing
from playhead.proxy.server import Server, listen, local_url
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import PreparedCall, Transport
from playhead.schemas.events import EventData, Exited, Started
from playhead.schemas.exchange import Exchange, new_id, now
from playhead.schemas.projects import DEFAULT_PROJECT, run_id_in, without_project
from playhead.session.coding_agents import with_proxy_arguments
from playhead.session.environment import point_at_proxy
from playhead.session.terminal import block_signals, run_in_terminal
from playhead.wire.providers.registry import get_provider

_GRACE_SECONDS = 1
_NOT_MOUNTED = (
    "no trial is running at this address. Use the whole base URL, and only the one that this process was given."
)


@dataclass
class _MountedApp:
    """One proxy on the listener, with its calls in flight."""

    app: ProxyApp
    calls: set[asyncio.Task[Any]] = field(default_factory=set)
    loop: asyncio.AbstractEventLoop | None = None
    """Known from its first call."""

    async def end_calls(self) -> None:
        """Give the calls a second to finish, and then cancel the unfinished calls."""
        if self.calls:
            await asyncio.wait(self.calls, timeout=_GRACE_SECONDS)
        unfinished = list(self.calls)
        for call in unfinished:
            call.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)


class SharedListener:
    """Serves many proxies on one port and one event loop, each under a path of its own.

    An experiment has too many trials to give each a server, which takes tenths of a second to start and stop. Sharing
    one loop also lets the trials share their connections and their `max_concurrent` queues. `close` runs on that loop
    once the listener has stopped serving.
    """

    def __init__(self, close: Callable[[], Awaitable[None]]) -> None:
        self._mounted: dict[bytes, _MountedApp] = {}
        self._socket = listen("127.0.0.1", 0)
        self._server = Server(self, _GRACE_SECONDS, close=close)
        self._url = local_url(self._socket)
        self._thread = threading.Thread(target=self._server.run_on, args=(self._socket,), daemon=True)

    def __enter__(self) -> Self:
        with block_signals():
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._server.stop()
        self._thread.join()
        self._socket.close()

    @contextlib.contextmanager
    def mount(self, app: ProxyApp) -> Iterator[str]:
        """Serve a proxy under a new path, and yield its URL. Leaving the context ends all of the proxy's calls."""
        name = new_id()
        mounted = _MountedApp(app)
        self._mounted[name.encode()] = mounted
        try:
            yield f"{self._url}/{name}"
        finally:
            del self._mounted[name.encode()]
            if mounted.loop:
                asyncio.run_coroutine_threadsafe(mounted.end_calls(), mounted.loop).result()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        name, _, rest = scope["raw_path"][1:].partition(b"/")
        mounted = self._mounted.get(name)
        if not mounted:
            await asgi.send_json(
                send, 404, get_provider(None).error_body(404, "unknown_upstream", _NOT_MOUNTED), [asgi.NO_RETRY]
            )
            return

        call = asyncio.current_task()
        assert call
        mounted.loop = asyncio.get_running_loop()
        mounted.calls.add(call)
        call.add_done_callback(mounted.calls.discard)
        scope["raw_path"] = b"/" + rest
        scope["path"] = scope["path"][len(name) + 1 :]
        await mounted.app(scope, receive, send)


log = logging.getLogger(__name__)

_RUN_GRACE_SECONDS = 1
_SCRUBBED_STDERR_BYTES = 2**16
_RECORDED_STDERR_LENGTH = 4000
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")


class SessionMode(enum.Enum):
    """What a session is for. Hooks and MCP shims are told the mode, since a replay must not run a tool without
    permission.
    """

    RECORD = enum.auto()
    OFFLINE_REPLAY = enum.auto()
    LIVE_REPLAY = enum.auto()


class ProxySession:
    """A proxy that sends calls through `transport`, and journals them to `sink`.

    This class records any number of runs, as `serve` needs. The subclass `RunSession` records a single run.
    """

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        sink: Sink,
        *,
        mode: SessionMode = SessionMode.RECORD,
        on_handoff: HandoffCallback | None = None,
        access: Access | None = None,
        local_server: LocalServer | None = None,
        keys: KeyRing | None = None,
        run_id: str | None = None,
        scrubber: Scrubber | None = None,
    ) -> None:
        self._transport = transport
        self._is_replay = mode is not SessionMode.RECORD
        self.app = ProxyApp(
            settings,
            transport,
            sink,
            run=run_id,
            scrubber=scrubber,
            is_replay=self._is_replay,
            on_handoff=on_handoff,
            access=access,
            local_server=local_server,
            keys=keys,
        )

    def create_server(self, grace_seconds: int) -> Server:
        """Return a server for this proxy. It closes the transport when it has stopped."""
        return Server(self.app, grace_seconds, drain=self.app.drain, close=self._transport.close)

    @contextlib.contextmanager
    def listen(self, on: socket.socket | SharedListener) -> Iterator[str]:
        """Serve in the background for as long as the context lasts, and yield the proxy's URL.

        A socket is closed afterwards, and so is the transport. On a shared listener both stay open.
        """
        if isinstance(on, SharedListener):
            with on.mount(self.app) as url:
                yield url
            return

        server = self.create_server(_RUN_GRACE_SECONDS)
        thread = threading.Thread(target=server.run_on, args=(on,), daemon=True)
        with on:
            with block_signals():
                thread.start()
            try:
                yield local_url(on)
            finally:
                server.stop()
                thread.join()


@dataclass(frozen=True)
class SessionResult:
    """How a recorded command went."""

    recording: Recording
    exit_code: int
    refused: int
    """The number of calls that the proxy refused, such as those to an unknown upstream."""
    complaints: list[str]
    """What hooks have reported when they could not use a result from the tape."""
    was_interrupted: bool = False


class RunSession(ProxySession):
    """A proxy that records one new run, and keeps its own copy of it in `buffer`.

    So a summary, a tape or a verdict needs no store, and any number of sessions can run at once. With no `journal`, the
    run exists only in `buffer`. One scrubber serves all calls, since a process may repeat a credential in another
    provider's prompt, or in a traceback.

    A run that quotes another run, as a replay or a judge's call does, must be given that run's `project`.
    """

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        journal: Sink | None,
        scrubber: Scrubber,
        *,
        mode: SessionMode = SessionMode.RECORD,
        on_handoff: HandoffCallback | None = None,
        run_id: str | None = None,
        project: str = DEFAULT_PROJECT,
    ) -> None:
        self.run_id = run_id or run_id_in(project, new_id())
        self.buffer = RunBuffer(Recording(self.run_id), journal)
        self.scrubber = scrubber
        self._mode = mode
        super().__init__(
            settings, transport, self.buffer, mode=mode, on_handoff=on_handoff, run_id=self.run_id, scrubber=scrubber
        )

    @property
    def hook_names(self) -> set[str]:
        """The names of the hooks that have announced themselves."""
        return self.app.agent_routes.hook_names

    def run(self, started: Started, paths: Mapping[str, str], environment: Mapping[str, str]) -> SessionResult:
        """Run `started.command` in the user's terminal, with its calls going through this proxy."""
        with self.serve_command(started, paths, environment) as command_environment:
            command = with_proxy_arguments(started.command, command_environment)
            process = run_in_terminal(command, command_environment)
        return self.finish(process.exit_code, process.stderr, process.was_interrupted)

    @contextlib.contextmanager
    def serve_command(
        self,
        started: Started,
        paths: Mapping[str, str],
        environment: Mapping[str, str],
        on: socket.socket | SharedListener | None = None,
    ) -> Iterator[dict[str, str]]:
        """Serve a command that the caller starts, and yield the environment to start it with.

        Each variable in `paths` is pointed at its path on the proxy. Call `finish` when the command has ended.
        """
        on = on or listen("127.0.0.1", 0)
        with block_signals():  # The journal starts a thread at its first entry.
            self.record_start(started)
        with contextlib.ExitStack() as announcement, self.listen(on) as url:
            # `playhead mcp` finds a proxy by its process's id. Where several share a process, it needs the run too.
            run_id = without_project(self.run_id) if isinstance(on, SharedListener) else ""
            host = Host(url, self._is_replay, self._mode is SessionMode.OFFLINE_REPLAY)
            is_announced = announcement.enter_context(announce_host(host, run_id))
            if not is_announced and not run_id:
                log.warning("neither /tmp nor ~/.cache is writable, so `playhead mcp` finds this only by PLAYHEAD_URL")
            yield point_at_proxy(url, paths, environment, self._is_replay)
        self.buffer.end_open_calls()

    async def send(self, call: PreparedCall, timeout_seconds: float) -> tuple[Exchange, bytes]:
        """Make one call with no socket. Returns it as it was recorded, and the response's body before scrubbing."""
        call = await self._transport.prepare(call)
        capture = await start_capture(call, self.scrubber)
        body = bytearray()

        async def disconnect_after_timeout() -> asgi.Message:
            await asyncio.sleep(timeout_seconds)
            return {"type": "http.disconnect"}

        async def collect(message: asgi.Message) -> None:
            body.extend(message.get("body", b""))

        forwarder = ResponseForwarder(call, self._transport, capture, disconnect_after_timeout, collect)
        # A forwarder swallows a cancellation, so it runs in a separate task. Cancelling this task then reaches the
        # caller.
        task = asyncio.ensure_future(forwarder.forward())
        try:
            await asyncio.shield(task)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        recorded = self.buffer.recording.call(call.exchange.id)
        assert recorded
        return recorded[0], bytes(body)

    def record_start(self, started: Started) -> None:
        scrubbed = replace(
            started,
            command=self.scrubber.scrub_command(started.command),
            tags=self.scrubber.scrub_tags(started.tags),
            inherited_tags=self.scrubber.scrub_tags(started.inherited_tags),
            trial=self.scrubber.scrub_tags(started.trial),
        )
        self.buffer.add_event(scrubbed)

    def finish(self, exit_code: int, stderr: bytes = b"", was_interrupted: bool = False) -> SessionResult:
        """Record that the command has ended, with the end of its stderr."""
        text = _TERMINAL_CODES.sub("", stderr[-_SCRUBBED_STDERR_BYTES:].decode("utf-8", "replace"))
        # It is scrubbed before it is shortened, so that no key is cut in two.
        text = self.scrubber.scrub_text(text, is_error=True)[-_RECORDED_STDERR_LENGTH:]
        self.buffer.add_event(Exited(exit_code, text))
        complaints = self.app.agent_routes.restore_failures
        # A client such as Codex tries a WebSocket first, and then sends the same call over HTTP.
        refused = self.app.refused.total() - self.app.refused[NO_WEBSOCKET]
        return SessionResult(self.buffer.recording, exit_code, refused, complaints, was_interrupted)


class RunBuffer:
    """A sink that builds a `Recording` of one run, and passes each entry on to the journal if there is one."""

    def __init__(self, recording: Recording, journal: Sink | None) -> None:
        self.recording = recording
        self.has_calls_in_spans = False
        """Whether a span has reported a call. Only the store makes steps of those, so `recording` lacks them."""
        self._journal = journal
        self._calls = ExchangeAssembler[SplitBody]()

    def append(self, entry: Entry) -> bool | None:
        is_kept = self._journal.append(entry) if self._journal else None
        match entry:
            case EventEntry() if entry.event.run:  # A policy's text belongs to the store, and to no run.
                self.recording.events.append(entry.event)
            case RequestEntry(exchange):
                self._calls.open(with_request_body(exchange, b""), split_body(exchange.request.body))
            case AttemptEntry() | EndEntry():
                self._calls.apply(entry)
            case ResponseEntry():
                call = self._calls.apply(entry)
                assert call
                self.recording.add(call.exchange, call.context)
            case SpanEntry() if entry.exchange:
                self.has_calls_in_spans = True
        return is_kept

    def add_event(self, data: EventData, event_id: str | None = None) -> None:
        self.append(EventEntry(data.as_event(self.recording.run, now(), event_id)))

    def end_open_calls(self) -> None:
        """Mark the calls with no response as interrupted. The proxy may have stopped while journaling a call."""
        for call_id in self._calls.open_ids:
            call = self._calls.get(call_id)
            if call and call.exchange.in_flight:
                self.append(interruption(call_id))
