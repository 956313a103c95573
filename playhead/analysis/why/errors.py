"""Finds the error that decided a run, among the errors that it never recovered from.

An agent often ignores an error and goes on. Such an error is harmless as far as anyone can tell, so an error counts
only if the run got nowhere after it. The exception is a test or a build that fails: other work is no progress until
some such check passes.
"""

import itertools

from playhead.analysis.findings.summary import is_halt, is_stop
from playhead.analysis.shell.commands import find_commands, find_followed_job, is_check
from playhead.analysis.shell.results import parse_shell_results
from playhead.schemas import jsontext
from playhead.schemas.runs import Finding, Run
from playhead.schemas.steps import Step, steps_by_id

_LASTING_KINDS = ("gate_failed", "repeated_side_effect")  # going on does not undo these


def list_open_errors(run: Run) -> list[Finding]:
    """List the errors that the run never recovered from, with its recorded cause first.

    A person's stop counts only if it is that cause. Otherwise it is a reaction to what went wrong.
    """
    findings = dict.fromkeys([run.cause, *itertools.filterfalse(is_stop, run.findings)])
    errors = [finding for finding in findings if finding and finding.class_ != "advice" and not finding.recovered]
    return [error for error in errors if error.kind != "failed_score"]


def was_cut_short(run: Run) -> bool:
    """Whether the run could not finish: Playhead halted it, its last model call failed, or its command crashed.

    A command that fails after the model's final answer may only be a test of that answer, so it does not count.
    """
    if any(map(is_halt, list_open_errors(run))):
        return True
    last = next((step for step in reversed(run.steps) if step.kind == "model" and not step.cancelled), None)
    if last and last.error:
        return last.error.kind != "stopped"
    return bool(run.exit_code) and (last is None or bool(last.tool_calls))


def find_deciding_error(run: Run) -> Finding | None:
    """Return the first open error after which the run got nowhere."""
    was_stopped = any(is_stop(finding) and not finding.recovered for finding in run.findings)
    if was_stopped and run.passed is None:  # it had no chance to get further
        return run.cause
    steps = steps_by_id(run.steps)
    last_progress = _find_last_progress(run)
    last_response = max((step.n for step in run.steps if step.kind == "model" and not step.error), default=0)
    failed_checks = _find_last_failed_checks(run)
    for error in list_open_errors(run):
        step = steps.get(error.step or "")
        if not step or is_halt(error) or error.kind in (*_LASTING_KINDS, "crash"):
            return error
        if step.kind == "model" and step.error and step.n < last_response:
            continue
        if error.kind == "unanswered_call" and _may_only_lack_a_record(run, step):
            continue
        if step.id in failed_checks:
            return error
        if not last_progress or last_progress.n <= step.n or _are_parallel(step, last_progress):
            return error
    return None


def _find_last_failed_checks(run: Run) -> set[str]:
    """Return the steps in which a test, a build or a linter failed, with none that passed afterwards."""
    failed_steps = {finding.step for finding in run.findings if finding.kind == "tool_error"}
    running_checks: set[str] = set()  # by job id
    failed_checks: set[str] = set()
    for step in run.steps:
        tool = step.tool
        if not tool or tool.result is None:
            continue
        starts_a_check = any(map(is_check, find_commands(tool.name, tool.arguments)))
        if not starts_a_check and find_followed_job(tool.name, tool.arguments) not in running_checks:
            continue
        running = [result for result in parse_shell_results(tool.result) if result.exit_code is None]
        running_checks.update(result.job for result in running if result.job)
        if step.id in failed_steps:
            failed_checks.add(step.id)
        elif not running:
            failed_checks.clear()
    return failed_checks


def _may_only_lack_a_record(run: Run, unanswered: Step) -> bool:
    """Whether a call may well have run. A harness that ends a run and scores it does not send the last result."""
    is_only_in_history = unanswered.tool is not None and unanswered.tool.seen == "history"
    return is_only_in_history and run.passed is False and not run.exit_code


def _find_last_progress(run: Run) -> Step | None:
    """Return the last step that got the run further: a new tool call that worked, or a new turn of its user."""
    last = None
    made_calls = set()
    answered = set()  # the model calls that ended a turn
    for step in run.steps:
        if step.tool and step.tool.state == "returned" and not step.error:
            call = (step.tool.name, jsontext.canonical(step.tool.arguments))
            if call not in made_calls:
                last = step
            made_calls.add(call)
        elif step.kind == "model" and not step.error:
            if step.parent in answered:
                last = step
            if not step.tool_calls:
                answered.add(step.id)
    return last


def _are_parallel(step: Step, other: Step) -> bool:
    return step.kind == other.kind == "tool" and step.parent is not None and step.parent == other.parent
