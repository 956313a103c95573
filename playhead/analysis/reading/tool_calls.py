"""Checks a reply's tool calls against the tools that were offered.

Reads an exchange that is no model's: a tool's call, the rest of MCP, or plain HTTP.

Validates a call's arguments. The schema comes with the traffic, so it may neither stall us nor cause a fetch.
"""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import label
from playhead.analysis.formatting import call_text, clipped
from playhead.analysis.linking import clues as likeness
from playhead.analysis.reading.tool_results import error_line, failure_in
from playhead.analysis.versions import PromptVersion, setup_of
from playhead.schemas import jsontext
from playhead.schemas.exchange import HALTS, LEFT, OWN_REPLIES, STDIO, Exchange, Fault, Request
from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import OtherPart, Tool, ToolCallPart, ToolResultPart
from playhead.schemas.readings import Reading, StepFinding, WireFacts
from playhead.schemas.runs import Step, ToolUse
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Rules
from playhead.wire import mcp
from playhead.wire.billed_calls import BilledCall, billed_call, is_compaction
from playhead.wire.late_results import Handle, handle_in_request
from playhead.wire.mcp import ToolOutcome, WireCall, call_in, outcome_in
from playhead.wire.providers.base import ModelResponse, Prompt
from playhead.wire.values import obj, text

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_MOST_TOOLS = 500
_MOST_PROBLEMS = 5
_DEEPEST_IN_A_UNION = 8  # each level of a union that refers to itself multiplies the work
_GEMINI_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")  # as its enum numbers them
_JSON_TYPES = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], list: ["array"], dict: ["object"]}
_UNIONS = ("anyOf", "oneOf")
_REFERS = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef)":')
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_PLACES = ("items", *_UNIONS, "allOf", "prefixItems", "additionalProperties")


class ArgumentProblem(NamedTuple):
    said: str
    rule: str  # the place in the schema
    coercible: bool = False


class _Compiled(NamedTuple):
    tool: Tool  # held, which keeps its id from being given to another object
    whole: "Validator | None"
    simpler: "Validator | None"  # without the unions of references, if it has any


class Schemas:
    def __init__(self) -> None:
        self._compiled: LRUCache[int, _Compiled] = LRUCache(_MOST_TOOLS)

    def problems(self, tool: Tool, arguments: dict[str, Any]) -> list[ArgumentProblem]:
        if id(tool) not in self._compiled:
            schema = _plain(tool.parameters)
            simpler = _without_open_unions(schema)
            self._compiled[id(tool)] = _Compiled(
                tool, _compile(schema), _compile(simpler) if simpler != schema else None
            )
        _, whole, simpler = self._compiled[id(tool)]
        judge = whole if not simpler or jsontext.is_shallow(arguments, _DEEPEST_IN_A_UNION) else simpler
        try:
            if not whole or not judge or judge.is_valid(arguments):
                return []
            # Explaining a union lists every error of every alternative, which for a tree of them exhausts any memory.
            errors = itertools.islice((simpler or whole).iter_errors(arguments), _MOST_PROBLEMS)
            return [*map(_problem, errors)] or [ArgumentProblem("a value fits none of its alternatives", "anyOf")]
        except (ValueError, OverflowError):  # half a character, or a number past all bounds
            return []


def _problem(error: "ValidationError") -> ArgumentProblem:
    place = ".".join(map(str, error.instance_path))
    rule = "/".join(map(str, error.schema_path)) + getattr(error.kind, "property", "")
    meant = jsontext.loads_or_none(error.instance) if isinstance(error.instance, str) else None
    fits = not set(_JSON_TYPES.get(type(meant), ())).isdisjoint(getattr(error.kind, "types", ()))
    coercible = fits or (error.kind.name == "anyOf" and isinstance(meant, int | float))
    return ArgumentProblem(f"{place}: {error.message}" if place else error.message, rule, coercible)


