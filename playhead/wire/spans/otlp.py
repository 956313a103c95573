"""Decodes the requests of OTLP over HTTP and encodes its responses, in protobuf or in JSON.

Importing this module loads protobuf, so the proxy does that only when the first spans arrive.
"""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.wire.spans.received import ReceivedSpan
from playhead.wire.values import Json, as_dict, as_dicts, as_list, as_str, camel_case_keys, without_keys

_ID_FIELDS = ("traceId", "spanId", "parentSpanId")
_DETAILS_EVENT = "gen_ai.client.inference.operation.details"
_TRACE_ID_BYTES = 16
_SPAN_ID_BYTES = 8
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_NANOSECONDS = 4 * 10**18  # in 2096. The store's dates end soon after.


class Rejections:
    """The spans of one request that could not be read."""

    def __init__(self) -> None:
        self.count = 0
        self.reason = ""
        """Why the first of them was rejected."""

    def add(self, reason: str) -> None:
        self.count += 1
        self.reason = self.reason or reason


class _SpanInContext(NamedTuple):
    """A span with the name of its instrumentation and the attributes of its resource."""

    span: trace_pb2.Span
    scope: str
    resource: Json


def decode_spans(body: bytes, is_json: bool, rejections: Rejections) -> Iterator[ReceivedSpan]:
    """Decode a request. One bad span does not affect the others. Raises `PlayheadError` if the whole body is bad."""
    decoded = _decode_json(body, rejections) if is_json else _decode_protobuf(body)
    for span, scope, resource in decoded:
        if problem := _find_problem(span):
            rejections.add(problem)
        else:
            yield _read_span(span, scope, resource)


def _find_problem(span: trace_pb2.Span) -> str | None:
    if len(span.trace_id) != _TRACE_ID_BYTES or not any(span.trace_id):
        return "a span's trace id must have 16 bytes, which are 32 hex digits in JSON"
    if len(span.span_id) != _SPAN_ID_BYTES or not any(span.span_id):
        return "a span's id must have 8 bytes, which are 16 hex digits in JSON"
    if not 0 < span.start_time_unix_nano < _LATEST_NANOSECONDS or span.end_time_unix_nano > _LATEST_NANOSECONDS:
        return "a span's start and end must be times in nanoseconds since 1970"
    return None


def encode_reply(rejections: Rejections, is_json: bool) -> bytes:
    """Write the response to a request that was accepted, in whole or in part."""
    reply = ExportTraceServiceResponse()
    if rejections.count:
        reply.partial_success.rejected_spans = rejections.count
        reply.partial_success.error_message = f"playhead: {rejections.reason}"
    if is_json:
        return jsontext.dumps(json_format.MessageToDict(reply))
    return bytes(reply.SerializeToString())


def encode_error(message: str, is_json: bool) -> bytes:
    """Write the `Status` message that explains an error response."""
    status = Status(message=jsontext.replace_surrogates(f"playhead: {message}"))
    if is_json:
        return jsontext.dumps(json_format.MessageToDict(status))
    return bytes(status.SerializeToString())


def _decode_protobuf(body: bytes) -> Iterator[_SpanInContext]:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError:
        raise PlayheadError(
            "the body is not an OTLP trace request in protobuf. For JSON, send content-type: application/json."
        ) from None
    for resource_spans in request.resource_spans:
        resource = _read_attributes(resource_spans.resource.attributes)
        for scope_spans in resource_spans.scope_spans:
            for span in scope_spans.spans:
                yield _SpanInContext(span, scope_spans.scope.name, resource)


def _decode_json(body: bytes, rejections: Rejections) -> Iterator[_SpanInContext]:
    document = jsontext.loads_or_none(body)
    groups = camel_case_keys(document).get("resourceSpans")
    if document != {} and not isinstance(groups, list):
        raise PlayheadError("the body is not an OTLP trace request. Send a JSON object with a list of resourceSpans.")
    for group in map(camel_case_keys, as_dicts(groups)):
        resource = _parse_json_resource(group.get("resource"))
        for scope, fields in _iter_json_spans(group):
            try:
                span = _parse_json_span(fields)
            except (json_format.ParseError, ValueError, TypeError, RecursionError):
                # The parser's own message may quote a value, and so a credential.
                rejections.add("a span does not have the form of OTLP's JSON, in which ids are written in hex")
            else:
                yield _SpanInContext(span, scope, resource)


def _iter_json_spans(group: Json) -> Iterator[tuple[str, Json]]:
    for scope_spans in as_dicts(group.get("scopeSpans")):
        scope = as_str(as_dict(scope_spans.get("scope")).get("name"))
        for fields in as_list(scope_spans.get("spans")):
            yield scope, camel_case_keys(fields)


def _parse_json_resource(fields: Any) -> Json:
    try:
        resource = json_format.ParseDict(as_dict(fields), Resource(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError, TypeError, RecursionError):
        return {}
    return _read_attributes(resource.attributes)


def _parse_json_span(fields: Json) -> trace_pb2.Span:
    """Parse one span. OTLP writes ids in hex, where protobuf's own JSON has base64, so they are set separately."""
    text = json.dumps(without_keys(fields, "links", *_ID_FIELDS), ensure_ascii=False)
    span = trace_pb2.Span()
    json_format.Parse(jsontext.replace_surrogates(text), span, ignore_unknown_fields=True)
    span.trace_id, span.span_id, span.parent_span_id = (bytes.fromhex(fields.get(name, "")) for name in _ID_FIELDS)
    return span


def _read_span(span: trace_pb2.Span, scope: str, resource: Json) -> ReceivedSpan:
    exceptions = [event for event in span.events if event.name == "exception"]
    duration_ns = max(0, span.end_time_unix_nano - span.start_time_unix_nano)
    return ReceivedSpan(
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id[:_SPAN_ID_BYTES].hex() if any(span.parent_span_id) else None,
        name=span.name,
        scope=scope,
        started_at=_EPOCH + timedelta(microseconds=span.start_time_unix_nano // 1000),
        duration_ms=duration_ns // 1000 / 1000,
        attributes=_read_details(span) | _read_attributes(span.attributes),
        resource=resource,
        has_lost_attributes=span.dropped_attributes_count > 0,
        has_error_status=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        status_message=span.status.message,
        exception=_read_attributes(exceptions[-1].attributes) if exceptions else {},
    )


def _read_details(span: trace_pb2.Span) -> Json:
    """Return the attributes of the events in which some instrumentations put a call's messages."""
    details: Json = {}
    for event in span.events:
        if event.name == _DETAILS_EVENT:
            details |= _read_attributes(event.attributes)
    return details


def _read_attributes(pairs: Iterable[KeyValue]) -> Json:
    return {pair.key: _read_value(pair.value) for pair in pairs}


def _read_value(value: AnyValue) -> Any:
    """Convert a value to JSON's types. Protobuf has already limited how deep it is."""
    match value.WhichOneof("value"):
        case "array_value":
            return [_read_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _read_attributes(value.kvlist_value.values)
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case "double_value" if not math.isfinite(value.double_value):
            return None
        case None:
            return None
        case name:
            return getattr(value, name)
