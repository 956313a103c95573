"""The proxy's ASGI app. `admission` takes a call, `dispatch` sends it on, and `passage` carries the reply back.

Opens a call's record and sends it on its way: straight, through a queue, along a route, or nowhere.
"""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections import Counter

from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.journal.entries import Entry, Sink
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.policy.routes import sends_data_to_a_provider
from playhead.proxy import asgi
from playhead.proxy.access import Access, Peer
from playhead.proxy.addressing import OWN_ROUTES, RequestTarget, as_named
from playhead.proxy.admission import HEALTH, Admission, RefusedError, check_guest, too_large
from playhead.proxy.forwarder import ResponseForwarder, open_record
from playhead.proxy.ingest import PostedEvents, ReportedCalls
from playhead.proxy.local_server import LocalServer
from playhead.proxy.run_usage import Reader
from playhead.proxy.settings import Scrubbers, Settings
from playhead.proxy.transports.base import (
    NO_RETRY,
    Answering,
    DeclinedError,
    ManagedResponse,
    ResponseStream,
    Transport,
    UpstreamRequest,
    cued,
    refused,
)
from playhead.proxy.transports.concurrency import ConcurrencyLimiter
from playhead.proxy.transports.limits import LimitedCall, RunLimiter
from playhead.proxy.transports.routing import RoutePlan
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas import headers as own_headers
from playhead.schemas.apis import Api
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Checked, HandedOff, HookRequest, read_posted
from playhead.schemas.exchange import Exchange, Fault, Headers, Request, new_id, now
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.settings import Config, Upstream
from playhead.wire import mcp
from playhead.wire.errors import error_body
from playhead.wire.providers.registry import DIALECTS, api_of, generates


class Dispatcher:
    def __init__(self, source: Transport, scrubbers: Scrubbers, steering: TransportStack | None) -> None:
        self._source = source
        self._scrubbers = scrubbers
        self._steering = steering
        self._endless: set[asyncio.Task[None]] = set()

    def end_the_endless(self) -> None:
        for task in self._endless:
            task.cancel()

    async def open(
        self, settings: Settings, target: RequestTarget, request: Request, sink: Sink, connection: asgi.AsgiConnection
    ) -> ResponseForwarder:
        """Give it to `carry` at once. They are apart so that nothing but the passage holds on to the request."""
        name, api = target.upstream, api_of(request)
        upstream, is_endless = settings.config.upstreams[name], not api and mcp.is_listening(request)
        steering = None if is_endless else self._steering  # an MCP client's stream would hold its slot for good
        exchange = Exchange(
            id=new_id(),
            started_at=now(),
            upstream=name,
            url=upstream.url,
            request=request,
            labels=target.labels,
            prices=settings.config.prices,
            rules=settings.rules,
            limits=settings.limits if (api or generates(request)) else None,
        )
        scrubber, began = self._scrubbers.for_relayed(), time.perf_counter()
        scrubber.learn(settings.keys.values())
        halt, plan, cue = None, None, self._source.cue(exchange)
        if cue:
            exchange, request = cue.exchange, cue.request
            steering, settings = (
                None if exchange.replayed else steering,
                dataclasses.replace(settings, policy=None) if cue.answer else settings,
            )
        limited = None
        if steering and not settings.is_recorded_elsewhere:
            exchange, halt, plan = await _routed(steering, settings, api, exchange, request, sink)
            limited = steering.limiter.track(exchange, has_limits=exchange.limits is not None)
            sink = _read_back(steering, sink, plan, limited)
        if halt or plan or exchange.replayed or exchange.swapped:
            call = UpstreamRequest(name, upstream.url, request)
        elif (call := as_named(settings, name, api, request)).usage_added:
            exchange = replace(exchange, usage_added=True)
        terminal = DIALECTS[api].terminal if api else mcp.terminal_of(request)
        capture = Capture(sink, scrubber, exchange.id, settings.config.proxy.max_body_bytes, terminal, began)
        await open_record(capture, exchange)
        self._scrubbers.learn(scrubber)
        answering: Answering = self._source.answer
        if halt:
            answering = functools.partial(refused, halt)
        elif cue and cue.answer:
            answering = cue.answer
        elif steering and plan:
            answering = functools.partial(steering.router.answer, settings, plan, self._source, capture)
        elif steering and upstream.max_concurrent:
            answering = functools.partial(self._in_turn, steering.slots, upstream, capture)
        if steering and limited:
            answering = functools.partial(_once_admitted, steering.limiter, limited, settings.config, answering)
        answering = cued(cue, answering) if cue else answering
        passage = ResponseForwarder(capture, answering, call, connection.receive, connection.send)
        if is_endless and (task := asyncio.current_task()):
            self._endless.add(task)
            task.add_done_callback(self._endless.discard)
        if steering and limited:
            steering.limiter.watch(passage, limited)
        return passage

    async def carry(self, passage: ResponseForwarder) -> None:
        try:
            await passage.carry()
        finally:
            if self._steering:
                self._steering.limiter.release(passage)

    async def _in_turn(
        self, slots: ConcurrencyLimiter, upstream: Upstream, capture: Capture, call: UpstreamRequest
    ) -> ResponseStream:
        attempt, since = Attempt(target=call.upstream, upstream=call.upstream, model=None), time.perf_counter()
        is_queued = slots.is_full(call.upstream)
        try:
            release = await slots.take(call.upstream, upstream)
        except DeclinedError as error:
            attempt = replace(attempt, error=AttemptError(error.fault.kind, error.fault.message))
            raise
        finally:
            if is_queued:
                waited = round((time.perf_counter() - since) * 1000, 3)
                capture.attempt(0, replace(attempt, wait_ms=waited), call.url, call.usage_added)
        try:
            return ManagedResponse(await self._source.answer(call), lambda _: release())
        except BaseException:
            release()
            raise


