"""Stands behind a replay's proxy, and decides for each call who answers: a mock, the tape, or a live upstream.

The playhead: the point in a replay where answers stop coming from the tape, and go live.
"""

import functools
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from playhead.proxy.transports.base import Answering, PreparedCall, ResponseStream, UpstreamRequest
from playhead.replay.live import LiveFallback, session_of
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.misses import Miss
from playhead.replay.mocks import MockOutcome, MockRegistry, ToolIdentity, ToolNames, fault_reply, tool_reply
from playhead.replay.options import ReplayOptions
from playhead.replay.player import Player, TapeResponse, at_once, made_up
from playhead.replay.report import Origin, PlayedStep
from playhead.replay.swap import ReplyObserver
from playhead.replay.unrecorded_tools import LostHooks
from playhead.schemas import headers as own_headers
from playhead.schemas.apis import Api, converses
from playhead.schemas.exchange import Exchange, Request, header
from playhead.schemas.settings import Config, Rules
from playhead.wire import mcp
from playhead.wire.encoding import decoded_request
from playhead.wire.mcp import error_for
from playhead.wire.providers.registry import api_of
from playhead.wire.requests import asked_model


class LiveCutoff:
    """Calls are matched by content, so it is a place on the tape and no moment: parallel calls pass it on their own."""

    def __init__(self, asked: int | Literal["miss"] | None, takes: Sequence[RecordedCall]) -> None:
        self._at_a_miss = asked == "miss"
        self._takes = takes
        self._n = asked if isinstance(asked, int) else None
        self._is_reached = self._n == 1

    @property
    def is_past_all(self) -> bool:
        """Whether nothing before it is left to be played."""
        return self._n is not None and not any(take.n < self._n for take in self._owed())

    def is_past(self, take: RecordedCall, is_wanted_live: bool = False) -> bool:
        """A call that never ended has nothing to play, which is where an interrupted run goes on."""
        if self._at_a_miss and self._n is None and (take.is_unfinished or is_wanted_live):
            self._n = take.n
        is_past = take.is_work and self._n is not None and take.n >= self._n
        self._is_reached |= is_past
        return is_past

    def passes(self, miss: Miss | None) -> bool:
        """Whether a call that the tape cannot answer goes live."""
        owed = [take.n for take in self._owed()]
        nearest = miss.step if miss and miss.kind == "differs" and miss.step in owed else None
        if self._at_a_miss and self._n is None:
            self._n = nearest or min(owed, default=max((take.n for take in self._takes), default=0) + 1)
        if self._n is not None:
            self._is_reached |= self._at_a_miss or (nearest or min(owed, default=self._n)) >= self._n
        return self._is_reached

    def _owed(self) -> list[RecordedCall]:
        return [take for take in self._takes if take.is_work and not take.used and not take.is_spared]


