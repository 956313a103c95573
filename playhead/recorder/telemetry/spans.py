"""Makes a span of each step once it has ended, and one of each run once it has gone quiet.

Hands finished spans to the SDK, which sends them from a thread of its own and drops them if its queue is full.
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
from playhead.formats.pieces import digest
from playhead.proxy.access import is_loopback
from playhead.recorder.observers import FinishedCall, StoredBatch
from playhead.recorder.telemetry import conventions
from playhead.recorder.telemetry import conventions as content
from playhead.recorder.telemetry.conventions import Attributes
from playhead.recorder.telemetry.exporter import endpoint_in
from playhead.schemas.events import Exited
from playhead.schemas.exchange import HOOK, Exchange, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.readings import Reading, late_step_id, tool_step_id
from playhead.schemas.runs import RunSummary, Step, steps_by_id
from playhead.store.database import Database, microseconds
from playhead.store.read import readings_of, traceparents_of
from playhead.store.runs import summaries_of
from playhead.wire import mcp
from playhead.wire.values import obj, text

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
            replace_surrogates(span.name),
            Context() if is_root else trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()),
            SpanKind.CLIENT if span.is_remote else SpanKind.INTERNAL,
            {
                replace_surrogates(name): _fit(value)
                for name, value in span.attributes.items()
                if value not in (None, "", ())
            },
            start_time=microseconds(span.start) * 1000,
        )
        if span.error is not None:
            started.set_status(StatusCode.ERROR, replace_surrogates(span.error))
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
        return tuple(map(replace_surrogates, value))
    return value if isinstance(value, int | float) and abs(value) < 2**63 else replace_surrogates(str(value))


_QUIET_SECONDS, _LOOK_SECONDS = 30, 10
_MOST_RUNS = 20_000
_LOOKED_BACK = 64  # steps, for the one that asked for a tool


class SpanBuilder:
    def __init__(self, sender: Sender, has_content: bool) -> None:
        self.sender = sender
        self._has_content = has_content
        self._open: dict[str, float] = {}  # the runs whose span this recorder is to send, and when to look
        self._callers: LRUCache[str, SpanContext | None] = LRUCache(_MOST_RUNS)  # by run, the latest traceparent
        self._rooted: LRUCache[str, bool] = LRUCache(_MOST_RUNS)  # the runs whose root span has a child
        self._database: Database | None = None

    def observe(self, stored: StoredBatch) -> None:
        calls = [call for call in stored.calls if not (call.reading.step.replayed or call.reading.facts.background)]
        self._database, tools = stored.database, _tool_steps(stored, calls)
        self._recall_callers(stored, calls)
        for call in sorted(calls, key=lambda call: call.exchange.started_at):
            step, rpc = call.reading.step, mcp.rpc_of(call.exchange.request) if call.exchange.request.body else None
            parent = self._parent_of(step.run, call.exchange, rpc)
            for told in filter(None, map(tools.get, _told_by(call.reading))):
                if told.tool and not told.tool.exchanges:
                    self.sender.send(self._tool_span(told, step.started_at), parent)
            if step.kind == "model":
                self._send_model_call(step, call.exchange, stored, parent)
            else:
                self.sender.send(self._wire_span(tools.get(step.id, step), call.exchange, rpc), parent)
        self._note_runs(stored)

    def end_runs(self, even_early: bool) -> None:
        """By the store's summary, since another instance may have had the run's later calls."""
        is_pressed = even_early or len(self._open) > _MOST_RUNS
        due = [id for id, at in self._open.items() if is_pressed or at <= time.monotonic()]
        if not (self._database and due):
            return
        runs = summaries_of(self._database, due)
        for id in due:
            del self._open[id]
        for run in runs:
            is_quiet = run.status != "running" and now() - run.ended_at >= timedelta(seconds=_QUIET_SECONDS)
            if not (is_pressed or is_quiet or run.exit_code is not None):
                self._open[run.id] = time.monotonic() + _LOOK_SECONDS
            elif self._rooted.pop(run.id, False) or not self._callers.get(run.id):
                self._send_run(run)

    def _note_runs(self, stored: StoredBatch) -> None:
        """One recorder sends a run's span: the one that sees its command end, or with no command, its first call."""
        ended = {event.run for event in stored.events if event.kind == Exited.KIND}
        for id, run in stored.runs.items():
            if id in ended or (run.command is None and (id, run.started_at) in stored.starts):
                self._open[id] = time.monotonic() + _QUIET_SECONDS * (id not in ended)

    def _recall_callers(self, stored: StoredBatch, calls: list[FinishedCall]) -> None:
        """Another instance, or an earlier process, may have seen the call that had the header."""
        if unknown := list({*stored.runs, *(call.reading.step.run for call in calls)} - self._callers.keys()):
            found = traceparents_of(stored.database, unknown)
            self._callers.update({run: caller_in({"traceparent": found.get(run, "")}) for run in unknown})

    def _parent_of(self, run: str, exchange: Exchange, rpc: mcp.Rpc | None) -> SpanContext:
        meta = {name: text(value) for name, value in obj(rpc.params.get("_meta") if rpc else None).items()}
        if caller := caller_in(meta) or caller_in(dict(exchange.request.headers)):
            self._callers[run] = caller
        if caller := self._callers.get(run):
            return caller
        self._rooted[run] = True
        return self.sender.root_of(run)

    def _send_run(self, run: RunSummary) -> None:
        said = run.cause.message if run.cause and self._has_content else ""
        span = Span(
            key=f"run {run.id}",
            name="invoke_workflow",
            is_remote=False,
            start=run.started_at,
            end=run.ended_at,
            attributes=conventions.of_run(run),
            error=said if run.status == "failed" else None,
        )
        self.sender.send(span, self.sender.root_of(run.id))

    def _send_model_call(self, step: Step, exchange: Exchange, stored: StoredBatch, parent: SpanContext) -> None:
        prompt = stored.prompt_of(step.run, step.id) if self._has_content else None
        attributes = conventions.of_model_call(step, exchange)
        attributes |= content.of_model_call_content(step, prompt) if self._has_content else {}
        name = f"{attributes['gen_ai.operation.name']} {step.requested_model or ''}".strip()
        call, at = self.sender.send(self._span(step, name, attributes), parent), step.started_at
        for index, attempt in enumerate(step.attempts if exchange.attempts else ()):
            start, is_last = at + timedelta(milliseconds=attempt.wait_ms), index == len(step.attempts) - 1
            at = step.ended_at if is_last else start + timedelta(milliseconds=attempt.latency_ms or 0)
            span = Span(
                key=f"{step.id} attempt {index}",
                name=f"attempt {attempt.target}",
                is_remote=True,
                start=start,
                end=at,
                attributes=conventions.of_attempt(attempt, index),
                error=attempt.error.message * self._has_content if attempt.error else None,
            )
            self.sender.send(span, call)

    def _tool_span(self, step: Step, told_at: datetime) -> Span:
        """Of a call that only the history shows. It lasts from the reply that asked to the request that tells."""
        assert step.tool
        span = self._span(step, f"execute_tool {step.tool.name}", self._of_tool(step))
        return dataclasses.replace(span, is_remote=False, end=told_at)

    def _wire_span(self, step: Step, exchange: Exchange, rpc: mcp.Rpc | None) -> Span:
        """Of one exchange, though a tool's call may take several."""
        tool, attributes = step.tool, self._of_tool(step) if step.tool else {}
        if step.rpc:
            name = f"{step.rpc} {tool.name if tool else ''}"
            attributes |= conventions.of_mcp(step.rpc, exchange, rpc)
        else:
            name = f"execute_tool {tool.name}" if tool else step.method or "HTTP"
            attributes |= {} if step.method == HOOK else conventions.of_http(step, exchange)
        span = self._span(step, name.strip(), attributes)
        return dataclasses.replace(span, key=exchange.id, is_remote=step.method != HOOK, start=exchange.started_at)

    def _of_tool(self, step: Step) -> conventions.Attributes:
        return conventions.of_tool(step) | (content.of_tool_content(step) if self._has_content else {})

    def _span(self, step: Step, name: str, attributes: conventions.Attributes) -> Span:
        return Span(
            key=step.id,
            name=name,
            is_remote=True,
            start=step.started_at,
            end=step.ended_at,
            attributes=conventions.of_step(step) | attributes,
            error=step.error.message * self._has_content if step.error else None,  # it may quote the prompt
        )


def _told_by(reading: Reading) -> Iterator[str]:
    """The ids of the tool steps whose results a request has."""
    step = reading.step
    for place, result in enumerate(reading.facts.results):
        yield late_step_id(step.id, place) if result.call is None else tool_step_id(step.parent or "", result.call)


def _tool_steps(stored: StoredBatch, calls: list[FinishedCall]) -> dict[str, Step]:
    """By id and by exchange. The store has the steps before these, whichever instance or process saw them."""
    runs = {call.reading.step.run for call in calls if call.reading.facts.results or call.reading.facts.wire}
    counts, by_run = Counter(call.reading.step.run for call in calls), defaultdict[str, list[Reading]](list)
    last = max((counts[run] for run in runs), default=0) + _LOOKED_BACK
    for reading in readings_of(stored.database, list(runs), last):
        by_run[reading.step.run].append(reading)
    return steps_by_id(
        step for readings in by_run.values() for step in assemble_steps(readings, LongResults()) if step.tool
    )
