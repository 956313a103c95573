"""Builds a run's error path: the chain of events that leads from its cause to its end.

Each link has a role:

- `cause`: the cause itself.
- `retry`: the same call, tool or gate again.
- `fallback`: the same call to another model, or the tool that the model turned to next.
- `echo`: the error as it was reported to the model, or to a sub-agent's caller.
- `end`: the last answer, the command's exit, or the run stopping without an answer.
"""

import itertools
from collections.abc import Iterable, Iterator

from playhead.analysis.findings.summary import is_halt, is_stop
from playhead.analysis.formatting import format_call, format_count, format_error, shorten
from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.analysis.shell.commands import find_commands, find_followed_job
from playhead.schemas.exchange import HALT_FAULTS
from playhead.schemas.readings import get_exchange_id
from playhead.schemas.runs import Finding, PathLink, Run
from playhead.schemas.steps import Step, ToolUse
from playhead.wire.providers.registry import is_conversational

_CALL_ERRORS = ("provider_error", "rate_limited", "stream_cut")
_MALFORMED_CALLS = ("bad_arguments", "unknown_tool")
_TOOL_ERRORS = ("tool_error", *_MALFORMED_CALLS)
SHOWN_ON_STEP = (*_CALL_ERRORS, "tool_error", "gate_failed")  # the kinds of finding that a step displays by itself

_MAX_SHOWN_TRIES = 4


def build_error_path(run: Run) -> tuple[PathLink, ...]:
    """Return the path of a run whose steps, findings and cause are set. The path is empty if the run has no cause."""
    cause = run.cause
    if not cause:
        return ()
    path = [PathLink("cause", cause.step, cause.message), *_consequences(run, cause)]
    if ending := _ending(run, cause):
        path.append(ending)
    return tuple(path)


def findings_off_the_path(run: Run) -> list[Finding]:
    """List the findings that neither the error path nor the scores show: open errors first, and advice last."""
    on_path = {link.step for link in run.error_path if link.role in ("cause", "retry", "fallback")}
    malformed = {finding.step for finding in run.findings if finding.kind in _MALFORMED_CALLS}

    def is_shown(finding: Finding) -> bool:
        if finding == run.cause or finding.kind in ("crash", "failed_score"):
            return True
        if run.stop and is_stop(finding) and not finding.recovered:  # the stop has a notice of its own
            return True
        if finding.kind == "tool_error" and finding.step in malformed:  # the malformed call explains it
            return True
        return finding.kind in SHOWN_ON_STEP and finding.step in on_path and not finding.recovered

    others = itertools.filterfalse(is_shown, run.findings)
    return sorted(others, key=lambda finding: (finding.class_ == "advice", finding.recovered))


def _consequences(run: Run, cause: Finding) -> list[PathLink]:
    if cause.kind == "failed_score":  # it points to a step that was wrong, and not to one that failed
        return []
    if cause.gate:
        return _abridge(_gate_retries(run, cause))
    step = next((step for step in run.steps if step.id == cause.step), None)
    if not step:
        return []
    if step.tool and not is_halt(cause):
        numbers = run.numbers
        name, arguments = step.tool.name, step.tool.arguments
        is_about_a_command = find_commands(name, arguments) or find_followed_job(name, arguments)
        is_failed_command = cause.kind == "tool_error" and is_about_a_command
        find_tries = _later_runs_of_command if is_failed_command else _later_tool_calls
        links = [*_abridge(find_tries(run, step, cause)), *_echo_to_model(run, step, cause)]
        return sorted(links, key=lambda link: numbers[link.step or ""])
    return [*_later_attempts(run, step, cause), *_abridge(_call_retries(run, step)), *_echo_to_caller(run, step)]


def _abridge(links: Iterable[PathLink]) -> list[PathLink]:
    """Shorten a long list of tries by replacing the middle ones with a count."""
    tries = list(links)
    if len(tries) <= _MAX_SHOWN_TRIES:
        return tries
    shown = tries[: _MAX_SHOWN_TRIES - 2]
    omitted = tries[len(shown) : -1]
    return [*shown, PathLink("retry", omitted[0].step, f"{len(omitted)} more tries"), tries[-1]]


