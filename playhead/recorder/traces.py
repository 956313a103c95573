"""Stores received spans, so that one trace is one run and one call is one step, in whatever order the spans come.

The spans of a batch are stored after its proxied calls, one project at a time, in three stages:

1. Each span is placed. A span that reports a call which is stored already only points to that call's step.
2. If a trace now has spans in several runs, those runs are merged. That happens when its calls passed through the proxy
   with nothing to link them. A run is also linked again if a model call came after the calls that follow from it.
3. Whatever that has made redundant is erased.

Each stage reads what it needs from the store, so a restart or a span that comes twice changes nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

from msgspec.structs import replace

from playhead.analysis.linking import clues, duplicates
from playhead.analysis.linking.duplicates import MAX_CLOCK_DIFFERENCE, ProxiedCall, ReportedCalls
from playhead.analysis.linking.index import STREAM_CLOSE_DELAY, LinkIndex
from playhead.analysis.reading.steps import StepReader
from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording, with_request_body
from playhead.journal.entries import SpanEntry
from playhead.recorder.observers import FinishedCall
from playhead.recorder.peers import Position
from playhead.recorder.proxied_calls import DuplicateCandidates, ProxiedCalls, digest_exchange, periods_with_margin
from playhead.schemas.exchange import HOOK, Event, Exchange
from playhead.schemas.projects import project_of, run_id_in
from playhead.schemas.runs import RunSummary
from playhead.schemas.settings import Config
from playhead.schemas.spans import Span
from playhead.schemas.steps import Placement
from playhead.store import delete, read
from playhead.store import spans as span_table
from playhead.store.confinement import confine
from playhead.store.database import ClickHouse
from playhead.store.peers import publish_deletion
from playhead.store.runs import get_summaries
from playhead.store.write import Batch

_LONGEST_TRACE = timedelta(hours=12)  # Spans that begin further apart are not looked for together.


class RunWriter(Protocol):
    """What `TraceRecorder` needs of the batch that is being built."""

    def add_whole_call(self, exchange: Exchange, run: str, placement: Placement | None, is_new: bool) -> None:
        """Add a finished call to a run, or replace it. Only a new call is reported to metrics."""

    def add_run_events(self, run: str, events: Iterable[Event]) -> None:
        """Add events to a run, and have its summary written again even if there are none."""

    def forget_runs(self, runs: Collection[str]) -> None:
        """Drop what is cached about runs whose stored rows change."""

    def list_calls_in_flight(self) -> dict[str, str]:
        """Return the run of each call that has not ended, by the call's id."""

    def flush(self, position: Position) -> None:
        """Write what has been added."""


@dataclass
class _Trace:
    """One trace, with its stored spans and its new ones."""

    id: str
    entries: dict[str, SpanEntry] = field(default_factory=dict)  # by span
    spans: dict[str, Span] = field(default_factory=dict)  # those that have been placed, by their id
    run_of_span: dict[str, str] = field(default_factory=dict)
    runs: dict[str, None] = field(default_factory=dict)  # every run that has a part of it
    label: str | None = None

    def remember(self, span: Span, run: str) -> None:
        self.spans[span.id] = span
        self.run_of_span[span.id] = run
        self.runs[run] = None


@dataclass
class _ProjectBatch:
    """The spans and the proxied calls that one project has in a batch."""

    spans: list[SpanEntry] = field(default_factory=list)
    calls: list[FinishedCall] = field(default_factory=list)


class TraceRecorder:
    """Collects the spans of a batch, and stores them when `store` is called."""

    def __init__(self, database: ClickHouse, writer: RunWriter, index: LinkIndex) -> None:
        self._database = database
        self._writer = writer
        self._index = index
        self._proxied_calls = ProxiedCalls()
        self._entries: list[SpanEntry] = []
        self._finished_calls: list[FinishedCall] = []
        self._has_spans: bool | None = None  # None until the store has been asked

    def add_span(self, entry: SpanEntry) -> None:
        self._entries.append(entry)
        self._has_spans = True

    def add_proxied_call(self, call: FinishedCall) -> None:
        """Note a proxied call that has ended. On a shared store, its span may have been stored before it."""
        if call.reading.step.kind != "http":
            self._finished_calls.append(call)

    def store(self, position: Position) -> None:
        """Store the spans that have been added. The proxied calls must be in the store already."""
        entries, self._entries = self._entries, []
        finished, self._finished_calls = self._finished_calls, []
        if finished and not self._has_spans and (self._has_spans is None or self._database.is_shared):
            self._has_spans = span_table.has_spans(self._database)
        if not self._has_spans:
            return

        arrivals: defaultdict[str, _ProjectBatch] = defaultdict(_ProjectBatch)
        for entry in entries:
            arrivals[entry.project].spans.append(entry)
        for call in finished:
            arrivals[project_of(call.reading.step.run)].calls.append(call)
        for project, arrived in arrivals.items():
            batch = _SpanBatch(self._database, project, self._writer, self._index, self._proxied_calls, position)
            batch.store(arrived.spans, arrived.calls)


