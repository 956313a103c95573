"""The proxy's own routes for tool calls that it does not carry: those of a hook, and those over stdio.

The caller asks first. It gets a recorded outcome, or else leave to run the tool, and then reports how that went.

The proxy's own routes that take an event from an agent in any language: a gate's result, or a handoff.
"""

import asyncio
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qsl

from playhead.journal import credentials
from playhead.journal.capture import Capture, end_line, line_request
from playhead.journal.entries import INTERRUPTED, EventEntry, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.addressing import OWN_ROUTES
from playhead.proxy.forwarder import ResponseForwarder, aside, open_record
from playhead.proxy.settings import Scrubbers
from playhead.proxy.transports.base import (
    HaltedError,
    PreparedCall,
    RawHeaders,
    ResponseStream,
    Transport,
    UpstreamRequest,
    cued,
)
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import (
    LARGEST_POST,
    LONGEST_NAME,
    LONGEST_NOTE,
    Checked,
    HandedOff,
    HookedOutcome,
    HookRequest,
    RestoreFailure,
    read_posted,
)
from playhead.schemas.exchange import HOOK, LONGEST_ID, Exchange, Fault, Labels, Request, header, new_id, now
from playhead.schemas.settings import Config, Limits, upstream_name_problem
from playhead.wire import mcp
from playhead.wire.errors import error_body
from playhead.wire.values import items, obj, text

_NO_RUN = "a handoff needs its run. Send the header x-playhead-run, or as `step` the x-playhead-step of a reply."