def _gate_retries(run: Run, cause: Finding) -> list[PathLink]:
    failures = [
        finding
        for finding in run.findings
        if finding.kind == "gate_failed" and finding.gate == cause.gate and not finding.recovered
    ]
    return [PathLink("retry", failure.step, failure.message) for failure in failures[1:]]


# After a failed model call


def _later_attempts(run: Run, step: Step, cause: Finding) -> Iterator[PathLink]:
    """Yield the proxy's attempts at the same call that failed after the cause."""
    failures = [finding for finding in run.findings if finding.step == step.id and finding.kind in _CALL_ERRORS]
    if cause not in failures:
        return
    for earlier, failure in itertools.pairwise(failures[failures.index(cause) :]):
        is_same_target = failure.target in (None, earlier.target)
        yield PathLink("retry" if is_same_target else "fallback", step.id, failure.message)


def _call_retries(run: Run, failed: Step) -> Iterator[PathLink]:
    """Yield the agent's own retries of a call."""
    for step in run.steps[failed.n :]:
        if step.retry_of != failed.id:
            continue
        upstream, model = _destination(step)
        was_halted = failed.error and failed.error.kind in HALT_FAULTS  # a halted call's retry is never a fallback
        if was_halted or (upstream, model) == _destination(failed):
            yield PathLink("retry", step.id, _call_outcome(step))
        else:
            yield PathLink("fallback", step.id, f"fell back to {model} on {upstream}: {_call_outcome(step)}")
        failed = step


def _destination(step: Step) -> tuple[str | None, str | None]:
    model = step.attempts[-1].model if step.attempts else step.requested_model
    return step.upstream, model


def _call_outcome(step: Step) -> str:
    if step.in_flight:
        return "in flight"
    if step.error:
        return format_error(step.status, step.error.message)
    return "answered"


def _echo_to_caller(run: Run, step: Step) -> Iterator[PathLink]:
    """If a step belongs to a sub-agent, yield the tool call that started the sub-agent, with that call's result."""
    steps = {step.id: step for step in run.steps}
    for _ in run.steps:  # bounded, because an edited tape could make a cycle
        earlier = steps.get(step.spawned_by or step.parent or "")
        if not earlier or earlier.tool:
            break
        step = earlier
    caller = steps.get(step.spawned_by or "")
    if not caller or not caller.tool:
        return
    result = caller.tool.result
    outcome = "never returned" if result is None else f"returned “{shorten(result, 100)}”"
    yield PathLink("echo", caller.id, f"{caller.tool.name}, which had started this sub-agent, {outcome}")


# After a failed tool call


def _later_tool_calls(run: Run, first: Step, cause: Finding) -> Iterator[PathLink]:
    """Yield the later calls of the same tool, and any other tool that the model turned to right after a failure."""
    first_errors = {finding.step: finding for finding in reversed(run.findings) if finding.kind in _TOOL_ERRORS}
    parents = {step.id: step.parent for step in run.steps}
    failed_turns = {first.parent}  # the model steps that asked for the failing tool
    for step in run.steps[first.n :]:
        is_sibling = first.parent and step.parent == first.parent and not step.retry_of
        if not step.tool or step.tool.state == "answer" or is_sibling:
            continue
        outcome = _tool_outcome(step.tool, first_errors.get(step.id), cause)
        previous_turn = parents.get(step.parent or "")
        if step.tool.name == cause.tool:
            failed_turns.add(step.parent)
            yield PathLink("retry", step.id, outcome)
        elif cause.kind in _TOOL_ERRORS and previous_turn and previous_turn in failed_turns:
            failed_turns.discard(previous_turn)
            yield PathLink("fallback", step.id, f"the model turned to another tool: {outcome}")