def _compile(schema: Any) -> "Validator | None":
    """None for a schema that is itself wrong, or refers to another."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        linear = jsonschema_rs.RegexOptions()
        return jsonschema_rs.validator_for(schema, validate_formats=False, pattern_options=linear, offline=True)
    except (ValueError, OverflowError, jsonschema_rs.ReferencingError):
        return None


def _without_open_unions(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_open_unions(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_open = [
        key for key in _UNIONS if isinstance(schema.get(key), list) and _REFERS.search(jsontext.canonical(schema[key]))
    ]
    return {key: _without_open_unions(value) for key, value in schema.items() if key not in is_open}


def _plain(schema: Any) -> Any:
    """JSON Schema from the OpenAPI dialect that Gemini takes."""
    if isinstance(schema, list):
        return [_plain(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for key, value in list(plain.items()):
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            plain[key] = {name: _plain(inner) for name, inner in value.items()}
        elif key in _SCHEMA_PLACES:
            plain[key] = _plain(value)
        elif key in ("minItems", "maxItems", "minLength", "maxLength") and isinstance(value, str):
            plain[key] = jsontext.loads_or_none(value)
    kind = plain.pop("type", plain.pop("type_", None))
    kind = dict(enumerate(_GEMINI_TYPES, 1)).get(kind) if isinstance(kind, int) else kind
    if kind and kind != "TYPE_UNSPECIFIED":
        plain["type"] = kind.lower() if isinstance(kind, str) else kind
    if plain.get("type") in ("integer", "number", "boolean") and isinstance(listed := plain.get("enum"), list):
        plain["enum"] = [jsontext.loads_or_none(one) if isinstance(one, str) else one for one in listed]
    if plain.get("nullable") is True:
        plain |= {"type": [plain["type"], "null"]} if isinstance(plain.get("type"), str) else {}
        plain |= {"enum": [*plain["enum"], None]} if isinstance(plain.get("enum"), list) else {}
    return plain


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


_WAYS_TO_MORE_TOOLS = ("additional_tools", "tool_search", "mcp_list_tools", "tool_addition")


def may_know_more_tools(prompt: Prompt) -> bool:
    """Whether the model may rightly call a tool that the request does not list."""
    if prompt.hidden_tools or any(tool.kind == "built_in" and "search" in tool.name for tool in prompt.tools):
        return True
    kinds = (part.kind for message in prompt.messages for part in message.parts if isinstance(part, OtherPart))
    return any(kind.startswith(_WAYS_TO_MORE_TOOLS) for kind in kinds)


class CallChecker:
    def __init__(self) -> None:
        self._schemas = Schemas()

    def notes(self, reply: ModelResponse, offered: Sequence[Tool], may_be_more: bool) -> Iterator[StepFinding]:
        tools = {tool.name: tool for tool in offered}
        by_namespace = {(tool.namespace, tool.name): tool for tool in offered}
        built_in = [tool.name for tool in offered if tool.kind == "built_in"]
        for index, call in enumerate(reply.message.calls):
            if tool := by_namespace.get((call.namespace, call.name)) or tools.get(call.name):
                yield from self._check(index, call, tool)
            elif not may_be_more and not (call.name and any(name.startswith(call.name) for name in built_in)):
                yield _unknown(index, call, list(tools))

    def _check(self, index: int, call: ToolCallPart, tool: Tool) -> Iterator[StepFinding]:
        if tool.kind != "function":
            return
        if not isinstance(call.arguments, dict):
            is_json = not isinstance(call.arguments, str)
            problem = f"arguments that are not {'a JSON object' if is_json else 'JSON'}"
            sent = json.dumps(call.arguments, ensure_ascii=False) if is_json else call.arguments
            yield StepFinding(
                "bad_arguments", "strategy", f"{call.name} got {problem}", clipped(sent, 1000), problem, index
            )
        elif problems := self._schemas.problems(tool, call.arguments):
            message = (
                f"{call_text(call.name, call.arguments)} breaks the tool's schema: {clipped(problems[0].said, 200)}"
            )
            evidence = "\n".join(clipped(problem.said, 500) for problem in problems)
            yield StepFinding(
                "bad_arguments",
                "strategy",
                message,
                evidence,
                problems[0].rule,
                index,
                coercible=all(problem.coercible for problem in problems),
            )


def _unknown(index: int, call: ToolCallPart, offered: list[str]) -> StepFinding:
    by_case = {name[:100].lower(): name for name in offered}
    nearest = [by_case[name] for name in difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0)]
    is_close = bool(difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0.6))
    advice = f"the nearest is {nearest[0]}" if nearest else "the request offered none"
    message = f"the model called {clipped(call.name, 100) or 'a tool with no name'}, which was not offered; {advice}"
    evidence = clipped(f"offered: {', '.join(offered) or 'nothing'}", 1000)
    return StepFinding(
        "unknown_tool", "strategy", message, evidence, call=index, meant=nearest[0] if is_close else None
    )
