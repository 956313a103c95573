"""Reads the Model Context Protocol: what a client's message asks for, and what came back.

It covers revision 2026-07-28, which has no sessions, and the older revisions. HTTP and stdio are read alike. Over
stdio, the response to a request is all the lines that the server wrote for it. A hook reports a tool call in much the
same form as MCP does, so `parse_tool_call` and `parse_tool_outcome` read both.
"""

import enum
import re
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas import jsontext
from playhead.schemas.exchange import HOOK, STDIO, Request, get_header
from playhead.schemas.messages import Tool
from playhead.wire.providers.registry import detect_api, get_provider
from playhead.wire.streams import is_sse, iter_sse_events
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_str,
    limit_depth,
    load_object,
    parse_arguments,
    to_text,
    wrap_in_list,
)

# Methods
CALL = "tools/call"
LIST = "tools/list"
INITIALIZE = "initialize"
DISCOVER = "server/discover"
LISTEN = "subscriptions/listen"
TASK_RESULT = "tasks/result"
SETUP = (INITIALIZE, DISCOVER, LIST, "prompts/list", "resources/list", "resources/templates/list")

# Playhead's names for the requests that have no method of their own
ANSWER = "(answer)"
BATCH = "(batch)"
STREAM = "(stream)"
CLOSE = "(close)"

SESSION_HEADER = "mcp-session-id"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}
NO_SUCH_METHOD = -32601

_INTERNAL_ERROR = -32603
_PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
_MCP_HEADERS = (SESSION_HEADER, "mcp-protocol-version", "mcp-method")
_METHOD_PREFIXES = (
    *("tools/", "tasks/", "resources/", "prompts/"),
    *("completion/", "logging/", "subscriptions/", "notifications/"),
)
_CHATTER_METHODS = ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_RESPONSE_MARKER = re.compile(rb'"(?:result|error)"\s*:')
_RESUMING_FIELDS = ("inputResponses", "requestState")
_MAX_METHOD_LENGTH = 200
_MAX_TOOL_NAME_LENGTH = 300


class RpcKind(enum.Enum):
    """The category of an MCP request, by how much the request says about the agent's work."""

    WORK = enum.auto()
    """A tool call, a read of a resource, or an answer to the server's question."""
    SETUP = enum.auto()
    """A handshake or a list, which clients may cache or repeat at any time."""
    CHATTER = enum.auto()
    """A message whose response tells the client nothing, such as a ping."""
    LISTEN = enum.auto()
    """A request that stays open for messages that the server initiates."""


class Rpc(Struct, frozen=True):
    """An MCP request: one JSON-RPC message, a batch of them, or the opening or closing of a stream."""

    method: str
    kind: RpcKind
    messages: tuple[Json, ...] = ()
    params: Json = field(default_factory=dict)

    @property
    def ids(self) -> list[Any]:
        """The ids of the messages that wait for a response."""
        return [message["id"] for message in self.messages if is_request(message)]

    @property
    def is_background(self) -> bool:
        """Whether the agent carries on without waiting for this request's result."""
        return self.kind in (RpcKind.CHATTER, RpcKind.LISTEN)

    @property
    def is_stateless(self) -> bool:
        """Whether the request states its own protocol revision, as every request does from 2026-07-28 on."""
        return _PROTOCOL_VERSION in as_dict(self.params.get("_meta"))

    @property
    def version(self) -> str:
        """The revision that a handshake or a stateless request names. It is empty for any other request."""
        return as_str(as_dict(self.params.get("_meta")).get(_PROTOCOL_VERSION) or self.params.get("protocolVersion"))


class WireCall(Struct, frozen=True):
    """A tool call that Playhead saw directly, through MCP or a hook, rather than in a model's message history."""

    seen: Literal["mcp", "hook"]
    name: str
    arguments: Any
    resumes: bool = False
    """Whether the call supplies the input that the server asked for in its previous response."""
    call_id: str | None = None
    """The id that the model gave the call. Only a span reports it."""


class ToolOutcome(Struct, frozen=True):
    """What a tool returned or raised."""

    text: str
    is_error: bool = False
    pauses: bool = False
    """Whether the server needs more input first. The client will then call again with that input."""


# Requests


def parse_rpc(request: Request) -> Rpc | None:
    """Parse a request if it is MCP. Other services use JSON-RPC too, but with methods of their own."""
    is_stdio = request.method == STDIO
    is_certainly_mcp = is_stdio or _has_mcp_header(request)
    if is_certainly_mcp and not request.body:
        if request.method == "DELETE":
            return Rpc(CLOSE, RpcKind.CHATTER)
        if request.method in ("GET", STDIO):
            return Rpc(STREAM, RpcKind.LISTEN)
    if not is_stdio and not _may_be_json_rpc(request):
        return None

    messages = tuple(parse_messages(request.body))
    if not messages:
        return Rpc("(not JSON-RPC)", RpcKind.CHATTER) if is_stdio else None
    first = messages[0]
    method = as_str(first.get("method"))[:_MAX_METHOD_LENGTH]
    if not is_certainly_mcp and not _is_mcp_method(method):
        return None
    if len(messages) > 1:
        is_chatter = all(_classify(message) is RpcKind.CHATTER for message in messages)
        return Rpc(BATCH, RpcKind.CHATTER if is_chatter else RpcKind.WORK, messages)
    return Rpc(jsontext.replace_surrogates(method) or ANSWER, _classify(first), messages, as_dict(first.get("params")))


