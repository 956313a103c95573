"""A recording in the place of the upstreams. It has no way to reach a network.

What a taped MCP server does beyond answering: it asks the client questions, and it speaks unasked.

Replies that come from a recording, in the form that the relay reads.

A recorded MCP reply, cut into its frames and addressed to a new request.
"""

import asyncio
import bisect
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from playhead.journal.scrub import Scrubber
from playhead.proxy.asgi import RawHeaders
from playhead.proxy.transports.base import TruncatedError
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.matcher import Matcher
from playhead.replay.matching.misses import Miss, explain_miss
from playhead.schemas import headers as own_headers
from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Request, Response, get_header
from playhead.wire import mcp
from playhead.wire.late_results import Handle, handle_in_request, handles_in_mcp_reply
from playhead.wire.mcp import error_for
from playhead.wire.sse import Splitter, is_sse
from playhead.wire.values import Json, obj

_IDLE_QUESTIONS = ("ping", "roots/list")  # the answers matter only to a server that runs


class McpFrame(NamedTuple):
    """An event of a stream, a line, or a whole JSON body."""

    raw: bytes
    messages: list[Json]

    def with_messages(self, messages: list[Json]) -> "McpFrame":
        if messages == self.messages:
            return self
        if not messages:
            return McpFrame(b"", [])
        document = jsontext.dumps(messages if len(messages) > 1 or self.raw.lstrip()[:1] == b"[" else messages[0])
        if not is_sse(self.raw):
            return McpFrame(document + b"\n" * self.raw.endswith(b"\n"), messages)
        fields = [line for line in self.raw.splitlines() if line and not line.startswith(b"data")]
        return McpFrame(b"\n".join([*fields, b"data: " + document]) + b"\n\n", messages)


def frames_of(body: bytes, is_stdio: bool) -> list[McpFrame]:
    if is_stdio:
        parts = [line + b"\n" for line in body.removesuffix(b"\n").split(b"\n")]
    else:
        splitter = Splitter()
        parts = [*splitter.feed(body), splitter.rest()] if is_sse(body) else [body]
    return [McpFrame(part, mcp.messages_in(part)) for part in parts if part.strip()]


class RpcIdMap:
    """The ids and progress tokens of a recorded request, and those that the client has chosen now."""

    def __init__(self, recorded: mcp.Rpc, asked: mcp.Rpc) -> None:
        pairs = list(zip(*(filter(mcp.is_request, rpc.messages) for rpc in (recorded, asked)), strict=False))
        self._ids = [(old["id"], new["id"]) for old, new in pairs]
        self._tokens = [(mcp.progress_token(old), mcp.progress_token(new)) for old, new in pairs]

    def applied(self, frame: McpFrame) -> McpFrame:
        return frame.with_messages([new for old in frame.messages for new in self._readdressed(old)])

    def _readdressed(self, message: Json) -> Iterator[Json]:
        """Nothing, for what this client has not asked to hear."""
        part = "result" if "result" in message else "params"
        if mcp.SUBSCRIPTION_ID in (meta := mcp.subscription_of(message)):
            meta = meta | {mcp.SUBSCRIPTION_ID: _new(self._ids, meta[mcp.SUBSCRIPTION_ID])}
            message = message | {part: obj(message.get(part)) | {"_meta": meta}}
        if mcp.is_response(message):
            if (id := _new(self._ids, message.get("id"))) is not None:
                yield message | {"id": id}
            elif message.get("id") is None or len(self._ids) == 1:  # an error of the transport names no request
                yield message
        elif mcp.is_request(message):
            yield from [message] * (message["method"] not in _IDLE_QUESTIONS)
        elif (token := mcp.progress_token(message)) is None:
            yield message
        elif (token := _new(self._tokens, token)) is not None:
            yield message | {"params": message["params"] | {"progressToken": token}}


def _new(pairs: list[tuple[Any, Any]], value: Any) -> Any:
    return next((new for old, new in pairs if old == value), None)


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


def miss_response(request: Request, kind: str, message: str) -> TapeResponse:
    body = error_for(request, 400, "replay_miss", message)
    return made_up(400, body, ("x-should-retry", "false"), (own_headers.MISS, kind))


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


_NOT_AS_RECORDED = "playhead: the client's answer to the server's question is not on the tape, so the result is unknown"


