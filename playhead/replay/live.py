"""Prepares the calls of a replay that go live, because they are past the point where the tape stops answering."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from playhead.journal.credentials import secrets_in_headers
from playhead.proxy.addressing import BODY_HEADERS, add_missing_version, without_headers
from playhead.proxy.asgi import decode_headers
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import (
    DeclinedError,
    DecliningResponder,
    PreparedCall,
    ResponseStream,
    Transport,
    WrappingTransport,
    remove_header,
)
from playhead.proxy.transports.routing import address_directly
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.bindings import NOWHERE
from playhead.replay.options import RECORDED, ReplayOptions
from playhead.replay.swap import ModelSwap, ResponseObserver, Rewriter
from playhead.replay.swap_targets import SwapTarget
from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault, Request, Response, get_header
from playhead.schemas.marks import PLACEHOLDER_KEY
from playhead.schemas.messages import Api
from playhead.wire import mcp
from playhead.wire.providers.registry import get_provider
from playhead.wire.values import Json

_UNREADABLE = Fault("no_candidate", "the request is not a JSON object, so it cannot be sent to another model.")


@dataclass(frozen=True)
class LiveUpstreams:
    """What a replay needs in order to make live calls."""

    settings: Settings
    """With a key for each upstream that has one in the environment."""
    upstream: Transport
    stack: TransportStack
    targets: Mapping[str | None, SwapTarget]
    """Maps a requested model to the model that answers. The entry under None is for all other models."""


class LiveFallback:
    """Gives a live call its real key, and applies the replay's changes to it."""

    def __init__(self, options: ReplayOptions, live: LiveUpstreams, observer: ResponseObserver) -> None:
        self.upstream = _KnownAddressTransport(live.upstream)
        self.rewriter = Rewriter(options, observer.histories)
        self.mcp_sessions = McpSessions(self.upstream)
        self._options = options
        self._settings = live.settings
        self._targets = live.targets
        self._observer = observer
        self._swap = ModelSwap(live.settings, live.upstream, observer, self.rewriter)

    def prepare_model_call(self, call: PreparedCall, api: Api, model: str | None, is_selected: bool) -> PreparedCall:
        """Prepare a live model call. `is_selected` says whether --only lets the replay's changes apply to it."""
        name = call.exchange.upstream
        request = add_missing_version(name, self._settings.config.upstreams[name].url, call.request)
        request = self._with_real_key(name, request)
        is_swapped = is_selected and bool(self._options.model)

        body = None if request.encoded else jsontext.loads_or_none(request.body)
        if not isinstance(body, dict):
            if is_swapped:
                return replace(call, responder=DecliningResponder(_UNREADABLE))
            return call.with_request(request)

        # The body may change, and the response must come uncompressed so that it can be observed.
        request = replace(request, headers=without_headers(request.headers, ("accept-encoding", *BODY_HEADERS)))
        if is_swapped:
            return self._swap.prepare(call.with_request(request), api, self._target_for(name, model))
        call = replace(call, wrap_response=self._observer.watch(api, request.body, "live"))
        return call.with_request(self._rewrite(api, request, body, is_selected))

    def prepare_other_call(self, call: PreparedCall, rpc: mcp.Rpc | None) -> PreparedCall:
        """Prepare a call that is not a model turn. It is sent as the agent wrote it, still encoded."""
        call = call.with_request(call.exchange.request)
        if rpc:
            self.mcp_sessions.mark_live(call)
        if call.is_reported:
            return call
        if rpc and rpc.method != mcp.INITIALIZE and self.mcp_sessions.began_on_tape(call):
            return replace(address_directly(call), responder=self.mcp_sessions)
        return call.with_request(self._with_real_key(call.exchange.upstream, call.request))

    def _target_for(self, upstream: str, model: str | None) -> SwapTarget:
        target = self._targets.get(model) or self._targets.get(None)
        return target or SwapTarget(RECORDED, upstream, model or "", is_recorded=True)

    def _rewrite(self, api: Api, request: Request, body: Json, is_selected: bool) -> Request:
        """Rebuild a history that the live upstream does not have, and apply the edits that the user asked for."""
        new_body = body
        if self._lacks_history(api, request, body):
            # If the history is older than the recording, the provider may well still have it.
            with contextlib.suppress(DeclinedError):
                new_body = self.rewriter.rebuild_history(api, body)
        if is_selected and self._options.has_edits:
            request, new_body = self.rewriter.apply_parameters(
                api, request, self.rewriter.apply_text_edits(api, new_body)
            )
        if new_body == body:
            return request
        return replace(request, body=jsontext.dumps(new_body))

    def _lacks_history(self, api: Api, request: Request, body: Json) -> bool:
        """Whether a request refers to something that came from the tape, and that no live upstream has stored."""
        previous_response = get_provider(api).find_history_id(body)
        if previous_response:
            return previous_response not in self._observer.stored_response_ids
        return b'"item_reference"' in request.body

    def _with_real_key(self, upstream: str, request: Request) -> Request:
        """Put the upstream's key in the place of a placeholder. With no key, drop the header instead."""
        key = self._settings.keys.get(upstream, "")
        headers = []
        for name, value in request.headers:
            if key or PLACEHOLDER_KEY not in secrets_in_headers(((name, value),)):
                headers.append((name, value.replace(PLACEHOLDER_KEY, key)))
        return replace(request, headers=tuple(headers), path=request.path.replace(PLACEHOLDER_KEY, key))


