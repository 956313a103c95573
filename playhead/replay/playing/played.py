"""Replies that come from a recording, in the form that the relay reads."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterable

from playhead.proxy.source import Answering, RawHeaders, TruncatedError, UpstreamRequest

BROKE_OFF = "the reply broke off, as it did in the recording"

log = logging.getLogger(__name__)

_WORTH_MENTIONING_SECONDS = 5.0


class TapeResponse:
    """`body` is whole, or comes in chunks. With `cut_after`, the reply breaks off that many seconds after it."""

    def __init__(
        self,
        status: int,
        headers: Iterable[tuple[str, str]],
        body: bytes | AsyncIterator[bytes],
        *,
        cut_after: float | None = None,
        usage_added: bool = False,
        step: str | None = None,
    ) -> None:
        self.status = status
        self.headers = _raw(headers)
        self.usage_added = usage_added
        self.step = step
        self._body = body
        self._cut_after = cut_after

    async def read(self) -> tuple[bytes, bool]:
        if isinstance(self._body, bytes):
            body, self._body = self._body, b""
        elif body := await anext(self._body, b""):
            return body, False
        if body or self._cut_after is None:
            return body, self._cut_after is None
        await silence(self._cut_after)
        raise TruncatedError(BROKE_OFF)

    def close(self) -> None:
        pass


def made_up(status: int, body: bytes = b"", *more: tuple[str, str]) -> TapeResponse:
    return TapeResponse(status, [("content-type", "application/json"), ("content-length", str(len(body))), *more], body)


def at_once(reply: TapeResponse) -> Answering:
    async def answer(call: UpstreamRequest) -> TapeResponse:
        return reply

    return answer


async def silence(seconds: float) -> None:
    """A client that leaves ends the wait."""
    await asyncio.sleep(min(seconds, _WORTH_MENTIONING_SECONDS))
    if (rest := seconds - _WORTH_MENTIONING_SECONDS) > 0:
        log.warning("the agent gave up on this call when it was recorded; waiting up to %.0f s more for that", rest)
        await asyncio.sleep(rest)


def _raw(headers: Iterable[tuple[str, str]]) -> RawHeaders:
    """A tape may have been edited, and the server would drop the connection over a header that is not valid."""
    return [
        (name.encode(), re.sub(r"[\x00-\x08\x0a-\x1f\x7f]", " ", value).encode())
        for name, value in headers
        if re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name)
    ]
