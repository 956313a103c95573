"""Hands finished spans to the SDK, which sends them from a thread of its own and drops them if its queue is full."""

import importlib.metadata
import logging
import threading
import time
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import requests
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from playhead.proxy.guard import is_loopback
from playhead.recorder.telemetry.conventions import Attributes
from playhead.recorder.telemetry.exporter import endpoint_in
from playhead.schemas.jsontext import encodable
from playhead.schemas.pieces import digest
from playhead.store.database import microseconds

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 3.0
_QUEUE, _QUEUE_WITH_CONTENT = 16_384, 2048  # the recorder may bring thousands of steps at once
_BATCH, _BATCH_WITH_CONTENT = 512, 32  # a collector takes a few megabytes at a time
_REMIND_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Span:
    key: str  # its id follows from this, so that a child can name it before it is sent
    name: str
    is_remote: bool
    start: datetime
    end: datetime
    attributes: Attributes
    error: str | None = None  # what may be said of it


class _Ids(IdGenerator):
    trace_id = span_id = 1

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _Exporter(OTLPSpanExporter):
    _quiet_until = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        if result != SpanExportResult.SUCCESS and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _REMIND_SECONDS
            log.warning("the OTLP collector did not take %d spans, which are dropped. Recording goes on.", len(spans))
        return result


def _session_for(environment: Mapping[str, str]) -> requests.Session | None:
    """For a collector on loopback, one that ignores HTTP_PROXY, to which the spans and their headers would go."""
    endpoint = endpoint_in(environment) or ""
    if not (urllib.request.getproxies() and is_loopback(endpoint.partition("://")[2].partition("/")[0])):
        return None
    session = requests.Session()
    session.trust_env = False
    return session


def _sizes(environment: Mapping[str, str], has_content: bool) -> dict[str, int]:
    """Of the queue and of a batch. The SDK refuses a batch that is larger than the queue, so that is cut down."""
    queue, batch = (_number_in(environment, f"OTEL_BSP_MAX_{name}_SIZE") for name in ("QUEUE", "EXPORT_BATCH"))
    usual_queue, usual_batch = (_QUEUE_WITH_CONTENT, _BATCH_WITH_CONTENT) if has_content else (_QUEUE, _BATCH)
    queue = queue or max(usual_queue, batch)
    return {"max_queue_size": queue, "max_export_batch_size": min(batch or usual_batch, queue)}


def _number_in(environment: Mapping[str, str], name: str) -> int:
    """0 if it is unset, or no number."""
    value = environment.get(name, "").strip()
    return int(value) if value.isdecimal() else 0


class Sender:
    def __init__(self, environment: Mapping[str, str], has_content: bool) -> None:
        for chatty in ("opentelemetry", "urllib3"):  # they log each try, and may quote a header that holds a key
            logging.getLogger(chatty).setLevel(logging.CRITICAL)
        resource, self._ids = Resource.create(), _Ids()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "playhead"}))
        sizes = _sizes(environment, has_content)
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Exporter(session=_session_for(environment)), **sizes))  # type: ignore[arg-type]
        self._tracer = self._provider.get_tracer("playhead", importlib.metadata.version("playhead"))

    def root_of(self, run: str) -> SpanContext:
        """Any instance gets the same, and samples a run whole or not at all."""
        trace_id = _number("trace", run, 16)
        is_sampled = (
            self._provider.sampler.should_sample(Context(), trace_id, "").decision == Decision.RECORD_AND_SAMPLE
        )
        return SpanContext(trace_id, _number("span", f"run {run}", 8), False, TraceFlags(int(is_sampled)))

    def send(self, span: Span, parent: SpanContext) -> SpanContext:
        """A span that is its own parent is the root."""
        self._ids.trace_id, self._ids.span_id = parent.trace_id, _number("span", span.key, 8)
        is_root = self._ids.span_id == parent.span_id
        started = self._tracer.start_span(
            encodable(span.name),
            Context() if is_root else trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
            SpanKind.CLIENT if span.is_remote else SpanKind.INTERNAL,
            {encodable(name): _fit(value) for name, value in span.attributes.items() if value not in (None, "", ())},
            start_time=microseconds(span.start) * 1000,
        )
        if span.error is not None:
            started.set_status(StatusCode.ERROR, encodable(span.error))
        started.end(microseconds(max(span.start, span.end)) * 1000)
        return started.get_span_context()

    def close(self) -> None:
        """A collector that is down holds up the end only briefly."""
        (flushing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        flushing.join(_FLUSH_SECONDS)


def caller_in(carrier: Mapping[str, str]) -> SpanContext | None:
    found = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier, Context())).get_span_context()
    return found if found.is_valid else None


def _number(kind: str, key: str, size: int) -> int:
    return int.from_bytes(digest(f"{kind} {key}".encode("utf-8", "surrogatepass"))[:size]) or 1


def _fit(value: object) -> str | int | float | tuple[str, ...]:
    """One value that protobuf cannot hold would cost all the spans that go with it."""
    if isinstance(value, tuple):
        return tuple(map(encodable, value))
    return value if isinstance(value, int | float) and abs(value) < 2**63 else encodable(str(value))
