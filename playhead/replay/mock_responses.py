"""Connects mocks to the wire: which tool a request belongs to, and the response that its caller expects.

The caller may be a hook, an MCP client, an HTTP client or a model's SDK.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from playhead.replay.matching.calls import RecordedCall
from playhead.replay.mocks import MockOutcome, ProviderFault
from playhead.replay.player import TapeResponse, json_response
from playhead.schemas import jsontext
from playhead.schemas.exchange import HOOK, STDIO, Request, new_id
from playhead.schemas.messages import Api, Message, TextPart, ToolCallPart
from playhead.wire import mcp
from playhead.wire.neutral import ModelResponse, OutgoingResponse
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.values import Json, as_dict, as_dicts, to_text

_CLASS_RECIPES = ("dataclass", "model", "model_json")
_LEADING_STATUS = re.compile(r"(?:HTTP )?([45]\d\d)\b")
_FAULT_PREFIX = "playhead: "


class ToolIdentity(NamedTuple):
    """The tool call that a request belongs to."""

    name: str
    """The tool's name on the wire, or the model's name for it if the request has none."""
    names: frozenset[str]
    """That name, and every name that a model has called the tool by. A mock may use any of them."""
    arguments: Any


class _HttpRoute(NamedTuple):
    """A service and method that a tool used on the tape."""

    tool: str
    upstream: str
    method: str


class ToolIdentifier:
    """Tells which tool a request belongs to, from the request itself and from what the tape shows of each tool."""

    def __init__(self, calls: Sequence[RecordedCall]) -> None:
        self._model_names: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # by upstream and wire name
        self._paths: defaultdict[_HttpRoute, list[str]] = defaultdict(list)
        for call in calls:
            if not call.tool_use:
                continue
            upstream = call.exchange.upstream
            request = call.exchange.request
            if call.tool is None:
                self._paths[_HttpRoute(call.tool_use.name, upstream, request.method)].append(_path_of(request))
            else:
                self._model_names[upstream, call.tool].add(call.tool_use.name)

    def identify(
        self, upstream: str, request: Request, rpc: mcp.Rpc | None, latest_calls: Sequence[ToolCallPart]
    ) -> ToolIdentity | None:
        """Return the tool call that the request belongs to. `latest_calls` are those that the model last asked for."""
        call = mcp.parse_tool_call(request, rpc)
        if call:
            names = frozenset({call.name, *self._model_names[upstream, call.name]})
            return ToolIdentity(call.name, names, call.arguments)
        if rpc:
            return None
        return self._identify_http(upstream, request, latest_calls)

    def _identify_http(
        self, upstream: str, request: Request, latest_calls: Sequence[ToolCallPart]
    ) -> ToolIdentity | None:
        """Pick the tool call that best fits an HTTP request, which names no tool: by path first, then by arguments."""
        sent_text = unquote_plus(request.path) + request.body.decode("utf-8", "replace")
        best: ToolIdentity | None = None
        best_score = (False, 0)
        for call in latest_calls:
            recorded_paths = self._paths.get(_HttpRoute(call.name, upstream, request.method))
            if not recorded_paths:
                continue
            has_known_path = any(_are_similar_paths(path, _path_of(request)) for path in recorded_paths)
            sent_arguments = [value for value in as_dict(call.arguments).values() if to_text(value) in sent_text]
            score = (has_known_path, len(sent_arguments))
            if score > best_score:
                best = ToolIdentity(call.name, frozenset({call.name}), call.arguments)
                best_score = score
        return best


def _path_of(request: Request) -> str:
    return request.path.partition("?")[0]


def _are_similar_paths(recorded: str, received: str) -> bool:
    """Return whether two paths are equal, or differ only in a last segment, which may be an argument."""
    if recorded == received:
        return True
    return recorded.count("/") > 1 and recorded.rpartition("/")[0] == received.rpartition("/")[0]


def tool_response(
    outcome: MockOutcome, request: Request, rpc: mcp.Rpc | None, tool: str, calls: Sequence[RecordedCall]
) -> TapeResponse:
    """Build the response to a mocked tool call.

    `calls` are the recorded calls to the same upstream. They show what kind of value the caller expects.
    """
    if request.method == HOOK:
        return json_response(200, jsontext.dumps(_hook_body(outcome, tool, calls)))
    if rpc:
        return _mcp_response(_mcp_result(outcome, tool, calls), request, rpc)
    return _http_response(outcome)


def _hook_body(outcome: MockOutcome, tool: str, calls: Sequence[RecordedCall]) -> Json:
    """Build the JSON from which a hook returns a value or raises an exception."""
    responses = [call.exchange.response for call in calls if call.tool == tool]
    recorded_bodies = [as_dict(jsontext.loads_or_none(response.body)) for response in responses if response]

    restore: Json = {}
    if any(as_dict(body.get("restore")).get("awaited") for body in recorded_bodies):
        restore["awaited"] = True

    if outcome.error is not None:
        module, class_name = _split_class_name(outcome.raises or "RuntimeError")
        restore["classes"] = [f"{module}:{class_name}"]
        return {"error": {"type": class_name, "message": outcome.error}, "restore": restore}

    result = outcome.result
    example = next((body for body in recorded_bodies if body.get("result") is not None), {"result": ""})
    if not isinstance(example["result"], str):
        result = _parse_if_json(result)
    recipe = as_dict(as_dict(example.get("restore")).get("value"))
    if isinstance(result, dict) and recipe.get("type") in _CLASS_RECIPES:
        restore["value"] = recipe

    if restore:
        return {"result": result, "restore": restore}
    return {"result": result}


def _split_class_name(name: str) -> tuple[str, str]:
    """Split `module:Class` or `module.Class` into its module and its class."""
    separator = ":" if ":" in name else "."
    module, _, class_name = name.rpartition(separator)
    return module or "builtins", class_name


def _parse_if_json(result: Any) -> Any:
    """Parse a result that is JSON text, since `--mock` can give only text."""
    if not isinstance(result, str):
        return result
    parsed = jsontext.loads_or_none(result)
    return result if parsed is None else parsed


def _mcp_response(result: Json, request: Request, rpc: mcp.Rpc) -> TapeResponse:
    if rpc.is_stateless:
        result = result | {"resultType": "complete"}
    body = jsontext.dumps(mcp.build_response(next(iter(rpc.ids), None), result=result))
    if request.method == STDIO:
        body += b"\n"
    return json_response(200, body)


def _mcp_result(outcome: MockOutcome, tool: str, calls: Sequence[RecordedCall]) -> Json:
    """Build the result of a `tools/call`. If the tool has an output schema, clients insist on structured content."""
    is_error = outcome.error is not None
    result: Json = {"content": [{"type": "text", "text": outcome.text}], "isError": is_error}
    if is_error:
        return result
    schema = _find_output_schema(tool, calls)
    if schema:
        result["structuredContent"] = _fit_to_schema(outcome.result, schema)
    elif not calls:  # no tape shows the schema, so go by the type of the mock's value
        result["structuredContent"] = _as_object(outcome.result)
    return result


def _find_output_schema(tool: str, calls: Sequence[RecordedCall]) -> Json:
    """Return the output schema from the first recorded `tools/list` that has the tool. It is empty if there is none."""
    for call in calls:
        response = call.exchange.response
        if not (response and call.rpc and call.rpc.method == mcp.LIST):
            continue
        listing = as_dict(as_dict(mcp.find_response(response.body)).get("result"))
        for listed_tool in as_dicts(listing.get("tools")):
            if listed_tool.get("name") == tool:
                return as_dict(listed_tool.get("outputSchema"))
    return {}


def _fit_to_schema(result: Any, schema: Json) -> Json:
    """Shape a mock's result as structured content. Servers wrap a plain value as `{"result": value}`."""
    value = _parse_if_json(result)
    properties = as_dict(schema.get("properties"))
    needs_wrapping = properties.keys() == {"result"} and as_dict(value).keys() != {"result"}
    if not needs_wrapping:
        return _as_object(value)
    if as_dict(properties["result"]).get("type") == "string":
        return {"result": result}
    return {"result": value}


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {"result": value}


