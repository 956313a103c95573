"""Reads an exchange that is not a model call: a tool call, another MCP message, or plain HTTP.

A hooked function or an MCP `tools/call` becomes a `tool` step. Every other MCP message is an `http` step with its
method in `rpc`. Plain HTTP stays an `http` step here, and `pairing` may later recognize it as a tool's traffic.
"""

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.analysis.linking.tool_traffic import http_values, normalize_name, sent_values
from playhead.analysis.reading.tool_errors import ToolFailure, detect_failure, summarize_error
from playhead.analysis.versions import PromptVersion, build_version
from playhead.schemas.exchange import ABORT_FAULTS, HALT_FAULTS, PROXY_FAULTS, STDIO, Exchange, Fault, Request, Response
from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import ToolResultPart
from playhead.schemas.readings import Reading, WireFacts
from playhead.schemas.runs import Step, ToolUse
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Rules
from playhead.wire import mcp
from playhead.wire.billed_calls import BilledCall, detect_billed_call, is_compaction
from playhead.wire.late_results import Handle, find_request_handle
from playhead.wire.mcp import ToolOutcome, WireCall, parse_tool_call, parse_tool_outcome
from playhead.wire.values import as_dict, as_str

_MAX_STORED_RESULT_CHARS = 2000  # the rest of a result is read from its exchange when it is needed
# The messages of faults go into stored signatures, so they must not be reworded.
_NO_RESULT = Fault("stream_cut", "the reply ended without a result")
_NOT_DELIVERED = Fault("interrupted", "the result was to come on a later request, and none has brought it")


class PendingWireCall(Struct, frozen=True):
    """What is kept of a request that is not a model call, until its response comes."""

    digest: str = ""  # the same for the same request, whatever its JSON-RPC id
    wire: WireFacts | None = None  # set if it is, or may be, a tool's traffic
    call: WireCall | None = None  # set if it is certainly a tool call
    rpc: mcp.Rpc | None = None  # without its messages
    billed: BilledCall | None = None  # set if a provider may charge for it
    is_compaction: bool = False
    handle: Handle | None = None  # set if it asks for the result of an earlier call


def read_wire_request(upstream: str, request: Request, rules: Rules) -> PendingWireCall:
    rpc = mcp.parse_rpc(request)
    small_rpc = None
    if rpc:
        small_rpc = mcp.Rpc(rpc.method, rpc.kind, params={"cursor": as_str(rpc.params.get("cursor"))})

    if call := parse_tool_call(request, rpc):
        wire = WireFacts(
            seen=call.seen,
            words=normalize_name(call.name),
            values=sent_values(call.arguments),
            resumes=call.resumes,
            side_effects=bool(rules.tool(call.name).side_effects),
        )
        return PendingWireCall(short_hash(upstream, call.name, canonical(call.arguments)), wire, call, small_rpc)

    handle = find_request_handle(upstream, request, rpc)
    path = request.path.partition("?")[0]
    if rpc:
        endpoint = STDIO if request.method == STDIO else path
        subjects = [as_str(rpc.params.get(key)) for key in ("cursor", "uri", "name", "taskId")]
        digest = short_hash(upstream, endpoint, rpc.method, str(rpc.is_stateless), *subjects)
        return PendingWireCall(digest, rpc=small_rpc, handle=handle)

    http = PendingWireCall(
        billed=detect_billed_call(upstream, request), is_compaction=is_compaction(request), handle=handle
    )
    if upstream in BUILT_IN_UPSTREAMS or http.is_compaction:  # a call to a model provider is no tool's traffic
        return http
    wire = WireFacts(seen="http", words=normalize_name(f"{upstream} {path[:200]}"), values=http_values(request))
    return replace(http, wire=wire)


def with_wire_call(
    reading: Reading, request: PendingWireCall, exchange: Exchange, rules: Rules, is_late: bool
) -> Reading:
    """Add the tool call or the MCP method to an exchange that was read as plain HTTP.

    `is_late` means that the result came on a later request, so the exchange's own stored response lacks it.
    """
    step = reading.step
    rpc = request.rpc
    facts = replace(
        reading.facts,
        asked=request.digest or reading.facts.asked,
        wire=request.wire,
        background=rpc is not None and rpc.is_background,
        is_compaction=request.is_compaction,
    )
    if rpc:
        step = replace(step, rpc=rpc.method)

    if call := request.call:
        tool = ToolUse(name=call.name, arguments=call.arguments, seen=call.seen, state="unanswered")
        reading = Reading(replace(step, kind="tool", tool=tool), facts)
        if exchange.in_flight or exchange.refused:  # if Playhead refused the call, the tool never ran
            return reading
        return _with_tool_outcome(reading, exchange, rules, is_late)

    if rpc and not exchange.in_flight:
        step = replace(step, error=_find_rpc_error(rpc, exchange, step.error))
        listed = listed_tools_version(request, exchange)
        if listed and listed.id:
            is_first_page = not rpc.params["cursor"]
            step = replace(step, version=listed.id, module=f"mcp:{step.upstream}" if is_first_page else None)
    return Reading(step, facts)


