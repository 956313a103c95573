"""Plays recorded responses in the place of the upstreams. It has no way to reach a network.

Responses come without their delays, and a stream that was cut is cut again. If the client had given up on a call, the
player stays silent until the client gives up again.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Iterable

from playhead.analysis.coding_agents import recognize_coding_agent
from playhead.journal.scrub import Scrubber
from playhead.proxy.addressing import without_headers
from playhead.proxy.asgi import RawHeaders
from playhead.proxy.transports.base import TruncatedError
from playhead.replay.advice import ReplayCaller
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.misses import MISS_HINTS, Miss, explain_miss
from playhead.replay.matching.renaming import rename_in_calls
from playhead.replay.mcp_player import McpPlayer
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, Request, Response, get_header
from playhead.wire import mcp

log = logging.getLogger(__name__)

_BROKE_OFF = "the response broke off, as it did in the recording"
_SEE_THE_REPORT = "the tape cannot answer this request. Playhead shows why when the command ends."
_WARN_AFTER_SECONDS = 5.0
_MAX_WAIT_THAT_SDKS_OBEY = 60.0
_SECONDS = re.compile(r"[0-9]{1,9}(\.[0-9]+)?")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Player:
    """Finds the recorded call for each request, and plays its response.

    With `keep_ids`, each response names its recorded step in `x-playhead-step`.
    """

    def __init__(self, matcher: Matcher, scrubber: Scrubber, keep_ids: bool, caller: ReplayCaller = "command") -> None:
        self.calls = matcher.calls
        self.played: list[RecordedCall] = []
        self.misses: list[Miss] = []
        self._matcher = matcher
        self._scrubber = scrubber
        self._keep_ids = keep_ids
        self._hints = MISS_HINTS[caller]
        self._mcp = McpPlayer(matcher.calls)
        self._refused_agents: set[str] = set()

    def find(self, upstream: str, request: Request) -> RecordedCall | Miss:
        """Match a decoded request. The recorded call counts as used from now on."""
        return self._matcher.match(upstream, self._scrubber.scrub_request(request), unscrubbed=request)

    def find_mcp(self, upstream: str, request: Request, rpc: mcp.Rpc) -> "RecordedCall | Miss | TapeResponse":
        """Match an MCP message. A message that needs no recording, such as a ping, gets its response at once."""
        if mcp.resumed_after(request):
            return self._mcp.find_resumption(upstream, request) or json_response(405)
        if rpc.kind is mcp.RpcKind.CHATTER:
            self._mcp.note_client_message(upstream, rpc, is_as_recorded=False)
            return _acknowledge(rpc)

        match = self.find(upstream, request)
        self._mcp.note_client_message(upstream, rpc, is_as_recorded=isinstance(match, RecordedCall))
        if isinstance(match, RecordedCall):
            return match
        return _decline_optional_feature(rpc) or match

    def refuse(self, request: Request, miss: Miss) -> "TapeResponse":
        """Note a miss, and return the error that the client gets for it."""
        agent = recognize_coding_agent(request.headers)
        if not agent:
            self.misses.append(miss)
            return miss_response(request, miss.kind, explain_miss(miss, self._hints))

        # A coding agent retries with other models and other wordings, and prints each error above Playhead's report.
        if agent.name not in self._refused_agents:
            self._refused_agents.add(agent.name)
            self.misses.append(miss)
        return miss_response(request, miss.kind, _SEE_THE_REPORT)

    async def play(self, call: RecordedCall, method: str, rpc: mcp.Rpc | None) -> "TapeResponse":
        """Return the recorded response. If the call got no response, raise `TruncatedError` to drop the connection."""
        response = call.exchange.response
        cut_after = self._seconds_until_cut(call)
        if not response:
            await _stay_silent(cut_after or 0.0)
            raise TruncatedError(_BROKE_OFF)

        body: bytes | AsyncIterator[bytes] = rename_in_calls(response.body, call.new_names)
        if rpc and call.rpc:
            body = self._mcp.build_body(call, rpc)
        headers = self._headers_to_play(call, response)
        if method != "HEAD":  # The response to HEAD keeps the length of the body that it does not have.
            headers = without_headers(headers, ["content-length"])
            if cut_after is None and isinstance(body, bytes):
                headers = (*headers, ("content-length", str(len(body))))

        played = TapeResponse(response.status, headers, body, cut_after=cut_after)
        played.usage_added = call.exchange.usage_added
        if self._keep_ids:
            played.step = call.exchange.id
        return played

    def _headers_to_play(self, call: RecordedCall, response: Response) -> Headers:
        headers = without_headers(response.headers, ["set-cookie"])
        if not response.encoded:
            headers = without_headers(headers, ["content-encoding"])
        if response.status < 400:
            return headers
        # An SDK gives up rather than wait long. A shorter wait would make it retry, which is not on the tape.
        if _asks_for_long_wait(response) and not self._matcher.is_repeated(call):
            return headers
        return _with_short_retry_after(headers)

    def _seconds_until_cut(self, call: RecordedCall) -> float | None:
        """Return how long after its recorded bytes a response breaks off, or None if it ends normally."""
        exchange = call.exchange
        if exchange.fault and exchange.fault.kind == "abandoned":
            if not exchange.response and self._matcher.is_retried_by_sdk(call):
                return 0.0  # Any broken connection makes the SDK retry.
            # Only the client's own timeout raises the error that the agent handled, so wait a little longer than that.
            return (exchange.latency_ms or 0) / 1000 * 1.1 + 1
        if not exchange.response or exchange.response.clipped:
            return 0.0
        if exchange.fault and not exchange.has_proxy_error:
            return 0.0
        return None


class TapeResponse:
    """A response that comes from a tape or a mock. With `cut_after`, it breaks off that many seconds after its body."""

    def __init__(
        self,
        status: int,
        headers: Iterable[tuple[str, str]],
        body: bytes | AsyncIterator[bytes],
        *,
        cut_after: float | None = None,
    ) -> None:
        self.status = status
        self.headers = _encode_headers(headers)
        self.usage_added = False
        self.step: str | None = None
        self._body = body
        self._cut_after = cut_after

    async def read(self) -> tuple[bytes, bool]:
        if isinstance(self._body, bytes):
            chunk = self._body
            self._body = b""
            is_last = self._cut_after is None
        else:
            chunk = await anext(self._body, b"")
            is_last = self._cut_after is None and not chunk

        if chunk or self._cut_after is None:
            return chunk, is_last
        await _stay_silent(self._cut_after)
        raise TruncatedError(_BROKE_OFF)

    def close(self) -> None:
        pass


def json_response(status: int, body: bytes = b"", *extra_headers: tuple[str, str]) -> TapeResponse:
    headers = [("content-type", "application/json"), ("content-length", str(len(body))), *extra_headers]
    return TapeResponse(status, headers, body)


def miss_response(request: Request, kind: str, message: str) -> TapeResponse:
    """Return the error for a request that the replay will not answer."""
    body = mcp.error_body_for(request, 400, "replay_miss", message)
    return json_response(400, body, ("x-should-retry", "false"), (own_headers.MISS, kind))


def _acknowledge(rpc: mcp.Rpc) -> TapeResponse:
    """Answer an MCP message that asks for no work, such as a ping or a notification."""
    result = {"resultType": "complete"} if rpc.is_stateless else {}
    responses = [mcp.build_response(request_id, result=result) for request_id in rpc.ids]
    if not responses:
        return json_response(200 if rpc.method == mcp.CLOSE else 202)
    if rpc.method == mcp.BATCH:
        return json_response(200, jsontext.dumps(responses))
    return json_response(200, jsontext.dumps(responses[0]))


def _decline_optional_feature(rpc: mcp.Rpc) -> TapeResponse | None:
    """Answer a client's probe for something that the tape lacks, as a server without that feature would."""
    if rpc.method == mcp.DISCOVER:  # The client then tries the older handshake.
        return json_response(200, mcp.error_body(rpc, "Method not found", mcp.NO_SUCH_METHOD))
    if rpc.method == mcp.STREAM:
        return json_response(405)
    return None