def stand_in(rpc: mcp.Rpc) -> TapeResponse | None:
    """The reply to what needs no tape, and to a probe that the tape lacks."""
    if rpc.role is mcp.RpcKind.CHATTER:
        replies = [mcp.response_to(id, result={"resultType": "complete"} if rpc.is_stateless else {}) for id in rpc.ids]
        body = jsontext.dumps(replies if rpc.method == mcp.BATCH else replies[0]) if replies else b""
        return made_up(200 if replies or rpc.method == mcp.CLOSE else 202, body)
    if rpc.method == mcp.DISCOVER:  # the client then tries the older handshake
        return made_up(200, mcp.error_body(rpc, "Method not found", mcp.NO_SUCH_METHOD))
    return made_up(405) if rpc.method == mcp.STREAM else None


class McpPlayer:
    def __init__(self, takes: Sequence[RecordedCall]) -> None:
        self._cues: defaultdict[str, list[RecordedCall]] = defaultdict(list)  # by server, what may make it speak
        self._reached: defaultdict[RecordedCall, asyncio.Event] = defaultdict(asyncio.Event)
        self._unasked: defaultdict[RecordedCall | None, list[McpFrame]] = defaultdict(list)  # over stdio, by their cue
        self._answered: set[tuple[str, str]] = set()  # the questions whose answer is on the tape
        self._waiting: defaultdict[tuple[str, str], list[asyncio.Future[bool]]] = defaultdict(list)
        self._resumptions: dict[Handle, RecordedCall] = {}  # by the event after which they went on
        self._interrupted: dict[
            Handle, tuple[RecordedCall, RpcIdMap, mcp.Rpc]
        ] = {}  # the streams played without a result
        self._resumed: dict[RecordedCall, tuple[RpcIdMap, mcp.Rpc]] = {}  # each with the call that it goes on with
        for take in takes:
            exchange, rpc = take.exchange, take.rpc
            if mcp.resumed_after(exchange.request):
                handle = handle_in_request(exchange.upstream, exchange.request, rpc)
                if handle and exchange.response and exchange.response.status == 200:
                    self._resumptions[handle] = take
            elif rpc and rpc.method == mcp.ANSWER and take.is_work:
                self._answered.add(_question(exchange.upstream, rpc.messages[0].get("id")))
            elif rpc and take.is_work:
                self._cues[exchange.upstream].append(take)
            elif rpc and rpc.method == mcp.STREAM and exchange.request.method == STDIO and exchange.response:
                frames = frames_of(exchange.response.body, is_stdio=True)
                said = [frame for frame in frames if frame.messages and not any(map(mcp.is_response, frame.messages))]
                self._unasked[self._cue(exchange.upstream, exchange.started_at)] += said

    def _cue(self, upstream: str, moment: datetime) -> RecordedCall | None:
        """The latest call that had begun by then. What was said after it waits until it comes again."""
        cues = self._cues[upstream]
        place = bisect.bisect_right(cues, moment, key=lambda take: take.exchange.started_at)
        return cues[place - 1] if place else None

    def hear(self, upstream: str, rpc: mcp.Rpc, is_as_recorded: bool) -> None:
        """Takes each message of a client, which may answer a question."""
        for message in filter(mcp.is_response, rpc.messages):
            waiting = (one for one in self._waiting[_question(upstream, message.get("id"))] if not one.done())
            if future := next(waiting, None):
                future.set_result(is_as_recorded)

    def resumption(self, upstream: str, request: Request) -> RecordedCall | None:
        """The recorded rest of a stream that was played without its result, if this request asks for that."""
        handle = handle_in_request(upstream, request, None)
        if handle not in self._interrupted:
            return None
        take, addresses, asked = self._interrupted.pop(handle)
        self._resumed[take] = addresses, asked
        take.used = True
        return take

    def _expect_a_resumption(self, take: RecordedCall, addresses: RpcIdMap, asked: mcp.Rpc) -> None:
        handles = handles_in_mcp_reply(take.exchange, asked)
        rests = (self._resumptions.get(handle) for handle in reversed(handles))
        if rest := next((one for one in rests if one and not one.used), None):
            self._interrupted |= dict.fromkeys(handles, (rest, addresses, asked))

    def body_of(self, take: RecordedCall, asked: mcp.Rpc) -> bytes | AsyncIterator[bytes]:
        exchange = take.exchange
        assert take.rpc
        assert exchange.response
        self._reached[take].set()
        addresses, asked = self._resumed.pop(take, (RpcIdMap(take.rpc, asked), asked))
        body = exchange.response.body
        frames = frames_of(body, exchange.request.method == STDIO)
        if asked.role is mcp.RpcKind.LISTEN and exchange.response.status == 200:
            return self._stream(take, frames, addresses)
        self._expect_a_resumption(take, addresses, asked)
        readdressed = [addresses.applied(frame) for frame in (*frames, *self._unasked.pop(take, ()))]
        if any(mcp.is_request(message) for frame in readdressed for message in frame.messages):
            return self._dialogue(exchange.upstream, readdressed, asked)
        return body if readdressed == frames else b"".join(frame.raw for frame in readdressed)

    async def _dialogue(self, upstream: str, frames: list[McpFrame], asked: mcp.Rpc) -> AsyncIterator[bytes]:
        """The result followed from the recorded answers, so it comes only after the same ones."""
        awaited: list[asyncio.Future[bool]] = []
        for frame in (frame for frame in frames if frame.raw):
            if any(map(mcp.is_response, frame.messages)) and not all(await asyncio.gather(*awaited)):
                yield frame.with_messages(mcp.messages_in(mcp.error_body(asked, _NOT_AS_RECORDED))).raw
                return
            for message in filter(mcp.is_request, frame.messages):
                if (question := _question(upstream, message["id"])) in self._answered:
                    awaited.append(asyncio.get_running_loop().create_future())
                    self._waiting[question].append(awaited[-1])
            yield frame.raw

    async def _stream(self, take: RecordedCall, frames: list[McpFrame], addresses: RpcIdMap) -> AsyncIterator[bytes]:
        exchange = take.exchange
        sizes = [size for size, _ in exchange.arrivals]
        for frame, start in zip(
            frames, itertools.accumulate((len(one.raw) for one in frames), initial=0), strict=False
        ):
            if sizes and frame.messages:
                ms = exchange.arrivals[min(bisect.bisect_right(sizes, start), len(sizes) - 1)][1]
                if cue := self._cue(exchange.upstream, exchange.started_at + timedelta(milliseconds=ms)):
                    await self._reached[cue].wait()
            is_the_end = take.rpc and take.rpc.ids and any(map(mcp.is_response, frame.messages))
            if frame.messages and not is_the_end and (raw := addresses.applied(frame).raw):
                yield raw
        await asyncio.Event().wait()  # a client would open it again, so it stays until the client leaves


