"""Builds a span for each step once it is stored and for each run once it has ended, and sends them with OpenTelemetry.

| span                            | stands for                                                                        |
|---------------------------------|-----------------------------------------------------------------------------------|
| `invoke_workflow`               | a run, once its command has ended or it has been quiet for 30 s                   |
| `chat MODEL`                    | a model call. Some APIs use `generate_content MODEL` or `embeddings MODEL`        |
| `attempt TARGET`                | each attempt of a routed call, as a child of that call's span                     |
| `execute_tool NAME`             | a tool call                                                                       |
| `tools/call NAME`               | an MCP tool call. Other MCP requests are named after their methods too            |
| `GET`, `POST` and so on         | any other HTTP call                                                               |

`conventions.py` lists the attributes of each span. Imported runs, calls that a tape or a mock answered, and calls
that came as spans are not exported.

A run is one trace. But a call with a `traceparent`, as a header or in an MCP request's `_meta`, goes under the caller's
span instead, and so do the run's later calls on any instance. If all of a run's calls went under a caller's span, the
run has no span of its own.

The OpenTelemetry SDK queues spans in memory and sends them from its own thread. If the collector is down or slow, the
spans are dropped and recording goes on. The SDK's variables for headers, TLS, compression, the resource, sampling and
batching all apply.
"""

import dataclasses
import importlib.metadata
import logging
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import requests
from cachetools import LRUCache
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

from playhead.analysis.runs import LongResults, assemble_steps
from playhead.formats.pieces import content_hash
from playhead.proxy.access import is_loopback
from playhead.recorder.observers import FinishedCall, StoredBatch
from playhead.recorder.telemetry import conventions
from playhead.recorder.telemetry.conventions import Attributes
from playhead.recorder.telemetry.exporter import find_endpoint
from playhead.schemas.events import Exited
from playhead.schemas.exchange import HOOK, Exchange, Fault, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.readings import Reading, late_step_id, tool_step_id
from playhead.schemas.routing import AttemptError
from playhead.schemas.runs import Finding, RunSummary
from playhead.schemas.steps import Step, steps_by_id
from playhead.store.database import Database, to_microseconds
from playhead.store.read import get_readings, get_traceparents
from playhead.store.runs import get_summaries
from playhead.wire import mcp
from playhead.wire.values import as_dict, as_str

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_SECONDS = 3.0
_WARNING_INTERVAL_SECONDS = 600

# The recorder may bring thousands of steps at once, while a collector accepts a few megabytes per request.
_QUEUE_SIZE = 16_384
_BATCH_SIZE = 512
_QUEUE_SIZE_WITH_CONTENT = 2048
_BATCH_SIZE_WITH_CONTENT = 32


@dataclass(frozen=True, kw_only=True)
class OutgoingSpan:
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

    def send(self, span: OutgoingSpan, parent: SpanContext) -> SpanContext:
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
    """Convert a value so that protobuf can encode it. A single unencodable value would lose its whole batch."""
    if isinstance(value, tuple):
        return tuple(map(replace_surrogates, value))
    if isinstance(value, int | float) and abs(value) < 2**63:
        return value
    return replace_surrogates(str(value))


_QUIET_SECONDS = 30
_RECHECK_SECONDS = 10
_MAX_TRACKED_RUNS = 20_000
_STEPS_TO_LOOK_BACK = 64  # for the model call that asked for a tool