def is_listening(request: Request) -> bool:
    """Whether a request opens a stream for the server's own messages. Only its method and headers are read."""
    if request.method == "GET":
        return _has_mcp_header(request)
    return get_header(request.headers, "mcp-method") == LISTEN


def resumed_after(request: Request) -> str | None:
    """If a request reopens a stream, return the id of the last event that the client received."""
    if request.method == "GET" and is_listening(request):
        return get_header(request.headers, "last-event-id")
    return None


def terminal_pattern(request: Request) -> re.Pattern[bytes] | None:
    """Return a pattern that matches the event at which the client stops reading. For speed, nothing is parsed."""
    waits_for_result = _may_be_json_rpc(request) and not is_listening(request)
    if waits_for_result or resumed_after(request):
        return _RESPONSE_MARKER
    return None


def _has_mcp_header(request: Request) -> bool:
    return any(name in _MCP_HEADERS for name, _ in request.headers)


def _may_be_json_rpc(request: Request) -> bool:
    return request.method == "POST" and b'"jsonrpc"' in request.body


def _is_mcp_method(method: str) -> bool:
    return method.startswith(_METHOD_PREFIXES) or method in SETUP or method in _CHATTER_METHODS


def _classify(message: Json) -> RpcKind:
    if is_response(message):
        # A refusal, or the answer to a ping or to roots/list, says nothing about the agent's work.
        content = as_dict(message.get("result")).keys() - {"roots", "_meta"}
        return RpcKind.WORK if content else RpcKind.CHATTER
    method = as_str(message.get("method"))
    if not is_request(message) or method in _CHATTER_METHODS:
        return RpcKind.CHATTER
    if method in SETUP:
        return RpcKind.SETUP
    if method == LISTEN:
        return RpcKind.LISTEN
    return RpcKind.WORK


# JSON-RPC messages


def parse_messages(body: bytes) -> list[Json]:
    """List the JSON-RPC messages in one JSON document, in a stream of events, or in several lines."""
    if is_sse(body):
        documents = [jsontext.loads_or_none(event.data) for event in iter_sse_events(body)]
    elif (document := jsontext.loads_or_none(body)) is not None:
        documents = [document]
    else:
        documents = [jsontext.loads_or_none(line) for line in body.split(b"\n")]
    messages: list[Json] = []
    for document in documents:
        messages += [message for message in as_dicts(wrap_in_list(document)) if "jsonrpc" in message]
    return messages


def is_request(message: Json) -> bool:
    return "method" in message and message.get("id") is not None


def is_response(message: Json) -> bool:
    return "method" not in message and ("result" in message or "error" in message)


def find_response(body: bytes) -> Json | None:
    """Return the last JSON-RPC response in a body."""
    return next(filter(is_response, reversed(parse_messages(body))), None)


def progress_token(message: Json) -> Any:
    """Return the progress token that a request hands out, or that a progress notification names."""
    params = as_dict(message.get("params"))
    if is_request(message):
        return as_dict(params.get("_meta")).get("progressToken")
    return params.get("progressToken")


def cancelled_id(message: Json) -> Any:
    """Return the id of the request that a message cancels, if it is a cancellation."""
    if message.get("method") != "notifications/cancelled":
        return None
    return as_dict(message.get("params")).get("requestId")


def find_meta(message: Json) -> Json:
    """Return a message's `_meta`, which may name the subscription that the message belongs to."""
    return as_dict(as_dict(message.get("params") or message.get("result")).get("_meta"))


def error_text(response: Json) -> str | None:
    """Describe a response's protocol error. A tool's own error is a result, not a protocol error."""
    if response.get("error") is None:
        return None
    error = as_dict(response["error"])
    message = as_str(error.get("message")) or to_text(response["error"])
    if "code" in error:
        return f"MCP error {to_text(error['code'])}: {message}"
    return message


# Tasks


def find_task(response: Json) -> Json:
    """Return the task with which a server answered a call, in either revision's form. Return an empty dict if the
    server answered with an ordinary result.
    """
    result = as_dict(response.get("result"))
    task = result if result.get("resultType") == "task" else as_dict(result.get("task"))
    return task if task.get("taskId") else {}


