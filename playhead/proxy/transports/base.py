"""The `Transport` interface, which stands between the proxy and whatever answers a call.

Transports wrap each other. From the outside in, they are: replay, limits, budgets, routing, concurrency and upstream.
The proxy takes each call through them twice:

1. `prepare` runs before the call is journaled. A layer can change what is recorded, change what is sent, or choose a
   `Responder` that answers in the upstream's place.
2. `send` runs after the call is journaled, and returns the response.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from playhead.journal.capture import Capture
from playhead.journal.entries import Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy.asgi import NO_RETRY, RawHeaders
from playhead.proxy.settings import Settings
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import HOOK, STDIO, Exchange, Fault, Request
from playhead.schemas.keys import Key
from playhead.schemas.messages import Api

if TYPE_CHECKING:
    from playhead.proxy.transports.budgets import BudgetedCall
    from playhead.proxy.transports.limits import LimitedCall


class UpstreamRequest(Struct, frozen=True):
    """A request as it is to be sent: with its credentials, and with its body still encoded."""

    upstream: str
    url: str
    request: Request
    usage_added: bool = False
    """Whether Playhead has asked for a usage chunk that the client did not ask for."""


class ResponseStream(Protocol):
    """A response whose headers have arrived, and whose body is read chunk by chunk."""

    status: int
    headers: RawHeaders
    usage_added: bool
    """Whether the stream has a usage chunk that the client must not see."""
    step: str | None
    """The value for `x-playhead-step`, if the call is not recorded as a new step."""

    async def read(self) -> tuple[bytes, bool]:
        """Return the next bytes, and whether they are the last. Raises `TruncatedError`."""

    def close(self) -> None: ...


class InFlightCall(Protocol):
    """What a transport can do with a call that is being sent."""

    capture: Capture

    @property
    def can_halt(self) -> bool: ...

    def halt(self, fault: Fault) -> None: ...

    def add_done_callback(self, callback: Callable[[], None]) -> None: ...


class Responder(Protocol):
    """Answers one call in the upstream's place, for example from a tape."""

    async def send(self, call: "PreparedCall") -> ResponseStream: ...


class PreparedCall(Struct, frozen=True):
    """One call, with all that the transports have decided about it so far."""

    exchange: Exchange
    """The call as it is recorded."""
    outgoing: UpstreamRequest
    """The call as it is sent."""
    api: Api | None
    settings: Settings
    sink: Sink
    """Takes the call's journal entries. A layer that needs the recorded response wraps it."""
    is_listening: bool = False
    """Whether it opens an MCP server's event stream, which stays open for as long as the client runs."""
    key: Key | None = None
    """The Playhead key that made the call, with its budgets."""
    responder: Responder | None = None
    delay_ms: float = 0
    wrap_response: Callable[[ResponseStream], ResponseStream] | None = None
    limited: "LimitedCall | None" = None
    budgeted: "BudgetedCall | None" = None
    in_flight: InFlightCall | None = None
    """Set while the call is being sent."""

    @property
    def request(self) -> Request:
        """The request that is to be sent."""
        return self.outgoing.request

    @property
    def is_reported(self) -> bool:
        """Whether the caller runs the tool itself, and only reports the call. Hooks and stdio servers do that."""
        return self.exchange.request.method in (HOOK, STDIO)

    def with_request(self, request: Request) -> Self:
        return replace(self, outgoing=replace(self.outgoing, request=request))


class Transport(Protocol):
    """One layer between the proxy and the upstream."""

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        """Decide what happens to the call, before it is journaled."""

    async def send(self, call: PreparedCall) -> ResponseStream:
        """Return the response.

        Raises `UnreachableError` or `DeclinedError` to give the client an error response, and `TruncatedError` to
        drop the client's connection.
        """

    async def close(self) -> None: ...


class WrappingTransport:
    """The base class of a layer. It passes everything on to the layer inside it."""

    def __init__(self, inner: Transport) -> None:
        self.inner = inner

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        return await self.inner.prepare(call)

    async def send(self, call: PreparedCall) -> ResponseStream:
        return await self.inner.send(call)

    async def close(self) -> None:
        await self.inner.close()


class ResponderTransport:
    """An innermost layer with no upstream and no network. Every call must come with a responder."""

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        return call

    async def send(self, call: PreparedCall) -> ResponseStream:
        assert call.responder
        return await call.responder.send(call)

    async def close(self) -> None:
        pass