def _http_response(outcome: MockOutcome) -> TapeResponse:
    body = jsontext.replace_surrogates(outcome.text).encode()
    is_json = jsontext.loads_or_none(body) is not None
    media_type = "application/json" if is_json else "text/plain; charset=utf-8"
    headers = [("content-type", media_type), ("content-length", str(len(body)))]
    return TapeResponse(_http_status(outcome.error), headers, body)


def _http_status(error: str | None) -> int:
    if error is None:
        return 200
    status = _LEADING_STATUS.match(error)
    return int(status[1]) if status else 500


def fault_response(fault: ProviderFault, api: Api, request: Request, model: str | None) -> TapeResponse:
    """Build the response that a fault gives to a model call: an error, or a response that breaks off."""
    if fault.status:
        code = "rate_limit_exceeded" if fault.status == 429 else "mocked_fault"
        error = get_provider(api).error_body(fault.status, code, fault.message)
        return json_response(fault.status, error, ("retry-after-ms", "1"))

    fields = as_dict(jsontext.loads_or_none(request.body))
    translation = get_translation(api, fields)
    framing = translation.detect_framing(request, fields)
    message = Message("assistant", (TextPart(_FAULT_PREFIX + fault.message),))
    body = translation.encode_response(OutgoingResponse(ModelResponse(new_id(), model, message), "stop"), framing)
    return TapeResponse(200, [("content-type", translation.content_type(framing))], _cut_short(body), cut_after=0.0)


def _cut_short(body: bytes) -> bytes:
    """Cut a stream after the event with its text. If that would leave the response whole, cut it in the middle."""
    event_end = body.find(b"\n\n", body.find(_FAULT_PREFIX.encode()))
    if 0 <= event_end < len(body) - 2:
        return body[: event_end + 2]
    return body[: len(body) // 2]