def task_to_response(task: Json) -> Json | None:
    """Build the response that a task's call would have got without a task. Return None if the task is still running."""
    status = task.get("status")
    if status == "completed":
        unfetched = {"content": [{"type": "text", "text": "(the task completed, and its result was not fetched)"}]}
        return build_response(0, result=limit_depth(task.get("result")) or unfetched)
    if status in ("failed", "cancelled"):
        reason = as_str(task.get("statusMessage")) or "no reason was given"
        error = limit_depth(task.get("error")) or {"message": f"the task ended as {status}: {reason}"}
        return build_response(0, error=error)
    return None


# Tools


def parse_tool_list(body: bytes) -> tuple[Tool, ...]:
    """Read the tools in a response to `tools/list`."""
    result = as_dict(as_dict(find_response(body)).get("result"))
    return tuple(
        Tool(as_str(tool.get("name")), as_str(tool.get("description")), limit_depth(tool.get("inputSchema")))
        for tool in as_dicts(result.get("tools"))
    )


class AnnotatedTool(Struct, frozen=True):
    """A tool of which its server says whether it changes anything."""

    name: str
    description: str
    is_read_only: bool


def parse_annotated_tools(body: bytes) -> list[AnnotatedTool]:
    """Read the tools in a response to `tools/list` whose annotations say whether they change anything."""
    tools = []
    for tool in as_dicts(as_dict(as_dict(find_response(body)).get("result")).get("tools")):
        annotations = as_dict(tool.get("annotations"))
        is_read_only = annotations.get("readOnlyHint")
        if is_read_only is None and "destructiveHint" in annotations:  # only a tool that writes has that hint
            is_read_only = False
        if isinstance(is_read_only, bool):
            tools.append(AnnotatedTool(as_str(tool.get("name")), as_str(tool.get("description")), is_read_only))
    return tools


def parse_tool_call(request: Request, rpc: Rpc | None) -> WireCall | None:
    """Read the tool call in an MCP request or in a hook's report. `rpc` is the request's `parse_rpc`."""
    if request.method == HOOK:
        fields = load_object(request.body)
    elif rpc and rpc.method == CALL:
        fields = rpc.params
    else:
        return None
    return WireCall(
        seen="mcp" if rpc else "hook",
        name=as_str(fields.get("name"))[:_MAX_TOOL_NAME_LENGTH],
        arguments=parse_arguments(fields.get("arguments")),
        resumes=any(name in fields for name in _RESUMING_FIELDS),
        call_id=as_str(fields.get("call_id")) or None,
    )


def parse_tool_outcome(seen: str, body: bytes) -> ToolOutcome | None:
    """Read the response to a `WireCall`. Return None if the body ends before the outcome."""
    if seen in ("hook", "span"):
        return _parse_hook_outcome(load_object(body))
    response = find_response(body)
    if response is None:
        return None
    if task := find_task(response):
        response = task_to_response(task)
    if response is None:
        return None
    if error := error_text(response):
        return ToolOutcome(error, is_error=True)
    result = as_dict(response.get("result"))
    return ToolOutcome(
        text=_result_text(result),
        is_error=result.get("isError") is True,
        pauses=result.get("resultType") == "input_required",
    )


def _parse_hook_outcome(report: Json) -> ToolOutcome | None:
    if error := as_dict(report.get("error")):
        summary = ": ".join(filter(None, (as_str(error.get("type")), as_str(error.get("message")))))
        return ToolOutcome(f"{summary}\n\n{as_str(error.get('traceback'))}".rstrip(), is_error=True)
    if "result" not in report:
        return None
    if report["result"] is None:
        return ToolOutcome("null")
    return ToolOutcome(to_text(report["result"]))


def _result_text(result: Json) -> str:
    if blocks := as_dicts(result.get("content")):
        return "\n".join(map(_block_text, blocks))
    return to_text(result.get("structuredContent"))


def _block_text(block: Json) -> str:
    """Return a block's text, or a label such as `[image image/png]` if it has none."""
    content = as_dict(block.get("resource")) or block
    text = content.get("text")
    if isinstance(text, str):
        return text
    details = map(as_str, (block.get("type"), content.get("mimeType"), content.get("uri")))
    return f"[{' '.join(filter(None, details))}]"


# Writing responses


def build_response(request_id: Any, **outcome: Json) -> Json:
    """Build a JSON-RPC response. `outcome` is either `result` or `error`."""
    return {"jsonrpc": "2.0", "id": request_id, **outcome}


def error_body(rpc: Rpc, message: str, code: int = _INTERNAL_ERROR) -> bytes:
    """Answer every message of a request with the same error."""
    error = {"code": code, "message": message}
    responses = [build_response(limit_depth(request_id), error=error) for request_id in rpc.ids or [None]]
    return jsontext.dumps(responses if rpc.method == BATCH else responses[0])


def error_body_for(request: Request, status: int, code: str, message: str) -> bytes:
    """Write an error of Playhead's own for any request, as JSON-RPC for MCP and in the API's shape otherwise."""
    api = detect_api(request)
    rpc = None if api else parse_rpc(request)
    if rpc:
        return error_body(rpc, f"playhead: {message}")
    return get_provider(api).error_body(status, code, message)
