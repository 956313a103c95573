"""Puts a whole run together.

Makes one step of each tool call, from the history and the wire together, and numbers all the steps.

The chain from a run's cause, through its retries, fallbacks and echoes, to how the run ended.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.findings.log import ends_of, in_order
from playhead.analysis.findings.summary import is_a_halt
from playhead.analysis.formatting import call_text, clipped, counted, error_text
from playhead.analysis.pairing import ToolAttempt, ToolCallMatcher
from playhead.analysis.reading.steps import CompletedCall, StepReader
from playhead.analysis.reading.tool_calls import http_failure
from playhead.analysis.reading.tool_results import last_words, whole_text
from playhead.formats.recording import Recording
from playhead.schemas.apis import converses
from playhead.schemas.exchange import HALTS, LEFT, Event, Exchange, Fault
from playhead.schemas.readings import Reading, ResultFact, exchange_of, late_step_id, tool_step_id
from playhead.schemas.runs import Finding, PathLink, Run, Step, ToolUse, numbers_by_id
from playhead.schemas.settings import Config
from playhead.wire.mcp import outcome_in

_CALL_ERRORS = ("provider_error", "rate_limited", "stream_cut")
PLAIN_ERRORS = (*_CALL_ERRORS, "tool_error", "gate_failed")  # a step shows these itself, so they are not listed again

_MOST_TRIES = 4
_TOOL_ERRORS = ("tool_error", "bad_arguments", "unknown_tool")


def error_path(run: Run) -> tuple[PathLink, ...]:
    if not (cause := run.cause):
        return ()
    step = next((step for step in run.steps if step.id == cause.step), None)
    links = [PathLink("cause", cause.step, cause.message)]
    if cause.gate:
        links += _shortened(list(_gate_tries(run, cause)))
    elif step and step.tool and not is_a_halt(cause):
        after, numbers = [*_shortened(list(_tool_tries(run, step, cause))), *_echo(run, step)], run.numbers
        links += sorted(after, key=lambda link: numbers[link.step or ""])
    elif step:
        links += [*_fallbacks(run, step, cause), *_shortened(list(_call_tries(run, step))), *_passed_up(run, step)]
    return *links, *filter(None, [_ending(run)])


def findings_off_the_path(run: Run) -> list[Finding]:
    """The findings that neither the path nor the scores tell: open errors first, and advice last."""
    on_it = {link.step for link in run.error_path if link.role in ("cause", "retry", "fallback")}
    malformed = {one.step for one in run.findings if one.kind in ("bad_arguments", "unknown_tool")}
    others = [
        one
        for one in run.findings
        if one != run.cause
        and one.kind not in ("crash", "failed_score")
        and not (one.kind in PLAIN_ERRORS and one.step in on_it and not one.recovered)
        and not (one.kind == "tool_error" and one.step in malformed)
    ]
    return sorted(others, key=lambda one: (one.class_ == "advice", one.recovered))


def _shortened(tries: list[PathLink]) -> list[PathLink]:
    if len(tries) <= _MOST_TRIES:
        return tries
    left_out = tries[_MOST_TRIES - 2 : -1]
    return [*tries[: _MOST_TRIES - 2], PathLink("retry", left_out[0].step, f"{len(left_out)} more tries"), tries[-1]]


def _fallbacks(run: Run, step: Step, cause: Finding) -> Iterator[PathLink]:
    """The attempts of the same call that failed after the cause."""
    own = [one for one in run.findings if one.step == step.id and one.kind in _CALL_ERRORS]
    for earlier, one in itertools.pairwise(own[own.index(cause) :] if cause in own else ()):
        yield PathLink("retry" if one.target in (None, earlier.target) else "fallback", step.id, one.message)


def _call_tries(run: Run, failed: Step) -> Iterator[PathLink]:
    for step in run.steps[failed.n :]:
        if step.retry_of == failed.id:
            (upstream, model), before = _place(step), _place(failed)
            is_moved = (upstream, model) != before and not (failed.error and failed.error.kind in HALTS)
            outcome = error_text(step.status, step.error.message) if step.error else "answered"
            outcome = "in flight" if step.in_flight else outcome
            where = f"fell back to {model} on {upstream}: " if is_moved else ""
            yield PathLink("fallback" if is_moved else "retry", step.id, where + outcome)
            failed = step


def _place(step: Step) -> tuple[str | None, str | None]:
    return step.upstream, step.attempts[-1].model if step.attempts else step.requested_model


def _gate_tries(run: Run, cause: Finding) -> Iterator[PathLink]:
    failures = [one for one in run.findings if one.kind == "gate_failed" and one.gate == cause.gate]
    for again in [one for one in failures if not one.recovered][1:]:
        yield PathLink("retry", again.step, again.message)


def _tool_tries(run: Run, first: Step, cause: Finding) -> Iterator[PathLink]:
    """Later calls of the same tool, and the other tool that the model turned to right after a failure."""
    said = {one.step: one for one in reversed(run.findings) if one.kind in _TOOL_ERRORS}
    by_id, failed_turns = {step.id: step for step in run.steps}, {first.parent}
    for step in run.steps[first.n :]:
        is_beside = first.parent and step.parent == first.parent and not step.retry_of
        if not step.tool or is_beside or step.tool.state == "answer":
            continue
        asker = by_id.get(step.parent or "")
        shown = call_text(step.tool.name, step.tool.arguments)
        if error := said.get(step.id):
            outcome = f"{shown} failed in the same way" if error.signature == cause.signature else error.message
        elif step.tool.result is None:
            outcome = f"{shown} has no result"
        else:
            outcome = f"{shown} returned “{clipped(step.tool.result, 100)}”"
        if step.tool.name == cause.tool:
            failed_turns.add(step.parent)
            yield PathLink("retry", step.id, outcome)
        elif cause.kind in _TOOL_ERRORS and asker and asker.parent and asker.parent in failed_turns:
            failed_turns.discard(asker.parent)
            yield PathLink("fallback", step.id, f"the model turned to another tool: {outcome}")


def _echo(run: Run, tool: Step) -> Iterator[PathLink]:
    """An error stays in the history, and the model reads it again on every later turn."""
    if not tool.error:
        return
    carriers: list[Step] = []
    line = {tool.parent} if tool.parent else set()
    for step in run.steps[tool.n :]:
        if step.kind == "model" and (step.parent in line or step.id == exchange_of(tool.id)):
            line.add(step.id)
            carriers += [step] * (not step.retry_of)
    if carriers:
        later = f", and it stayed in the history for {counted(len(carriers) - 1, 'more turn')}" * (len(carriers) > 1)
        told = "the error" if run.cause and run.cause.kind == "tool_error" else f"“{clipped(tool.error.message, 100)}”"
        # A framework may have told it something else, or nothing of the error.
        what = "got the call's outcome" if tool.tool and tool.tool.exchanges else f"was told {told}"
        yield PathLink("echo", carriers[0].id, f"the model {what}{later}")


def _passed_up(run: Run, step: Step) -> Iterator[PathLink]:
    """A sub-agent's failure comes back as the result of the tool call that started it."""
    by_id = {one.id: one for one in run.steps}
    for _ in run.steps:  # an edited tape could make a ring
        if not (above := by_id.get(step.spawned_by or step.parent or "")) or above.tool:
            break
        step = above
    if (caller := by_id.get(step.spawned_by or "")) and caller.tool:
        result = caller.tool.result
        outcome = "never returned" if result is None else f"returned “{clipped(result, 100)}”"
        yield PathLink("echo", caller.id, f"{caller.tool.name}, which had started this sub-agent, {outcome}")


