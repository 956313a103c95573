"""A tool's call and its outcome, whether MCP or a hook carried them."""

from typing import Any, Literal

from msgspec import Struct

from playhead.schemas.exchange import HOOK, Request
from playhead.schemas.jsontext import loads_or_none
from playhead.wire import errors, mcp
from playhead.wire.apis import api_of
from playhead.wire.values import Json, arguments, as_text, obj, text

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


def call_in(request: Request, rpc: mcp.Rpc | None) -> WireCall | None:
    if request.method == HOOK:
        fields = obj(loads_or_none(request.body))
    elif rpc and rpc.method == mcp.CALL:
        fields = rpc.params
    else:
        return None
    name, resumes = text(fields.get("name"))[:_LONGEST_NAME], any(key in fields for key in _OF_A_LATER_ROUND)
    return WireCall("mcp" if rpc else "hook", name, arguments(fields.get("arguments")), resumes)


def outcome_in(seen: str, body: bytes) -> ToolOutcome | None:
    """None if the reply stops short of one."""
    if seen == "hook":
        return _of_a_hook(obj(loads_or_none(body)))
    response = mcp.response_in(body)
    if response and (task := mcp.task_in(response)):
        response = mcp.response_of_task(task)
    if not response:
        return None
    if error := mcp.error_text(response):
        return ToolOutcome(error, is_error=True)
    result = obj(response.get("result"))
    return ToolOutcome(
        mcp.result_text(result), result.get("isError") is True, result.get("resultType") == "input_required"
    )


def _of_a_hook(fields: Json) -> ToolOutcome | None:
    if error := obj(fields.get("error")):
        line = ": ".join(filter(None, (text(error.get("type")), text(error.get("message")))))
        return ToolOutcome(f"{line}\n\n{text(error.get('traceback'))}".rstrip(), is_error=True)
    return (
        ToolOutcome("null" if fields["result"] is None else as_text(fields["result"])) if "result" in fields else None
    )


def error_for(request: Request, status: int, code: str, message: str) -> bytes:
    """Playhead's own error, in the shape that the sender of this request shows."""
    api = api_of(request)
    rpc = None if api else mcp.rpc_of(request)
    return mcp.error_body(rpc, f"playhead: {message}") if rpc else errors.error_body(api, status, code, message)
