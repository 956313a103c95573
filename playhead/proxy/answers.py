"""Answers that are not simply an upstream's: one that is all there, and one whose start was read ahead."""

import asyncio
from collections.abc import Callable

from playhead.journal.scrub import Scrubber
from playhead.proxy.source import RawHeaders, ResponseStream, TruncatedError, UnreachableError, UpstreamRequest
from playhead.schemas.exchange import Fault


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
