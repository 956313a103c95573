"""Puts a whole run together from its readings and events: numbered steps, findings and summary.

Each tool call becomes one step, although up to three sources show it: the response that asks for it, the tool's own
traffic, and the request that reports its result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from playhead.analysis.error_path import build_error_path
from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.findings.fan_outs import was_abandoned
from playhead.analysis.findings.timeline import Phase, build_timeline, effective_end_times
from playhead.analysis.pairing import ToolAttempt, ToolCallMatcher
from playhead.analysis.reading.steps import CompletedCall, StepReader
from playhead.analysis.reading.tool_calls import describe_http_failure
from playhead.analysis.reading.tool_results import load_full_result
from playhead.analysis.versions import PromptVersion
from playhead.formats.recording import Recording
from playhead.schemas.exchange import ABORT_FAULTS, Event, Exchange, Fault
from playhead.schemas.readings import Reading, ResultFact, late_step_id, tool_step_id
from playhead.schemas.runs import Finding, Run
from playhead.schemas.settings import Config
from playhead.schemas.spans import read_spans
from playhead.schemas.steps import Step, ToolUse, numbers_by_id
from playhead.wire.mcp import parse_tool_outcome
from playhead.wire.providers.registry import RESPONSES_API


class LongResults(Struct, frozen=True):
    """The bodies that hold whole tool results, of which readings keep only the start."""

    pieces: Mapping[bytes, bytes] = field(default_factory=dict)  # pieces of requests, by their hash
    responses: Mapping[str, bytes] = field(default_factory=dict)  # bodies of responses, by their exchange's id


def assemble_run(
    run_id: str, readings: Sequence[Reading], events: Sequence[Event], long_results: LongResults, now: datetime
) -> Run:
    """Build a run as it stands at `now`."""
    analyzer = RunAnalyzer(run_id)
    analyzer.add(readings, events)
    summary = analyzer.summary()
    findings = analyzer.findings(is_quiet=not summary.is_waiting(now))
    run = Run(
        **asdict(summary.as_of(now)),
        findings=tuple(findings),
        fan_outs=analyzer.fan_outs.all(),
        gates=tuple(analyzer.gates.all),
        scores=tuple(analyzer.scores.current()),
        resolutions=tuple(analyzer.attention.resolutions),
        stop=analyzer.attention.stop,
        spans=tuple(read_spans(events)),
        steps=tuple(_mark_cancelled(assemble_steps(readings, long_results), findings)),
    )
    return replace(run, error_path=build_error_path(run))


def _mark_cancelled(steps: Sequence[Step], findings: Sequence[Finding]) -> Iterator[Step]:
    """Mark as cancelled each step that its client abandoned, unless a finding counts the step as a failure."""
    failed = {finding.step for finding in findings if finding.kind in ("stream_cut", "unanswered_call")}
    for step in steps:
        if was_abandoned(step) and step.id not in failed:
            step = replace(step, cancelled=True)
        yield step


# Reading a recording, with no store


def read_run(recording: Recording, config: Config, now: datetime) -> Run:
    """Build a run straight from its recording."""
    responses = {exchange.id: exchange.response.body for exchange, _ in recording.calls() if exchange.response}
    readings = _read_recording(recording, config, shape_only=False)
    return assemble_run(recording.run, readings, recording.events, LongResults(recording.pieces(), responses), now)


def read_step_structure(recording: Recording) -> tuple[Step, ...]:
    """Return a recording's steps with only the parts that do not depend on settings: their numbers, links and calls."""
    return assemble_steps(_read_recording(recording, Config(), shape_only=True), LongResults())


def read_prompt_versions(recording: Recording) -> dict[str, PromptVersion]:
    """Return each system prompt, with its tools, that a recording's models were given, by the version's id."""
    reader = StepReader(Config(), lambda run, step: recording.call(step))
    versions = {}
    for exchange, body in recording.calls():
        request, _ = reader.open(exchange, body, recording.run)
        if request.version.id:
            versions[request.version.id] = request.version
    return versions


def step_numbers(recording: Recording) -> dict[str, int]:
    """Map the id of each step and exchange in a recording to its step number."""
    return numbers_by_id(read_step_structure(recording))


def completed_calls(recording: Recording) -> dict[str, Exchange]:
    """Return, by id, the calls whose results were fetched later, each as if its own response had held the result."""
    if all(exchange.request.method == "POST" for exchange, _ in recording.calls()):  # nothing was fetched
        return {}
    exchanges: dict[str, Exchange] = {}
    for _, completed in _read_calls(recording, Config(), shape_only=True):
        exchanges |= {call.exchange.id: call.exchange for call in completed}
    return exchanges


def _read_recording(recording: Recording, config: Config, shape_only: bool) -> list[Reading]:
    readings = {}
    for reading, completed in _read_calls(recording, config, shape_only):
        readings[reading.step.id] = reading
        readings |= {call.exchange.id: call.reading for call in completed}
    return list(readings.values())


