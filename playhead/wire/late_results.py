"""Calls whose result comes on a later request: background responses, resumed MCP streams and MCP tasks.

The first reply leaves handles. A later request names one of them, and its reply may complete the first call.
"""

import re
from datetime import timedelta
from typing import Literal, NamedTuple

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Fault, Request, get_header
from playhead.wire import mcp
from playhead.wire.mcp import outcome_in
from playhead.wire.neutral import Finish
from playhead.wire.paths import bare_path as route_of
from playhead.wire.responses import parse_response
from playhead.wire.streams import find_event_ids as event_ids
from playhead.wire.values import as_dict, as_str

_FETCH = re.compile(r"/responses/([^/]+)$")
_CANCEL = re.compile(r"/responses/([^/]+)/cancel$")
_LATEST_EVENTS = 8  # a client resumes after the last event that it got


class Handle(NamedTuple):
    kind: Literal["response", "stream", "task"]
    id: str
    scope: str = ""  # within which the id is unique


def handle_in_request(upstream: str, request: Request, rpc: mcp.Rpc | None) -> Handle | None:
    if event := mcp.resumed_after(request):
        return _stream_handle(upstream, request, event)
    if rpc:
        task = as_str(rpc.params.get("taskId")) if rpc.method.startswith("tasks/") else ""
        return Handle("task", task, upstream) if task else None
    pattern = {"GET": _FETCH, "POST": _CANCEL}.get(request.method)
    found = pattern and pattern.search(route_of(request))
    return Handle("response", found[1]) if found else None


def handles_in_mcp_reply(exchange: Exchange, rpc: mcp.Rpc) -> list[Handle]:
    """Those of a stream that ended before its result, or that of a task."""
    reply = exchange.response
    if not reply or reply.status != 200 or reply.clipped or rpc.role not in (mcp.RpcKind.WORK, mcp.RpcKind.SETUP):
        return []
    if not (response := mcp.response_in(reply.body)):
        events = event_ids(reply.body)[-_LATEST_EVENTS:]
        return [_stream_handle(exchange.upstream, exchange.request, event) for event in events]
    task = mcp.task_in(response) if rpc.method == mcp.CALL else {}
    return [Handle("task", as_str(task.get("taskId")), exchange.upstream)] if task else []


def _stream_handle(upstream: str, request: Request, event: str) -> Handle:
    return Handle("stream", event, f"{upstream} {get_header(request.headers, mcp.SESSION_HEADER)}")


def result_in(later: Exchange, handle: Handle, method: str | None) -> bytes | None:
    """The body that the first call would have had, or for a stream the rest of it. None if there is no news."""
    reply = later.response
    if not reply or reply.status != 200 or reply.encoded or reply.clipped:
        return None
    if handle.kind == "stream":
        return reply.body
    if handle.kind == "response":
        read = parse_response("openai-responses", reply.body)
        return reply.body if read.complete and read.finish_reason and read.finish is not Finish.PENDING else None
    response = mcp.response_in(reply.body)
    if response and method != mcp.TASK_RESULT:
        response = mcp.response_of_task(as_dict(response.get("result")))
    return jsontext.dumps(response) if response else None


def failure_in(result: bytes, handle: Handle) -> Fault | None:
    if handle.kind == "response":
        return parse_response("openai-responses", result).error
    outcome = outcome_in("mcp", result) if handle.kind == "task" else None
    return Fault("provider_error", outcome.text[:2000]) if outcome and outcome.is_error else None


def completed(first: Exchange, later: Exchange, handle: Handle, result: bytes) -> Exchange:
    """The first call as if it had lasted until the end of the later one, and had got its result itself."""
    assert first.response
    body = first.response.body + b"\n\n" + result if handle.kind == "stream" else result
    latency_ms = (later.started_at - first.started_at) / timedelta(milliseconds=1) + (later.latency_ms or 0)
    return replace(
        first,
        response=replace(first.response, body=body),
        fault=None,
        latency_ms=round(latency_ms, 3),
        redacted=first.redacted or later.redacted,
    )
