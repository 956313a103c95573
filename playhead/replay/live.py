"""The live side of a command's replay: it makes the cue for each call that is past the playhead.

Takes an MCP session from the tape to its live server, which has never heard of it.
"""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from playhead.journal.credentials import in_headers
from playhead.proxy.addressing import with_missing_version
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import (
    Answering,
    DeclinedError,
    PreparedCall,
    ResponseStream,
    Transport,
    UpstreamRequest,
    refused,
)
from playhead.replay.bindings import NOWHERE
from playhead.replay.options import RECORDED, ReplayOptions
from playhead.replay.swap import ModelSwap, ReplyObserver, Rewriter, SwapTarget
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import HOOK, PLACEHOLDER_KEY, STDIO, Exchange, Fault, Request, header
from playhead.wire import mcp
from playhead.wire.translation.cache import pointer_in
from playhead.wire.values import obj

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


_LEFT_OUT = ("accept-encoding", "content-encoding", "content-md5", "content-digest", "digest")
_UNREADABLE = Fault("no_candidate", "the request is not a JSON object, so it cannot be sent to another model.")


class LiveFallback:
    """`targets` are by the model that a request names, and under None for all the rest."""

    def __init__(
        self,
        plan: ReplayOptions,
        settings: Settings,
        live: Transport,
        hearing: ReplyObserver,
        targets: Mapping[str | None, SwapTarget],
    ) -> None:
        self.rewriter = Rewriter(plan, hearing.kept)
        self.sessions = McpSessions(self.answer)
        self._plan = plan
        self._settings = settings
        self._live = live
        self._hearing = hearing
        self._targets = targets
        self._swap = ModelSwap(settings, live, hearing, self.rewriter)

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        if call.url == NOWHERE:
            advice = f"Set the variable that led to it, or add --upstream {call.upstream}=URL."
            raise DeclinedError(502, Fault("unreachable", f"'{call.upstream}' has no live address. {advice}"))
        return await self._live.answer(call)

    async def close(self) -> None:
        await self._live.close()

    def for_model(
        self, exchange: Exchange, request: Request, api: Api, model: str | None, is_selected: bool
    ) -> PreparedCall:
        url = self._settings.config.upstreams[exchange.upstream].url
        request = self._keyed(
            exchange.upstream, replace(request, path=with_missing_version(exchange.upstream, url, request.path))
        )
        if request.encoded or not isinstance(body := jsontext.loads_or_none(request.body), dict):
            return (
                PreparedCall(exchange, request)
                if not (self._plan.model and is_selected)
                else _declined(exchange, _UNREADABLE)
            )
        request = replace(request, headers=tuple(pair for pair in request.headers if pair[0] not in _LEFT_OUT))
        if is_selected and self._plan.model:
            named = SwapTarget(RECORDED, exchange.upstream, model or "", is_recorded=True)
            return self._swap.cue(exchange, request, api, self._targets.get(model) or self._targets.get(None) or named)
        sent, tap = body, self._hearing.tap(api, request.body, "live")
        try:
            if self._must_rebuild(api, body, request):
                sent = self.rewriter.with_history(api, sent)
        except DeclinedError:  # it is older than the recording, and its provider may well have it
            pass
        if is_selected and self._plan.edits:
            request, sent = self.rewriter.with_parameters(api, request, self.rewriter.with_words(api, sent))
        return PreparedCall(
            exchange, request if sent == body else replace(request, body=jsontext.dumps(sent)), None, tap
        )

    def _must_rebuild(self, api: Api, body: dict[str, object], request: Request) -> bool:
        pointer = pointer_in(api, obj(body))
        return pointer not in self._hearing.held if pointer else b'"item_reference"' in request.body

    def for_other(self, exchange: Exchange, rpc: mcp.Rpc | None) -> PreparedCall:
        request = exchange.request
        if rpc:
            self.sessions.live.add(session := session_of(exchange.upstream, request))
            if request.method != STDIO and self.sessions.is_from_tape(session) and rpc.method != mcp.INITIALIZE:
                return PreparedCall(exchange, request, self.sessions.answer)
        return PreparedCall(
            exchange, request if request.method in (HOOK, STDIO) else self._keyed(exchange.upstream, request)
        )

    def _keyed(self, upstream: str, request: Request) -> Request:
        """With the upstream's key in the place of a placeholder, or with none."""
        key = self._settings.keys.get(upstream, "")
        headers = (
            (name, value.replace(PLACEHOLDER_KEY, key))
            for name, value in request.headers
            if key or PLACEHOLDER_KEY not in in_headers(((name, value),))
        )
        return replace(request, headers=tuple(headers), path=request.path.replace(PLACEHOLDER_KEY, key))


def _declined(exchange: Exchange, fault: Fault) -> PreparedCall:
    return PreparedCall(exchange, exchange.request, functools.partial(refused, fault))