def _read_calls(
    recording: Recording, config: Config, shape_only: bool
) -> Iterator[tuple[Reading, list[CompletedCall]]]:
    """Yield each call's reading, with the earlier calls whose results it brought."""
    reader = StepReader(config, lambda run, step: recording.call(step), shape_only)
    for exchange, body in recording.calls():
        request, _ = reader.open(exchange, body, recording.run)
        reading, _ = reader.read(request, exchange)
        yield reading, reader.completed


# Steps


class _TimedStep(NamedTuple):
    """A step with the time by which it is numbered."""

    time: datetime
    step: Step
    is_requested_call: bool = False  # goes before any other step with the same time


class _ReportedResult(NamedTuple):
    """A tool's result, and the step whose request has it."""

    result: ResultFact
    step: str


def assemble_steps(readings: Sequence[Reading], long_results: LongResults) -> tuple[Step, ...]:
    """Build all the steps of a run, and number them in time order.

    A requested tool call is timed from the end of the response that asked for it, so that no number changes as the run
    goes on.
    """
    readings = [_with_full_results(reading, long_results) for reading in readings]
    readings.sort(key=lambda reading: (reading.step.started_at, reading.step.id))
    attempts = _pair_traffic(readings)
    steps_by_id = {reading.step.id: reading.step for reading in readings}

    requested_traffic: defaultdict[str, list[Step]] = defaultdict(list)  # each call's tries, by its tool step
    unrequested = _unrequested_steps(readings)
    timed = []
    for attempt in attempts:
        step = _traffic_step(attempt, [steps_by_id.pop(exchange) for exchange in attempt.exchanges])
        if attempt.model_step and attempt.position is not None:
            requested_traffic[tool_step_id(attempt.model_step, attempt.position)].append(step)
            continue
        if attempt.text_step:
            [step] = _merge_with_traffic(unrequested.pop(attempt.text_step), [step])
        timed.append(_TimedStep(step.started_at, step))
    timed += [_TimedStep(step.started_at, step) for step in unrequested.values()]

    ends = effective_end_times([reading.step for reading in readings])
    results = _index_results(readings)
    for reading in readings:
        if reading.step.id not in steps_by_id:  # it has become part of a tool step
            continue
        timed.append(_TimedStep(reading.step.started_at, _with_gap(reading.step, ends)))
        for call in _requested_steps(reading, ends[reading.step.id], results):
            first, *retries = _merge_with_traffic(call, requested_traffic[call.id])
            timed.append(_TimedStep(call.started_at, first, is_requested_call=True))
            timed += [_TimedStep(retry.started_at, retry) for retry in retries]

    timed.sort(key=lambda entry: (entry.time, not entry.is_requested_call))
    return tuple(replace(entry.step, n=number) for number, entry in enumerate(timed, 1))


def _with_full_results(reading: Reading, long_results: LongResults) -> Reading:
    step = reading.step
    api = RESPONSES_API if reading.facts.is_compaction else step.api
    results = [
        replace(result, text=load_full_result(result, api, long_results.pieces)) for result in reading.facts.results
    ]
    if step.tool and step.id in long_results.responses:
        outcome = parse_tool_outcome(step.tool.seen, long_results.responses[step.id])
        if outcome:
            step = replace(step, tool=replace(step.tool, result=outcome.text))
    return Reading(step, replace(reading.facts, results=tuple(results)))


def _pair_traffic(readings: Sequence[Reading]) -> list[ToolAttempt]:
    """Return the attempts that the run's tool traffic shows, each paired with its call if it has one."""
    if not any(reading.facts.wire for reading in readings):
        return []
    matcher = ToolCallMatcher()
    attempts: dict[ToolAttempt, None] = {}
    for entry in build_timeline(readings, ()):
        reading = entry.item
        assert isinstance(reading, Reading)
        if entry.phase is Phase.STEP_END:
            matcher.end(reading)
        elif attempt := matcher.begin(reading):
            attempts[attempt] = None
        else:
            matcher.match_text_results(reading)
    return list(attempts)


def _index_results(readings: Sequence[Reading]) -> dict[str, _ReportedResult]:
    """Map each requested call's tool step to the first result that a request reported for it."""
    results: dict[str, _ReportedResult] = {}
    for reading in readings:
        for result in reading.facts.results:
            if reading.step.parent and result.call is not None:
                tool_step = tool_step_id(reading.step.parent, result.call)
                results.setdefault(tool_step, _ReportedResult(result, reading.step.id))
    return results


def _with_gap(step: Step, ends: Mapping[str, datetime]) -> Step:
    """Add the time that passed since the end of the step that this one retries or continues."""
    earlier_end = ends.get(step.retry_of or step.parent or "")
    if not earlier_end:
        return step
    return replace(step, gap_ms=round(max(0.0, _to_ms(step.started_at - earlier_end)), 3))