class PostedEvents:
    def __init__(self, sink: Sink, scrubbers: Scrubbers, steering: TransportStack | None) -> None:
        self._sink = sink
        self._scrubbers = scrubbers
        self._steering = steering

    async def take(
        self, kind: type[Checked] | type[HandedOff], run: str | None, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        try:
            if (body := await asgi.read_body(receive, LARGEST_POST)) is None:
                return None
            said = self._scrubbed(read_posted(body, kind))
        except asgi.TooLargeError:
            return await _refuse(send, 413, "request_too_large", "an event may have 1 MB. Shorten its text.")
        except PlayheadError as error:
            return await _refuse(send, 400, "bad_request", str(error))
        if isinstance(said, HandedOff) and not (run or said.step):
            return await _refuse(send, 400, "bad_request", _NO_RUN)
        self._sink.append(EventEntry(event := said.as_event(run, now(), new_id())))
        if isinstance(said, HandedOff) and run and self._steering:
            self._steering.call_a_person(run, "handoff", said.reason, event.time)
        return await asgi.acknowledge(send)

    def _scrubbed(self, said: object) -> Checked | HandedOff:
        assert isinstance(said, Checked | HandedOff)
        scrubber = self._scrubbers.for_reported()
        # Scrubbed before it is shortened, so that no key is cut in two.
        text = scrubber.text(said.evidence if isinstance(said, Checked) else said.reason, is_error=True)
        if len(text) > LONGEST_NOTE:
            text = f"{text[: LONGEST_NOTE // 2]}\n…\n{text[-LONGEST_NOTE // 2 :]}"
        step = said.step and scrubber.text(said.step)[:LONGEST_ID]
        if isinstance(said, HandedOff):
            return HandedOff(text, step)
        return Checked(scrubber.text(said.name)[:LONGEST_NAME], said.ok, text, step)


async def _refuse(send: asgi.Send, status: int, code: str, message: str) -> None:
    await asgi.respond(send, status, error_body(None, status, code, message))


_JSON = (("content-type", "application/json"),)
_RECORDED = (own_headers.WITHIN, own_headers.THREAD, own_headers.HOOK_AGE)
_PATIENCE_SECONDS = 3600
_GONE = Fault("abandoned", "the call was cancelled, or its process ended, before it had returned")
_OVERDUE = Fault("abandoned", "no outcome was reported within an hour")


@dataclass
class _Running:
    capture: Capture
    scrubber: Scrubber
    is_hooked: bool
    is_endless: bool
    release: Callable[[], None] = lambda: None  # ends whatever waits for it


class ReportedCalls:
    """Its methods raise PlayheadError for what cannot be used."""

    def __init__(
        self, config: Config, source: Transport, sink: Sink, scrubbers: Scrubbers, steering: TransportStack | None
    ) -> None:
        self.complaints: list[str] = []  # of hooks that could not use what a tape had
        self.hooks: set[str] = set()  # the names of those that a replayed command has announced
        self.config = config
        self._steering = steering
        self._source = source
        self._sink = sink
        self._scrubbers = scrubbers
        self._running: dict[str, _Running] = {}

    async def begin(self, server: str | None, labels: Labels, body: bytes, connection: asgi.AsgiConnection) -> None:
        """`server` names an MCP server over stdio. Without it, this is a hook's call."""
        headers, scrubber = asgi.decoded(connection.scope["headers"]), self._scrubbers.for_reported()
        if server is None:
            read_posted(body, HookRequest)
            request = Request(
                HOOK, "", (*_JSON, *(pair for pair in dict(headers).items() if pair[0] in _RECORDED)), body
            )
        elif problem := upstream_name_problem(server):
            raise PlayheadError(f"the MCP server's name cannot be used: {problem}.")
        else:
            request = line_request(header(headers, mcp.SESSION_HEADER) or "", body)
        scrubber.learn(_secrets_in(connection))
        exchange = Exchange(
            id=new_id(),
            started_at=now(),
            upstream=server or OWN_ROUTES,
            url="",
            request=request,
            labels=labels,
            prices=self.config.prices,
            rules=self.config.rules,
        )
        cue = self._source.cue(exchange) or PreparedCall(exchange, request)
        exchange, delay = cue.exchange, []
        if cue.delay_ms and server is None:  # the hook waits itself, in a way that its agent's timeout can cut short
            cue, delay = cue._replace(delay_ms=0), [(own_headers.DELAY.encode(), b"%d" % cue.delay_ms)]
        capture = Capture(self._sink, scrubber, exchange.id, self.config.proxy.max_body_bytes)
        await open_record(capture, exchange)
        self._scrubbers.learn_of_tool(scrubber)
        if not cue.answer:
            cue = await self._refused_if_stopped(cue)
        if cue.answer:
            answering = cued(cue._replace(tap=functools.partial(_with_headers, delay)), cue.answer)
            passage = ResponseForwarder(
                capture, answering, UpstreamRequest(exchange.upstream, "", request), connection.receive, connection.send
            )
            await passage.carry()
            if not passage.began:
                await asgi.hang_up(connection.scope, connection.receive)
            return
        await asyncio.sleep(cue.delay_ms / 1000)
        headed = [(asgi.STEP_HEADER, capture.id.encode()), (own_headers.LIVE.encode(), b"1"), *delay]
        is_endless = bool(server) and mcp.LISTEN.encode() in body[:1000]
        running = self._running[capture.id] = _Running(capture, scrubber, server is None, is_endless)
        if header(headers, own_headers.HOLD):
            await self._hold(running, connection, headed)
        else:
            timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._give_up, capture.id, _OVERDUE)
            running.release = timer.cancel
            await asgi.respond(connection.send, 202, jsontext.dumps({"step": capture.id}), headed)

    async def _refused_if_stopped(self, cue: PreparedCall) -> PreparedCall:
        """A stopped run's tools do not run. Its MCP client may still shake hands, or cancel a call."""
        rpc = mcp.rpc_of(cue.request)
        if not self._steering or (rpc and rpc.role is not mcp.RpcKind.WORK):
            return cue
        limits = None if self.config.limits == Limits() else self.config.limits
        try:
            await self._steering.limiter.admit_tool(cue.exchange, limits)
        except HaltedError as error:
            return cue._replace(answer=functools.partial(_raise, error))
        return cue

    async def _hold(self, running: _Running, connection: asgi.AsgiConnection, headers: RawHeaders) -> None:
        """The caller keeps this connection open while the tool runs, so that its death is seen at once."""
        capture, send, ended = running.capture, connection.send, asyncio.Event()
        running.release = ended.set
        watcher = asyncio.ensure_future(connection.receive())
        watcher.add_done_callback(lambda _: self._give_up(capture.id, _GONE))
        try:
            await send({"type": "http.response.start", "status": 202, "headers": headers})
            await ended.wait()
            await send({"type": "http.response.body", "body": jsontext.dumps({"step": capture.id})})
        except asyncio.CancelledError:
            self._give_up(capture.id, INTERRUPTED)
        finally:
            watcher.cancel()

    async def drain(self) -> None:
        """Waits for the calls that are running now. Their outcomes come on new connections."""
        for step, running in list(self._running.items()):
            if running.is_endless:
                self._give_up(step, INTERRUPTED)
        steps = set(self._running)
        while not steps.isdisjoint(self._running):
            await asyncio.sleep(0.02)

    def _give_up(self, step: str, fault: Fault) -> None:
        if running := self._running.pop(step, None):
            running.capture.start(200, ())
            running.capture.close(fault)
            running.release()

    async def end(self, step: str, query: str, body: bytes, connection: asgi.AsgiConnection) -> None:
        """`body` may be longer than the limit, and is then kept in part."""
        if self._source.is_replay and step not in self._running:
            said = read_posted(body, RestoreFailure).unusable[:1000]
            return self.complaints.append(self._scrubbers.for_reported().text(said))
        if not (running := self._running.get(step)):
            raise PlayheadError(f"step '{step[:40]}' waits for no outcome: it has one, or began before the proxy did.")
        given = dict(parse_qsl(query))
        running.scrubber.learn(_secrets_in(connection))
        if running.is_hooked and "left" in given:
            return self._give_up(step, _GONE)
        code = int(given["exit"]) if re.fullmatch(r"[0-9]{1,10}", given.get("exit", "")) else None
        write = (
            self._hooked_end(running, body)
            if running.is_hooked
            else functools.partial(end_line, running.capture, body, "left" in given, code)
        )
        del self._running[step]
        try:
            await aside(write) if running.capture.is_slow else write()
        finally:
            self._scrubbers.learn_of_tool(running.scrubber)
            running.release()
        return None

    def _hooked_end(self, running: _Running, body: bytes) -> Callable[[], None]:
        duration = None
        if len(body) <= self.config.proxy.max_body_bytes:
            outcome = read_posted(body, HookedOutcome)
            if not outcome.error and "result" not in obj(jsontext.loads_or_none(body)):
                raise PlayheadError("the outcome has neither a result nor an error. Send one of them.")
            if outcome.error:  # an HTTP client's exception quotes its URL
                running.scrubber.learn_from_urls(f"{outcome.error.message} {outcome.error.traceback}")
            running.scrubber.learn(credentials.in_values([outcome.result, outcome.restore]))
            duration = outcome.duration_ms
        running.capture.start(200, _JSON)
        running.capture.feed(body, last=True)
        return functools.partial(running.capture.close, latency_ms=duration)


async def _raise(error: HaltedError, call: UpstreamRequest) -> ResponseStream:
    raise error


def _with_headers(headers: RawHeaders, answer: ResponseStream) -> ResponseStream:
    answer.headers = [*headers, *answer.headers]
    return answer


def _secrets_in(connection: asgi.AsgiConnection) -> list[str]:
    listed = header(asgi.decoded(connection.scope["headers"]), own_headers.SECRETS)
    return [text(secret) for secret in items(jsontext.loads_or_none(listed or ""))]
