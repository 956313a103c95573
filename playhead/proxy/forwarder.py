"""Carries one reply to the client as it arrives, and into the journal just ahead of its end."""

import asyncio
import functools
from collections.abc import Callable

from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.journal.entries import INTERRUPTED
from playhead.proxy import asgi
from playhead.proxy.transports.base import (
    Answering,
    DeclinedError,
    HaltedError,
    ResponseStream,
    TruncatedError,
    UnreachableError,
    UpstreamRequest,
    unreachable,
)
from playhead.schemas.exchange import Exchange, Fault, Request, header
from playhead.wire.errors import error_event
from playhead.wire.mcp import error_for
from playhead.wire.providers.registry import api_of
from playhead.wire.responses import UsageHider

_WORTH_A_THREAD = 2**20
_FIXED = (b"content-length", b"content-encoding")
_CODES = {
    "unreachable": "upstream_unreachable",
    "timeout": "upstream_timeout",
    "limit": "run_limit",
    "stopped": "run_stopped",
}


def is_worth_a_thread(request: Request) -> bool:
    """Other calls' tokens must not wait while a large request is decoded, read or scrubbed."""
    return len(request.body) > _WORTH_A_THREAD or header(request.headers, "content-encoding") is not None


async def open_record(capture: Capture, exchange: Exchange) -> None:
    if capture.is_slow or is_worth_a_thread(exchange.request):
        await asyncio.to_thread(capture.open, exchange)
    else:
        capture.open(exchange)


async def aside(work: Callable[[], object]) -> None:
    """In a thread. A cancellation waits for it, since a capture is for one thread at a time."""
    done = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.wait([done])
        raise


def _record(capture: Capture, chunk: bytes, last: bool) -> None:
    capture.feed(chunk, last)
    if last:
        capture.close()


class ResponseForwarder:
    def __init__(
        self, capture: Capture, answering: Answering, call: UpstreamRequest, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        self._capture = capture
        self._answering: Answering | None = answering
        self._call = call
        self._receive = receive
        self._send = send
        self._task: asyncio.Task[None] | None = None
        self._halt: Fault | None = None
        self._client_left = False
        self._tail: bytes | None = None  # the last bytes of an event stream, if one can be added to it
        self.began = False

    @property
    def can_halt(self) -> bool:
        """Not once the client has its answer."""
        return not (self._halt or self._client_left or self._capture.answered or self._capture.is_closed)

    def halt(self, fault: Fault) -> None:
        """Ends the call for its run's sake."""
        if self._task and self.can_halt:
            self._halt = fault
            self._task.cancel()

    async def carry(self) -> None:
        """A reply that breaks is left unfinished, which makes the server drop the connection as the upstream did."""
        task = self._task = asyncio.current_task()
        assert task

        def stop(_: object) -> None:
            self._client_left = True
            task.cancel()

        watcher = asyncio.ensure_future(self._receive())  # with the body read, all that can come is a disconnect
        watcher.add_done_callback(stop)
        fault = INTERRUPTED
        try:
            answer = await self._ask()
            try:
                await self._pass_on(answer, self._call.request.method)
            finally:
                answer.close()
        except UnreachableError as error:
            await self._decline(DeclinedError(502, unreachable(self._call, error), ()))
        except DeclinedError as error:
            await self._decline(error)
        except TruncatedError as error:
            fault = Fault("stream_cut", str(error))
        except asyncio.CancelledError:
            if self._halt:
                await self._tell_of(fault := self._halt)
            elif self._client_left:
                fault = Fault("abandoned", "the client left before the reply had ended")
        finally:
            self._task = None
            watcher.remove_done_callback(stop)
            watcher.cancel()
            self._capture.close(None if self._capture.answered else fault)

    async def _ask(self) -> ResponseStream:
        """Lets go of a prompt once it is answered, since a stream may go on for minutes beside a thousand others."""
        answering, self._answering = self._answering, None
        assert answering
        answer = await answering(self._call)
        if api_of(request := self._call.request):
            self._call = replace(self._call, request=replace(request, body=b""))
        return answer

    async def _pass_on(self, answer: ResponseStream, method: str) -> None:
        capture, send = self._capture, self._send
        headers = [pair for pair in asgi.end_to_end(answer.headers) if pair[0] != asgi.STEP_HEADER]
        step = (asgi.STEP_HEADER, (answer.step or capture.id).encode())
        capture.start(answer.status, asgi.decoded(headers))
        named = dict(headers)
        hides = answer.usage_added and answer.status == 200 and b"content-encoding" not in named
        hider = UsageHider() if hides else None
        if hider or answer.status in (204, 304):
            headers = [pair for pair in headers if pair[0] != b"content-length"]
        if method == "HEAD" or answer.status in (204, 304) or named.get(b"content-length") == b"0":
            capture.close()  # the head is all that the client waits for
        if b"event-stream" in named.get(b"content-type", b"") and named.keys().isdisjoint(_FIXED):
            self._tail = b""
        self.began = True
        await send({"type": "http.response.start", "status": answer.status, "headers": [*headers, step]})
        last = False
        while not last:
            chunk, last = await answer.read()
            if capture.is_slow:
                await aside(functools.partial(_record, capture, chunk, last))
            else:
                _record(capture, chunk, last)
            if hider:
                chunk = hider.feed(chunk) + (hider.rest() if last else b"")
            if self._tail is not None:
                self._tail = (self._tail + chunk[-3:])[-3:]
            await send({"type": "http.response.body", "body": chunk, "more_body": not last})

    async def _tell_of(self, halt: Fault) -> None:
        request = self._call.request
        if not self.began:
            await self._decline(DeclinedError(400, halt))
        elif self._tail is not None and (api := api_of(request)):
            is_between_events = not self._tail or self._tail.endswith((b"\n\n", b"\n\r\n"))
            event = error_event(api, error_for(request, 400, _CODES[halt.kind], halt.message))
            event = event if is_between_events else b"\n\n" + event
            self._capture.feed(event, last=True)
            self._capture.close(halt)
            await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _decline(self, error: DeclinedError) -> None:
        fault, self._task = error.fault, None
        body = error_for(self._call.request, error.status, _CODES.get(fault.kind, fault.kind), fault.message)
        self._capture.start(error.status, asgi.decoded([*asgi.json_headers(body), *error.headers]))
        self._capture.feed(body, last=True)
        self._capture.close(fault, refused=isinstance(error, HaltedError))
        self.began = True
        step = (asgi.STEP_HEADER, self._capture.id.encode())
        await asgi.respond(self._send, error.status, body, [*error.headers, step])