class _KnownAddressTransport(WrappingTransport):
    """Refuses a live call to an upstream that only the tape knows. A URL is never taken from a tape."""

    async def send(self, call: PreparedCall) -> ResponseStream:
        name = call.outgoing.upstream
        if call.outgoing.url == NOWHERE:
            advice = f"Set the variable that led to it, or give it a url under [upstreams.{name}] in playhead.toml."
            raise DeclinedError(502, Fault("unreachable", f"'{name}' has no live address. {advice}"))
        return await self.inner.send(call)


class _McpSession(NamedTuple):
    """An MCP session, as the client knows it."""

    upstream: str
    session_id: str | None


def _session_of(call: PreparedCall) -> _McpSession:
    return _McpSession(call.exchange.upstream, get_header(call.request.headers, mcp.SESSION_HEADER))


class McpSessions:
    """Continues an MCP session over HTTP whose handshake was played from the tape.

    The live server does not know that session. So the handshake is repeated before the first live call, and each
    call is then sent with the server's new session id. Over stdio, the shim does this itself.
    """

    def __init__(self, upstream: Transport) -> None:
        self._upstream = upstream
        self._live_sessions: set[_McpSession] = set()
        self._handshakes: dict[_McpSession, bytes] = {}
        self._live_ids: dict[_McpSession, str | None] = {}
        self._locks: defaultdict[_McpSession, asyncio.Lock] = defaultdict(asyncio.Lock)

    def add_played_handshake(self, call: PreparedCall, response: Response) -> None:
        session = _McpSession(call.exchange.upstream, get_header(response.headers, mcp.SESSION_HEADER))
        self._handshakes[session] = call.request.body

    def began_on_tape(self, call: PreparedCall) -> bool:
        return _session_of(call) in self._handshakes

    def mark_live(self, call: PreparedCall) -> None:
        self._live_sessions.add(_session_of(call))

    def is_live(self, call: PreparedCall) -> bool:
        """Whether the call's session has made a live call."""
        return _session_of(call) in self._live_sessions

    async def send(self, call: PreparedCall) -> ResponseStream:
        session = _session_of(call)
        async with self._locks[session]:
            if session not in self._live_ids:
                refusal = await self._repeat_handshake(session, call)
                if refusal:
                    return refusal
        response = await self._upstream.send(_in_session(call, self._live_ids[session]))
        remove_header(response, mcp.SESSION_HEADER.encode())
        return response

    async def _repeat_handshake(self, session: _McpSession, call: PreparedCall) -> ResponseStream | None:
        """Open the session on the live server. Returns the server's response if it refuses."""
        response = await self._upstream.send(_in_session(_with_message(call, self._handshakes[session]), None))
        if response.status >= 300:
            return response
        headers = decode_headers([(name.lower(), value) for name, value in response.headers])
        live_id = get_header(headers, mcp.SESSION_HEADER)

        body = b""
        is_last = False
        with contextlib.closing(response):
            while not is_last and not mcp.find_response(body):  # The server may keep its stream open.
                chunk, is_last = await response.read()
                body += chunk

        initialized = _with_message(call, jsontext.dumps(mcp.INITIALIZED))
        acknowledgement = await self._upstream.send(_in_session(initialized, live_id))
        acknowledgement.close()
        self._live_ids[session] = live_id
        return None


def _in_session(call: PreparedCall, session_id: str | None) -> PreparedCall:
    headers = without_headers(call.request.headers, [mcp.SESSION_HEADER])
    if session_id:
        headers = (*headers, (mcp.SESSION_HEADER, session_id))
    return call.with_request(replace(call.request, headers=headers))


def _with_message(call: PreparedCall, message: bytes) -> PreparedCall:
    """Return a call to the same server, with the same credentials, that posts another message."""
    headers = without_headers(call.request.headers, ("mcp-method", "mcp-name", "content-encoding"))
    return call.with_request(replace(call.request, method="POST", headers=headers, body=message))
