"""Build a span for each step once it is stored, and one for each run once it has ended.

| span                            | stands for                                                                        |
|---------------------------------|-----------------------------------------------------------------------------------|
| `invoke_workflow`               | a run, once its command has ended or it has been quiet for 30 s                   |
| `chat MODEL`                    | a model call. Some APIs use `generate_content MODEL` or `embeddings MODEL`        |
| `attempt TARGET`                | each attempt of a routed call, as a child of that call's span                     |
| `execute_tool NAME`             | a tool call                                                                       |
| `tools/call NAME`               | an MCP tool call. Other MCP requests are named after their methods too            |
| `GET`, `POST` and so on         | any other HTTP call                                                               |

`conventions.py` lists the attributes of each. Imported runs, and calls that a tape or a mock answered, have no spans.

A run is one trace. But a call with a `traceparent`, as a header or in an MCP request's `_meta`, goes under the caller's
span instead, and so do the run's later calls on any instance. A run whose calls all went there has no span of its own.
"""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from cachetools import LRUCache
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from playhead.analysis.runs import LongResults, assemble_steps
from playhead.recorder.observers import FinishedCall, StoredBatch
from playhead.recorder.telemetry import conventions
from playhead.recorder.telemetry.conventions import Attributes
from playhead.recorder.telemetry.sender import Span, SpanSender, get_root_key
from playhead.schemas.events import Exited
from playhead.schemas.exchange import HOOK, Exchange, Fault, now
from playhead.schemas.readings import Reading, late_step_id, tool_step_id
from playhead.schemas.routing import AttemptError
from playhead.schemas.runs import Finding, RunSummary, Step, steps_by_id
from playhead.store.database import Database
from playhead.store.read import get_readings, get_traceparents
from playhead.store.runs import get_summaries
from playhead.wire import mcp
from playhead.wire.values import as_dict, as_str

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
        """Take on the spans of the runs whose command ended in this batch or, without a command, began in it.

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
        span = Span(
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

    def _build_model_span(self, step: Step, exchange: Exchange, stored: StoredBatch) -> Span:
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
            span = Span(
                key=f"{step.id} attempt {index}",
                name=f"attempt {attempt.target}",
                kind=SpanKind.CLIENT,
                start=start,
                end=end,
                attributes=conventions.describe_attempt(attempt, index),
                error=self._get_error_text(attempt.error),
            )
            self.sender.send(span, parent)

    def _build_unrecorded_tool_span(self, step: Step, reported_at: datetime) -> Span:
        """Build the span of a tool call that only the history shows.

        It lasts from the response that asked for the call to the request that reported its result.
        """
        assert step.tool
        span = self._build_step_span(step, f"execute_tool {step.tool.name}", self._describe_tool(step))
        return dataclasses.replace(span, kind=SpanKind.INTERNAL, end=reported_at)

    def _build_traffic_span(self, step: Step, exchange: Exchange, rpc: mcp.Rpc | None) -> Span:
        """Build the span of one MCP, HTTP or hook exchange. A tool call that took several exchanges gets several."""
        attributes = self._describe_tool(step)
        if step.rpc:
            attributes |= conventions.describe_mcp_request(step.rpc, exchange, rpc)
        elif step.method != HOOK:
            attributes |= conventions.describe_http_request(step, exchange)
        span = self._build_step_span(step, _name_traffic_span(step), attributes)
        kind = SpanKind.INTERNAL if step.method == HOOK else SpanKind.CLIENT
        return dataclasses.replace(span, key=exchange.id, kind=kind, start=exchange.started_at)

    def _build_step_span(self, step: Step, name: str, attributes: Attributes) -> Span:
        return Span(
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
        """Return the value for `Span.error`. A message counts as content, because it may quote the prompt."""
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