def _to_ms(span: timedelta) -> float:
    return span / timedelta(milliseconds=1)


def _requested_steps(reading: Reading, ended_at: datetime, results: Mapping[str, _ReportedResult]) -> Iterator[Step]:
    """Yield a tool step for each call in a response, as the message history shows it."""
    step = reading.step
    if step.error:
        return
    for position, call in enumerate(step.tool_calls):
        step_id = tool_step_id(step.id, position)
        tool = ToolUse(name=call.name, arguments=call.arguments, call_id=call.id, state="unanswered")
        if position in reading.facts.answers:
            tool = replace(tool, state="answer")
        elif position in reading.facts.endings:
            tool = replace(tool, state="ending")
        tool_step = _history_step(step_id, step, tool, results.get(step_id))
        yield replace(tool_step, parent=step.id, started_at=ended_at)


def _unrequested_steps(readings: Sequence[Reading]) -> dict[str, Step]:
    """Build a tool step for each result that a request reports and no recorded response asked for."""
    steps = {}
    for reading in readings:
        request = reading.step
        for position, result in enumerate(reading.facts.results):
            if result.call is not None:
                continue
            tool = ToolUse(name=result.name or "", arguments=result.arguments, call_id=result.call_id)
            step = _history_step(late_step_id(request.id, position), request, tool, _ReportedResult(result, request.id))
            if request.parent:
                steps[step.id] = replace(step, parent=request.parent)
            else:
                steps[step.id] = replace(step, spawned_by=request.spawned_by)
    return steps


def _history_step(step_id: str, model_step: Step, tool: ToolUse, reported: _ReportedResult | None) -> Step:
    """Build a tool step with the run, labels and time of the model step that shows it."""
    error = None
    is_simulated = False
    if reported:
        result = reported.result
        is_simulated = result.simulated
        tool = replace(tool, result=result.text, state="returned", guess=result.guess, reported_in=reported.step)
        if result.error:
            error = Fault("tool_error", result.error)
    return Step(
        id=step_id,
        run=model_step.run,
        kind="tool",
        module=model_step.module,
        tags=model_step.tags,
        user=model_step.user,
        session=model_step.session,
        started_at=model_step.started_at,
        error=error,
        simulated=is_simulated,
        tool=tool,
    )


def _traffic_step(attempt: ToolAttempt, exchanges: list[Step]) -> Step:
    """Build one tool step from the exchanges of an attempt. The step lasts from the start of the first exchange to the
    end of the last.
    """
    first = exchanges[0]
    last = exchanges[-1]
    tool = last.tool
    error = last.error
    if not tool:  # plain HTTP shows no result, unless it failed
        tool = ToolUse(name="", seen="http", state="unanswered")
        if failure := describe_http_failure(last):
            tool = replace(tool, result=failure, state="returned")
            error = Fault("tool_error", failure)
    latency_ms = last.latency_ms
    if latency_ms:
        latency_ms = round(_to_ms(last.started_at - first.started_at) + latency_ms, 3)
    return replace(
        last,
        id=attempt.step,
        kind="tool",
        parent=attempt.model_step,
        retry_of=attempt.retry_of,
        started_at=first.started_at,
        latency_ms=latency_ms,
        redacted=any(exchange.redacted for exchange in exchanges),
        error=error,
        tool=replace(tool, exchanges=tuple(attempt.exchanges)),
    )


def _merge_with_traffic(from_history: Step, tries: list[Step]) -> list[Step]:
    """Merge a tool call from the message history with the tries seen in its traffic. Return one step per try.

    The steps get the model's name and arguments, and the traffic's duration, result and error.
    """
    if not tries:
        return [from_history]
    call = from_history.tool
    assert call
    steps = []
    for step in [*tries[:-1], _fill_outcome(tries[-1], from_history)]:
        assert step.tool
        tool = replace(step.tool, name=call.name, arguments=call.arguments, call_id=call.call_id)
        tags = from_history.tags | step.tags
        steps.append(replace(step, tool=tool, module=from_history.module, tags=tags, linked_by=None))
    return steps


def _fill_outcome(last_try: Step, from_history: Step) -> Step:
    """Take the result and the error from the history, where the traffic of the last try lacks them."""
    tool = last_try.tool
    reported = from_history.tool
    assert tool
    assert reported
    tool = replace(tool, reported_in=reported.reported_in)
    last_try = replace(last_try, simulated=last_try.simulated or from_history.simulated)
    if tool.state == "unanswered":
        tool = replace(tool, result=reported.result, state=reported.state)
    elif tool.result is None:  # as with a span that has no content
        tool = replace(tool, result=reported.result)
    has_own_error = last_try.error and last_try.error.kind not in ABORT_FAULTS
    if from_history.error and not has_own_error:
        return replace(last_try, tool=replace(tool, guess=reported.guess), error=from_history.error)
    return replace(last_try, tool=tool)