def _ending(run: Run) -> PathLink | None:
    if run.status == "running":
        return None
    if crash := next((one for one in run.findings if one.kind == "crash"), None):
        said = last_words(crash.evidence)
        return PathLink(
            "end", None, f"the command exited with {run.exit_code}" + f": {clipped(said, 200)}" * bool(said)
        )
    calls = [step for step in run.steps if converses(step.api)]
    scored = " and was scored as failed" if run.passed is False else ""
    if run.status == "incomplete":
        return PathLink("end", None, f"the run stopped with no answer in words{_about_the_open_call(run)}")
    last = next((step for step in reversed(calls) if not step.error), None)
    if not calls:
        return None
    if run.stopped and run.cause and is_a_halt(run.cause):
        return PathLink("end", None, f"the run is stopped, and its calls are refused{scored}")
    if not last or (run.status == "failed" and calls[-1].error):
        return PathLink("end", None, f"the run ended on a failed call{scored}")
    return PathLink("end", last.id, f"the run ended with “{clipped(_answer(last), 200)}”{scored}")


def _about_the_open_call(run: Run) -> str:
    open_step = run.cause.step if run.cause and run.cause.kind == "unanswered_call" else None
    if not (call := next((step.tool for step in run.steps if step.id == open_step), None)):
        return ""
    earlier = [step.tool for step in run.steps if step.tool and step.tool.name == call.name and step.tool.result]
    if repeats := sum(use.arguments == call.arguments for use in earlier):
        return f", after that same call had returned {counted(repeats, 'time')}"
    if earlier:
        return ""
    return f". If that call was its answer, set answer = true under [tools.{call.name}] in playhead.toml"


def _answer(step: Step) -> str:
    calls = [call_text(call.name, call.arguments) for call in step.tool_calls]
    return step.text.strip() or step.refusal or ", ".join(calls)


class LongResults(Struct, frozen=True):
    """Where the whole of a result is, when a reading has only its start."""

    pieces: Mapping[bytes, bytes] = field(default_factory=dict)  # of requests, by their hash
    replies: Mapping[str, bytes] = field(default_factory=dict)  # by their exchange's id


def assemble_steps(readings: Sequence[Reading], long: LongResults) -> tuple[Step, ...]:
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


def read_run(recording: Recording, config: Config, now: datetime) -> Run:
    """A run straight from its recording, with no store."""
    replies = {call.id: call.response.body for call, _ in recording.calls() if call.response}
    long = LongResults(recording.pieces(), replies)
    return assemble_run(recording.run, _readings(recording, config), recording.events, long, now)


def read_step_structure(recording: Recording) -> tuple[Step, ...]:
    """Its steps with what no setting changes: their numbers, links and calls."""
    return assemble_steps(_readings(recording, Config(), shape_only=True), LongResults())


def step_numbers(recording: Recording) -> dict[str, int]:
    return numbers_by_id(read_step_structure(recording))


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
        for step in assemble_steps(readings, long)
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


numbers_of = step_numbers  # TEMP-ALIAS
shape_of = read_step_structure  # TEMP-ALIAS
all_steps = assemble_steps  # TEMP-ALIAS
beside_the_path = findings_off_the_path  # TEMP-ALIAS
