"""Completes the calls whose result comes on a later request of the same run.

- A response with `background: true` is completed by the first fetch or cancellation that shows how it ended.
- An MCP call that is answered with a task is completed by `tasks/get` or `tasks/result`.
- An MCP call whose stream the server closes is completed by the `GET` with `Last-Event-ID` that resumes it.

The first response provides *handles*: a response id, a task id or event ids. A later request names one of these
handles, and the response to that request may hold the result.
"""

import re
from datetime import timedelta
from typing import Literal, NamedTuple

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Fault, Request, get_header
from playhead.schemas.messages import Api
from playhead.wire import mcp
from playhead.wire.neutral import Finish, ModelResponse
from playhead.wire.paths import bare_path
from playhead.wire.providers.registry import PROVIDERS
from playhead.wire.responses import parse_response
from playhead.wire.streams import find_event_ids
from playhead.wire.values import as_dict, as_str

_RESULT_PATHS = {
    "GET": re.compile(r"(?P<collection>/[^/]+)/(?P<id>[^/]+)$"),
    "POST": re.compile(r"(?P<collection>/[^/]+)/(?P<id>[^/]+)/cancel$"),
}
_MAX_RESUME_POINTS = 8  # A client resumes after the last event that it got, which is one of the last few.
_MAX_ERROR_LENGTH = 2000


class Handle(NamedTuple):
    """What a later request names to get the result of an earlier call."""

    kind: Literal["response", "stream", "task"]
    id: str
    scope: str = ""
    """The upstream or the session within which the id is unique."""


def find_request_handle(upstream: str, request: Request, rpc: mcp.Rpc | None) -> Handle | None:
    """Return the handle that a request names, if it asks for a late result."""
    if event_id := mcp.resumed_after(request):
        return _stream_handle(upstream, request, event_id)
    if rpc:
        task_id = as_str(rpc.params.get("taskId"))
        if task_id and rpc.method.startswith("tasks/"):
            return Handle("task", task_id, upstream)
        return None
    fetched = _find_fetched_response(request)
    return Handle("response", fetched.id) if fetched else None


class _FetchedResponse(NamedTuple):
    """A response that a request fetches or cancels."""

    api: Api
    id: str


def _find_fetched_response(request: Request) -> _FetchedResponse | None:
    pattern = _RESULT_PATHS.get(request.method)
    match = pattern and pattern.search(bare_path(request))
    if not match:
        return None
    for provider in PROVIDERS.values():
        if provider.stores_every_response and match["collection"] in provider.path_suffixes:
            return _FetchedResponse(provider.name, match["id"])
    return None


def _parse_fetched_response(request: Request, body: bytes) -> ModelResponse:
    fetched = _find_fetched_response(request)
    assert fetched
    return parse_response(fetched.api, body)


def find_mcp_handles(exchange: Exchange, rpc: mcp.Rpc) -> list[Handle]:
    """List the handles in an MCP response: the last event ids of a stream that has no result, or a task id."""
    response = exchange.response
    if not response or response.status != 200 or response.clipped or rpc.is_background:
        return []
    message = mcp.find_response(response.body)
    if not message:
        event_ids = find_event_ids(response.body)[-_MAX_RESUME_POINTS:]
        return [_stream_handle(exchange.upstream, exchange.request, event_id) for event_id in event_ids]
    task = mcp.find_task(message)
    if task and rpc.method == mcp.CALL:
        return [Handle("task", as_str(task.get("taskId")), exchange.upstream)]
    return []


def _stream_handle(upstream: str, request: Request, event_id: str) -> Handle:
    return Handle("stream", event_id, f"{upstream} {get_header(request.headers, mcp.SESSION_HEADER)}")


def extract_result(later: Exchange, handle: Handle, method: str | None) -> bytes | None:
    """Return the body that the first call would have had, or the rest of its stream. None means no result yet.

    `method` is the MCP method of the later request.
    """
    response = later.response
    if not response or response.status != 200 or response.encoded or response.clipped:
        return None
    if handle.kind == "stream":
        return response.body
    if handle.kind == "response":
        parsed = _parse_fetched_response(later.request, response.body)
        has_ended = parsed.complete and parsed.finish_reason and parsed.finish is not Finish.PENDING
        return response.body if has_ended else None
    message = mcp.find_response(response.body)
    if message and method != mcp.TASK_RESULT:
        message = mcp.task_to_response(as_dict(message.get("result")))
    return jsontext.dumps(message) if message else None


def find_failure(later: Exchange, result: bytes, handle: Handle) -> Fault | None:
    """Return the error in a late result. A task that failed or was cancelled counts as an error."""
    if handle.kind == "response":
        return _parse_fetched_response(later.request, result).error
    if handle.kind == "task":
        outcome = mcp.parse_tool_outcome("mcp", result)
        if outcome and outcome.is_error:
            return Fault("provider_error", outcome.text[:_MAX_ERROR_LENGTH])
    return None


def complete_exchange(first: Exchange, later: Exchange, handle: Handle, result: bytes) -> Exchange:
    """Rewrite the first call as if it had lasted until the later call ended, and had received the result itself."""
    assert first.response
    body = result
    if handle.kind == "stream":
        body = first.response.body + b"\n\n" + result
    latency_ms = (later.started_at - first.started_at) / timedelta(milliseconds=1) + (later.latency_ms or 0)
    return replace(
        first,
        response=replace(first.response, body=body),
        fault=None,
        latency_ms=round(latency_ms, 3),
        redacted=first.redacted or later.redacted,
    )
