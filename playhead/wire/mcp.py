"""A tool's call and its outcome, whether MCP or a hook carried them.

The Model Context Protocol: what a client's message asks for, and what came back.

Both transports are read alike. Over stdio, a request's reply is all the lines that the server wrote for it.
"""

import enum
import re
from typing import Any, Literal

from msgspec import Struct, field

from playhead.schemas import jsontext
from playhead.schemas.exchange import HOOK, STDIO, Request, get_header
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Tool
from playhead.wire import errors
from playhead.wire.providers.registry import detect_api
from playhead.wire.streams import is_sse
from playhead.wire.streams import iter_sse_events as read_events
from playhead.wire.values import Json, as_dict, as_dicts, as_list, as_str, limit_depth, parse_arguments, to_text

SESSION_HEADER = "mcp-session-id"
CALL, LIST, INITIALIZE, DISCOVER = "tools/call", "tools/list", "initialize", "server/discover"
LISTEN = "subscriptions/listen"
TASK_RESULT = "tasks/result"
ANSWER, BATCH, STREAM, CLOSE = "(answer)", "(batch)", "(stream)", "(close)"  # what has no method of its own
SETUP = (INITIALIZE, DISCOVER, LIST, "prompts/list", "resources/list", "resources/templates/list")
_PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
NO_SUCH_METHOD = -32601
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}

_HEADERS = (SESSION_HEADER, "mcp-protocol-version", "mcp-method")
_METHODS = ("tools/", "tasks/", "resources/", "prompts/", "completion/", "logging/", "subscriptions/", "notifications/")
_CHATTER = ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_RESPONSE = re.compile(rb'"(?:result|error)"\s*:')
_LONGEST_METHOD = 200


class RpcKind(enum.Enum):
    WORK = enum.auto()  # a call of a tool, a read of a resource, or an answer to the server's question
    SETUP = enum.auto()  # a handshake or a list, which clients cache and repeat as they please
    CHATTER = enum.auto()  # its reply tells the client nothing
    LISTEN = enum.auto()  # it stays open for what the server has to say unasked


class Rpc(Struct, frozen=True):
    method: str
    role: RpcKind
    messages: tuple[Json, ...] = ()
    params: Json = field(default_factory=dict)

    @property
    def ids(self) -> list[Any]:
        """Of the messages that wait for a response."""
        return [message["id"] for message in self.messages if is_request(message)]

    @property
    def is_stateless(self) -> bool:
        """From revision 2026-07-28 on, each request says which revision it is of."""
        return _PROTOCOL_VERSION in as_dict(self.params.get("_meta"))

    @property
    def version(self) -> str:
        """The revision that a handshake or a stateless request names. Empty for any other."""
        return as_str(as_dict(self.params.get("_meta")).get(_PROTOCOL_VERSION) or self.params.get("protocolVersion"))


def is_request(message: Json) -> bool:
    return "method" in message and message.get("id") is not None


def is_response(message: Json) -> bool:
    return "method" not in message and ("result" in message or "error" in message)


def progress_token(message: Json) -> Any:
    """The one that a request hands out, or that a notification of progress names."""
    params = as_dict(message.get("params"))
    return as_dict(params.get("_meta")).get("progressToken") if is_request(message) else params.get("progressToken")


def cancelled_id(message: Json) -> Any:
    return (
        as_dict(message.get("params")).get("requestId") if message.get("method") == "notifications/cancelled" else None
    )


def subscription_of(message: Json) -> Json:
    """The `_meta` in which a message may name the `subscriptions/listen` that it belongs to."""
    return as_dict(as_dict(message.get("params") or message.get("result")).get("_meta"))


def terminal_of(request: Request) -> re.Pattern[bytes] | None:
    """What marks the event at which a client stops reading. Nothing is parsed, since this is on the relay's path."""
    waits_for_a_result = _may_be_rpc(request) and not is_listening(request)
    return _RESPONSE if waits_for_a_result or resumed_after(request) else None