def _later_runs_of_command(run: Run, first: Step, cause: Finding) -> Iterator[PathLink]:
    """Yield the later tries of a shell's command. Other commands are other work, and not retries."""
    assert first.tool
    commands = set(find_commands(first.tool.name, first.tool.arguments))
    errors = {finding.step: finding for finding in run.findings if finding.kind == "tool_error"}
    for step in run.steps[first.n :]:
        if step.tool and commands.intersection(find_commands(step.tool.name, step.tool.arguments)):
            yield PathLink("retry", step.id, _tool_outcome(step.tool, errors.get(step.id), cause))


def _tool_outcome(tool: ToolUse, error: Finding | None, cause: Finding) -> str:
    call = format_call(tool.name, "; ".join(find_commands(tool.name, tool.arguments)) or tool.arguments)
    if error:
        return f"{call} failed in the same way" if error.signature == cause.signature else error.message
    if tool.result is None:
        return f"{call} has no result"
    return f"{call} returned “{shorten(tool.result, 100)}”"


def _echo_to_model(run: Run, tool_step: Step, cause: Finding) -> Iterator[PathLink]:
    """Yield the turn that reported a tool's error. The error stays in the history, so the model rereads it on every
    turn.
    """
    if not tool_step.error:
        return
    turns = _turns_after(run, tool_step)
    if not turns:
        return
    if tool_step.tool and tool_step.tool.exchanges:  # the framework may have reported something else, or nothing
        text = "the model got the call's outcome"
    elif cause.kind == "tool_error":
        text = "the model was told the error"
    else:
        text = f"the model was told “{shorten(tool_step.error.message, 100)}”"
    if len(turns) > 1:
        text += f", and it stayed in the history for {format_count(len(turns) - 1, 'more turn')}"
    yield PathLink("echo", turns[0].id, text)


def _turns_after(run: Run, tool_step: Step) -> list[Step]:
    """List the model calls, other than retries, whose history holds a tool's result."""
    ancestors = {tool_step.parent} - {None}
    turns = []
    for step in run.steps[tool_step.n :]:
        if step.kind == "model" and (step.parent in ancestors or step.id == get_exchange_id(tool_step.id)):
            ancestors.add(step.id)
            if not step.retry_of:
                turns.append(step)
    return turns


# The end


def _ending(run: Run, cause: Finding) -> PathLink | None:
    if run.status == "running":
        return None
    if crash := next((finding for finding in run.findings if finding.kind == "crash"), None):
        text = f"the command exited with {run.exit_code}"
        if line := find_crash_line(crash.evidence):
            text += f": {shorten(line, 200)}"
        return PathLink("end", None, text)
    if run.status == "incomplete":
        text = "the run stopped before the model gave a final answer"
        return PathLink("end", None, text + _explain_open_call(run, cause))

    turns = [step for step in run.steps if is_conversational(step.api)]
    if not turns:
        return None
    scored = " and was scored as failed" if run.passed is False else ""
    if run.stopped:
        return PathLink("end", None, f"the run is stopped, and its calls are refused{scored}")
    last_answered = next((step for step in reversed(turns) if not step.error), None)
    if not last_answered or (run.status == "failed" and turns[-1].error):
        return PathLink("end", None, f"the run ended on a failed call{scored}")
    return PathLink("end", last_answered.id, f"the run ended with “{shorten(_answer(last_answered), 200)}”{scored}")


def _explain_open_call(run: Run, cause: Finding) -> str:
    """Return what to add to the ending of a run that stopped on a tool call, if anything."""
    call = next((step.tool for step in run.steps if step.id == cause.step), None)
    if cause.kind != "unanswered_call" or not call:
        return ""
    returned = [step.tool for step in run.steps if step.tool and step.tool.name == call.name and step.tool.result]
    if not returned:
        return f". If that call was its answer, set answer = true under [tools.{call.name}] in playhead.toml"
    if same := [tool for tool in returned if tool.arguments == call.arguments]:
        return f", after that same call had returned {format_count(len(same), 'time')}"
    return ""


def _answer(step: Step) -> str:
    calls = [format_call(call.name, call.arguments) for call in step.tool_calls]
    return step.text.strip() or step.refusal or ", ".join(calls)
