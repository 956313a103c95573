"""Sends one call, and streams its response to the client and into the journal.

Each chunk is recorded before the client gets it. SDKs stop reading at a stream's terminal event, so only this order
ensures that the response is in the journal before the agent continues.
"""

import asyncio
import functools
from collections.abc import Callable

from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.journal.entries import INTERRUPTED
from playhead.journal.scrub import Scrubber
from playhead.proxy import asgi
from playhead.proxy.transports.base import (
    DeclinedError,
    HaltedError,
    PreparedCall,
    ResponseStream,
    Transport,
    TruncatedError,
    UnreachableError,
)
from playhead.schemas.exchange import Fault, Request, get_header
from playhead.wire import mcp
from playhead.wire.providers.registry import get_provider
from playhead.wire.responses import UsageHider

_LARGE_BODY_BYTES = 2**20
_STATUSES_WITHOUT_BODY = (204, 304)
_CLIENT_LEFT = Fault("abandoned", "the client left before the response had ended")

# The code that the client sees for each kind of fault. Any other kind uses its name as the code.
_ERROR_CODES = {
    "unreachable": "upstream_unreachable",
    "timeout": "upstream_timeout",
    "limit": "run_limit",
    "budget": "budget_exceeded",
    "stopped": "run_stopped",
}


def is_large(request: Request) -> bool:
    """Whether to decode, parse and scrub a request in a thread, so that other calls' tokens do not wait for it."""
    return len(request.body) > _LARGE_BODY_BYTES or get_header(request.headers, "content-encoding") is not None


def _find_event_endings(content_type: bytes) -> tuple[bytes, ...]:
    """Return the bytes that can end an event in a stream of this type. There are none if it is no stream of text."""
    if b"event-stream" in content_type:
        return b"\n\n", b"\n\r\n"
    if b"ndjson" in content_type:
        return (b"\n",)
    return ()


async def start_capture(call: PreparedCall, scrubber: Scrubber, arrived_at: float | None = None) -> Capture:
    """Journal the call's request, and return the `Capture` that will journal its response."""
    if call.api:
        terminal_event = get_provider(call.api).terminal_pattern
    elif call.is_reported:
        terminal_event = None
    else:
        terminal_event = mcp.terminal_pattern(call.request)
    max_bytes = call.settings.config.proxy.max_body_bytes
    capture = Capture(call.sink, scrubber, call.exchange.id, max_bytes, terminal_event, arrived_at)

    if capture.is_slow or is_large(call.exchange.request):
        await asyncio.to_thread(capture.open, call.exchange)
    else:
        capture.open(call.exchange)
    return capture


async def finish_in_thread(work: Callable[[], object]) -> None:
    """Run `work` in a thread. A cancellation waits for it to end, since a `Capture` is for one thread at a time."""
    task = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