def resumed_after(request: Request) -> str | None:
    """The id of the last event that the client has of a stream which it now opens again."""
    return get_header(request.headers, "last-event-id") if request.method == "GET" and is_listening(request) else None


def _may_be_rpc(request: Request) -> bool:
    return request.method == "POST" and b'"jsonrpc"' in request.body


def is_listening(request: Request) -> bool:
    """By its method and headers alone."""
    if request.method == "GET":
        return any(name in _HEADERS for name, _ in request.headers)
    return get_header(request.headers, "mcp-method") == LISTEN


def rpc_of(request: Request) -> Rpc | None:
    """None unless this is MCP. Other services speak JSON-RPC too, with methods of their own."""
    is_certain = request.method == STDIO or any(name in _HEADERS for name, _ in request.headers)
    if is_certain and request.method in ("GET", "DELETE", STDIO) and not request.body:
        return Rpc(CLOSE, RpcKind.CHATTER) if request.method == "DELETE" else Rpc(STREAM, RpcKind.LISTEN)
    messages = tuple(messages_in(request.body)) if request.method == STDIO or _may_be_rpc(request) else ()
    if not messages:
        return Rpc("(not JSON-RPC)", RpcKind.CHATTER) if request.method == STDIO else None
    method = as_str(messages[0].get("method"))[:_LONGEST_METHOD]
    if not (is_certain or method.startswith(_METHODS) or method in (*SETUP, *_CHATTER)):
        return None
    roles = set(map(_role, messages))
    if len(messages) > 1:
        return Rpc(BATCH, RpcKind.CHATTER if roles == {RpcKind.CHATTER} else RpcKind.WORK, messages)
    return Rpc(jsontext.replace_surrogates(method) or ANSWER, roles.pop(), messages, as_dict(messages[0].get("params")))


def _role(message: Json) -> RpcKind:
    if is_response(message):  # to a ping, to roots/list or as a refusal, it says nothing of the agent's work
        return RpcKind.WORK if as_dict(message.get("result")).keys() - {"roots", "_meta"} else RpcKind.CHATTER
    method = as_str(message.get("method"))
    if not is_request(message) or method in _CHATTER:
        return RpcKind.CHATTER
    return RpcKind.SETUP if method in SETUP else RpcKind.LISTEN if method == LISTEN else RpcKind.WORK


def messages_in(body: bytes) -> list[Json]:
    """Those of one JSON document, of a stream of events, or of several lines."""
    if is_sse(body):
        documents = [jsontext.loads_or_none(event.data) for event in read_events(body)]
    elif (whole := jsontext.loads_or_none(body)) is not None:
        documents = [whole]
    else:
        documents = [jsontext.loads_or_none(line) for line in body.split(b"\n")]
    found = (message for document in documents for message in as_dicts(as_list(document) or [document]))
    return [message for message in found if "jsonrpc" in message]


def response_in(body: bytes) -> Json | None:
    return next(filter(is_response, reversed(messages_in(body))), None)


def task_in(response: Json) -> Json:
    """The task with which a server has answered a call, in either revision's form. Empty if it is a real result."""
    result = as_dict(response.get("result"))
    task = result if result.get("resultType") == "task" else as_dict(result.get("task"))
    return task if task.get("taskId") else {}


def response_of_task(task: Json) -> Json | None:
    """What its call would have been answered with. None while that is not known."""
    status = task.get("status")
    if status == "completed":
        unfetched = {"content": [{"type": "text", "text": "(the task completed, and its result was not fetched)"}]}
        return response_to(0, result=limit_depth(task.get("result")) or unfetched)
    if status not in ("failed", "cancelled"):
        return None
    said = as_str(task.get("statusMessage")) or "no reason was given"
    return response_to(0, error=limit_depth(task.get("error")) or {"message": f"the task ended as {status}: {said}"})