class _SpanBatch:
    """Takes one project's batch of spans through the three stages. It reads only that project's rows."""

    def __init__(
        self,
        database: ClickHouse,
        project: str,
        writer: RunWriter,
        index: LinkIndex,
        proxied_calls: ProxiedCalls,
        position: Position,
    ) -> None:
        self._position = position
        self._project = project
        self._database = confine(database, project)
        self._writable = database
        self._writer = writer
        self._index = index
        self._proxied_calls = proxied_calls
        self._candidates = DuplicateCandidates(())
        self._reports: defaultdict[str, dict[str, Span]] = defaultdict(dict)  # by step, then by key
        self._new_calls: defaultdict[str, dict[str, Exchange]] = defaultdict(dict)  # by run, then by id
        self._runs_to_relink: set[str] = set()

    def store(self, entries: Sequence[SpanEntry], finished: Sequence[FinishedCall]) -> None:
        entries = [_with_digest(entry) for entry in entries]
        new_calls = self._proxied_calls.describe((call.reading, call.exchange) for call in finished)
        traces = self._load_traces(entries, new_calls)
        if not traces:
            return
        self._load_candidates(entries, new_calls)

        waiting = Batch()
        for trace in traces:
            self._correct_stored_spans(trace, new_calls)
            waiting.events += self._place_new_spans(trace)
        waiting.write(self._writable, runs=(), version=0)
        self._add_new_calls()
        self._writer.flush(self._position)

        merges = self._plan_merges(traces)
        redundant = self._find_redundant_steps(traces)
        self._rewrite_runs(merges, redundant)

    # Loading

    def _load_traces(self, entries: Sequence[SpanEntry], new_calls: Sequence[ProxiedCall]) -> list[_Trace]:
        traces: dict[str, _Trace] = {}
        for entry in entries:
            trace = traces.setdefault(entry.span.trace, _Trace(entry.span.trace))
            trace.entries.setdefault(entry.span.id, entry)
            trace.label = trace.label or entry.run
        for trace_id in self._find_early_traces(new_calls):
            traces.setdefault(trace_id, _Trace(trace_id))

        periods = periods_with_margin([*(entry.span for entry in entries), *new_calls], _LONGEST_TRACE)
        for run, span in span_table.get_trace_spans(self._database, list(traces), periods):
            traces[span.trace].remember(span, run)
        for trace in traces.values():
            if linked_run := self._find_linked_run(trace):
                trace.runs[linked_run] = None
        return list(traces.values())

    def _find_linked_run(self, trace: _Trace) -> str | None:
        """Return the run of the latest step that had this trace's id."""
        return self._index.run_of_trace(clues.hash_trace_id(trace.id), self._project)

    def _find_early_traces(self, new_calls: Sequence[ProxiedCall]) -> set[str]:
        """Return the traces with a stored span that may report one of the calls which have only now been stored."""
        if not new_calls:
            return set()
        tokens = {call.digest.output_tokens for call in new_calls}
        periods = periods_with_margin(new_calls, MAX_CLOCK_DIFFERENCE)
        spans = span_table.find_spans_with_own_step(self._database, self._project, periods, tokens)
        candidates = DuplicateCandidates(new_calls)
        return {span.trace for span in spans if candidates.rank(span, None)}

    def _load_candidates(self, entries: Sequence[SpanEntry], new_calls: Sequence[ProxiedCall]) -> None:
        """Load the proxied calls that the spans may report, and the spans that have reported those calls before."""
        calls = {call.step: call for call in new_calls}
        if spans := [entry.span for entry in entries if entry.span.call]:
            nearby = DuplicateCandidates(self._proxied_calls.find_near(self._database, spans))
            calls |= {call.step: call for span in spans for call in nearby.rank(span, None)}
        self._candidates = DuplicateCandidates(calls.values())
        for span in span_table.get_spans_of_steps(self._database, list({call.run for call in calls.values()}), calls):
            self._reports[span.step or ""][span.key] = span

    # Stage 1: placing spans

    def _correct_stored_spans(self, trace: _Trace, new_calls: Sequence[ProxiedCall]) -> None:
        """Point the spans that came before their proxied call to that call, which has the exact bytes."""
        if not new_calls:
            return
        for step, reports in ReportedCalls(trace.spans.values()).by_step.items():
            owner = next((span for span in reports if span.own_step(self._project) == step), None)
            duplicate = self._find_proxied_duplicate(owner, trace) if owner else None
            if not duplicate:
                continue
            for span in reports:
                self._add_span(trace, replace(span, step=duplicate.step), duplicate.run, is_correction=True)

    def _place_new_spans(self, trace: _Trace) -> list[Event]:
        """Add a trace's new spans to its runs. Returns their events instead if the trace shows no agent at work yet.

        Those events wait under the trace's own id without a summary, so that a service's other traces are not runs.
        """
        entries = [entry for entry in trace.entries.values() if entry.span.id not in trace.spans]
        entries.sort(key=lambda entry: (entry.span.kind != "model", entry.span.started_at))
        own_run = run_id_in(self._project, clues.hash_trace_id(trace.id).hex()[:16])
        kinds = {span.kind for span in (*trace.spans.values(), *(entry.span for entry in entries))}
        if kinds == {"other"} and not trace.label and not self._find_linked_run(trace):
            return [entry.span.to_event(own_run) for entry in entries]

        # The proxied calls are looked for first, since they decide the run of the other spans.
        unplaced = []
        for entry in entries:
            if entry.span.call and (duplicate := self._find_proxied_duplicate(entry.span, trace)):
                self._add_span(trace, replace(entry.span, step=duplicate.step), duplicate.run)
            else:
                unplaced.append(entry)
        run = trace.label or next(reversed(trace.runs), own_run)
        reported = ReportedCalls(trace.spans.values())
        for entry in unplaced:
            if entry.exchange:
                self._place_call(trace, entry.span, entry.exchange, run, reported)
            else:
                self._add_span(trace, entry.span, run)
        if len(entries) < len(trace.entries):  # A crash may have come between a span and its run's summary.
            self._writer.add_run_events(run, ())
        return []

    def _find_proxied_duplicate(self, span: Span, trace: _Trace) -> ProxiedCall | None:
        for call in self._candidates.rank(span, trace.runs):
            if duplicates.may_share_step(span, self._reports[call.step].values()):
                return call
        return None

    def _place_call(self, trace: _Trace, span: Span, exchange: Exchange, run: str, reported: ReportedCalls) -> None:
        """Give a call a step of its own, unless another span has reported it. The fuller report is then kept."""
        step = reported.find_duplicate(span) or exchange.id
        reports = reported.by_step.get(step, [])
        if reports:
            run = trace.run_of_span[reports[0].id]
        else:
            self._new_calls[run][step] = exchange
        owner = next((report for report in reports if report.own_step(self._project) == step), None)
        if owner and all(_count_details(span) > _count_details(report) for report in reports):
            # The id and the start stay, because they are the key of the step's rows.
            self._new_calls[run][step] = replace(exchange, id=step, started_at=owner.started_at)
            if owner.id not in trace.entries:
                self._runs_to_relink.add(run)
        span = replace(span, step=step)
        reported.add(span)
        self._add_span(trace, span, run)

    def _add_span(self, trace: _Trace, span: Span, run: str, is_correction: bool = False) -> None:
        trace.remember(span, run)
        if span.step:
            self._reports[span.step][span.key] = span
        self._writer.add_run_events(run, [span.to_event(run, is_correction)])

    def _add_new_calls(self) -> None:
        latest_starts = span_table.get_latest_model_starts(self._database, list(self._new_calls))
        for run, calls in self._new_calls.items():
            for exchange in sorted(calls.values(), key=lambda exchange: exchange.started_at):
                ended_at = exchange.started_at + timedelta(milliseconds=exchange.latency_ms or 0)
                may_be_followed = run in latest_starts and latest_starts[run] >= ended_at - STREAM_CLOSE_DELAY
                if may_be_followed and exchange.request.method != HOOK:  # A tool's span is paired in any order.
                    self._runs_to_relink.add(run)
                self._writer.add_whole_call(exchange, run, None, is_new=not self._index.get(exchange.id))

    # Stages 2 and 3: merging, linking again and erasing

    def _plan_merges(self, traces: Sequence[_Trace]) -> dict[str, str]:
        """Return the run into which each run is to be merged. A run that has a name or is still busy stays."""
        split_traces = [trace for trace in traces if len(trace.runs) > 1]
        runs = list({run for trace in split_traces for run in trace.runs})
        summaries = {summary.id: summary for summary in get_summaries(self._database, runs)}
        fixed = {summary.id for summary in summaries.values() if _has_fixed_id(summary)}
        fixed |= {trace.label for trace in traces if trace.label}
        busy = set(self._writer.list_calls_in_flight().values())

        merges: dict[str, str] = {}
        for trace in split_traces:
            parts = {merges.get(run, run) for run in trace.runs}
            candidates = [summaries[run] for run in parts if run in summaries]
            if not candidates:
                continue
            target = min(candidates, key=lambda run: (run.id not in fixed, not run.step_count, run.started_at)).id
            moved = parts - fixed - busy - {target}
            merges = {run: target if into in moved else into for run, into in merges.items()}
            merges |= dict.fromkeys(moved, target)
        return merges

    def _find_redundant_steps(self, traces: Sequence[_Trace]) -> dict[str, str]:
        """Return the run of each step that was made from a span whose proxied call has been found since."""
        suspects = set()
        runs: set[str] = set()
        for trace in traces:
            for span in trace.spans.values():
                own_step = span.own_step(self._project)
                if span.step not in (None, own_step):
                    suspects.add(own_step)
                    runs.update(trace.runs)
        return span_table.find_runs_of_steps(self._database, list(runs), suspects)

    def _rewrite_runs(self, merges: dict[str, str], redundant: dict[str, str]) -> None:
        runs = {*self._runs_to_relink, *merges, *merges.values(), *redundant.values()}
        if not runs:
            return
        recordings = read.get_recordings(self._database, list(runs), verify=False)
        for run in set(redundant.values()):
            delete.erase_steps(self._writable, run, [step for step in redundant if redundant[step] == run])
        for step in redundant:
            self._index.forget(step)
        self._writer.forget_runs(runs)

        merged = {run: Recording(run) for run in runs - merges.keys()}
        for run, recording in recordings.items():
            target = merged[merges.get(run, run)]
            for exchange, body in recording.calls():
                if exchange.id not in redundant:
                    target.add(exchange, body)
            if run in merges:
                target.events += [replace(event, run=target.run) for event in recording.events]
        for recording in merged.values():
            self._link_again(recording)
        self._writer.flush(self._position)

        if merges:
            delete.erase_merged_runs(self._writable, merges.keys())
            self._writer.forget_runs(merges.keys())
        if merges or redundant:
            publish_deletion(self._writable, [""])

    def _link_again(self, recording: Recording) -> None:
        """Link all the steps of a run from its start, as they would be linked on a tape."""
        reader = StepReader(Config(), lambda run, step: recording.call(step), shape_only=True)
        in_flight = self._writer.list_calls_in_flight()
        for exchange, body in recording.calls():
            request, _ = reader.open(exchange, body, recording.run)
            reader.read(request, exchange)
            if exchange.id not in in_flight and not exchange.in_flight:
                whole = with_request_body(exchange, body.join())
                self._writer.add_whole_call(whole, recording.run, request.placement, is_new=False)
        self._writer.add_run_events(recording.run, recording.events)


def _has_fixed_id(run: RunSummary) -> bool:
    return run.labelled or run.stopped


def _count_details(span: Span) -> tuple[bool, ...]:
    return duplicates.count_details(span.call) if span.call else ()


def _with_digest(entry: SpanEntry) -> SpanEntry:
    """Read a span's call on its own, to learn the facts by which its duplicate is recognized."""
    exchange = entry.exchange
    if not exchange:
        return entry
    reader = StepReader(Config(), shape_only=True)
    request, _ = reader.open(exchange, split_body(exchange.request.body))
    reading, _ = reader.read(request, exchange)
    return replace(entry, span=replace(entry.span, call=digest_exchange(reading, exchange)))