async def _stay_silent(seconds: float) -> None:
    """Wait for the client to give up. When it leaves, this task is cancelled."""
    await asyncio.sleep(min(seconds, _WARN_AFTER_SECONDS))
    remaining = seconds - _WARN_AFTER_SECONDS
    if remaining > 0:
        log.warning(
            "the agent gave up on this call when it was recorded; waiting up to %.0f s more for that", remaining
        )
        await asyncio.sleep(remaining)


def _asks_for_long_wait(response: Response) -> bool:
    retry_after = get_header(response.headers, "retry-after")
    if not retry_after:
        return False
    return not _SECONDS.fullmatch(retry_after) or float(retry_after) > _MAX_WAIT_THAT_SDKS_OBEY


def _with_short_retry_after(headers: Headers) -> Headers:
    shortened = [*without_headers(headers, ("retry-after", "retry-after-ms")), ("retry-after-ms", "1")]
    if get_header(headers, "retry-after"):
        shortened.append(("retry-after", "0"))
    return tuple(shortened)


def _encode_headers(headers: Iterable[tuple[str, str]]) -> RawHeaders:
    """Encode headers, and leave out what is not valid. A tape may have been edited, and uvicorn would drop the call."""
    return [
        (name.encode(), _CONTROL_CHARACTERS.sub(" ", value).encode())
        for name, value in headers
        if _HEADER_NAME.fullmatch(name)
    ]
