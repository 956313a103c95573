"""A recording in the place of the upstreams. It has no way to reach a network."""

import re

from playhead.journal.scrub import Scrubber
from playhead.proxy.source import Answering, TruncatedError, UpstreamRequest
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.misses import Miss, explain_miss
from playhead.replay.matching.take import RecordedCall
from playhead.replay.playing.mcp_player import McpPlayer, stand_in
from playhead.replay.playing.played import BROKE_OFF, TapeResponse, made_up, silence
from playhead.schemas import own_headers
from playhead.schemas.exchange import Request, Response, header
from playhead.wire import mcp
from playhead.wire.tools import error_for

_LONGEST_OBEYED_WAIT = 60.0
_WAIT_HEADERS = ("retry-after", "retry-after-ms")


class Player:
    """With `keep_ids`, each reply names its recorded step."""

    def __init__(self, matcher: Matcher, scrubber: Scrubber, keep_ids: bool) -> None:
        self.takes = matcher.takes
        self.played: list[RecordedCall] = []
        self.misses: list[Miss] = []
        self._matcher = matcher
        self._scrubber = scrubber
        self._keep_ids = keep_ids
        self._mcp = McpPlayer(matcher.takes)

    def find(self, upstream: str, request: Request) -> RecordedCall | Miss:
        """`request` is decoded. The take counts as used from now on."""
        return self._matcher.match(upstream, self._scrubber.request(request), unscrubbed=request)

    def find_for_mcp(self, upstream: str, request: Request, rpc: mcp.Rpc) -> RecordedCall | Miss | TapeResponse:
        if mcp.resumed_after(request):
            return self._mcp.resumption(upstream, request) or made_up(405)
        found = None if rpc.role is mcp.RpcKind.CHATTER else self.find(upstream, request)
        self._mcp.hear(upstream, rpc, is_as_recorded=isinstance(found, RecordedCall))
        answer = found if isinstance(found, RecordedCall) else stand_in(rpc) or found
        assert answer
        return answer

    def refusal(self, request: Request, miss: Miss) -> TapeResponse:
        self.misses.append(miss)
        body = error_for(request, 400, "replay_miss", explain_miss(miss))
        return made_up(400, body, ("x-should-retry", "false"), (own_headers.MISS, miss.kind))

    def playing(self, take: RecordedCall, method: str, rpc: mcp.Rpc | None) -> Answering:
        self.played.append(take)

        async def play(call: UpstreamRequest) -> TapeResponse:
            if take.exchange.response:
                return self._play(take, take.exchange.response, method, rpc)
            await silence(self._cut_after(take) or 0.0)
            raise TruncatedError(BROKE_OFF)

        return play

    def _play(self, take: RecordedCall, response: Response, method: str, rpc: mcp.Rpc | None) -> TapeResponse:
        exchange, cut_after = take.exchange, self._cut_after(take)
        body = self._mcp.body_of(take, rpc) if rpc and take.rpc else response.body
        left_out = {"set-cookie"} | (set() if method == "HEAD" else {"content-length"})
        left_out |= set() if response.encoded else {"content-encoding"}
        headers = [pair for pair in response.headers if pair[0] not in left_out]
        if response.status >= 400 and (self._matcher.is_repeated(take) or not _waits_long(response)):
            headers = [pair for pair in headers if pair[0] not in _WAIT_HEADERS]
            headers += [
                ("retry-after-ms", "1"),
                *[("retry-after", "0")] * bool(header(response.headers, "retry-after")),
            ]
        if cut_after is None and method != "HEAD" and isinstance(body, bytes):
            headers.append(("content-length", str(len(body))))
        return TapeResponse(
            response.status,
            headers,
            body,
            cut_after=cut_after,
            usage_added=exchange.usage_added,
            step=exchange.id if self._keep_ids else None,
        )

    def _cut_after(self, take: RecordedCall) -> float | None:
        """A client that gave up gets as long again, since only its own timeout raises the error that it handled."""
        exchange = take.exchange
        if exchange.fault and exchange.fault.kind == "abandoned":
            if not exchange.response and self._matcher.is_retried_by_sdk(take):  # any broken connection does that
                return 0.0
            return (exchange.latency_ms or 0) / 1000 * 1.1 + 1
        whole = exchange.response and not exchange.response.clipped
        return None if whole and (not exchange.fault or exchange.is_declined) else 0.0


def _waits_long(response: Response) -> bool:
    """SDKs give up rather than wait this long. A shorter wait would make them ask for what was never recorded."""
    seconds = header(response.headers, "retry-after") or ""
    return bool(seconds) and not (
        re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", seconds) and float(seconds) <= _LONGEST_OBEYED_WAIT
    )
