"""Reads tool calls: those that a model asks for in its response, and those that reach a tool through the proxy.

A requested call is checked against the tools that the request offered, and its arguments against the tool's JSON
Schema. That schema comes with the traffic, so it must neither stall the recorder nor cause a fetch. These are
therefore not checked:

- `format`;
- a schema that is invalid, refers to another document or has a pattern with look-around;
- a union of references, when the arguments are more than eight levels deep.

A hooked function or an MCP `tools/call` becomes a `tool` step. Every other MCP message is an `http` step with its
method in `rpc`. Plain HTTP stays an `http` step here, and `pairing` may later recognize it as a tool's traffic.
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

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_call, shorten
from playhead.analysis.linking.tool_traffic import http_values, normalize_name, sent_values
from playhead.analysis.reading.tool_errors import CalledTool, read_outcome, summarize_error
from playhead.analysis.shell.commands import find_searches
from playhead.analysis.versions import PromptVersion, build_version
from playhead.schemas import jsontext
from playhead.schemas.exchange import ABORT_FAULTS, HALT_FAULTS, PROXY_FAULTS, STDIO, Exchange, Fault, Request, Response
from playhead.schemas.jsontext import canonical
from playhead.schemas.messages import OtherPart, Tool, ToolCallPart, ToolResultPart
from playhead.schemas.readings import Reading, ResultFact, StepFinding, WireFacts
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Rules
from playhead.schemas.steps import Step, ToolUse
from playhead.wire import mcp
from playhead.wire.billed_calls import BilledCall, detect_billed_call, is_compaction
from playhead.wire.late_results import Handle, find_request_handle
from playhead.wire.mcp import ToolOutcome, WireCall, parse_tool_call, parse_tool_outcome
from playhead.wire.neutral import Prompt
from playhead.wire.values import as_dict, as_str

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

_TOOL_SOURCE_PARTS = ("additional_tools", "tool_search", "mcp_list_tools", "tool_addition")
_MIN_NAME_SIMILARITY = 0.6

_MAX_CACHED_SCHEMAS = 500
_MAX_PROBLEMS = 5
_MAX_UNION_DEPTH = 8  # each level of a union that refers to itself multiplies the work
_JSON_TYPES = {bool: ["boolean"], int: ["integer", "number"], float: ["number"], list: ["array"], dict: ["object"]}
_REFERENCE = re.compile(r'"\$(?:ref|dynamicRef|recursiveRef)":')
_UNION_KEYWORDS = ("anyOf", "oneOf")
_SCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", *_UNION_KEYWORDS, "allOf", "prefixItems", "additionalProperties")
_LENGTH_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength")
_NUMBERED_TYPES = {1: "string", 2: "number", 3: "integer", 4: "boolean", 5: "array", 6: "object", 7: "null"}


class CallChecker:
    """Finds calls to tools that were not offered, and calls whose arguments are wrong."""

    def __init__(self) -> None:
        self._validator = ArgumentValidator()

    def check(
        self, calls: Sequence[ToolCallPart], tools: Sequence[Tool], allow_unlisted: bool
    ) -> Iterator[StepFinding]:
        """Yield at most one finding for each call. With `allow_unlisted`, no tool is reported as unknown."""
        by_name = {tool.name: tool for tool in tools}
        by_full_name = {(tool.namespace, tool.name): tool for tool in tools}
        for position, call in enumerate(calls):
            tool = by_full_name.get((call.namespace, call.name)) or by_name.get(call.name)
            if not tool:
                if not allow_unlisted and not _is_built_in(call, tools):
                    yield _unknown_tool_finding(position, call, list(by_name))
            elif tool.kind == "function":
                yield from self._check_arguments(position, call, tool)

    def _check_arguments(self, position: int, call: ToolCallPart, tool: Tool) -> Iterator[StepFinding]:
        if not isinstance(call.arguments, dict):
            yield _not_an_object_finding(position, call)
        elif problems := self._validator.find_problems(tool, call.arguments):
            yield _schema_finding(position, call, problems)


def may_have_unlisted_tools(prompt: Prompt) -> bool:
    """Whether the model may rightly call a tool that the request does not list, as with a tool search."""
    if prompt.hidden_tools or any(tool.kind == "built_in" and "search" in tool.name for tool in prompt.tools):
        return True
    for message in prompt.messages:
        for part in message.parts:
            if isinstance(part, OtherPart) and part.kind.startswith(_TOOL_SOURCE_PARTS):
                return True
    return False


def _is_built_in(call: ToolCallPart, tools: Sequence[Tool]) -> bool:
    """Whether a call names one of the provider's own tools, which may be listed with a suffix such as a date."""
    return bool(call.name) and any(tool.kind == "built_in" and tool.name.startswith(call.name) for tool in tools)


