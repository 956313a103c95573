"""The proxy's ASGI app.

A call takes these steps:

1. `Admission` checks its head, and refuses it if it may not pass. A refused call is not recorded.
2. The transports prepare it, and its request is journaled.
3. A `ResponseForwarder` sends it and streams the response back.

Bodies pass byte for byte, compressed or not. Only hop-by-hop and `x-playhead-*` headers are dropped. Playhead's own
errors have the shape of the API that was called, so that the SDK shows their message.
"""

import asyncio
import contextlib
import time
from collections import Counter

from msgspec.structs import replace

from playhead.journal.entries import Entry, Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.access import Access
from playhead.proxy.addressing import OWN_PATH_SEGMENT, RequestTarget
from playhead.proxy.admission import (
    HEALTH,
    Admission,
    LocalServer,
    RefusedError,
    check_guest,
    check_upstream_has_key,
    is_for_spans,
    read_limited_body,
)
from playhead.proxy.forwarder import ResponseForwarder, start_capture
from playhead.proxy.ingest import AgentRoutes, HandoffCallback
from playhead.proxy.keys import KeyRing
from playhead.proxy.peer import Peer
from playhead.proxy.settings import ScrubberFactory, Settings
from playhead.proxy.traces import send_otlp_refusal
from playhead.proxy.transports.base import PreparedCall, Transport, UpstreamRequest
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Exchange, Headers, Request, new_id, now
from playhead.schemas.projects import project_of, without_project
from playhead.wire import mcp
from playhead.wire.paths import generates_output
from playhead.wire.providers.registry import detect_api, get_provider

# The upstream's connection gets its own `host` and `content-length`. `expect` was answered when the body was read.
_NOT_FORWARDED = ("host", "content-length", "expect")