class SpanBuilder:
    """Turns stored batches into spans.

    Prompts, responses, tool data and error messages are exported only with `include_content`.
    """

    def __init__(self, sender: SpanSender, include_content: bool) -> None:
        self.sender = sender
        self._include_content = include_content
        self._database: Database | None = None
        # The runs whose spans this recorder must send, each with the time at which to check whether it has ended
        self._open_runs: dict[str, float] = {}
        # Each run's latest `traceparent`, or None if it is known to have none
        self._caller_contexts: LRUCache[str, SpanContext | None] = LRUCache(_MAX_TRACKED_RUNS)
        self._runs_with_children: LRUCache[str, bool] = LRUCache(_MAX_TRACKED_RUNS)  # under their own root span

    def observe(self, stored: StoredBatch) -> None:
        """Send the spans of the calls in a batch."""
        self._database = stored.database
        calls = [call for call in stored.calls if not (call.reading.step.replayed or call.reading.facts.background)]
        calls = [call for call in calls if not call.exchange.from_span]
        tool_steps = _load_tool_steps(stored.database, calls)
        self._load_caller_contexts(stored, calls)
        for call in sorted(calls, key=lambda call: call.exchange.started_at):
            self._send_call(call, tool_steps, stored)
        self._track_runs(stored)

    def end_runs(self, force: bool) -> None:
        """Send the spans of the runs that have ended, or with `force` of all open runs."""
        force = force or len(self._open_runs) > _MAX_TRACKED_RUNS
        due = [run_id for run_id, check_at in self._open_runs.items() if force or check_at <= time.monotonic()]
        if not self._database or not due:
            return
        # The store's summary decides, because another instance may have relayed the run's later calls.
        summaries = get_summaries(self._database, due)
        for run_id in due:
            del self._open_runs[run_id]
        for run in summaries:
            if not force and not _has_ended(run):
                self._open_runs[run.id] = time.monotonic() + _RECHECK_SECONDS
                continue
            has_children = self._runs_with_children.pop(run.id, False)
            if has_children or not self._caller_contexts.get(run.id):
                self._send_run(run)

    # Runs and parents

    def _track_runs(self, stored: StoredBatch) -> None:
        """Mark the runs whose root span this recorder must send. These are the runs whose command ended in this batch,
        and the runs with no command that began in this batch.

        That rule makes exactly one recorder responsible for each run.
        """
        exited_runs = {event.run for event in stored.events if event.kind == Exited.KIND}
        for run in stored.runs.values():
            if run.id in exited_runs:
                self._open_runs[run.id] = time.monotonic()
            elif run.command is None and (run.id, run.started_at) in stored.call_starts:
                self._open_runs[run.id] = time.monotonic() + _QUIET_SECONDS

    def _send_run(self, run: RunSummary) -> None:
        error = None
        if run.status == "failed":
            error = self._get_error_text(run.cause) or ""
        span = OutgoingSpan(
            key=get_root_key(run.id),
            name="invoke_workflow",
            kind=SpanKind.INTERNAL,
            start=run.started_at,
            end=run.ended_at,
            attributes=conventions.describe_run(run),
            error=error,
        )
        self.sender.send(span, self.sender.get_root_context(run.id))

    def _load_caller_contexts(self, stored: StoredBatch, calls: list[FinishedCall]) -> None:
        """Look up the `traceparent` of unfamiliar runs. Another instance or an earlier process may have seen it."""
        runs = {*stored.runs, *(call.reading.step.run for call in calls)}
        unfamiliar_runs = list(runs - self._caller_contexts.keys())
        traceparents = get_traceparents(stored.database, unfamiliar_runs)
        for run in unfamiliar_runs:
            self._caller_contexts[run] = _extract_context({"traceparent": traceparents.get(run, "")})

    def _choose_parent(self, run: str, exchange: Exchange, rpc: mcp.Rpc | None) -> SpanContext:
        if caller := _extract_mcp_context(rpc) or _extract_context(dict(exchange.request.headers)):
            self._caller_contexts[run] = caller
        if caller := self._caller_contexts.get(run):
            return caller
        self._runs_with_children[run] = True
        return self.sender.get_root_context(run)

    # Calls

    def _send_call(self, call: FinishedCall, tool_steps: Mapping[str, Step], stored: StoredBatch) -> None:
        exchange, reading = call
        step = reading.step
        rpc = mcp.parse_rpc(exchange.request) if exchange.request.body else None
        parent = self._choose_parent(step.run, exchange, rpc)

        for reported_id in _iter_reported_tool_steps(reading):
            tool_step = tool_steps.get(reported_id)
            if tool_step and tool_step.tool and not tool_step.tool.exchanges:
                self.sender.send(self._build_unrecorded_tool_span(tool_step, step.started_at), parent)

        if step.kind == "model":
            context = self.sender.send(self._build_model_span(step, exchange, stored), parent)
            if exchange.attempts:  # only a routed call has them
                self._send_attempts(step, context)
        else:
            self.sender.send(self._build_traffic_span(tool_steps.get(step.id, step), exchange, rpc), parent)

    def _build_model_span(self, step: Step, exchange: Exchange, stored: StoredBatch) -> OutgoingSpan:
        attributes = conventions.describe_model_call(step, exchange)
        if self._include_content:
            attributes |= conventions.describe_model_content(step, stored.get_prompt(step.run, step.id))
        name = f"{attributes['gen_ai.operation.name']} {step.requested_model or ''}".strip()
        return self._build_step_span(step, name, attributes)

    def _send_attempts(self, step: Step, parent: SpanContext) -> None:
        """Send a span for each attempt. Their times are rebuilt from the waits and latencies."""
        end = step.started_at
        for index, attempt in enumerate(step.attempts):
            start = end + timedelta(milliseconds=attempt.wait_ms)
            end = start + timedelta(milliseconds=attempt.latency_ms or 0)
            if index == len(step.attempts) - 1:
                end = step.ended_at
            span = OutgoingSpan(
                key=f"{step.id} attempt {index}",
                name=f"attempt {attempt.target}",
                kind=SpanKind.CLIENT,
                start=start,
                end=end,
                attributes=conventions.describe_attempt(attempt, index),
                error=self._get_error_text(attempt.error),
            )
            self.sender.send(span, parent)

    def _build_unrecorded_tool_span(self, step: Step, reported_at: datetime) -> OutgoingSpan:
        """Build the span of a tool call that only the history shows.

        It lasts from the response that asked for the call to the request that reported its result.
        """
        assert step.tool
        span = self._build_step_span(step, f"execute_tool {step.tool.name}", self._describe_tool(step))
        return dataclasses.replace(span, kind=SpanKind.INTERNAL, end=reported_at)

    def _build_traffic_span(self, step: Step, exchange: Exchange, rpc: mcp.Rpc | None) -> OutgoingSpan:
        """Build the span of one MCP, HTTP or hook exchange. A tool call with several exchanges gets a span for each."""
        attributes = self._describe_tool(step)
        if step.rpc:
            attributes |= conventions.describe_mcp_request(step.rpc, exchange, rpc)
        elif step.method != HOOK:
            attributes |= conventions.describe_http_request(step, exchange)
        span = self._build_step_span(step, _name_traffic_span(step), attributes)
        kind = SpanKind.INTERNAL if step.method == HOOK else SpanKind.CLIENT
        return dataclasses.replace(span, key=exchange.id, kind=kind, start=exchange.started_at)

    def _build_step_span(self, step: Step, name: str, attributes: Attributes) -> OutgoingSpan:
        return OutgoingSpan(
            key=step.id,
            name=name,
            kind=SpanKind.CLIENT,
            start=step.started_at,
            end=step.ended_at,
            attributes=conventions.describe_step(step) | attributes,
            error=self._get_error_text(step.error),
        )

    def _describe_tool(self, step: Step) -> Attributes:
        if not step.tool:
            return {}
        attributes = conventions.describe_tool(step.tool)
        if self._include_content:
            attributes |= conventions.describe_tool_content(step.tool, has_failed=step.error is not None)
        return attributes

    def _get_error_text(self, error: Fault | AttemptError | Finding | None) -> str | None:
        """Return the value for `OutgoingSpan.error`. A message counts as content, because it may quote the prompt."""
        if error is None:
            return None
        if not self._include_content:
            return ""
        return error.message


