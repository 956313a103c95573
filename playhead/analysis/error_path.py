"""The chain from a run's cause, through its retries, fallbacks and echoes, to how the run ended."""

import itertools
from collections.abc import Iterator

from playhead.analysis.judging.attention import is_a_halt
from playhead.analysis.reading.tool_errors import last_words
from playhead.analysis.wording import call_text, clipped, counted, error_text
from playhead.schemas.apis import converses
from playhead.schemas.exchange import HALTS
from playhead.schemas.readings import exchange_of
from playhead.schemas.runs import Finding, PathLink, Run, Step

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


def beside_the_path(run: Run) -> list[Finding]:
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
