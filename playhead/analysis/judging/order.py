"""The order in which things happened in a run."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from playhead.schemas.exchange import Event
from playhead.schemas.readings import Reading, exchange_of
from playhead.schemas.runs import Step

INSTANT = timedelta(microseconds=1)


def ends_of(steps: Sequence[Step]) -> dict[str, datetime]:
    """A stream may close after its client has gone on. For the order, a step ends before any that follows from it."""
    ends = {step.id: step.ended_at for step in steps}
    for step in steps:
        for earlier in (step.parent, step.retry_of, exchange_of(step.spawned_by or "")):
            if earlier and earlier in ends:
                ends[earlier] = min(ends[earlier], step.started_at)
    return {step.id: max(ends[step.id], step.started_at + INSTANT) for step in steps}


def in_order(readings: Iterable[Reading], events: Iterable[Event]) -> list[tuple[bool, Reading | Event]]:
    """Each event, each step's start, and, marked True, each step's end."""
    readings = list(readings)
    ends = ends_of([reading.step for reading in readings])
    timed: list[tuple[datetime, int, str, Reading | Event]] = [(event.time, 1, event.id, event) for event in events]
    for reading in readings:
        timed.append((reading.step.started_at, 2, reading.step.id, reading))
        if not reading.step.in_flight:
            timed.append((ends[reading.step.id], 0, reading.step.id, reading))
    return [(rank == 0, item) for _, rank, _, item in sorted(timed, key=lambda entry: entry[:3])]
