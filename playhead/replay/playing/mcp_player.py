"""What a taped MCP server does beyond answering: it asks the client questions, and it speaks unasked."""

import asyncio
import bisect
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timedelta

from playhead.replay.matching.take import RecordedCall
from playhead.replay.playing.mcp_frames import McpFrame, RpcIdMap, frames_of
from playhead.replay.playing.played import TapeResponse, made_up
from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Request
from playhead.wire import mcp
from playhead.wire.late_results import Handle, handle_in_request, handles_in_mcp_reply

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
