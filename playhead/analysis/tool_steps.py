"""Makes a step of each tool call in a run's history, and numbers all the steps."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.analysis.judging.order import ends_of
from playhead.analysis.reading.results import whole_text
from playhead.schemas.exchange import Fault
from playhead.schemas.readings import Reading, Result, late_step_id, tool_step_id
from playhead.schemas.runs import Step, ToolUse


def all_steps(readings: Sequence[Reading], pieces: Mapping[bytes, bytes]) -> tuple[Step, ...]:
    """A tool step counts from the end of the reply that asked for it, so a number never changes as the run goes on."""
    readings = sorted((_whole(one, pieces) for one in readings), key=lambda one: (one.step.started_at, one.step.id))
    ends = ends_of([reading.step for reading in readings])
    results: dict[tuple[str | None, int | None], Result] = {}
    for reading in readings:
        for result in reading.facts.results:
            results.setdefault((reading.step.parent, result.call), result)
    timed: list[tuple[datetime, int, Step]] = []
    for reading in readings:
        step, earlier = reading.step, ends.get(reading.step.retry_of or reading.step.parent or "")
        gap = earlier and round(max(0.0, (step.started_at - earlier) / timedelta(milliseconds=1)), 3)
        timed += [(step.started_at, 1, late) for late in _late_steps(reading)]
        timed.append((step.started_at, 1, replace(step, gap_ms=gap) if earlier else step))
        for index, call in enumerate(() if step.error else step.tool_calls):
            use = ToolUse(name=call.name, arguments=call.arguments, call_id=call.id)
            use = replace(use, state="answer" if index in reading.facts.answers else "unanswered")
            id = tool_step_id(step.id, index)
            timed.append(
                (ends[step.id], 0, _step(id, step, step.id, ends[step.id], use, results.get((step.id, index))))
            )
    return tuple(replace(step, n=n) for n, (_, _, step) in enumerate(sorted(timed, key=lambda one: one[:2]), 1))


def _whole(reading: Reading, pieces: Mapping[bytes, bytes]) -> Reading:
    results = (replace(one, text=whole_text(one, reading.step.api, pieces)) for one in reading.facts.results)
    return Reading(reading.step, replace(reading.facts, results=tuple(results)))


def _late_steps(reading: Reading) -> Iterator[Step]:
    teller = reading.step
    for place, result in enumerate(reading.facts.results):
        if result.call is None:
            use = ToolUse(name=result.name or "", arguments=result.arguments, call_id=result.call_id)
            step = _step(late_step_id(teller.id, place), teller, teller.parent, teller.started_at, use, result)
            yield step if teller.parent else replace(step, spawned_by=teller.spawned_by)


def _step(id: str, near: Step, parent: str | None, at: datetime, use: ToolUse, result: Result | None) -> Step:
    return Step(
        id=id,
        run=near.run,
        kind="tool",
        parent=parent,
        module=near.module,
        tags=near.tags,
        started_at=at,
        error=Fault("tool_error", result.error) if result and result.error else None,
        tool=replace(use, result=result.text, state="returned", guess=result.guess) if result else use,
    )
