"""A recording in the place of the upstreams. It has no way to reach a network."""

import asyncio
import logging
import re
from collections.abc import Iterable

from playhead.journal.scrub import Scrubber
from playhead.proxy.asgi import json_headers
from playhead.proxy.source import Call, CutError, RawHeaders
from playhead.replay.explain import explain_miss
from playhead.replay.matcher import Matcher, Miss, Take
from playhead.schemas.exchange import Response, header
from playhead.wire.apis import api_of
from playhead.wire.encoding import decoded_request
from playhead.wire.errors import error_body

MISS_HEADER = "x-playhead-miss"

log = logging.getLogger(__name__)

_BROKE_OFF = "the reply broke off, as it did in the recording"
_WORTH_MENTIONING_SECONDS = 5.0
_LONGEST_OBEYED_WAIT = 60.0
_WAIT_HEADERS = ("retry-after", "retry-after-ms")


class Played:
    def __init__(
        self,
        status: int,
        headers: RawHeaders,
        body: bytes,
        *,
        cut_after: float | None = None,
        usage_added: bool = False,
        step: str | None = None,
    ) -> None:
        """With `cut_after`, the reply breaks off that many seconds after its body."""
        self.status = status
        self.headers = headers
        self.usage_added = usage_added
        self.step = step
        self._body = body
        self._cut_after = cut_after

    async def read(self) -> tuple[bytes, bool]:
        body, self._body = self._body, b""
        if body or self._cut_after is None:
            return body, self._cut_after is None
        await _silence(self._cut_after)
        raise CutError(_BROKE_OFF)

    def close(self) -> None:
        pass


class Player:
    """With `keep_ids`, each reply names its recorded step."""

    is_recording = True

    def __init__(self, matcher: Matcher, limit: int, scrubber: Scrubber, keep_ids: bool) -> None:
        self.played: list[Take] = []
        self.misses: list[Miss] = []
        self._matcher = matcher
        self._limit = limit
        self._scrubber = scrubber
        self._keep_ids = keep_ids

    async def answer(self, call: Call) -> Played:
        request = decoded_request(call.request, self._limit)
        found = self._matcher.match(call.upstream, self._scrubber.request(request), unscrubbed=request)
        if isinstance(found, Miss):
            self.misses.append(found)
            body = error_body(api_of(request), 400, "replay_miss", explain_miss(found))
            marks = [(b"x-should-retry", b"false"), (MISS_HEADER.encode(), found.kind.encode())]
            return Played(400, [*json_headers(body), *marks], body)
        self.played.append(found)
        if found.exchange.response:
            return self._play(found, found.exchange.response, call.request.method)
        await _silence(self._cut_after(found) or 0.0)
        raise CutError(_BROKE_OFF)

    async def close(self) -> None:
        pass

    def _play(self, take: Take, response: Response, method: str) -> Played:
        exchange, cut_after = take.exchange, self._cut_after(take)
        left_out = {"set-cookie"} | (set() if method == "HEAD" else {"content-length"})
        left_out |= set() if response.encoded else {"content-encoding"}
        headers = [pair for pair in response.headers if pair[0] not in left_out]
        if response.status >= 400 and (self._matcher.is_repeated(take) or not _waits_long(response)):
            headers = [pair for pair in headers if pair[0] not in _WAIT_HEADERS]
            headers += [
                ("retry-after-ms", "1"),
                *[("retry-after", "0")] * bool(header(response.headers, "retry-after")),
            ]
        if cut_after is None and method != "HEAD":
            headers.append(("content-length", str(len(response.body))))
        return Played(
            response.status,
            _raw(headers),
            response.body,
            cut_after=cut_after,
            usage_added=exchange.usage_added,
            step=exchange.id if self._keep_ids else None,
        )

    def _cut_after(self, take: Take) -> float | None:
        """A client that gave up gets as long again, since only its own timeout raises the error that it handled."""
        exchange = take.exchange
        if exchange.fault and exchange.fault.kind == "abandoned":
            if not exchange.response and self._matcher.is_retried_by_sdk(take):  # any broken connection does that
                return 0.0
            return (exchange.latency_ms or 0) / 1000 * 1.1 + 1
        whole = exchange.response and not exchange.response.clipped
        return None if whole and (not exchange.fault or exchange.fault.kind == "unreachable") else 0.0


async def _silence(seconds: float) -> None:
    """A client that leaves ends the wait."""
    await asyncio.sleep(min(seconds, _WORTH_MENTIONING_SECONDS))
    if (rest := seconds - _WORTH_MENTIONING_SECONDS) > 0:
        log.warning("the agent gave up on this call when it was recorded; waiting up to %.0f s more for that", rest)
        await asyncio.sleep(rest)


def _waits_long(response: Response) -> bool:
    """SDKs give up rather than wait this long. A shorter wait would make them ask for what was never recorded."""
    seconds = header(response.headers, "retry-after") or ""
    return bool(seconds) and not (
        re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", seconds) and float(seconds) <= _LONGEST_OBEYED_WAIT
    )


def _raw(headers: Iterable[tuple[str, str]]) -> RawHeaders:
    """A tape may have been edited, and the server would drop the connection over a header that is not valid."""
    return [
        (name.encode(), re.sub(r"[\x00-\x08\x0a-\x1f\x7f]", " ", value).encode())
        for name, value in headers
        if re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name)
    ]
