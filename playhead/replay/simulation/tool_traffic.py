"""Has the simulator answer a command's calls to hooks, MCP servers and HTTP services."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from playhead.journal.scrub import Scrubber
from playhead.proxy.transports.base import PreparedCall, ResponseStream
from playhead.replay.engine.turns import InconclusiveError
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.misses import Miss
from playhead.replay.mock_responses import ToolIdentity, tool_response
from playhead.replay.player import miss_response
from playhead.replay.simulation.results import ToolRequest
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from playhead.wire import mcp

if TYPE_CHECKING:  # it loads an HTTP client, which an offline replay must do without
    from playhead.replay.simulation.simulator import Simulator


def find_tool_request(
    call: PreparedCall, rpc: mcp.Rpc | None, tool: ToolIdentity | None, tape: Sequence[RecordedCall], scrubber: Scrubber
) -> ToolRequest | None:
    """Return what to ask the simulator. It is None for a call to a model's provider, and for MCP's other messages."""
    if call.api:
        return None
    if tool and mcp.parse_tool_call(call.request, rpc):
        return ToolRequest.of_call(tool.name, tool.arguments, tool.names)
    if rpc:
        return None

    upstream = call.exchange.upstream
    serves_models = upstream in BUILT_IN_UPSTREAMS or any(
        recorded.api and recorded.exchange.upstream == upstream for recorded in tape
    )
    if serves_models and not tool:
        return None
    return ToolRequest.of_http(upstream, scrubber.scrub_request(call.request))


def find_repeated_call(
    request: ToolRequest, match: RecordedCall | Miss, tape: Sequence[RecordedCall]
) -> RecordedCall | None:
    """Return the recorded call that the agent is making once more than it did. Its result wins over a simulated one."""
    if not isinstance(match, Miss) or match.kind != "already_used":
        return None
    calls = [call for call in tape if call.n == match.step and call.exchange.response and not call.is_unfinished]
    if request.is_http:  # a tool's step may have several requests
        calls = [call for call in calls if ToolRequest.of_http(call.exchange.upstream, call.request) == request]
    return calls[-1] if calls else None


@dataclass(frozen=True)
class SimulatedResponder:
    """Answers a tool call with the simulator's result. If there is none, the call fails and the tool does not run."""

    simulator: "Simulator"
    request: ToolRequest
    rpc: mcp.Rpc | None
    tool: str
    """The tool's name on the wire."""
    tape: Sequence[RecordedCall]

    def take(self, call: PreparedCall) -> PreparedCall:
        """Mark a call as simulated, and answer it."""
        exchange = replace(call.exchange, replayed=True, mocked=True, simulated=True)
        return replace(call, exchange=exchange, responder=self)

    async def send(self, call: PreparedCall) -> ResponseStream:
        try:
            outcome = await self.simulator.tool_result(self.request)
        except InconclusiveError:
            return miss_response(call.request, "not_simulated", self.simulator.summary.failure or "")
        recorded_calls = [other for other in self.tape if other.exchange.upstream == call.exchange.upstream]
        return tool_response(outcome, call.request, self.rpc, self.tool, recorded_calls)
