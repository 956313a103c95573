"""What a collector was sent, as one dict for each span."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def spans_at(collector):
    found = []
    for request in list(collector.seen):
        for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            found += [(span, attributes_of(batch.resource)) for scope in batch.scope_spans for span in scope.spans]
    return [
        resource
        | attributes_of(span)
        | {
            "name": span.name,
            "trace": span.trace_id.hex(),
            "id": span.span_id.hex(),
            "parent": span.parent_span_id.hex(),
        }
        | {"start": span.start_time_unix_nano, "end": span.end_time_unix_nano, "failed": span.status.code == 2}
        for span, resource in sorted(found, key=lambda one: one[0].start_time_unix_nano)
    ]


def attributes_of(holder):
    def plain(value):
        inner = getattr(value, kind := value.WhichOneof("value"))
        return list(map(plain, inner.values)) if kind == "array_value" else inner

    return {one.key: plain(one.value) for one in holder.attributes}