def error_text(response: Json) -> str | None:
    """The protocol's own error, as opposed to a tool's."""
    if response.get("error") is None:
        return None
    error = as_dict(response["error"])
    said = as_str(error.get("message")) or to_text(response["error"])
    return f"MCP error {to_text(error.get('code'))}: {said}" if "code" in error else said


def result_text(result: Json) -> str:
    blocks = [_block_text(block) for block in as_dicts(result.get("content"))]
    return "\n".join(blocks) if blocks else to_text(result.get("structuredContent"))


def _block_text(block: Json) -> str:
    inner = as_dict(block.get("resource")) or block
    if isinstance(said := inner.get("text"), str):
        return said
    details = (block.get("type"), inner.get("mimeType"), inner.get("uri"))
    return f"[{' '.join(filter(None, map(as_str, details)))}]"


def tools_in(reply: bytes) -> tuple[Tool, ...]:
    result = as_dict(as_dict(response_in(reply)).get("result"))
    return tuple(
        Tool(as_str(tool.get("name")), as_str(tool.get("description")), limit_depth(tool.get("inputSchema")))
        for tool in as_dicts(result.get("tools"))
    )


def response_to(id: Any, **outcome: Json) -> Json:
    return {"jsonrpc": "2.0", "id": id, **outcome}


def error_body(rpc: Rpc, message: str, code: int = -32603) -> bytes:
    errors = [response_to(limit_depth(id), error={"code": code, "message": message}) for id in rpc.ids or [None]]
    return jsontext.dumps(errors if rpc.method == BATCH else errors[0])


_LONGEST_NAME = 300
_OF_A_LATER_ROUND = ("inputResponses", "requestState")


class WireCall(Struct, frozen=True):
    seen: Literal["mcp", "hook"]
    name: str
    arguments: Any
    resumes: bool = False  # it brings what the server asked for in the round before


class ToolOutcome(Struct, frozen=True):
    text: str
    is_error: bool = False
    pauses: bool = False  # the server needs an answer first, and the client will call again with it


def call_in(request: Request, rpc: Rpc | None) -> WireCall | None:
    if request.method == HOOK:
        fields = as_dict(loads_or_none(request.body))
    elif rpc and rpc.method == CALL:
        fields = rpc.params
    else:
        return None
    name, resumes = as_str(fields.get("name"))[:_LONGEST_NAME], any(key in fields for key in _OF_A_LATER_ROUND)
    return WireCall("mcp" if rpc else "hook", name, parse_arguments(fields.get("arguments")), resumes)


def outcome_in(seen: str, body: bytes) -> ToolOutcome | None:
    """None if the reply stops short of one."""
    if seen == "hook":
        return _of_a_hook(as_dict(loads_or_none(body)))
    response = response_in(body)
    if response and (task := task_in(response)):
        response = response_of_task(task)
    if not response:
        return None
    if error := error_text(response):
        return ToolOutcome(error, is_error=True)
    result = as_dict(response.get("result"))
    return ToolOutcome(result_text(result), result.get("isError") is True, result.get("resultType") == "input_required")


def _of_a_hook(fields: Json) -> ToolOutcome | None:
    if error := as_dict(fields.get("error")):
        line = ": ".join(filter(None, (as_str(error.get("type")), as_str(error.get("message")))))
        return ToolOutcome(f"{line}\n\n{as_str(error.get('traceback'))}".rstrip(), is_error=True)
    return (
        ToolOutcome("null" if fields["result"] is None else to_text(fields["result"])) if "result" in fields else None
    )


def error_for(request: Request, status: int, code: str, message: str) -> bytes:
    """Playhead's own error, in the shape that the sender of this request shows."""
    api = detect_api(request)
    rpc = None if api else rpc_of(request)
    return error_body(rpc, f"playhead: {message}") if rpc else errors.error_body(api, status, code, message)
