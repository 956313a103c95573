"""Puts a whole run together."""

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import asdict, replace

from playhead.analysis.error_path import error_path
from playhead.analysis.judging.tally import Tally
from playhead.analysis.reading.steps import StepReader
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
    calls = list(recording.calls())
    if all(call.request.method == "POST" for call, _ in calls):  # the usual case, which then costs no reading
        return {}
    reader = StepReader(Config(), lambda run, step: recording.call(step), shape_only=True)
    completed: dict[str, Exchange] = {}
    for call, body in calls:
        reader.read(reader.open(call, body, recording.run)[0], call)
        completed |= {earlier.exchange.id: earlier.exchange for earlier in reader.completed}
    return completed


def _readings(recording: Recording, config: Config, shape_only: bool = False) -> list[Reading]:
    reader = StepReader(config, lambda run, step: recording.call(step), shape_only)
    readings = {}
    for call, body in recording.calls():
        readings[call.id], _ = reader.read(reader.open(call, body, recording.run)[0], call)
        readings |= {earlier.exchange.id: earlier.reading for earlier in reader.completed}
    return list(readings.values())


def assemble_run(
    id: str, readings: Sequence[Reading], events: Sequence[Event], long: LongResults, now: datetime
) -> Run:
    tally = Tally(id)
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