class UnreachableError(Exception):
    """The upstream gave no response at all."""

    def to_fault(self, outgoing: UpstreamRequest) -> Fault:
        message = (
            f"the upstream '{outgoing.upstream}' at {Scrubber().scrub_url(outgoing.url)} could not be reached: {self}. "
            f"Check that it is up, or give its address under [upstreams] or with --upstream {outgoing.upstream}=URL."
        )
        return Fault("unreachable", message)


class TruncatedError(Exception):
    """The response broke off before its end."""


class DeclinedError(Exception):
    """Playhead gives the client an error of its own in place of the upstream's response, and records the fault."""

    def __init__(self, status: int, fault: Fault, headers: RawHeaders = (NO_RETRY,)) -> None:
        self.status = status
        self.fault = fault
        self.headers = headers


class HaltedError(DeclinedError):
    """The call is refused before anything is sent, at a stop, a run's limit or a budget."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(400, fault, (NO_RETRY, (own_headers.STOPPED.encode(), b"1")))


@dataclass(frozen=True)
class FixedResponder:
    """Answers with a response that is ready."""

    response: ResponseStream

    async def send(self, call: PreparedCall) -> ResponseStream:
        return self.response


@dataclass(frozen=True)
class DecliningResponder:
    """Refuses the call with a 400, and sends nothing."""

    fault: Fault
    is_halt: bool = False
    """Whether the reason is that the run was stopped or has reached a limit."""

    async def send(self, call: PreparedCall) -> ResponseStream:
        if self.is_halt:
            raise HaltedError(self.fault)
        raise DeclinedError(400, self.fault)


class BufferedResponse:
    """A response whose whole body is in memory."""

    usage_added = False
    step: str | None = None

    def __init__(self, status: int, headers: RawHeaders, body: bytes) -> None:
        self.status = status
        self.headers = headers
        self._body = body

    async def read(self) -> tuple[bytes, bool]:
        return self._body, True

    def close(self) -> None:
        pass


class ManagedResponse:
    """Wraps a response so that a layer can read ahead of the client, watch the chunks and learn when it is closed."""

    def __init__(self, response: ResponseStream, on_close: Callable[["ManagedResponse"], None]) -> None:
        self.status = response.status
        self.headers = response.headers
        self.usage_added = response.usage_added
        self.step = response.step
        self.buffered = bytearray()
        """What has been read from the upstream, and not yet by the client."""
        self.has_ended = False
        self.was_cut = False
        self.on_chunk: Callable[[bytes], None] = lambda chunk: None
        self.read_timeout: Callable[[], float | None] = lambda: None
        """Returns the seconds that the next read may take."""
        self._response = response
        self._on_close: Callable[[ManagedResponse], None] | None = on_close

    async def read_ahead(self) -> None:
        """Read one chunk into the buffer."""
        chunk, self.has_ended = await self._response.read()
        self.buffered += chunk
        self.on_chunk(chunk)

    async def read(self) -> tuple[bytes, bool]:
        if not self.buffered and not self.has_ended:
            await self._read_within_timeout()
        chunk = bytes(self.buffered)
        self.buffered.clear()
        return chunk, self.has_ended

    async def _read_within_timeout(self) -> None:
        try:
            async with asyncio.timeout(self.read_timeout()):
                await self.read_ahead()
        except TimeoutError:
            self.was_cut = True
            raise TruncatedError("the upstream gave no content before the route's deadline_seconds") from None
        except TruncatedError:
            self.was_cut = True
            raise

    def close(self) -> None:
        """Close the response and call `on_close`. Later calls do nothing."""
        on_close = self._on_close
        if on_close is None:
            return
        # The callbacks refer back to this object. That cycle would keep the request in memory until a collection.
        self._on_close = None
        self.on_chunk = lambda chunk: None
        self.read_timeout = lambda: None
        self._response.close()
        on_close(self)


async def read_all(response: ResponseStream) -> bytes:
    """Read a response's whole body, and close the response."""
    body = bytearray()
    is_last = False
    with contextlib.closing(response):
        while not is_last:
            chunk, is_last = await response.read()
            body += chunk
    return bytes(body)


def remove_header(response: ResponseStream, name: bytes) -> None:
    """Remove a header from a response. `name` is in lower case."""
    response.headers = [(key, value) for key, value in response.headers if key.lower() != name]
