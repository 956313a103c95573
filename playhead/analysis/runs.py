"""Puts a whole run together."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec.structs import asdict, replace

from playhead.analysis.error_path import error_path
from playhead.analysis.judging.tally import RunAnalyzer
from playhead.analysis.reading.steps import CompletedCall, StepReader
from playhead.analysis.tool_steps import LongResults, all_steps
from playhead.schemas.config import Config
from playhead.schemas.exchange import Event, Exchange
from playhead.schemas.readings import Reading
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, Step, numbers_by_id


def read_run(recording: Recording, config: Config, now: datetime) -> Run:
    """A run straight from its recording, with no store."""
    replies = {call.id: call.response.body for call, _ in recording.calls() if call.response}
    long = LongResults(recording.pieces(), replies)
    return assemble_run(recording.run, _readings(recording, config), recording.events, long, now)


def shape_of(recording: Recording) -> tuple[Step, ...]:
    """Its steps with what no setting changes: their numbers, links and calls."""
    return all_steps(_readings(recording, Config(), shape_only=True), LongResults())


def numbers_of(recording: Recording) -> dict[str, int]:
    return numbers_by_id(shape_of(recording))


def completed_calls(recording: Recording) -> dict[str, Exchange]:
    """By their ids, the calls whose results were fetched later, each as if it had got its own."""
    if all(call.request.method == "POST" for call, _ in recording.calls()):  # the usual case, which needs no reading
        return {}
    return {
        earlier.exchange.id: earlier.exchange
        for _, completed in _read_calls(recording, Config(), shape_only=True)
        for earlier in completed
    }


def _readings(recording: Recording, config: Config, shape_only: bool = False) -> list[Reading]:
    readings = {}
    for reading, completed in _read_calls(recording, config, shape_only):
        readings[reading.step.id] = reading
        readings |= {earlier.exchange.id: earlier.reading for earlier in completed}
    return list(readings.values())


def _read_calls(
    recording: Recording, config: Config, shape_only: bool
) -> Iterator[tuple[Reading, list[CompletedCall]]]:
    """Each call's reading, with the earlier calls whose results it has brought."""
    reader = StepReader(config, lambda run, step: recording.call(step), shape_only)
    for call, body in recording.calls():
        opening, _ = reader.open(call, body, recording.run)
        reading, _ = reader.read(opening, call)
        yield reading, reader.completed


def assemble_run(
    id: str, readings: Sequence[Reading], events: Sequence[Event], long: LongResults, now: datetime
) -> Run:
    tally = RunAnalyzer(id)
    tally.add(readings, events)
    summary = tally.summary()
    findings = tuple(tally.findings(quiet=not summary.waits(now)))
    cut = {finding.step for finding in findings if finding.kind in ("stream_cut", "unanswered_call")}
    steps = (
        replace(step, cancelled=True) if step.error and step.error.kind == "abandoned" and step.id not in cut else step
        for step in all_steps(readings, long)
    )
    run = Run(
        **asdict(summary.as_of(now)),
        findings=findings,
        fan_outs=tally.fan_outs.all(),
        gates=tuple(tally.gates.all),
        scores=tuple(tally.scores.values()),
        resolutions=tuple(tally.attendance.resolutions),
        stop=tally.attendance.stop,
        steps=tuple(steps),
    )
    return replace(run, error_path=error_path(run))