def _unknown_tool_finding(position: int, call: ToolCallPart, offered: list[str]) -> StepFinding:
    by_lowercase = {name[:100].lower(): name for name in offered}
    called = call.name[:100].lower()
    hint = "the request offered none"
    meant = None
    if matches := difflib.get_close_matches(called, by_lowercase, n=1, cutoff=0):
        nearest = by_lowercase[matches[0]]
        hint = f"the nearest is {nearest}"
        if difflib.get_close_matches(called, matches, cutoff=_MIN_NAME_SIMILARITY):
            meant = nearest
    message = f"the model called {shorten(call.name, 100) or 'a tool with no name'}, which was not offered; {hint}"
    evidence = shorten(f"offered: {', '.join(offered) or 'nothing'}", 1000)
    return StepFinding("unknown_tool", "strategy", message, evidence, call=position, meant=meant)


def _not_an_object_finding(position: int, call: ToolCallPart) -> StepFinding:
    # `problem` goes into a stored signature, so it must not be reworded.
    if isinstance(call.arguments, str):
        problem = "arguments that are not JSON"
        sent = call.arguments
    else:
        problem = "arguments that are not a JSON object"
        sent = json.dumps(call.arguments, ensure_ascii=False)
    message = f"{call.name} got {problem}"
    return StepFinding("bad_arguments", "strategy", message, shorten(sent, 1000), pattern=problem, call=position)


def _schema_finding(position: int, call: ToolCallPart, problems: list["ArgumentProblem"]) -> StepFinding:
    first = problems[0]
    return StepFinding(
        kind="bad_arguments",
        class_="strategy",
        message=f"{format_call(call.name, call.arguments)} breaks the tool's schema: {shorten(first.message, 200)}",
        evidence="\n".join(shorten(problem.message, 500) for problem in problems),
        pattern=first.rule,
        call=position,
        coercible=all(problem.is_coercible for problem in problems),
    )


class ArgumentProblem(NamedTuple):
    """One way in which a call's arguments break the tool's schema."""

    message: str
    rule: str  # the path of the broken rule in the schema
    is_coercible: bool = False  # only the type is wrong, as in "2" for 2, which many frameworks convert


class _CompiledSchema(NamedTuple):
    tool: Tool  # kept alive so that no other object gets its id, which is the cache key
    full: "Validator | None"
    simplified: "Validator | None"  # without the unions of references; None if there are none


class ArgumentValidator:
    """Validates arguments against tools' schemas, compiling each schema once."""

    def __init__(self) -> None:
        self._schemas: LRUCache[int, _CompiledSchema] = LRUCache(_MAX_CACHED_SCHEMAS)

    def find_problems(self, tool: Tool, arguments: dict[str, Any]) -> list[ArgumentProblem]:
        _, full, simplified = self._compile(tool)
        if not full:
            return []
        validator = full
        if simplified and not jsontext.is_shallow(arguments, _MAX_UNION_DEPTH):
            validator = simplified
        try:
            if validator.is_valid(arguments):
                return []
            # Explaining a union lists every error of every alternative, which exhausts the memory for a tree of them.
            errors = itertools.islice((simplified or full).iter_errors(arguments), _MAX_PROBLEMS)
            problems = [_describe_error(error) for error in errors]
        except (ValueError, OverflowError):  # a lone surrogate, or a number too large to represent
            return []
        return problems or [ArgumentProblem("a value fits none of its alternatives", "anyOf")]

    def _compile(self, tool: Tool) -> _CompiledSchema:
        if id(tool) not in self._schemas:
            schema = _to_json_schema(tool.parameters)
            simplified = _without_reference_unions(schema)
            simplified_validator = None if simplified == schema else _build_validator(simplified)
            self._schemas[id(tool)] = _CompiledSchema(tool, _build_validator(schema), simplified_validator)
        return self._schemas[id(tool)]


def _describe_error(error: "ValidationError") -> ArgumentProblem:
    message = error.message
    if path := ".".join(map(str, error.instance_path)):
        message = f"{path}: {message}"
    rule = "/".join(map(str, error.schema_path)) + getattr(error.kind, "property", "")
    return ArgumentProblem(message, rule, _is_coercible(error))


def _is_coercible(error: "ValidationError") -> bool:
    """Whether the wrong value is a string that would have the right type if it were parsed as JSON."""
    if not isinstance(error.instance, str):
        return False
    parsed = jsontext.loads_or_none(error.instance)
    if error.kind.name == "anyOf":
        return isinstance(parsed, int | float)
    return not set(_JSON_TYPES.get(type(parsed), ())).isdisjoint(getattr(error.kind, "types", ()))


def _build_validator(schema: Any) -> "Validator | None":
    """Compile a schema into a validator. Return None if the schema is invalid or refers to another document."""
    import jsonschema_rs

    if not isinstance(schema, dict):
        return None
    try:
        linear_time = jsonschema_rs.RegexOptions()
        return jsonschema_rs.validator_for(schema, validate_formats=False, pattern_options=linear_time, offline=True)
    except (ValueError, OverflowError, jsonschema_rs.ReferencingError):
        return None