def listed_tools_version(request: PendingWireCall, exchange: Exchange) -> PromptVersion | None:
    """Return the tools in an MCP server's response to `tools/list`, as a prompt version."""
    if request.rpc and request.rpc.method == mcp.LIST and exchange.response:
        return build_version("", mcp.parse_tool_list(exchange.response.body))
    return None


def _with_tool_outcome(reading: Reading, exchange: Exchange, rules: Rules, is_late: bool) -> Reading:
    step = reading.step
    facts = reading.facts
    assert step.tool
    assert facts.wire
    outcome = _parse_outcome(step.tool, exchange.response)
    if not outcome:
        if step.error and step.error.kind in (*ABORT_FAULTS, *HALT_FAULTS):
            return reading
        if facts.is_pending:
            return Reading(replace(step, error=_NOT_DELIVERED), facts)
        outcome = ToolOutcome(describe_http_failure(step) or _NO_RESULT.message, is_error=True)
    if outcome.pauses:  # the server asks for more input, and the client will call again
        return Reading(replace(step, error=None), replace(facts, wire=replace(facts.wire, pauses=True)))

    result = outcome.text if is_late else outcome.text[:_MAX_STORED_RESULT_CHARS]
    tool = replace(step.tool, result=result, state="returned")
    error = None
    if failure := _find_tool_failure(outcome, step.tool, rules):
        tool = replace(tool, guess=failure.is_guess)
        error = Fault("tool_error", failure.message)
    wire = replace(facts.wire, is_clipped=len(result) < len(outcome.text))
    return Reading(replace(step, tool=tool, error=error), replace(facts, wire=wire))


def _parse_outcome(tool: ToolUse, response: Response | None) -> ToolOutcome | None:
    if not response:
        return None
    outcome = parse_tool_outcome(tool.seen, response.body)
    if not outcome and response.clipped:
        return ToolOutcome("(the result is over the size limit, so it was relayed but not read)")
    return outcome


def _find_tool_failure(outcome: ToolOutcome, tool: ToolUse, rules: Rules) -> ToolFailure | None:
    if not outcome.is_error:
        return detect_failure(ToolResultPart(None, outcome.text), rules.tool(tool.name).error_pattern)
    message = outcome.text
    if tool.seen == "hook":  # a hook's error has its traceback after a blank line
        message = message.partition("\n\n")[0]
    return ToolFailure(summarize_error(message), is_guess=False)


def describe_http_failure(step: Step) -> str | None:
    """Say how the HTTP request beneath a tool failed, if it did.

    A successful plain HTTP request is not the tool's result, since the tool may have more to do.
    """
    if not step.error or step.error.kind in ABORT_FAULTS:
        return None
    if step.status and step.status >= 300:
        return f"{step.status}, {step.error.message}"
    return step.error.message


def _find_rpc_error(rpc: mcp.Rpc, exchange: Exchange, http_error: Fault | None) -> Fault | None:
    """Return the error of an MCP message that is not a tool call.

    It is no error when a client probes for an optional feature, or drops its streams when it is done.
    """
    if exchange.fault and exchange.fault.kind in PROXY_FAULTS:
        return http_error
    if rpc.is_background or rpc.method == mcp.DISCOVER:
        return None
    response = mcp.find_response(exchange.response.body) if exchange.response else None
    if not response:
        was_clipped = exchange.response and exchange.response.clipped
        if was_clipped or rpc.method in (mcp.ANSWER, mcp.BATCH):
            return http_error
        return http_error or _NO_RESULT
    if rpc.kind is mcp.RpcKind.SETUP and as_dict(response.get("error")).get("code") == mcp.NO_SUCH_METHOD:
        return None
    message = mcp.error_text(response)
    return Fault("provider_error", message[:2000]) if message else None
