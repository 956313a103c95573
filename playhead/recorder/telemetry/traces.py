"""Makes a span of each step once it has ended, and one of each run once it has gone quiet."""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from cachetools import LRUCache
from opentelemetry.trace import SpanContext

from playhead.analysis.tool_steps import LongResults, all_steps
from playhead.recorder.observers import Ended, Stored
from playhead.recorder.telemetry import content, conventions
from playhead.recorder.telemetry.sender import Sender, Span, caller_in
from playhead.schemas.exchange import HOOK, Exchange, now
from playhead.schemas.readings import Reading, late_step_id, tool_step_id
from playhead.schemas.runs import RunSummary, Step, steps_by_id
from playhead.store.reading import readings_of
from playhead.wire import mcp
from playhead.wire.values import obj, text

_QUIET_SECONDS = 30
_MOST_RUNS = 20_000
_LOOKED_BACK = 64  # steps, for the one that asked for a tool


class _Open(NamedTuple):
    run: RunSummary
    due: float


class Traces:
    def __init__(self, sender: Sender, has_content: bool) -> None:
        self.sender = sender
        self._has_content = has_content
        self._open: dict[str, _Open] = {}  # the runs whose span this recorder is to send
        self._callers: LRUCache[str, SpanContext] = LRUCache(_MOST_RUNS)  # by run, the latest traceparent

    def observe(self, stored: Stored) -> None:
        calls = [call for call in stored.calls if not (call.reading.step.replayed or call.reading.facts.background)]
        tools = _tool_steps(stored, calls)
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
        self._note_runs(stored, calls)

    def end_runs(self, even_early: bool) -> None:
        for id, (run, due) in list(self._open.items()):
            is_quiet = due <= time.monotonic() and run.as_of(now()).status != "running"
            if even_early or is_quiet or len(self._open) > _MOST_RUNS:
                del self._open[id]
                if id not in self._callers:
                    self._send_run(run.as_of(now()))

    def _note_runs(self, stored: Stored, calls: list[Ended]) -> None:
        """A run's span is for the one recorder that has seen its start."""
        starts = {(call.reading.step.run, call.exchange.started_at) for call in calls}
        starts |= {(event.run or "", event.time) for event in stored.events}
        for id, run in stored.runs.items():
            if id in self._open or (id, run.started_at) in starts:
                self._open[id] = _Open(run, time.monotonic() + _QUIET_SECONDS * (run.exit_code is None))

    def _parent_of(self, run: str, exchange: Exchange, rpc: mcp.Rpc | None) -> SpanContext:
        meta = {name: text(value) for name, value in obj(rpc.params.get("_meta") if rpc else None).items()}
        if caller := caller_in(meta) or caller_in(dict(exchange.request.headers)):
            self._callers[run] = caller
        return self._callers.get(run) or self.sender.root_of(run)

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

    def _send_model_call(self, step: Step, exchange: Exchange, stored: Stored, parent: SpanContext) -> None:
        prompt = stored.prompt_of(step.run, step.id) if self._has_content else None
        attributes = conventions.of_model_call(step, exchange)
        attributes |= content.of_model_call(step, prompt) if self._has_content else {}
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
            name, attributes = (
                f"{step.rpc} {tool.name if tool else ''}",
                attributes | conventions.of_mcp(step.rpc, exchange, rpc),
            )
        else:
            name = f"execute_tool {tool.name}" if tool else step.method or "HTTP"
            attributes |= {} if step.method == HOOK else conventions.of_http(step, exchange)
        span = self._span(step, name.strip(), attributes)
        return dataclasses.replace(span, key=exchange.id, is_remote=step.method != HOOK, start=exchange.started_at)

    def _of_tool(self, step: Step) -> conventions.Attributes:
        return conventions.of_tool(step) | (content.of_tool(step) if self._has_content else {})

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


def _tool_steps(stored: Stored, calls: list[Ended]) -> dict[str, Step]:
    """By id and by exchange. The store has the steps before these, whichever instance or process saw them."""
    runs = {call.reading.step.run for call in calls if call.reading.facts.results or call.reading.facts.wire}
    counts, by_run = Counter(call.reading.step.run for call in calls), defaultdict[str, list[Reading]](list)
    last = max((counts[run] for run in runs), default=0) + _LOOKED_BACK
    for reading in readings_of(stored.database, list(runs), last):
        by_run[reading.step.run].append(reading)
    return steps_by_id(step for readings in by_run.values() for step in all_steps(readings, LongResults()) if step.tool)