def _question(upstream: str, id: object) -> tuple[str, str]:
    return upstream, repr(id)


_LONGEST_OBEYED_WAIT = 60.0
_WAIT_HEADERS = ("retry-after", "retry-after-ms")


class Player:
    """With `keep_ids`, each reply names its recorded step."""

    def __init__(self, matcher: Matcher, scrubber: Scrubber, keep_ids: bool) -> None:
        self.calls = self.takes = matcher.calls
        self.played: list[RecordedCall] = []
        self.misses: list[Miss] = []
        self._matcher = matcher
        self._scrubber = scrubber
        self._keep_ids = keep_ids
        self._mcp = McpPlayer(matcher.calls)

    def find(self, upstream: str, request: Request) -> RecordedCall | Miss:
        """`request` is decoded. The take counts as used from now on."""
        return self._matcher.match(upstream, self._scrubber.scrub_request(request), unscrubbed=request)

    def find_mcp(self, upstream: str, request: Request, rpc: mcp.Rpc) -> RecordedCall | Miss | TapeResponse:
        if mcp.resumed_after(request):
            return self._mcp.resumption(upstream, request) or made_up(405)
        found = None if rpc.role is mcp.RpcKind.CHATTER else self.find(upstream, request)
        self._mcp.hear(upstream, rpc, is_as_recorded=isinstance(found, RecordedCall))
        answer = found if isinstance(found, RecordedCall) else stand_in(rpc) or found
        assert answer
        return answer

    def refuse(self, request: Request, miss: Miss) -> TapeResponse:
        self.misses.append(miss)
        return miss_response(request, miss.kind, explain_miss(miss))

    async def play(self, take: RecordedCall, method: str, rpc: mcp.Rpc | None) -> TapeResponse:
        if take.exchange.response:
            return self._play(take, take.exchange.response, method, rpc)
        await silence(self._cut_after(take) or 0.0)
        raise TruncatedError(BROKE_OFF)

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
                *[("retry-after", "0")] * bool(get_header(response.headers, "retry-after")),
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
        return None if whole and (not exchange.fault or exchange.has_proxy_error) else 0.0


def _waits_long(response: Response) -> bool:
    """SDKs give up rather than wait this long. A shorter wait would make them ask for what was never recorded."""
    seconds = get_header(response.headers, "retry-after") or ""
    return bool(seconds) and not (
        re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", seconds) and float(seconds) <= _LONGEST_OBEYED_WAIT
    )
