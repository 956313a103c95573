"""Hand finished spans to the OpenTelemetry SDK.

The SDK queues them in memory and sends them from its own thread. If the collector is down or slow, spans are dropped
and recording goes on. The SDK's variables for headers, TLS, compression, the resource, sampling and batching all apply.
"""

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

from playhead.formats.pieces import content_hash
from playhead.proxy.access import is_loopback
from playhead.recorder.telemetry.conventions import Attributes
from playhead.recorder.telemetry.exporter import find_endpoint
from playhead.schemas.jsontext import replace_surrogates
from playhead.store.database import to_microseconds

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_SECONDS = 3.0
_WARNING_INTERVAL_SECONDS = 600

# The recorder may bring thousands of steps at once, while a collector accepts a few megabytes per request.
_QUEUE_SIZE = 16_384
_BATCH_SIZE = 512
_QUEUE_SIZE_WITH_CONTENT = 2048
_BATCH_SIZE_WITH_CONTENT = 32


@dataclass(frozen=True, kw_only=True)
class Span:
    """A finished span, ready to be sent."""

    key: str
    """The span's id is derived from this, so that a child can refer to a parent that has not been sent yet."""
    name: str
    kind: SpanKind
    start: datetime
    end: datetime
    attributes: Attributes
    error: str | None = None
    """None on success. On failure, the error's message, which is empty unless content may be exported."""


class SpanSender:
    """Sends spans to the collector that the environment names."""

    def __init__(self, environment: Mapping[str, str], include_content: bool) -> None:
        # These libraries log every try, and may quote a header that holds a key.
        for library in ("opentelemetry", "urllib3"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "playhead"}))

        queue_size, batch_size = _choose_queue_and_batch_size(environment, include_content)
        exporter = _WarningExporter(session=_create_direct_session(environment))
        self._ids = _PresetIds()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, max_queue_size=queue_size, max_export_batch_size=batch_size)
        )
        self._tracer = self._provider.get_tracer("playhead", importlib.metadata.version("playhead"))

    def get_root_context(self, run: str) -> SpanContext:
        """Return the context of a run's root span. All instances agree on it, and on whether the run is sampled."""
        trace_id = _derive_id("trace", run, size=16)
        sampling = self._provider.sampler.should_sample(Context(), trace_id, "")
        flags = TraceFlags.SAMPLED if sampling.decision == Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT
        span_id = _derive_id("span", get_root_key(run), size=8)
        return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(flags))

    def send(self, span: Span, parent: SpanContext) -> SpanContext:
        """Queue a span and return its context. To send a run's root span, pass its own context as the parent."""
        self._ids.trace_id = parent.trace_id
        self._ids.span_id = _derive_id("span", span.key, size=8)
        context = Context()
        if self._ids.span_id != parent.span_id:
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)

        attributes = {
            replace_surrogates(name): _make_encodable(value)
            for name, value in span.attributes.items()
            if value not in (None, "", ())
        }
        name = replace_surrogates(span.name)
        sdk_span = self._tracer.start_span(name, context, span.kind, attributes, start_time=_to_nanoseconds(span.start))
        if span.error is not None:
            sdk_span.set_status(StatusCode.ERROR, replace_surrogates(span.error))
        sdk_span.end(_to_nanoseconds(max(span.start, span.end)))
        return sdk_span.get_span_context()

    def close(self) -> None:
        """Send the queued spans, but wait at most three seconds for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_TIMEOUT_SECONDS)


def get_root_key(run: str) -> str:
    """Return the key of a run's root span."""
    return f"run {run}"


class _PresetIds(IdGenerator):
    """Makes the SDK give the next span the ids that were last assigned here."""

    trace_id = 1
    span_id = 1

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _WarningExporter(OTLPSpanExporter):
    """An OTLP exporter that warns about dropped spans, at most once every ten minutes."""

    _next_warning_at = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        if result != SpanExportResult.SUCCESS and time.monotonic() >= self._next_warning_at:
            self._next_warning_at = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning("the OTLP collector did not take %d spans, which are dropped. Recording goes on.", len(spans))
        return result


def _create_direct_session(environment: Mapping[str, str]) -> requests.Session | None:
    """Return a session that bypasses HTTP_PROXY for a collector on loopback, or None if the exporter's own will do.

    Otherwise the spans and their headers would go to the proxy. The exporter accepts only a `requests` session.
    """
    endpoint = find_endpoint(environment) or ""
    host = endpoint.partition("://")[2].partition("/")[0]
    if not urllib.request.getproxies() or not is_loopback(host):
        return None
    session = requests.Session()
    session.trust_env = False
    return session


def _choose_queue_and_batch_size(environment: Mapping[str, str], include_content: bool) -> tuple[int, int]:
    """Combine the user's sizes with the defaults. The SDK refuses a batch that is larger than its queue."""
    default_queue_size = _QUEUE_SIZE_WITH_CONTENT if include_content else _QUEUE_SIZE
    default_batch_size = _BATCH_SIZE_WITH_CONTENT if include_content else _BATCH_SIZE
    batch_size = _read_number(environment, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or default_batch_size
    queue_size = _read_number(environment, "OTEL_BSP_MAX_QUEUE_SIZE") or max(default_queue_size, batch_size)
    return queue_size, min(batch_size, queue_size)


def _read_number(environment: Mapping[str, str], name: str) -> int | None:
    value = environment.get(name, "").strip()
    if not value.isdecimal():
        return None
    return int(value)


def _derive_id(kind: str, key: str, size: int) -> int:
    """Derive an id of `size` bytes from a key. It is never 0, which OpenTelemetry treats as invalid."""
    digest = content_hash(f"{kind} {key}".encode("utf-8", "surrogatepass"))
    return int.from_bytes(digest[:size]) or 1


def _to_nanoseconds(time: datetime) -> int:
    return to_microseconds(time) * 1000


def _make_encodable(value: object) -> str | int | float | tuple[str, ...]:
    """Convert a value to one that protobuf can hold. A single one that it cannot would lose its whole batch."""
    if isinstance(value, tuple):
        return tuple(map(replace_surrogates, value))
    if isinstance(value, int | float) and abs(value) < 2**63:
        return value
    return replace_surrogates(str(value))
