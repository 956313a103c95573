"""The live side of a command's replay: it makes the cue for each call that is past the playhead."""

import functools
from collections.abc import Mapping

from msgspec.structs import replace

from playhead.journal.credentials import in_headers
from playhead.proxy.settings import Settings
from playhead.proxy.source import DeclinedError, PreparedCall, ResponseStream, Transport, UpstreamRequest, refused
from playhead.proxy.targets import with_missing_version
from playhead.replay.agent.variables import NOWHERE
from playhead.replay.live.hearing import ReplyObserver
from playhead.replay.live.mcp_sessions import McpSessions, session_of
from playhead.replay.live.models import SwapTarget
from playhead.replay.live.rewriting import Rewriter
from playhead.replay.live.swap import ModelSwap
from playhead.replay.plan import RECORDED, ReplayOptions
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import HOOK, PLACEHOLDER_KEY, STDIO, Exchange, Fault, Request
from playhead.wire import mcp
from playhead.wire.translation.kept import pointer_in
from playhead.wire.values import obj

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