class ResponseForwarder:
    """Forwards the response of one call. The call ends early if the client leaves, or if `halt` is called."""

    def __init__(
        self, call: PreparedCall, transport: Transport, capture: Capture, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        self.capture = capture
        self.has_responded = False
        """Whether the client has been sent a status."""
        self._unsent_call: PreparedCall | None = call
        self._outgoing = call.outgoing
        self._api = call.api
        self._transport = transport
        self._receive = receive
        self._send = send
        self._task: asyncio.Task[None] | None = None
        self._done_callbacks: list[Callable[[], None]] = []
        self._halt_fault: Fault | None = None
        self._client_left = False
        self._stream_tail: bytes | None = None  # The last bytes sent, if an event can be added to this response.
        self._event_endings: tuple[bytes, ...] = ()

    @property
    def can_halt(self) -> bool:
        """Whether the call is still running, and the client does not have its whole response yet."""
        has_ended = self.capture.has_terminal_event or self.capture.is_closed
        return not (has_ended or self._halt_fault or self._client_left)

    def halt(self, fault: Fault) -> None:
        """End the call, because its run was stopped or has run out of time."""
        if self._task and self.can_halt:
            self._halt_fault = fault
            self._task.cancel()

    def add_done_callback(self, callback: Callable[[], None]) -> None:
        """Have `callback` called once the call has ended and its end is journaled."""
        self._done_callbacks.append(callback)

    async def forward(self) -> None:
        """Send the call and forward its response.

        If the upstream breaks off, the response is left unfinished. The server then drops the client's connection, so
        the client sees a broken stream too.
        """
        task = asyncio.current_task()
        assert task
        self._task = task

        def on_disconnect(_: object) -> None:
            self._client_left = True
            task.cancel()

        # The body has been read, so the only message that can still come is a disconnect.
        disconnect = asyncio.ensure_future(self._receive())
        disconnect.add_done_callback(on_disconnect)
        fault = INTERRUPTED
        try:
            response = await self._get_response()
            try:
                await self._forward_response(response)
            finally:
                response.close()
        except UnreachableError as error:
            await self._decline(DeclinedError(502, error.to_fault(self._outgoing), headers=()))
        except DeclinedError as error:
            await self._decline(error)
        except TruncatedError as error:
            fault = Fault("stream_cut", str(error))
        except asyncio.CancelledError:
            if self._halt_fault:
                fault = self._halt_fault
                await self._report_halt(fault)
            elif self._client_left:
                fault = _CLIENT_LEFT
        finally:
            disconnect.remove_done_callback(on_disconnect)
            disconnect.cancel()
            self._finish(fault)

    def _finish(self, fault: Fault) -> None:
        """Close the record. The fault counts only if the response's terminal event has not been forwarded."""
        self._task = None
        try:
            self.capture.close(None if self.capture.has_terminal_event else fault)
        finally:
            while self._done_callbacks:
                self._done_callbacks.pop()()

    async def _get_response(self) -> ResponseStream:
        assert self._unsent_call
        call = replace(self._unsent_call, in_flight=self)
        self._unsent_call = None
        if call.delay_ms:
            await asyncio.sleep(call.delay_ms / 1000)
        response = await self._transport.send(call)
        if self._api:
            # Free the prompt's memory, since a thousand streams may each stay open for minutes.
            self._outgoing = replace(self._outgoing, request=replace(call.request, body=b""))
        if call.wrap_response:
            return call.wrap_response(response)
        return response

    async def _forward_response(self, response: ResponseStream) -> None:
        usage_hider = await self._forward_head(response)
        is_last = False
        while not is_last:
            chunk, is_last = await response.read()
            if self.capture.is_slow:
                await finish_in_thread(functools.partial(self._record, chunk, is_last))
            else:
                self._record(chunk, is_last)
            if usage_hider:
                chunk = usage_hider.feed(chunk)
                if is_last:
                    chunk += usage_hider.rest()
            if self._stream_tail is not None:
                self._stream_tail = (self._stream_tail + chunk[-3:])[-3:]
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})

    async def _forward_head(self, response: ResponseStream) -> UsageHider | None:
        """Send the status and headers. Returns a `UsageHider` if the body has a chunk that the client must not see."""
        headers = [pair for pair in asgi.end_to_end_headers(response.headers) if pair[0] != asgi.STEP_HEADER]
        self.capture.start(response.status, asgi.decode_headers(headers))
        by_name = dict(headers)
        is_encoded = b"content-encoding" in by_name
        has_no_body = response.status in _STATUSES_WITHOUT_BODY

        usage_hider = None
        if response.usage_added and response.status == 200 and not is_encoded:
            usage_hider = UsageHider()
        if usage_hider or has_no_body:
            headers = [pair for pair in headers if pair[0] != b"content-length"]
        if has_no_body or self._outgoing.request.method == "HEAD" or by_name.get(b"content-length") == b"0":
            self.capture.close()  # The client waits for nothing after the head.
        self._event_endings = _find_event_endings(by_name.get(b"content-type", b""))
        if self._event_endings and not is_encoded and b"content-length" not in by_name:
            self._stream_tail = b""

        step = response.step or self.capture.id
        headers.append((asgi.STEP_HEADER, step.encode()))
        self.has_responded = True
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        return usage_hider

    def _record(self, chunk: bytes, is_last: bool) -> None:
        self.capture.feed(chunk, is_last)
        if is_last:
            self.capture.close()

    async def _report_halt(self, fault: Fault) -> None:
        """Tell the client why its call was ended: with an error status, or with an error event in its stream."""
        if not self.has_responded:
            await self._decline(DeclinedError(400, fault))
            return
        if self._stream_tail is None or not self._api:
            return
        event = get_provider(self._api).error_event(self._error_body(400, fault))
        if self._stream_tail and not self._stream_tail.endswith(self._event_endings):
            event = self._event_endings[0] + event  # End the event that was cut off.
        self.capture.feed(event, last=True)
        self.capture.close(fault)
        await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _decline(self, error: DeclinedError) -> None:
        """Record and send an error of Playhead's own."""
        self._task = None
        body = self._error_body(error.status, error.fault)
        self.capture.start(error.status, asgi.decode_headers([*asgi.json_headers(body), *error.headers]))
        self.capture.feed(body, last=True)
        self.capture.close(error.fault, refused=isinstance(error, HaltedError))
        self.has_responded = True
        step_header = (asgi.STEP_HEADER, self.capture.id.encode())
        await asgi.send_json(self._send, error.status, body, [*error.headers, step_header])

    def _error_body(self, status: int, fault: Fault) -> bytes:
        code = _ERROR_CODES.get(fault.kind, fault.kind)
        return mcp.error_body_for(self._outgoing.request, status, code, fault.message)
