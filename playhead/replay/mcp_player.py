"""Plays the parts of a recorded MCP server that go beyond one fixed response for each request.

- The client chooses new JSON-RPC ids and progress tokens, so the player puts those into the recorded messages.
- A server may ask the client a question in mid-call. The call's result is played only if the client answers as it did
  before.
- A server may send messages unasked. Each is held back until the call that preceded it has been made again.
- A stream may break and be resumed, in which case the remainder is in another recorded call.
"""

import asyncio
import bisect
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from playhead.replay.matching.calls import RecordedCall
from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Exchange, Request
from playhead.wire import mcp
from playhead.wire.late_results import Handle, find_mcp_handles, find_request_handle
from playhead.wire.streams import SseSplitter, is_sse
from playhead.wire.values import Json, as_dict

_UNNEEDED_QUESTIONS = ("ping", "roots/list")  # Their answers matter only to a server that is really running.
_OTHER_ANSWER = "playhead: the client's answer to the server's question is not on the tape, so the result is unknown"


class McpFrame(NamedTuple):
    """One unit of a response: an event of a stream, a line from a stdio server, or a whole JSON body."""

    raw: bytes
    messages: list[Json]

    @property
    def has_response(self) -> bool:
        return any(map(mcp.is_response, self.messages))

    @property
    def requests(self) -> list[Json]:
        """The questions that the server asks the client."""
        return list(filter(mcp.is_request, self.messages))

    def with_messages(self, messages: list[Json]) -> "McpFrame":
        """Return a frame of the same form that holds other messages. With no messages, the frame is empty."""
        if messages == self.messages:
            return self
        if not messages:
            return McpFrame(b"", [])

        is_batch = len(messages) > 1 or self.raw.lstrip().startswith(b"[")
        raw = jsontext.dumps(messages if is_batch else messages[0])
        if is_sse(self.raw):
            other_fields = [line for line in self.raw.splitlines() if line and not line.startswith(b"data")]
            raw = b"\n".join([*other_fields, b"data: " + raw]) + b"\n\n"
        elif self.raw.endswith(b"\n"):
            raw += b"\n"
        return McpFrame(raw, messages)


def _split_frames(exchange: Exchange) -> list[McpFrame]:
    assert exchange.response
    body = exchange.response.body
    if exchange.request.method == STDIO:
        parts = [line + b"\n" for line in body.removesuffix(b"\n").split(b"\n")]
    elif is_sse(body):
        splitter = SseSplitter()
        parts = [*splitter.feed(body), splitter.rest()]
    else:
        parts = [body]
    return [McpFrame(part, mcp.parse_messages(part)) for part in parts if part.strip()]


class RpcIdMap:
    """Replaces the ids and progress tokens of a recorded request with those that the client has chosen now."""

    def __init__(self, recorded: mcp.Rpc, current: mcp.Rpc) -> None:
        # These are lists of pairs, since an id may be any JSON value.
        self._ids: list[tuple[Any, Any]] = []
        self._tokens: list[tuple[Any, Any]] = []
        recorded_requests = filter(mcp.is_request, recorded.messages)
        current_requests = filter(mcp.is_request, current.messages)
        for old, new in zip(recorded_requests, current_requests, strict=False):
            self._ids.append((old["id"], new["id"]))
            self._tokens.append((mcp.progress_token(old), mcp.progress_token(new)))

    def apply(self, frame: McpFrame) -> McpFrame:
        messages = [self._map_message(message) for message in frame.messages]
        return frame.with_messages([message for message in messages if message is not None])

    def _map_message(self, message: Json) -> Json | None:
        """Return the message as this client should get it, or None if this client has not asked for it."""
        message = self._map_subscription(message)
        if mcp.is_response(message):
            return self._map_response(message)
        if mcp.is_request(message):
            if message["method"] in _UNNEEDED_QUESTIONS:
                return None
            return message
        return self._map_notification(message)

    def _map_subscription(self, message: Json) -> Json:
        meta = mcp.find_meta(message)
        if mcp.SUBSCRIPTION_ID not in meta:
            return message
        meta = meta | {mcp.SUBSCRIPTION_ID: _look_up(self._ids, meta[mcp.SUBSCRIPTION_ID])}
        field = "result" if "result" in message else "params"
        return message | {field: as_dict(message.get(field)) | {"_meta": meta}}

    def _map_response(self, message: Json) -> Json | None:
        new_id = _look_up(self._ids, message.get("id"))
        if new_id is not None:
            return message | {"id": new_id}
        if message.get("id") is None or len(self._ids) == 1:  # An error of the transport names no request.
            return message
        return None

    def _map_notification(self, message: Json) -> Json | None:
        old_token = mcp.progress_token(message)
        if old_token is None:
            return message
        new_token = _look_up(self._tokens, old_token)
        if new_token is None:
            return None
        return message | {"params": message["params"] | {"progressToken": new_token}}