def _without_reference_unions(schema: Any) -> Any:
    """Remove each `anyOf` and `oneOf` that contains a reference, since it may be recursive."""
    if isinstance(schema, list):
        return [_without_reference_unions(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_reference_unions(value) for key, value in schema.items() if not _is_reference_union(key, value)
    }


def _is_reference_union(keyword: str, value: Any) -> bool:
    return keyword in _UNION_KEYWORDS and isinstance(value, list) and bool(_REFERENCE.search(jsontext.canonical(value)))


def _to_json_schema(schema: Any) -> Any:
    """Convert a schema from the OpenAPI dialect, which Gemini's clients send. Plain JSON Schema passes through."""
    if isinstance(schema, list):
        return [_to_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {
        keyword: _convert_keyword(keyword, value)
        for keyword, value in schema.items()
        if value is not None or keyword == "const"
    }
    if type_name := _convert_type(converted.pop("type", converted.pop("type_", None))):
        converted["type"] = type_name
    has_enum = isinstance(converted.get("enum"), list)
    if has_enum and type_name in ("integer", "number", "boolean"):  # the dialect writes all enum values as strings
        converted["enum"] = [_parse_if_string(value) for value in converted["enum"]]
    if converted.get("nullable") is True:
        if isinstance(type_name, str):
            converted["type"] = [type_name, "null"]
        if has_enum:
            converted["enum"] = [*converted["enum"], None]
    return converted


def _convert_keyword(keyword: str, value: Any) -> Any:
    if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
        return {name: _to_json_schema(subschema) for name, subschema in value.items()}
    if keyword in _SUBSCHEMA_KEYWORDS:
        return _to_json_schema(value)
    if keyword in _LENGTH_KEYWORDS:
        return _parse_if_string(value)
    return value


def _convert_type(type_name: Any) -> Any:
    """Convert a type that is in upper case, or is the number of a protobuf enum. Return None if it names no type."""
    if isinstance(type_name, int):
        return _NUMBERED_TYPES.get(type_name)
    if not type_name or type_name == "TYPE_UNSPECIFIED":
        return None
    return type_name.lower() if isinstance(type_name, str) else type_name


def _parse_if_string(value: Any) -> Any:
    return jsontext.loads_or_none(value) if isinstance(value, str) else value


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
            read_only=rules.tool(call.name).side_effects is False,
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
    if upstream in BUILT_IN_UPSTREAMS or http.is_compaction:  # a call to a model provider is not tool traffic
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
        if exchange.from_span:
            tool = replace(tool, seen="span", call_id=call.call_id)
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
        if exchange.from_span:  # the tool returned, but its span does not say what
            return Reading(replace(step, tool=replace(step.tool, state="returned")), facts)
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
    fact = _read_tool_outcome(outcome, step.tool, rules)
    if fact.error:
        tool = replace(tool, guess=fact.guess)
        error = Fault("tool_error", fact.error)
    wire = replace(facts.wire, is_clipped=len(result) < len(outcome.text))
    return Reading(replace(step, tool=tool, error=error), replace(facts, wire=wire))


def _parse_outcome(tool: ToolUse, response: Response | None) -> ToolOutcome | None:
    if not response:
        return None
    outcome = parse_tool_outcome(tool.seen, response.body)
    if not outcome and response.clipped:
        return ToolOutcome("(the result is over the size limit, so it was relayed but not read)")
    return outcome


def _read_tool_outcome(outcome: ToolOutcome, tool: ToolUse, rules: Rules) -> ResultFact:
    called = CalledTool(tool.name, rules.tool(tool.name).error_pattern, find_searches(tool.name, tool.arguments))
    fact = read_outcome(ToolResultPart(None, outcome.text, is_error=outcome.is_error), called)
    if fact.commands or not outcome.is_error:
        return fact
    message = outcome.text
    if tool.seen in ("hook", "span"):  # their error has its traceback after a blank line
        message = message.partition("\n\n")[0]
    return replace(fact, error=summarize_error(message))


def describe_http_failure(step: Step) -> str | None:
    """Describe how a tool's underlying HTTP request failed, or return None if it did not fail.

    A successful plain HTTP request is not the tool's result, since the tool may have more to do.
    """
    if not step.error or step.error.kind in ABORT_FAULTS:
        return None
    if step.status and step.status >= 300:
        return f"{step.status}, {step.error.message}"
    return step.error.message


def _find_rpc_error(rpc: mcp.Rpc, exchange: Exchange, http_error: Fault | None) -> Fault | None:
    """Return the error of an MCP message that is not a tool call.

    It is not an error when a client probes for an optional feature, or drops its streams when it is done.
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
