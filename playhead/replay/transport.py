"""A replay's outermost transport. It decides who answers each call: a mock, the tape, a simulator or an upstream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from playhead.proxy.transports.base import (
    FixedResponder,
    PreparedCall,
    Responder,
    ResponderTransport,
    ResponseStream,
    WrappingTransport,
)
from playhead.replay.live import LiveFallback, LiveUpstreams
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.misses import MISS_HINTS, Miss, format_remedy
from playhead.replay.mock_responses import ToolIdentifier, ToolIdentity, fault_response, tool_response
from playhead.replay.mocks import MockOutcome, MockRegistry
from playhead.replay.options import ReplayOptions
from playhead.replay.player import Player, TapeResponse, miss_response
from playhead.replay.report import Origin, PlayedStep
from playhead.replay.sealing import ToolSeal
from playhead.replay.simulation.tool_traffic import SimulatedResponder, find_repeated_call, find_tool_request
from playhead.replay.swap import ResponseObserver
from playhead.replay.unrecorded_tools import LostHooks
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Api
from playhead.schemas.settings import Config, Rules
from playhead.wire import mcp
from playhead.wire.encoding import decode_request
from playhead.wire.providers.registry import is_conversational
from playhead.wire.requests import read_requested_model

if TYPE_CHECKING:
    from playhead.replay.simulation.simulator import Simulator


class ReplayTransport(WrappingTransport):
    """Answers calls from a tape, and sends those past the live cutoff on to `live`.

    Without `live` it is an offline replay, which has no way to reach a network. With `is_for_models_only`, all other
    calls go straight on as in a normal run.
    """

    def __init__(
        self,
        options: ReplayOptions,
        config: Config,
        player: Player,
        live: LiveUpstreams | None = None,
        is_for_models_only: bool = False,
    ) -> None:
        self.player = player
        self.mocks = MockRegistry(options.mocks)
        self.lost_hooks = LostHooks(
            player.calls, config.rules or Rules(), options.allow_tools, options.is_sealed, options.caller
        )
        self.steps: list[PlayedStep] = []
        """Who answered each call, in order."""
        self.notes: list[str] = []
        self.complaints: list[str] = []
        """The reasons why responses were held back."""
        self.simulator: Simulator | None = None
        """If set, it answers the tool calls that would otherwise go live."""
        self.seal: ToolSeal | None = None
        """If set, it keeps every tool from running."""
        self._options = options
        self._config = config
        self._is_for_models_only = is_for_models_only
        self._observer = ResponseObserver()
        self._cutoff = LiveCutoff(options.live_start, player.calls)
        self._tool_names = ToolIdentifier(player.calls)
        # A response may name its model more exactly than the request did, and --only takes either name.
        self._served_models = {call.step.requested_model: call.step.model for call in player.calls if call.step}

        self.live: LiveFallback | None = None
        if live:
            self.live = LiveFallback(options, live, self._observer)
            super().__init__(live.stack.wrap(self.live.upstream))
        else:
            super().__init__(ResponderTransport())

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if call.api or not self._is_for_models_only:
            call = await self._choose_source(call)
        if call.exchange.replayed:  # It costs nothing, so no limit or route applies.
            return call
        return await self.inner.prepare(call)

    async def close(self) -> None:
        if self.simulator:
            await self.simulator.close()
        await super().close()

    async def _choose_source(self, call: PreparedCall) -> PreparedCall:
        self._observer.catch_up()
        self.lost_hooks.servers.add(call.exchange.upstream)
        call = call.with_request(decode_request(call.request, self._config.proxy.max_body_bytes))
        if is_conversational(call.api):
            if self.seal and (problem := await self.seal.check_model_call(call)):
                return self._hold_back(call, problem)
            return self._prepare_model_call(call, call.api)
        if call.api:
            return self._prepare_other_call(call, None)
        return self._prepare_other_call(call, mcp.parse_rpc(call.request))

    def _prepare_model_call(self, call: PreparedCall, api: Api) -> PreparedCall:
        model = read_requested_model(call.request)
        module = call.exchange.labels.module
        fault = self.mocks.for_model(model, module) if self._may_mock(None) else None
        if fault:
            call = replace(call, delay_ms=fault.delay_ms)
            if fault.status or fault.cut:
                self.steps.append(PlayedStep(None, "model", "mock"))
                return as_mocked(call, FixedResponder(fault_response(fault, api, call.request, model)))

        is_selected = self._options.selects(model, self._served_models.get(model), module)
        match = None
        if not (is_selected and self._cutoff.is_tape_exhausted):
            match = self.player.find(call.exchange.upstream, call.request)

        if isinstance(match, RecordedCall):
            # Past the cutoff, a call that --only leaves out is still played, unless it failed in the recording.
            goes_live = self._cutoff.reach(match) and (is_selected or not match.has_succeeded)
            if not goes_live:
                return self._play_model_call(call, api, match)
        elif isinstance(match, Miss) and not self._cutoff.lets_through(match):
            return self._refuse(call, match)

        assert self.live
        self._suggest_ignore(match)
        self._cutoff.lets_through(None)
        self.steps.append(PlayedStep(None, "model", "live"))
        return self.live.prepare_model_call(call, api, model, is_selected)

    def _play_model_call(self, call: PreparedCall, api: Api, recorded: RecordedCall) -> PreparedCall:
        call = self._play(call, recorded, None)
        if self.live or self.mocks.tools:  # Nothing else needs to know what the model said.
            return replace(call, wrap_response=self._observer.watch(api, call.request.body, "tape"))
        return call

    def _prepare_other_call(self, call: PreparedCall, rpc: mcp.Rpc | None) -> PreparedCall:
        """Choose the source for a tool call, an MCP message or any other request that is not a model turn."""
        upstream = call.exchange.upstream
        is_in_live_session = self.live is not None and self.live.mcp_sessions.is_live(call)
        if is_in_live_session and _only_maintains_session(call.request, rpc):
            return self._go_live(call, rpc)

        match: RecordedCall | Miss | TapeResponse
        if rpc:
            match = self.player.find_mcp(upstream, call.request, rpc)
        else:
            match = self.player.find(upstream, call.request)

        resumes_a_stream = bool(mcp.resumed_after(call.request))
        if isinstance(match, TapeResponse):
            if resumes_a_stream and is_in_live_session:
                return self._go_live(call, rpc)
            return _as_replayed(call, FixedResponder(match))
        if resumes_a_stream and isinstance(match, RecordedCall):
            return self._play(call, match, rpc)

        tool = self._identify_tool(call, rpc, match)
        mock = self.mocks.for_tool(tool.names, tool.arguments) if tool and self._may_mock(match) else None
        if tool and mock:
            call = replace(call, delay_ms=mock.delay_ms)
            if mock.answers:
                return self._mock_tool(call, rpc, match, tool, mock)
        return self._prepare_unmocked_call(call, rpc, match, tool)

    def _may_mock(self, match: RecordedCall | Miss | None) -> bool:
        """Return whether mocks and faults apply to a call. A sealed replay follows the tape up to the cutoff."""
        if not self._options.is_sealed:
            return True
        if isinstance(match, RecordedCall):
            return self._cutoff.reach(match)
        return self._cutoff.is_tape_exhausted

    def _identify_tool(
        self, call: PreparedCall, rpc: mcp.Rpc | None, match: RecordedCall | Miss
    ) -> ToolIdentity | None:
        if isinstance(match, Miss) or match.tool is not None:
            return self._tool_names.identify(call.exchange.upstream, call.request, rpc, self._observer.tool_calls)
        # A plain HTTP request does not name its tool, but the recording knows which one it belonged to.
        if match.step and match.step.tool:
            tool = match.step.tool
            return ToolIdentity(tool.name, frozenset({tool.name}), tool.arguments)
        return None

    def _mock_tool(
        self, call: PreparedCall, rpc: mcp.Rpc | None, match: RecordedCall | Miss, tool: ToolIdentity, mock: MockOutcome
    ) -> PreparedCall:
        self._add_step(call, rpc, match, tool, "mock")
        if rpc and isinstance(match, RecordedCall):
            # The mock answers at once, so any later requests of the same recorded step will not come.
            for recorded in self.player.calls:
                if recorded.step is match.step:
                    recorded.used = True
        return as_mocked(call, _ToolMockResponder(self, mock, tool, rpc))

    def _prepare_unmocked_call(
        self, call: PreparedCall, rpc: mcp.Rpc | None, match: RecordedCall | Miss, tool: ToolIdentity | None
    ) -> PreparedCall:
        is_live_tool = tool is not None and not tool.names.isdisjoint(self._options.live_tools)
        if isinstance(match, RecordedCall):
            # Even past the cutoff, a tool runs again only if the user asked for that, or if it never finished.
            is_past_cutoff = self._cutoff.reach(match, is_live_tool)
            match.ran_live = is_past_cutoff and (is_live_tool or match.is_unfinished)
            if not match.ran_live:
                return self._play(call, match, rpc)
        elif not self._cutoff.lets_through(match):
            return self._refuse(call, match)

        self._suggest_ignore(match)
        if isinstance(match, Miss) and tool and not is_live_tool:
            earlier = self._find_completed_side_effect(match, tool)
            if earlier:
                earlier.used = True
                return self._play(call, earlier, rpc)
        if not is_live_tool and (answered := self._keep_from_running(call, rpc, match, tool)):
            return answered
        self._add_step(call, rpc, match, tool, "live")
        return self._go_live(call, rpc)

    def _keep_from_running(
        self, call: PreparedCall, rpc: mcp.Rpc | None, match: RecordedCall | Miss, tool: ToolIdentity | None
    ) -> PreparedCall | None:
        """Have the simulator answer a tool call, or else the seal refuse it. Return None if the call may go live."""
        stand_in = self.simulator or self.seal
        if not stand_in:
            return None
        request = find_tool_request(call, rpc, tool, self.player.calls, stand_in.scrubber)
        if request and (repeated := find_repeated_call(request, match, self.player.calls)):
            return self._play(call, repeated, rpc)
        if request and self.simulator:
            self._add_step(call, rpc, match, tool, "simulator")
            name = tool.name if tool else ""
            return SimulatedResponder(self.simulator, request, rpc, name, self.player.calls).take(call)
        if self.seal and (request or rpc) and (problem := self.seal.check_tool_call(call, tool)):
            return self._hold_back(call, problem)
        return None

    def _find_completed_side_effect(self, miss: Miss, tool: ToolIdentity) -> RecordedCall | None:
        """Return the recorded call that has already had this call's side effect, so that the effect does not happen
        twice.

        The model may ask for the same call a second time, or the tool's own request may differ only by a fresh id or
        time.
        """
        configured = tool.names & self._config.tools.keys()
        if not any(self._config.tools[name].side_effects for name in configured):
            return None
        for recorded in self.player.calls:
            if recorded.n != miss.step or not recorded.has_succeeded:
                continue
            if miss.kind == "already_used" or (miss.kind == "differs" and _is_http_call_of(recorded, tool)):
                return recorded
        return None

    def _play(self, call: PreparedCall, recorded: RecordedCall, rpc: mcp.Rpc | None) -> PreparedCall:
        """Answer a call from the tape."""
        original = recorded.exchange
        if recorded.is_work and recorded.step:
            self.steps.append(PlayedStep.from_tape(recorded.step))
        if self.live and rpc and rpc.method == mcp.INITIALIZE and original.response:
            self.live.mcp_sessions.add_played_handshake(call, original.response)
        self.player.played.append(recorded)

        prices = original.prices | call.exchange.prices
        exchange = replace(
            call.exchange,
            url=original.url,
            prices=prices,
            usage_added=original.usage_added,
            simulated=original.simulated,
            simulated_results=original.simulated_results,
            simulated_user=original.simulated_user,
        )
        return _as_replayed(replace(call, exchange=exchange), _TapeResponder(self, recorded, rpc))

    def _refuse(self, call: PreparedCall, miss: Miss) -> PreparedCall:
        return _as_replayed(call, FixedResponder(self.player.refuse(call.request, miss)))

    def _hold_back(self, call: PreparedCall, problem: str) -> PreparedCall:
        """Refuse a call that could make a tool run in a sealed replay."""
        self.complaints.append(problem)
        return _as_replayed(call, FixedResponder(miss_response(call.request, "sealed", problem)))

    def _go_live(self, call: PreparedCall, rpc: mcp.Rpc | None) -> PreparedCall:
        assert self.live
        return self.live.prepare_other_call(call, rpc)

    def _suggest_ignore(self, match: RecordedCall | Miss | None) -> None:
        """Note, once, that a call went live only because of a time, an id or a number."""
        if isinstance(match, Miss) and (match.ignore or match.ignore_paths) and not self.notes:
            remedy = format_remedy(match, MISS_HINTS[self._options.caller])
            self.notes.append(f"step {match.step} differs only in a time, an id or a number; {remedy} would play it")

    def _add_step(
        self,
        call: PreparedCall,
        rpc: mcp.Rpc | None,
        match: RecordedCall | Miss,
        tool: ToolIdentity | None,
        origin: Origin,
    ) -> None:
        if rpc and rpc.kind is not mcp.RpcKind.WORK:
            return
        number = match.n if isinstance(match, RecordedCall) else None
        if tool:
            self.steps.append(PlayedStep(number, "tool", origin, tool.name))
        elif call.api:
            self.steps.append(PlayedStep(number, "model", origin))
        else:
            self.steps.append(PlayedStep(number, "http", origin))


class LiveCutoff:
    """The step at which a replay stops playing the tape, and goes live.

    Calls are matched by their content, so the cutoff is a place on the tape and not a moment in time. Parallel calls
    each reach it by themselves. With "miss", it is put at the first call that the tape cannot answer.
    """

    def __init__(self, live_from: int | Literal["miss"] | None, calls: Sequence[RecordedCall]) -> None:
        self._calls = calls
        self._is_at_first_miss = live_from == "miss"
        self._step = live_from if isinstance(live_from, int) else None
        self._is_reached = self._step == 1

    @property
    def is_tape_exhausted(self) -> bool:
        """Whether every call before the cutoff has been played."""
        if self._step is None:
            return False
        return min(self._unplayed_steps(), default=self._step) >= self._step

    def reach(self, recorded: RecordedCall, is_wanted_live: bool = False) -> bool:
        """Note that a recorded call was asked for, and return whether it lies at or past the cutoff."""
        # A call that never finished has nothing to play. That is where an interrupted run goes on.
        if self._is_at_first_miss and self._step is None and (recorded.is_unfinished or is_wanted_live):
            self._step = recorded.n
        if self._step is None or not recorded.is_work or recorded.n < self._step:
            return False
        self._is_reached = True
        return True

    def lets_through(self, miss: Miss | None) -> bool:
        """Note a call that the tape cannot answer, and return whether it may go live."""
        step = self._likely_step_of(miss)
        if self._is_at_first_miss:
            if self._step is None:
                last_step = max((recorded.n for recorded in self._calls), default=0)
                self._step = last_step + 1 if step is None else step
            self._is_reached = True
        elif self._step is not None and (step is None or step >= self._step):
            self._is_reached = True
        return self._is_reached

    def _likely_step_of(self, miss: Miss | None) -> int | None:
        """Return the step that a missed call probably stands for: the one it is closest to, or else the next one."""
        unplayed = self._unplayed_steps()
        if miss and miss.kind == "differs" and miss.step and miss.step in unplayed:
            return miss.step
        return min(unplayed, default=None)

    def _unplayed_steps(self) -> list[int]:
        return [call.n for call in self._calls if call.is_work and not call.used and not call.is_spared]


@dataclass(frozen=True)
class _TapeResponder:
    """Plays a recorded response, unless it would make the agent run a tool that has lost its hook."""

    transport: ReplayTransport
    recorded: RecordedCall
    rpc: mcp.Rpc | None

    async def send(self, call: PreparedCall) -> ResponseStream:
        problem = await self.transport.lost_hooks.problem_before(self.recorded)
        if problem:
            self.transport.complaints.append(problem)
            return miss_response(call.request, "lost_hook", problem)
        return await self.transport.player.play(self.recorded, call.request.method, self.rpc)


@dataclass(frozen=True)
class _ToolMockResponder:
    """Answers a tool call with a mock's outcome."""

    transport: ReplayTransport
    mock: MockOutcome
    tool: ToolIdentity
    rpc: mcp.Rpc | None

    async def send(self, call: PreparedCall) -> ResponseStream:
        upstream = call.exchange.upstream
        recorded_calls = [other for other in self.transport.player.calls if other.exchange.upstream == upstream]
        outcome = await self.transport.mocks.resolve(self.mock, self.tool.arguments)
        return tool_response(outcome, call.request, self.rpc, self.tool.name, recorded_calls)


def as_mocked(call: PreparedCall, responder: Responder) -> PreparedCall:
    """Have a mock answer the call."""
    return replace(call, exchange=replace(call.exchange, replayed=True, mocked=True), responder=responder)


def _as_replayed(call: PreparedCall, responder: Responder) -> PreparedCall:
    return replace(call, exchange=replace(call.exchange, replayed=True), responder=responder)


def _only_maintains_session(request: Request, rpc: mcp.Rpc | None) -> bool:
    """Whether an MCP message is a ping, a notification or the like, which asks for no work."""
    if rpc is None:
        return False
    return rpc.kind is mcp.RpcKind.CHATTER or (rpc.method == mcp.STREAM and request.method != "GET")


def _is_http_call_of(recorded: RecordedCall, tool: ToolIdentity) -> bool:
    """Whether a recorded call is a plain HTTP request that this tool made with these arguments."""
    if recorded.tool is not None or not recorded.step or not recorded.step.tool:
        return False
    return (recorded.step.tool.name, recorded.step.tool.arguments) == (tool.name, tool.arguments)