def _has_ended(run: RunSummary) -> bool:
    if run.exit_code is not None:
        return True
    return run.status != "running" and now() - run.ended_at >= timedelta(seconds=_QUIET_SECONDS)


def _name_traffic_span(step: Step) -> str:
    if step.tool:
        return f"{step.rpc or 'execute_tool'} {step.tool.name}".strip()
    return (step.rpc or step.method or "HTTP").strip()


def _extract_context(carrier: Mapping[str, str]) -> SpanContext | None:
    """Return the span that a valid `traceparent` names."""
    context = TraceContextTextMapPropagator().extract(carrier, Context())
    span_context = trace.get_current_span(context).get_span_context()
    if not span_context.is_valid:
        return None
    return span_context


def _extract_mcp_context(rpc: mcp.Rpc | None) -> SpanContext | None:
    if rpc is None:
        return None
    meta = as_dict(rpc.params.get("_meta"))
    return _extract_context({name: as_str(value) for name, value in meta.items()})


def _iter_reported_tool_steps(reading: Reading) -> Iterator[str]:
    """Yield the ids of the tool steps whose results this request reports."""
    step = reading.step
    for index, result in enumerate(reading.facts.results):
        if result.call is None:
            yield late_step_id(step.id, index)
        else:
            yield tool_step_id(step.parent or "", result.call)


def _load_tool_steps(database: Database, calls: list[FinishedCall]) -> dict[str, Step]:
    """Assemble the recent tool steps of these calls' runs, by step id and by exchange id.

    They come from the store, which has the earlier steps whichever instance or process saw them.
    """
    runs = {call.reading.step.run for call in calls if call.reading.facts.results or call.reading.facts.wire}
    calls_per_run = Counter(call.reading.step.run for call in calls)
    steps_to_load = max((calls_per_run[run] for run in runs), default=0) + _STEPS_TO_LOOK_BACK

    readings_by_run = defaultdict[str, list[Reading]](list)
    for reading in get_readings(database, list(runs), steps_to_load):
        readings_by_run[reading.step.run].append(reading)
    tool_steps = []
    for readings in readings_by_run.values():
        tool_steps += [step for step in assemble_steps(readings, LongResults()) if step.tool]
    return steps_by_id(tool_steps)