async def _routed(
    steering: TransportStack, settings: Settings, api: Api | None, exchange: Exchange, request: Request, sink: Sink
) -> tuple[Exchange, Fault | None, RoutePlan | None]:
    """The exchange with what was decided, and why it is refused or where it goes."""
    if not settings.policy or not (api or sends_data_to_a_provider(settings.config, exchange)):
        return exchange, None, None
    decision, planned = await steering.router.plan(settings, api, replace(exchange, request=request))
    steering.router.note_policy(settings.policy, exchange, sink)
    exchange = replace(exchange, decision=decision)
    if isinstance(planned, Fault):
        return exchange, planned, None
    return exchange, None, planned


def _read_back(steering: TransportStack, sink: Sink, plan: RoutePlan | None, limited: LimitedCall | None) -> Sink:
    """The sink for a call's entries, which also shows them to whatever needs its reply."""
    readers: list[Reader] = []
    if plan and plan.needs.leaves_state:
        readers.append(steering.router.holders.learn)
    if limited and limited.needs_its_reply:
        readers.append(functools.partial(steering.limiter.read_reply, limited))
    return steering.read_back.around(sink, readers, limited.opened if limited else None)


async def _once_admitted(
    limiter: RunLimiter, limited: LimitedCall, config: Config, answering: Answering, call: UpstreamRequest
) -> ResponseStream:
    await limiter.admit(limited, config)
    return await answering(call)


# Set anew for the upstream's connection. `expect` was answered when the body was read.
_NOT_FORWARDED = ("host", "content-length", "expect")
_OWN_ROUTES = f"POST /{OWN_ROUTES}/checks takes a gate's result, …/tools a tool's call, and …/handoffs a handoff."


class _Nowhere:
    def append(self, entry: Entry) -> None:
        pass


