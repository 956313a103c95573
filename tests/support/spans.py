"""Decode what an OTLP collector was sent."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status


def spans_at(collector):
    """Return each span as one dict of its fields, its attributes and its resource's attributes, earliest first."""
    spans = []
    for request in list(collector.seen):
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            resource = _decode_attributes(batch.resource)
            for scope in batch.scope_spans:
                spans += [resource | _decode_span(span) for span in scope.spans]
    return sorted(spans, key=lambda span: span["start"])


def _decode_span(span):
    return _decode_attributes(span) | {
        "name": span.name,
        "trace": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parent": span.parent_span_id.hex(),
        "start": span.start_time_unix_nano,
        "end": span.end_time_unix_nano,
        "failed": span.status.code == Status.STATUS_CODE_ERROR,
    }


def _decode_attributes(message):
    return {attribute.key: _decode_value(attribute.value) for attribute in message.attributes}


def _decode_value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_decode_value(item) for item in value.array_value.values]
    return getattr(value, kind)
