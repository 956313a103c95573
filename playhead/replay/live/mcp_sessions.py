"""Takes an MCP session from the tape to its live server, which has never heard of it."""

import asyncio
import contextlib
from collections import defaultdict

from msgspec.structs import replace

from playhead.proxy.source import Answering, ResponseStream, UpstreamRequest
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request, header
from playhead.wire import mcp

Session = tuple[str, str | None]  # the upstream, and the id that the client has


def session_of(upstream: str, request: Request) -> Session:
    return upstream, header(request.headers, mcp.SESSION_HEADER)


class McpSessions:
    """Over stdio, the shim repeats the handshake itself."""

    def __init__(self, send: Answering) -> None:
        self.live: set[Session] = set()
        self._send = send
        self._openings: dict[Session, bytes] = {}  # the client's own, which the tape answered
        self._ids: dict[Session, str | None] = {}
        self._locks: defaultdict[Session, asyncio.Lock] = defaultdict(asyncio.Lock)

    def was_opened(self, session: Session, opening: bytes) -> None:
        self._openings[session] = opening

    def is_from_tape(self, session: Session) -> bool:
        return session in self._openings

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        session = session_of(call.upstream, call.request)
        async with self._locks[session]:
            if session not in self._ids and (refusal := await self._shake_hands(session, call)):
                return refusal
        answer = await self._send(_within(call, self._ids[session]))
        answer.headers = [pair for pair in answer.headers if pair[0].lower() != mcp.SESSION_HEADER.encode()]
        return answer

    async def _shake_hands(self, session: Session, call: UpstreamRequest) -> ResponseStream | None:
        answer = await self._send(_within(call, None, self._openings[session]))
        if answer.status >= 300:
            return answer
        given = (
            value.decode("latin-1") for name, value in answer.headers if name.lower() == mcp.SESSION_HEADER.encode()
        )
        id, said, last = next(given, None), b"", False
        with contextlib.closing(answer):
            while not (last or mcp.response_in(said)):
                chunk, last = await answer.read()
                said += chunk
        (await self._send(_within(call, id, jsontext.dumps(mcp.INITIALIZED)))).close()
        self._ids[session] = id
        return None


def _within(call: UpstreamRequest, session: str | None, body: bytes | None = None) -> UpstreamRequest:
    """With `body`, another message in the place of the call's."""
    left_out = (mcp.SESSION_HEADER, *("mcp-method", "mcp-name", "content-encoding") * (body is not None))
    headers = [pair for pair in call.request.headers if pair[0] not in left_out]
    request = replace(call.request, headers=(*headers, *([(mcp.SESSION_HEADER, session)] if session else [])))
    return replace(call, request=request if body is None else replace(request, method="POST", body=body))