class ProxyApp:
    """`run` puts every call into one run. Each call has a Scrubber of its own, unless one is given for all."""

    def __init__(
        self,
        config: Config,
        source: Transport,
        sink: Sink,
        run: str | None = None,
        scrubber: Scrubber | None = None,
        announced: LocalServer | None = None,
        steering: TransportStack | None = None,
        settings: Settings | None = None,
        access: Access | None = None,
    ) -> None:
        self._steering = steering
        self._sink = sink
        self._run = run
        self._is_replay = source.is_replay
        self._scrubbers = Scrubbers(scrubber, access.token if access else None)
        self._admission = Admission(access or Access(), announced)
        self._dispatcher = Dispatcher(source, self._scrubbers, steering)
        self._posted = PostedEvents(sink, self._scrubbers, steering)
        self.reported = ReportedCalls(config, source, sink, self._scrubbers, steering)
        self.relayed = 0
        self.refused: Counter[str] = Counter()  # by the error's code
        self.configure(config, settings)

    def configure(self, config: Config, adopted: Settings | None = None) -> None:
        """From any thread. A call keeps the settings that it began with. Raises PlayheadError for unusable ones."""
        self._settings = adopted or (self._steering.adopt(config) if self._steering else Settings.plain(config))
        self.reported.config = config
        self._scrubbers.redactor = Redactor.of(config.redact)

    async def drain(self) -> None:
        """Before the proxy stops listening. An MCP client's stream would only use up the time that calls get to end."""
        self._dispatcher.end_the_endless()
        await self.reported.drain()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["path"] == HEALTH:
            await asgi.respond(send, 200, b"{}")
        elif passage := await self._take(asgi.AsgiConnection(scope, receive, send)):
            await self._dispatcher.carry(passage)
            if not passage.began:
                await asgi.hang_up(scope, receive)

    async def _take(self, connection: asgi.AsgiConnection) -> ResponseForwarder | None:
        """None unless it is a call to be relayed."""
        settings, scope = self._settings, connection.scope
        try:
            target = self._in_its_run(await self._admission.admit(scope, settings.config))
            is_guest = await self._admission.is_guest(scope)
            if is_guest and self._is_replay:
                raise RefusedError(403, "forbidden", "this replay belongs to another user. Run the agent as that user.")
            if replay := await self._replay_of(scope):
                settings = Settings.passing_to(settings.config, target.upstream, f"{replay}/{target.upstream}")
            elif target.upstream == OWN_ROUTES:
                await self._take_own(target, connection, settings.config)
                return None
            if (body := await _read(connection.receive, settings.config)) is None:
                return None
            request = Request(scope["method"], target.path, _recorded_headers(scope, is_guest), body)
            if is_guest:
                check_guest(settings, target.upstream, request)
                settings = settings.for_guest()
        except RefusedError as refusal:
            self.refused[refusal.code] += 1
            await _refuse(refusal, connection)
            return None
        if self._admission.is_recorded(scope):  # a private proxy has routed it, with labels that are gone here
            settings = dataclasses.replace(settings, policy=None, limits=None, is_recorded_elsewhere=True)
        sink = _Nowhere() if settings.is_recorded_elsewhere else self._sink
        self.relayed += 1
        return await self._dispatcher.open(settings, target, request, sink, connection)

    async def _replay_of(self, scope: asgi.Scope) -> str | None:
        """A replayed agent may have the URL of `serve` in its code. Its calls then belong to the replay."""
        if self._run is not None or self._admission.is_recorded(scope):
            return None
        peer: Peer = scope[asgi.PEER]
        return await peer.replay_url()

    async def _take_own(self, target: RequestTarget, connection: asgi.AsgiConnection, config: Config) -> None:
        (path, _, query), (scope, receive, send) = target.path.partition("?"), connection
        try:
            match [scope["method"], *path.strip("/").split("/")]:
                case ["POST", "checks"]:
                    await self._posted.take(Checked, target.labels.run, receive, send)
                case ["POST", "handoffs"]:
                    await self._posted.take(HandedOff, target.labels.run, receive, send)
                case ["POST", "hooks"] if self._is_replay:
                    if (body := await _read(receive, config)) is not None:
                        self.reported.hooks.add(read_posted(body, HookRequest).name)
                        await asgi.acknowledge(send)
                case ["POST", "tools", step]:
                    if (body := await asgi.read_start(receive, config.proxy.max_body_bytes)) is not None:
                        await self.reported.end(step, query, body, connection)
                        await asgi.acknowledge(send)
                case ["POST", "tools"] | ["POST", "mcp", _]:
                    if (body := await _read(receive, config)) is not None:
                        server = path.strip("/").partition("/")[2] or None
                        await self.reported.begin(server, target.labels, body, connection)
                case _:
                    raise RefusedError(404, "unknown_route", _OWN_ROUTES)
        except PlayheadError as error:
            raise RefusedError(400, "bad_request", str(error)) from None

    def _in_its_run(self, target: RequestTarget) -> RequestTarget:
        labels = target.labels
        if self._run is None:  # events, limits, orders and notices must all know the run by the id that is stored
            run = labels.run and self._scrubbers.run_id(labels.run)
            return target if run == labels.run else replace(target, labels=replace(labels, run=run))
        tags = labels.tags | ({"run": labels.run} if labels.run else {})
        return replace(target, labels=replace(labels, run=self._run, tags=tags))


async def _refuse(refusal: RefusedError, connection: asgi.AsgiConnection) -> None:
    scope, receive, send = connection
    asked = Request(scope["method"], scope["path"], asgi.decoded(scope["headers"]))
    error = error_body(api_of(asked), refusal.status, refusal.code, refusal.message)
    if refusal.status != 503:
        return await asgi.respond(send, refusal.status, error, [NO_RETRY])
    with contextlib.suppress(TimeoutError):  # a close with bytes unread would take the reply with it
        await asyncio.wait_for(asgi.read_start(receive, 0), 1)
    return await asgi.respond(send, 503, error, [(b"retry-after", b"1"), (b"connection", b"close")])


async def _read(receive: asgi.Receive, config: Config) -> bytes | None:
    try:
        return await asgi.read_body(receive, config.proxy.max_body_bytes)
    except asgi.TooLargeError:
        raise too_large(config) from None


def _recorded_headers(scope: asgi.Scope, is_guest: bool) -> Headers:
    """Those that go on to the upstream, and the two of Playhead's own that belong to the record."""
    kept = [(own_headers.GUEST, "1")] if is_guest else []
    for name, value in asgi.decoded(asgi.end_to_end(scope["headers"])):
        is_dropped = name in _NOT_FORWARDED or name.startswith(own_headers.PREFIX)
        if not is_dropped or name == own_headers.WITHIN:
            kept.append((name, value))
    return tuple(kept)
