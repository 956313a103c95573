"""Puts a run's steps and events in the order in which they happened."""

import enum
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from playhead.analysis.findings.log import INSTANT
from playhead.schemas.exchange import Event
from playhead.schemas.readings import Reading, get_exchange_id
from playhead.schemas.steps import Step


class Phase(enum.IntEnum):
    """The kind of a timeline entry. Entries with the same time are sorted by these values."""

    STEP_END = 0
    EVENT = 1
    STEP_START = 2


class TimelineEntry(NamedTuple):
    """The start of a step, the end of a step, or an event."""

    time: datetime
    phase: Phase
    id: str
    item: Reading | Event


def build_timeline(readings: Iterable[Reading], events: Iterable[Event]) -> list[TimelineEntry]:
    """List the events, and the starts and ends of the steps, in the order in which they happened."""
    readings = list(readings)
    ends = effective_end_times([reading.step for reading in readings])
    timeline = [TimelineEntry(event.time, Phase.EVENT, event.id, event) for event in events]
    for reading in readings:
        step = reading.step
        timeline.append(TimelineEntry(step.started_at, Phase.STEP_START, step.id, reading))
        if not step.in_flight:
            timeline.append(TimelineEntry(ends[step.id], Phase.STEP_END, step.id, reading))
    return sorted(timeline, key=lambda entry: (entry.time, entry.phase, entry.id))


def effective_end_times(steps: Sequence[Step]) -> dict[str, datetime]:
    """Return when each step ended, but no later than the start of a step that follows from it.

    A stream may close after its client has moved on, which would otherwise put an effect before its cause.
    """
    ends = {step.id: step.ended_at for step in steps}
    for step in steps:
        for earlier in (step.parent, step.retry_of, get_exchange_id(step.spawned_by or "")):
            if earlier and earlier in ends:
                ends[earlier] = min(ends[earlier], step.started_at)
    return {step.id: max(ends[step.id], step.started_at + INSTANT) for step in steps}