def _look_up(pairs: list[tuple[Any, Any]], old_value: Any) -> Any:
    for old, new in pairs:
        if old == old_value:
            return new
    return None


class _Addressee(NamedTuple):
    """The client's request that a recorded response is played to."""

    rpc: mcp.Rpc
    id_map: RpcIdMap


class _BrokenStream(NamedTuple):
    """A stream that was played without its result."""

    rest: RecordedCall
    """The recorded call that resumed it."""
    addressee: _Addressee


class _Question(NamedTuple):
    """Identifies a request that a server has sent to the client."""

    upstream: str
    id_text: str

    @classmethod
    def of_message(cls, upstream: str, message: Json) -> "_Question":
        return cls(upstream, repr(message.get("id")))


class McpPlayer:
    """Builds the response bodies of recorded MCP calls."""

    def __init__(self, calls: Sequence[RecordedCall]) -> None:
        self._calls_by_server: defaultdict[str, list[RecordedCall]] = defaultdict(list)
        self._was_played: defaultdict[RecordedCall, asyncio.Event] = defaultdict(asyncio.Event)
        # What stdio servers wrote unasked, by the call that came before it.
        self._unasked_frames: defaultdict[RecordedCall | None, list[McpFrame]] = defaultdict(list)
        self._answered_on_tape: set[_Question] = set()
        self._awaited_answers: defaultdict[_Question, list[asyncio.Future[bool]]] = defaultdict(list)
        # These two are keyed by the event after which a stream goes on.
        self._recorded_resumptions: dict[Handle, RecordedCall] = {}
        self._broken_streams: dict[Handle, _BrokenStream] = {}
        self._resumed_for: dict[RecordedCall, _Addressee] = {}
        for call in calls:
            self._index(call)

    def _index(self, call: RecordedCall) -> None:
        exchange = call.exchange
        if mcp.resumed_after(exchange.request):
            handle = find_request_handle(exchange.upstream, exchange.request, call.rpc)
            if handle and exchange.response and exchange.response.status == 200:
                self._recorded_resumptions[handle] = call
            return
        if not call.rpc:
            return

        if call.is_work and call.rpc.method == mcp.ANSWER:
            self._answered_on_tape.add(_Question.of_message(exchange.upstream, call.rpc.messages[0]))
        elif call.is_work:
            self._calls_by_server[exchange.upstream].append(call)
        elif call.rpc.method == mcp.STREAM and exchange.request.method == STDIO and exchange.response:
            frames = [frame for frame in _split_frames(exchange) if frame.messages and not frame.has_response]
            self._unasked_frames[self._call_before(exchange.upstream, exchange.started_at)] += frames

    def _call_before(self, upstream: str, moment: datetime) -> RecordedCall | None:
        """Return the last call to a server that had begun by that moment of the recording."""
        calls = self._calls_by_server[upstream]
        count = bisect.bisect_right(calls, moment, key=lambda call: call.exchange.started_at)
        if count == 0:
            return None
        return calls[count - 1]

    def note_client_message(self, upstream: str, rpc: mcp.Rpc, is_as_recorded: bool) -> None:
        """Take a message from the client, which may answer a question that a server has asked."""
        for message in filter(mcp.is_response, rpc.messages):
            for answer in self._awaited_answers[_Question.of_message(upstream, message)]:
                if not answer.done():
                    answer.set_result(is_as_recorded)
                    break

    def find_resumption(self, upstream: str, request: Request) -> RecordedCall | None:
        """Return the recorded rest of a broken stream, if this request asks for it."""
        handle = find_request_handle(upstream, request, None)
        if handle not in self._broken_streams:
            return None
        stream = self._broken_streams.pop(handle)
        self._resumed_for[stream.rest] = stream.addressee
        stream.rest.used = True
        return stream.rest

    def build_body(self, call: RecordedCall, rpc: mcp.Rpc) -> bytes | AsyncIterator[bytes]:
        """Return a recorded call's response body, addressed to the client's request `rpc`."""
        exchange = call.exchange
        assert call.rpc
        assert exchange.response
        self._was_played[call].set()
        addressee = self._resumed_for.pop(call, None) or _Addressee(rpc, RpcIdMap(call.rpc, rpc))
        recorded_frames = _split_frames(exchange)
        if addressee.rpc.kind is mcp.RpcKind.LISTEN and exchange.response.status == 200:
            return self._play_event_stream(call, recorded_frames, addressee.id_map)

        self._expect_resumption(call, addressee)
        frames = [addressee.id_map.apply(frame) for frame in (*recorded_frames, *self._unasked_frames.pop(call, ()))]
        if any(frame.requests for frame in frames):
            return self._play_with_questions(exchange.upstream, frames, addressee.rpc)
        if frames == recorded_frames:
            return exchange.response.body
        return b"".join(frame.raw for frame in frames)

    def _expect_resumption(self, call: RecordedCall, addressee: _Addressee) -> None:
        handles = find_mcp_handles(call.exchange, addressee.rpc)
        for handle in reversed(handles):
            rest = self._recorded_resumptions.get(handle)
            if rest and not rest.used:
                self._broken_streams |= dict.fromkeys(handles, _BrokenStream(rest, addressee))
                return

    async def _play_with_questions(self, upstream: str, frames: list[McpFrame], rpc: mcp.Rpc) -> AsyncIterator[bytes]:
        """Play a response in which the server asks questions. Its result followed from the recorded answers."""
        answers: list[asyncio.Future[bool]] = []
        for frame in frames:
            if not frame.raw:
                continue
            if frame.has_response and not all(await asyncio.gather(*answers)):
                yield frame.with_messages(mcp.parse_messages(mcp.error_body(rpc, _OTHER_ANSWER))).raw
                return
            for message in frame.requests:
                question = _Question.of_message(upstream, message)
                if question in self._answered_on_tape:
                    answer = asyncio.get_running_loop().create_future()
                    answers.append(answer)
                    self._awaited_answers[question].append(answer)
            yield frame.raw

    async def _play_event_stream(
        self, call: RecordedCall, frames: list[McpFrame], id_map: RpcIdMap
    ) -> AsyncIterator[bytes]:
        """Play a server's stream of unsolicited messages. Each message waits until the call before it is replayed."""
        assert call.rpc
        next_offset = 0
        for frame in frames:
            offset = next_offset
            next_offset += len(frame.raw)
            if not frame.messages:
                continue
            preceding_call = self._call_before_offset(call.exchange, offset)
            if preceding_call:
                await self._was_played[preceding_call].wait()
            ends_the_stream = bool(call.rpc.ids) and frame.has_response
            raw = id_map.apply(frame).raw
            if raw and not ends_the_stream:
                yield raw
        await asyncio.Event().wait()  # A client would only open it again, so it stays open until the client leaves.

    def _call_before_offset(self, exchange: Exchange, offset: int) -> RecordedCall | None:
        """Return the last call that had begun when this byte of a recorded stream arrived."""
        if not exchange.arrivals:
            return None
        chunk_index = bisect.bisect_right(exchange.arrivals, offset, key=lambda arrival: arrival[0])
        _, elapsed_ms = exchange.arrivals[min(chunk_index, len(exchange.arrivals) - 1)]
        return self._call_before(exchange.upstream, exchange.started_at + timedelta(milliseconds=elapsed_ms))