class ProxyApp:
    """Records and relays calls.

    If `run` is given, every call belongs to that run. If `scrubber` is given, all calls share it. Otherwise each call
    gets its own scrubber.
    """

    def __init__(
        self,
        settings: Settings,
        transport: Transport,
        sink: Sink,
        *,
        run: str | None = None,
        scrubber: Scrubber | None = None,
        is_replay: bool = False,
        on_handoff: HandoffCallback | None = None,
        access: Access | None = None,
        local_server: LocalServer | None = None,
        keys: KeyRing | None = None,
    ) -> None:
        access = access or Access()
        self.relayed = 0
        self.refused: Counter[str] = Counter()
        """The number of refused calls, by error code."""
        self._transport = transport
        self._sink = sink
        self._run = run
        self._is_replay = is_replay
        self._scrubbers = ScrubberFactory(scrubber, access.token)
        self._admission = Admission(access, local_server, keys)
        self._listening_calls: set[asyncio.Task[None]] = set()
        self.agent_routes = AgentRoutes(transport, sink, self._scrubbers, is_replay, on_handoff)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Use new settings from the next call on. Any thread may call this."""
        self._settings = settings
        self._scrubbers.redactor = Redactor.from_settings(settings.config.redact)

    async def drain(self) -> None:
        """Prepare to stop listening. MCP event streams are ended, since they would never end by themselves."""
        for task in self._listening_calls:
            task.cancel()
        await self.agent_routes.drain()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["path"] == HEALTH:
            await asgi.send_json(send, 200, b"{}")
            return

        connection = asgi.AsgiConnection(scope, receive, send)
        try:
            # The request is read in another method, so that no variable here holds its body during a long stream.
            forwarder = await self._accept(connection)
        except RefusedError as refusal:
            self.refused[refusal.code] += 1
            await _send_refusal(refusal, connection)
            return
        if forwarder is None:
            return

        await forwarder.forward()
        if not forwarder.has_responded:
            await asgi.drop_connection(connection)

    async def _accept(self, connection: asgi.AsgiConnection) -> ResponseForwarder | None:
        """Read and journal a request. Returns None if there is nothing to relay. Raises `RefusedError`."""
        scope = connection.scope
        settings = self._settings
        target = self._assign_run(await self._admission.admit(scope, settings.config))
        is_guest = await self._admission.is_guest(scope, target)
        if is_guest and self._is_replay:
            raise RefusedError(403, "forbidden", "this replay belongs to another user. Run the agent as that user.")

        replay_url = await self._find_replay_of_caller(scope)
        if replay_url:
            settings = settings.for_call_passed_to(target.upstream, f"{replay_url}/{target.upstream}")
        if target.upstream == OWN_PATH_SEGMENT and (is_for_spans(scope) or not replay_url):
            await self.agent_routes.handle(target, connection, settings)
            return None
        if target.has_secret_as_api_key and not replay_url:
            check_upstream_has_key(settings, target.upstream)

        body = await read_limited_body(connection.receive, settings.config)
        if body is None:
            return None
        request = Request(scope["method"], target.path, _request_headers(scope, is_guest), body)
        if is_guest:
            check_guest(settings, target.upstream, request)
            settings = settings.for_guest()
        if self._admission.is_recorded_elsewhere(scope):
            settings = settings.for_call_recorded_elsewhere()

        self.relayed += 1
        return await self._open_call(self._new_call(settings, target, request), connection)

    def _new_call(self, settings: Settings, target: RequestTarget, request: Request) -> PreparedCall:
        api = detect_api(request)
        url = settings.config.upstreams[target.upstream].url
        counts_towards_limits = api or generates_output(request)
        exchange = Exchange(
            id=new_id(),
            started_at=now(),
            upstream=target.upstream,
            url=url,
            request=request,
            labels=target.labels,
            prices=settings.config.prices,
            rules=settings.rules,
            limits=settings.limits if counts_towards_limits else None,
        )
        return PreparedCall(
            exchange=exchange,
            outgoing=UpstreamRequest(target.upstream, url, request),
            api=api,
            settings=settings,
            sink=_DISCARD if settings.is_recorded_elsewhere else self._sink,
            is_listening=not api and mcp.is_listening(request),
            key=target.key,
        )

    async def _open_call(self, call: PreparedCall, connection: asgi.AsgiConnection) -> ResponseForwarder:
        """Let the transports prepare the call, and journal its request."""
        project = call.exchange.labels.project
        scrubber = self._scrubbers.for_relayed_call(project)
        arrived_at = time.perf_counter()
        scrubber.learn(call.settings.keys.values())
        call = await self._transport.prepare(call)
        capture = await start_capture(call, scrubber, arrived_at)
        self._scrubbers.remember_call_secrets(scrubber, project)

        if call.is_listening:
            task = asyncio.current_task()
            assert task
            self._listening_calls.add(task)
            task.add_done_callback(self._listening_calls.discard)
        return ResponseForwarder(call, self._transport, capture, connection.receive, connection.send)

    async def _find_replay_of_caller(self, scope: asgi.Scope) -> str | None:
        """Return the URL of the replay that the caller runs under, if it runs under one.

        A replayed agent may have the URL of `serve` in its code. `serve` then passes its calls on to the replay.
        """
        if self._run is not None or self._admission.is_recorded_elsewhere(scope):
            return None
        peer: Peer = scope[asgi.PEER]
        return await peer.replay_url()

    def _assign_run(self, target: RequestTarget) -> RequestTarget:
        """Label the call with the id under which its run is stored. Events, limits and stops all use that id."""
        labels = target.labels
        if self._run is not None:
            tags = dict(labels.tags)
            if labels.run:
                tags["run"] = without_project(labels.run)
            return replace(target, labels=replace(labels, run=self._run, tags=tags, project=project_of(self._run)))
        if not labels.run:
            return target
        return replace(target, labels=replace(labels, run=self._scrubbers.stored_run_id(labels.run)))


class _DiscardingSink:
    """Takes the journal entries of a call that another proxy records."""

    def append(self, entry: Entry) -> None:
        pass


_DISCARD = _DiscardingSink()


async def _send_refusal(refusal: RefusedError, connection: asgi.AsgiConnection) -> None:
    scope = connection.scope
    if is_for_spans(scope):
        with contextlib.suppress(TimeoutError):  # To close the connection with bytes unread would lose the error.
            await asyncio.wait_for(asgi.read_body_start(connection.receive, 0), 0.1)
        await send_otlp_refusal(refusal, connection)
        return
    request = Request(scope["method"], scope["path"], asgi.decode_headers(scope["headers"]))
    body = get_provider(detect_api(request)).error_body(refusal.status, refusal.code, refusal.message)
    if refusal.status != 503:
        await asgi.send_json(connection.send, refusal.status, body, [asgi.NO_RETRY])
        return

    # The proxy is full, so this connection is closed. To close it with bytes unread would reset it and lose the error.
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asgi.read_body_start(connection.receive, 0), 1)
    await asgi.send_json(connection.send, 503, body, [(b"retry-after", b"1"), (b"connection", b"close")])


def _request_headers(scope: asgi.Scope, is_guest: bool) -> Headers:
    """Return the headers that go on to the upstream, and the two Playhead headers that are recorded."""
    kept = []
    if is_guest:
        kept.append((own_headers.GUEST, "1"))
    for name, value in asgi.decode_headers(asgi.end_to_end_headers(scope["headers"])):
        is_dropped = name in _NOT_FORWARDED or name.startswith(own_headers.PREFIX)
        if not is_dropped or name == own_headers.WITHIN:
            kept.append((name, value))
    return tuple(kept)
