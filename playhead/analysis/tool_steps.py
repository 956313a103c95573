"""Makes one step of each tool call, from the history and the wire together, and numbers all the steps."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.analysis.judging.order import ends_of, in_order
from playhead.analysis.pairing import ToolAttempt, ToolCallMatcher
from playhead.analysis.reading.results import whole_text
from playhead.analysis.reading.wire_calls import http_failure
from playhead.schemas.exchange import LEFT, Fault
from playhead.schemas.readings import Reading, ResultFact, late_step_id, tool_step_id
from playhead.schemas.runs import Step, ToolUse
from playhead.wire.tools import outcome_in


class LongResults(Struct, frozen=True):
    """Where the whole of a result is, when a reading has only its start."""

    pieces: Mapping[bytes, bytes] = field(default_factory=dict)  # of requests, by their hash
    replies: Mapping[str, bytes] = field(default_factory=dict)  # by their exchange's id


def all_steps(readings: Sequence[Reading], long: LongResults) -> tuple[Step, ...]:
    """A tool step counts from the end of the reply that asked for it, so a number never changes as the run goes on."""
    readings = sorted((_whole(one, long) for one in readings), key=lambda one: (one.step.started_at, one.step.id))
    ends, by_id = ends_of([one.step for one in readings]), {one.step.id: one.step for one in readings}
    results: dict[tuple[str | None, int | None], ResultFact] = {}
    for reading in readings:
        for result in reading.facts.results:
            results.setdefault((reading.step.parent, result.call), result)
    tries: defaultdict[tuple[str | None, int | None], list[Step]] = defaultdict(list)
    late = {step.id: step for reading in readings for step in _late_steps(reading)}
    timed, paired = [], set()
    for use in _uses(readings):
        step = _wire_step(use, [by_id[id] for id in use.exchanges])
        paired.update(use.exchanges)
        if use.call is None:
            [step] = _merged(late.pop(use.told_as), [step]) if use.told_as else [step]
            timed.append((step.started_at, 1, step))
        else:
            tries[use.asker, use.call].append(step)
    timed += [(step.started_at, 1, step) for step in late.values()]
    for reading in (one for one in readings if one.step.id not in paired):
        step, earlier = reading.step, ends.get(reading.step.retry_of or reading.step.parent or "")
        gap = earlier and round(max(0.0, _ms(step.started_at - earlier)), 3)
        timed.append((step.started_at, 1, replace(step, gap_ms=gap) if earlier else step))
        for index, call in enumerate(() if step.error else step.tool_calls):
            asked = ToolUse(name=call.name, arguments=call.arguments, call_id=call.id)
            asked = replace(asked, state="answer" if index in reading.facts.answers else "unanswered")
            told = _step(
                tool_step_id(step.id, index), step, step.id, ends[step.id], asked, results.get((step.id, index))
            )
            first, *retries = _merged(told, tries[step.id, index])
            timed += [(ends[step.id], 0, first), *((retry.started_at, 1, retry) for retry in retries)]
    return tuple(replace(step, n=n) for n, (_, _, step) in enumerate(sorted(timed, key=lambda one: one[:2]), 1))


def _ms(span: timedelta) -> float:
    return span / timedelta(milliseconds=1)


def _whole(reading: Reading, long: LongResults) -> Reading:
    step = reading.step
    api = "openai-responses" if reading.facts.is_compaction else step.api
    results = (replace(one, text=whole_text(one, api, long.pieces)) for one in reading.facts.results)
    if step.tool and step.id in long.replies and (outcome := outcome_in(step.tool.seen, long.replies[step.id])):
        step = replace(step, tool=replace(step.tool, result=outcome.text))
    return Reading(step, replace(reading.facts, results=tuple(results)))


def _uses(readings: Sequence[Reading]) -> list[ToolAttempt]:
    pairing, uses = ToolCallMatcher(), dict[ToolAttempt, None]()
    for is_end, reading in in_order(readings, ()) if any(one.facts.wire for one in readings) else ():
        assert isinstance(reading, Reading)
        if is_end:
            pairing.end(reading)
        elif use := pairing.begin(reading):
            uses[use] = None
        else:
            pairing.told(reading)
    return list(uses)


def _wire_step(use: ToolAttempt, rounds: list[Step]) -> Step:
    first, last = rounds[0], rounds[-1]
    tool, error = last.tool or ToolUse(name="", seen="http", state="unanswered"), last.error
    if not last.tool and (said := http_failure(last)):
        tool, error = replace(tool, result=said, state="returned"), Fault("tool_error", said)
    return replace(
        last,
        id=use.step,
        kind="tool",
        parent=use.asker,
        retry_of=use.retry_of,
        started_at=first.started_at,
        latency_ms=last.latency_ms and round(_ms(last.started_at - first.started_at) + last.latency_ms, 3),
        redacted=any(one.redacted for one in rounds),
        error=error,
        tool=replace(tool, exchanges=tuple(use.exchanges)),
    )


def _merged(told: Step, tries: list[Step]) -> list[Step]:
    """The wire has the true result and error. The history has the last try's, if the wire lacks them."""
    assert told.tool
    steps = []
    for step in tries:
        assert step.tool
        tool = replace(step.tool, name=told.tool.name, arguments=told.tool.arguments, call_id=told.tool.call_id)
        if step is tries[-1] and tool.state == "unanswered":
            tool = replace(tool, result=told.tool.result, state=told.tool.state)
        if step is tries[-1] and told.error and (not step.error or step.error.kind in LEFT):
            step, tool = replace(step, error=told.error), replace(tool, guess=told.tool.guess)
        steps.append(replace(step, tool=tool, module=told.module, tags=told.tags | step.tags, linked_by=None))
    return steps or [told]


def _late_steps(reading: Reading) -> Iterator[Step]:
    teller = reading.step
    for place, result in enumerate(reading.facts.results):
        if result.call is None:
            use = ToolUse(name=result.name or "", arguments=result.arguments, call_id=result.call_id)
            step = _step(late_step_id(teller.id, place), teller, teller.parent, teller.started_at, use, result)
            yield step if teller.parent else replace(step, spawned_by=teller.spawned_by)


def _step(id: str, near: Step, parent: str | None, at: datetime, use: ToolUse, result: ResultFact | None) -> Step:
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
