"""Opens a call's record and sends it on its way: straight, through a queue, along a route, or nowhere."""

import asyncio
import dataclasses
import functools
import time

from msgspec.structs import replace

from playhead.analysis.routing.bounds import sends_data_to_a_provider
from playhead.journal.capture import Capture
from playhead.journal.entries import Sink
from playhead.proxy import asgi
from playhead.proxy.addressing import as_named
from playhead.proxy.answers import ManagedResponse
from playhead.proxy.limits.limiter import LimitedCall, RunLimiter
from playhead.proxy.passage import ResponseForwarder, open_record
from playhead.proxy.read_back import Reader
from playhead.proxy.routing.router import RoutePlan
from playhead.proxy.scrubbers import Scrubbers
from playhead.proxy.settings import Settings
from playhead.proxy.slots import ConcurrencyLimiter
from playhead.proxy.source import Answering, DeclinedError, ResponseStream, Transport, UpstreamRequest, cued, refused
from playhead.proxy.steering import TransportStack
from playhead.proxy.targets import RequestTarget
from playhead.schemas.apis import Api
from playhead.schemas.config import Config, Upstream
from playhead.schemas.exchange import Exchange, Fault, Request, new_id, now
from playhead.schemas.routing import Attempt, AttemptError
from playhead.wire import mcp
from playhead.wire.apis import DIALECTS, api_of, generates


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