class ReplayTransport:
    """Without an outlet it has no way to reach a network."""

    is_replay = True

    def __init__(
        self, plan: ReplayOptions, config: Config, player: Player, hearing: ReplyObserver, outlet: LiveFallback | None
    ) -> None:
        self.steps: list[PlayedStep] = []
        self.notes: list[str] = []
        self.mocks = MockRegistry(plan.mocks)
        self.lost_hooks = LostHooks(player.takes, config.rules or Rules(), plan.allow_tools)
        self.complaints: list[str] = []  # the reasons for which a reply was held back
        self.player = player
        self.outlet = outlet
        self._plan = plan
        self._config = config
        self._hearing = hearing
        self._playhead = LiveCutoff(plan.playhead, player.takes)
        self._names = ToolNames(player.takes)
        # A reply may name its model more exactly than the request did, and --only takes either.
        self._served = {take.step.requested_model: take.step.model for take in player.takes if take.step}

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        assert self.outlet
        return await self.outlet.answer(call)

    async def close(self) -> None:
        if self.outlet:
            await self.outlet.close()

    def cue(self, exchange: Exchange) -> PreparedCall:
        self._hearing.catch_up()
        self.lost_hooks.servers.add(exchange.upstream)
        request = decoded_request(exchange.request, self._config.proxy.max_body_bytes)
        if converses(api := api_of(request)):
            return self._for_model(exchange, request, api)
        return self._for_other(exchange, request, None if api else mcp.rpc_of(request))

    def _for_model(self, exchange: Exchange, request: Request, api: Api) -> PreparedCall:
        model, module = asked_model(request), exchange.labels.module
        fault = self.mocks.for_model(model, module)
        if fault and (fault.status or fault.cut):
            self.steps.append(PlayedStep(None, "model", "mock"))
            cue = PreparedCall(
                replace(exchange, replayed=True, mocked=True), request, at_once(fault_reply(fault, api, request, model))
            )
        else:
            cue = self._unmocked(
                exchange, request, api, model, self._plan.selects(model, self._served.get(model), module)
            )
        return cue._replace(delay_ms=fault.delay_ms if fault else 0)

    def _unmocked(
        self, exchange: Exchange, request: Request, api: Api, model: str | None, is_selected: bool
    ) -> PreparedCall:
        found = None if is_selected and self._playhead.is_past_all else self.player.find(exchange.upstream, request)
        if isinstance(found, RecordedCall) and not (
            self._playhead.is_past(found) and (is_selected or not found.has_succeeded)
        ):
            cue = self._from_tape(exchange, request, found, None)
            is_heard = self.outlet or self.mocks.tools
            return cue._replace(tap=self._hearing.tap(api, request.body, "tape")) if is_heard else cue
        if isinstance(found, Miss) and not self._playhead.passes(found):
            return self._missed(exchange, request, found)
        assert self.outlet
        self._note_the_miss(found)
        self._playhead.passes(None)
        self.steps.append(PlayedStep(None, "model", "live"))
        return self.outlet.for_model(exchange, request, api, model, is_selected)

    def _for_other(self, exchange: Exchange, request: Request, rpc: mcp.Rpc | None) -> PreparedCall:
        upstream = exchange.upstream
        is_idle = rpc and (rpc.role is mcp.RpcKind.CHATTER or (rpc.method == mcp.STREAM and request.method != "GET"))
        is_live = self.outlet and session_of(upstream, request) in self.outlet.sessions.live
        if is_idle and self.outlet and is_live:
            return self.outlet.for_other(exchange, rpc)
        found = self.player.find_for_mcp(upstream, request, rpc) if rpc else self.player.find(upstream, request)
        if isinstance(found, RecordedCall) and mcp.resumed_after(request):
            return self._from_tape(exchange, request, found, rpc)
        if isinstance(found, TapeResponse):
            if self.outlet and is_live and mcp.resumed_after(request):
                return self.outlet.for_other(exchange, rpc)
            return PreparedCall(replace(exchange, replayed=True), request, at_once(found))
        named = self._named(upstream, request, rpc, found)
        outcome = self.mocks.for_tool(named.names, named.arguments) if named else None
        if named and outcome and outcome.answers:
            self._note(found, "mock", named, rpc)
            for take in (
                self.player.takes if isinstance(found, RecordedCall) and rpc else ()
            ):  # nor do its later rounds come
                take.used |= isinstance(found, RecordedCall) and take.step is found.step
            answer = functools.partial(self._mocked, outcome, request, rpc, named)
            cue = PreparedCall(replace(exchange, replayed=True, mocked=True), request, answer)
        else:
            cue = self._unmocked_other(exchange, request, rpc, found, named)
        return cue._replace(delay_ms=outcome.delay_ms if outcome else 0)

    def _named(
        self, upstream: str, request: Request, rpc: mcp.Rpc | None, found: RecordedCall | Miss
    ) -> ToolIdentity | None:
        if isinstance(found, RecordedCall) and found.tool is None:
            tool = found.step and found.step.tool
            return ToolIdentity(tool.name, frozenset({tool.name}), tool.arguments) if tool else None
        return self._names.of(upstream, request, rpc, self._hearing.calls)

    def _unmocked_other(
        self,
        exchange: Exchange,
        request: Request,
        rpc: mcp.Rpc | None,
        found: RecordedCall | Miss,
        named: ToolIdentity | None,
    ) -> PreparedCall:
        is_wanted_live = bool(named and not named.names.isdisjoint(self._plan.live_tools))
        if isinstance(found, RecordedCall):
            found.ran = self._playhead.is_past(found, is_wanted_live) and (found.is_unfinished or is_wanted_live)
            if not found.ran:
                return self._from_tape(exchange, request, found, rpc)
        elif not self._playhead.passes(found):
            return self._missed(exchange, request, found)
        elif named and not is_wanted_live and (done := self._done_before(found, named)):
            self._note_the_miss(found)
            done.used = True
            return self._from_tape(exchange, request, done, rpc)
        assert self.outlet
        self._note_the_miss(found)
        self._note(found, "live", named, rpc, is_model=bool(api_of(request)))
        return self.outlet.for_other(exchange, rpc)

    def _done_before(self, miss: Miss, named: ToolIdentity) -> RecordedCall | None:
        """A side effect that the recording has had is not had again: not if the model asks twice, and not if the
        tool's own request has a fresh id or time in it."""
        if not any(self._config.tools[name].side_effects for name in named.names & self._config.tools.keys()):
            return None
        for take in self.player.takes:
            tool = take.step.tool if take.step and take.tool is None and miss.kind == "differs" else None
            is_the_same = miss.kind == "already_used" or (
                tool and (tool.name, tool.arguments) == (named.name, named.arguments)
            )
            if take.n == miss.step and take.has_succeeded and is_the_same:
                return take
        return None

    def _note_the_miss(self, found: RecordedCall | Miss | None) -> None:
        if isinstance(found, Miss) and found.ignore and not self.notes:
            self.notes.append(
                f"step {found.step} differs only in a time or an id; --ignore '{found.ignore}' would play it"
            )

    def _from_tape(self, exchange: Exchange, request: Request, take: RecordedCall, rpc: mcp.Rpc | None) -> PreparedCall:
        recorded = take.exchange
        if take.is_work and take.step:
            self.steps.append(PlayedStep.of(take.step))
        if self.outlet and rpc and rpc.method == mcp.INITIALIZE and recorded.response:
            session = exchange.upstream, header(recorded.response.headers, mcp.SESSION_HEADER)
            self.outlet.sessions.was_opened(session, request.body)
        prices = recorded.prices | exchange.prices
        exchange = replace(exchange, replayed=True, url=recorded.url, prices=prices, usage_added=recorded.usage_added)
        playing = self.player.playing(take, request.method, rpc)
        return PreparedCall(exchange, request, functools.partial(self._unless_a_hook_is_lost, take, playing))

    async def _unless_a_hook_is_lost(
        self, take: RecordedCall, playing: Answering, call: UpstreamRequest
    ) -> ResponseStream:
        if not (problem := await self.lost_hooks.problem_before(take)):
            return await playing(call)
        self.complaints.append(problem)
        body = error_for(call.request, 400, "replay_miss", problem)
        return made_up(400, body, ("x-should-retry", "false"), (own_headers.MISS, "lost_hook"))

    def _missed(self, exchange: Exchange, request: Request, miss: Miss) -> PreparedCall:
        return PreparedCall(replace(exchange, replayed=True), request, at_once(self.player.refusal(request, miss)))

    def _note(
        self,
        found: RecordedCall | Miss,
        origin: Origin,
        named: ToolIdentity | None,
        rpc: mcp.Rpc | None,
        is_model: bool = False,
    ) -> None:
        if not rpc or rpc.role is mcp.RpcKind.WORK:
            n, kind = (
                found.n if isinstance(found, RecordedCall) else None,
                "tool" if named else "model" if is_model else "http",
            )
            self.steps.append(PlayedStep(n, kind, origin, named.name if named else None))

    async def _mocked(
        self, outcome: MockOutcome, request: Request, rpc: mcp.Rpc | None, named: ToolIdentity, call: UpstreamRequest
    ) -> ResponseStream:
        takes = [take for take in self.player.takes if take.exchange.upstream == call.upstream]
        return tool_reply(await self.mocks.settled(outcome, named.arguments), request, rpc, named.name, takes)
