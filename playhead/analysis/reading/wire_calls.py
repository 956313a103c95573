"""Reads an exchange that is no model's: a tool's call, the rest of MCP, or plain HTTP."""

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.linking import likeness
from playhead.analysis.reading.tool_errors import error_line, failure_in
from playhead.analysis.setups import PromptVersion, setup_of
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Rules
from playhead.schemas.exchange import HALTS, LEFT, OWN_REPLIES, STDIO, Exchange, Fault, Request
from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import ToolResultPart
from playhead.schemas.readings import Reading, WireFacts
from playhead.schemas.runs import Step, ToolUse
from playhead.wire import mcp
from playhead.wire.billed_calls import BilledCall, billed_call, is_compaction
from playhead.wire.late_results import Handle, handle_in_request
from playhead.wire.tools import ToolOutcome, WireCall, call_in, outcome_in
from playhead.wire.values import obj, text

_KEPT_WITH_THE_STEP = 2000  # characters; the rest of a result is read from its exchange
_NO_RESULT = Fault("stream_cut", "the reply ended without a result")
_NOT_DELIVERED = Fault("interrupted", "the result was to come on a later request, and none has brought it")


class PendingWireCall(Struct, frozen=True):
    """What is kept of such a request until its reply comes."""

    digest: str = ""  # the same for the same request, whatever its id
    wire: WireFacts | None = None
    call: WireCall | None = None
    rpc: mcp.Rpc | None = None  # without its messages
    billed: BilledCall | None = None
    is_compaction: bool = False
    handle: Handle | None = None  # of the earlier call whose result it asks for


def read_asked(upstream: str, request: Request, rules: Rules) -> PendingWireCall:
    rpc = mcp.rpc_of(request)
    kept = rpc and mcp.Rpc(rpc.method, rpc.role, params={"cursor": text(rpc.params.get("cursor"))})
    if call := call_in(request, rpc):
        wire = WireFacts(
            seen=call.seen,
            words=likeness.words_of(call.name),
            values=likeness.sent_values(call.arguments),
            resumes=call.resumes,
            side_effects=bool(rules.tool(call.name).side_effects),
        )
        return PendingWireCall(label(upstream, call.name, canonical(call.arguments)), wire, call, kept)
    handle = handle_in_request(upstream, request, rpc)
    if rpc:
        about = (text(rpc.params.get(key)) for key in ("cursor", "uri", "name", "taskId"))
        place = STDIO if request.method == STDIO else request.path.partition("?")[0]
        return PendingWireCall(
            label(upstream, place, rpc.method, str(rpc.is_stateless), *about), rpc=kept, handle=handle
        )
    asked = PendingWireCall(billed=billed_call(upstream, request), is_compaction=is_compaction(request), handle=handle)
    if upstream in BUILT_IN_UPSTREAMS or asked.is_compaction:
        return asked
    words = likeness.words_of(f"{upstream} {request.path.partition('?')[0][:200]}")
    return replace(asked, wire=WireFacts(seen="http", words=words, values=likeness.values_of_request(request)))


def with_asked(reading: Reading, asked: PendingWireCall, exchange: Exchange, rules: Rules, is_late: bool) -> Reading:
    """`reading` is of the exchange as plain HTTP. A result that `is_late` is not in its own stored reply."""
    step, rpc, call = reading.step, asked.rpc, asked.call
    is_background = rpc is not None and rpc.role in (mcp.RpcKind.LISTEN, mcp.RpcKind.CHATTER)
    facts = replace(reading.facts, asked=asked.digest or reading.facts.asked, wire=asked.wire)
    facts = replace(facts, background=is_background, is_compaction=asked.is_compaction)
    step = replace(step, rpc=rpc and rpc.method)
    if call:
        use = ToolUse(name=call.name, arguments=call.arguments, seen=call.seen, state="unanswered")
        reading = Reading(replace(step, kind="tool", tool=use), facts)
        return reading if exchange.in_flight else _with_outcome(reading, exchange, rules, is_late)
    if rpc and not exchange.in_flight:
        step = replace(step, error=_protocol_error(rpc, exchange, step.error))
        if (listed := listed_setup(asked, exchange)) and listed.version:
            is_first_page = not rpc.params["cursor"]
            step = replace(step, version=listed.version, module=f"mcp:{step.upstream}" if is_first_page else None)
    return Reading(step, facts)


def listed_setup(asked: PendingWireCall, exchange: Exchange) -> PromptVersion | None:
    """The tools that a server has listed."""
    if not (asked.rpc and asked.rpc.method == mcp.LIST and exchange.response):
        return None
    return setup_of("", mcp.tools_in(exchange.response.body))


def _with_outcome(reading: Reading, exchange: Exchange, rules: Rules, is_late: bool) -> Reading:
    step, facts = reading.step, reading.facts
    assert step.tool
    assert facts.wire
    if exchange.refused:  # the reply is Playhead's, and the tool never ran
        return reading
    response, use = exchange.response, step.tool
    outcome = outcome_in(use.seen, response.body) if response else None
    if not outcome and response and response.clipped:
        outcome = ToolOutcome("(the result is over the size limit, so it was relayed but not read)")
    if not outcome:
        if step.error and step.error.kind in (*LEFT, *HALTS):
            return reading
        if facts.is_pending:
            return Reading(replace(step, error=_NOT_DELIVERED), facts)
        outcome = ToolOutcome(http_failure(step) or _NO_RESULT.message, is_error=True)
    if outcome.pauses:
        return Reading(replace(step, error=None), replace(facts, wire=replace(facts.wire, pauses=True)))
    error, guess = failure_in(ToolResultPart(None, outcome.text), rules.tool(use.name).error_pattern) or (None, False)
    if outcome.is_error:  # what follows a blank line in a hook's error is its traceback
        error, guess = error_line(outcome.text.partition("\n\n")[0] if use.seen == "hook" else outcome.text), False
    kept = outcome.text if is_late else outcome.text[:_KEPT_WITH_THE_STEP]
    use = replace(use, result=kept, state="returned", guess=guess)
    return Reading(
        replace(step, tool=use, error=Fault("tool_error", error) if error else None),
        replace(facts, wire=replace(facts.wire, is_clipped=len(outcome.text) > len(kept))),
    )


def http_failure(step: Step) -> str | None:
    """How a call failed beneath the tool. A plain HTTP call's success is no result: the tool may have more to do."""
    if not step.error or step.error.kind in LEFT:
        return None
    return (f"{step.status}, " if step.status and step.status >= 300 else "") + step.error.message


def _protocol_error(rpc: mcp.Rpc, exchange: Exchange, as_http: Fault | None) -> Fault | None:
    """A client probes for much that a server need not have, and leaves its streams when it is done."""
    if exchange.fault and exchange.fault.kind in OWN_REPLIES:
        return as_http
    if rpc.role in (mcp.RpcKind.LISTEN, mcp.RpcKind.CHATTER) or rpc.method == mcp.DISCOVER:
        return None
    if not (response := exchange.response and mcp.response_in(exchange.response.body)):
        is_whole = rpc.method in (mcp.ANSWER, mcp.BATCH) or (exchange.response and exchange.response.clipped)
        return as_http or (None if is_whole else _NO_RESULT)
    said = mcp.error_text(response)
    is_optional = rpc.role is mcp.RpcKind.SETUP and obj(response.get("error")).get("code") == mcp.NO_SUCH_METHOD
    return Fault("provider_error", said[:2000]) if said and not is_optional else None
