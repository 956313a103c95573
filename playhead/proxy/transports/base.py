"""Answers that are not simply an upstream's: one that is all there, and one whose start was read ahead.

The one interface behind the relay. A live upstream and a tape both stand behind it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from playhead.journal.scrub import Scrubber
from playhead.schemas import headers as own_headers
from playhead.schemas.exchange import Exchange, Fault, Request

RawHeaders = Sequence[tuple[bytes, bytes]]

NO_RETRY = (b"x-should-retry", b"false")  # OpenAI's and Anthropic's SDKs obey it


class UnreachableError(Exception):
    """There is no reply at all."""


class TruncatedError(Exception):
    """The reply broke off."""


class DeclinedError(Exception):
    """Playhead answers in the upstream's place, and records the fault."""

    def __init__(self, status: int, fault: Fault, headers: RawHeaders = (NO_RETRY,)) -> None:
        self.status, self.fault, self.headers = status, fault, headers


class HaltedError(DeclinedError):
    """The call is refused for its run's sake, before anything is sent."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(400, fault, (NO_RETRY, (own_headers.STOPPED.encode(), b"1")))


class UpstreamRequest(Struct, frozen=True):
    upstream: str
    url: str
    request: Request  # as it is to be sent: with its credentials, and its body still encoded
    usage_added: bool = False  # it asks for a usage chunk that the client did not


class ResponseStream(Protocol):
    status: int
    headers: RawHeaders
    usage_added: bool  # its stream has a usage chunk that the client must not see
    step: str | None  # for x-playhead-step, when this call is not recorded as a step of its own

    async def read(self) -> tuple[bytes, bool]:
        """The next bytes, and whether they are the last. Raises CutError."""

    def close(self) -> None: ...


Answering = Callable[[UpstreamRequest], Awaitable[ResponseStream]]


class PreparedCall(NamedTuple):
    """What a source does with one call, other than send it on as it is."""

    exchange: Exchange  # as it is to be recorded
    request: Request  # as it is to go on
    answer: Answering | None = None  # without one, it goes the way of any live call
    tap: Callable[[ResponseStream], ResponseStream] | None = None
    delay_ms: float = 0


class Transport(Protocol):
    is_replay: bool

    def cue(self, exchange: Exchange) -> PreparedCall | None:
        """None for a call that goes on as it is."""

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        """Raises UnreachableError, or CutError to leave the client with no reply at all."""

    async def close(self) -> None: ...


def cued(cue: PreparedCall, answering: Answering) -> Answering:
    """With the cue's delay and its tap."""

    async def answer(call: UpstreamRequest) -> ResponseStream:
        if cue.delay_ms:
            await asyncio.sleep(cue.delay_ms / 1000)
        given = await answering(call)
        return cue.tap(given) if cue.tap else given

    return answer


async def refused(fault: Fault, call: UpstreamRequest) -> ResponseStream:
    raise DeclinedError(400, fault)


class BufferedResponse:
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
    """`on_close` is called once, with this answer."""

    def __init__(self, answer: ResponseStream, on_close: Callable[["ManagedResponse"], None]) -> None:
        self.status = answer.status
        self.headers = answer.headers
        self.usage_added = answer.usage_added
        self.step = answer.step
        self.ahead = bytearray()
        self.has_ended = self.was_cut = False
        self.observe: Callable[[bytes], None] = lambda chunk: None
        self.patience: Callable[[], float | None] = lambda: None  # the seconds that a read may take
        self._answer = answer
        self._on_close = [on_close]

    async def read_ahead(self) -> None:
        chunk, self.has_ended = await self._answer.read()
        self.ahead += chunk
        self.observe(chunk)

    async def read(self) -> tuple[bytes, bool]:
        if not (self.ahead or self.has_ended):
            try:
                async with asyncio.timeout(self.patience()):
                    await self.read_ahead()
            except TimeoutError:
                self.was_cut = True
                raise TruncatedError("the upstream gave no content before the route's deadline_seconds") from None
            except TruncatedError:
                self.was_cut = True
                raise
        chunk, self.ahead = bytes(self.ahead), bytearray()
        return chunk, self.has_ended

    def close(self) -> None:
        if self._on_close:
            self._answer.close()
            self._on_close.pop()(self)


def unreachable(call: UpstreamRequest, error: UnreachableError) -> Fault:
    message = (
        f"the upstream '{call.upstream}' at {Scrubber().url(call.url)} could not be reached: {error}. "
        f"Check that it is up, or give its address with --upstream {call.upstream}=URL."
    )
    return Fault("unreachable", message)
