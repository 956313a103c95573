"""Tells a fork's failures apart: the recording's own, a new one, and one that is only an upstream's fault."""

from typing import NamedTuple

from playhead.analysis.formatting import format_error
from playhead.replay.comparator import last_turn
from playhead.replay.report import CauseStatus
from playhead.replay.result import CommandReplayResult, ForkFacts
from playhead.schemas.runs import Finding, Run
from playhead.schemas.steps import Step
from playhead.wire.errors import is_retryable

_ACCOUNT_ERRORS = (401, 402, 403, 404)  # these are about the key or the model's name, and not about the request


class CauseChange(NamedTuple):
    """Whether the recording's failure was reproduced, is gone or is new, with its message."""

    status: CauseStatus | None = None
    message: str | None = None


def find_upstream_failure(result: CommandReplayResult, fork: ForkFacts) -> str | None:
    """Describe a live call that failed without recovering, for a reason that is not the agent's fault."""
    run = fork.replayed
    retried = {step.retry_of for step in run.steps}
    recovered = {finding.step for finding in run.findings if finding.recovered}
    harmless = retried | recovered
    recorded_findings = fork.original.run.findings if fork.original else ()
    recorded_signatures = {finding.signature for finding in recorded_findings}
    reproduced = {finding.step for finding in run.findings if finding.signature in recorded_signatures}

    for step in run.steps:
        if not step.error or step.replayed or step.cancelled or step.id in harmless:
            continue
        has_no_url = step.status == 502 and step.upstream in fork.upstreams_without_url
        if has_no_url or _is_provider_failure(step, step.id in reproduced, result.options.swaps_model):
            return f"the live call to '{step.upstream}' failed: {format_error(step.status, step.error.message)}"
    return None


def _is_provider_failure(step: Step, is_reproduced: bool, model_is_swapped: bool) -> bool:
    """Return whether a failed call is the provider's or the account's fault, and not the request's."""
    if not step.api:
        return False
    status = step.status or 0
    if status < 400 or is_retryable(status):
        return True
    if is_reproduced:
        return False
    return model_is_swapped or status in _ACCOUNT_ERRORS


def find_cause(recorded: Run, replayed: Run) -> CauseChange:
    """Work out what became of the recording's failure."""
    old_cause = recorded.cause
    standing = [finding for finding in replayed.findings if not finding.recovered]
    is_reproduced = old_cause is not None and any(_is_same_finding(finding, old_cause) for finding in standing)

    # A run that came through `serve` has no exit code, so the recorded run may also have crashed.
    may_have_failed_before = recorded.status == "failed" or (is_reproduced and recorded.exit_code is None)
    if replayed.status == "failed" and not may_have_failed_before:
        old_signature = old_cause.signature if old_cause else None
        for finding in standing:
            if finding.class_ != "advice" and finding.signature != old_signature:
                return CauseChange("new", finding.message)
        return CauseChange("new", f"it exited with {replayed.exit_code}")

    if old_cause and is_reproduced:
        return CauseChange("reproduced", old_cause.message)
    if replayed.cause:
        return CauseChange("new", replayed.cause.message)
    # A score is a person's verdict, which no replay can give again.
    # A run that ends with an empty response has not cured the failure, but stopped before it.
    if not old_cause or old_cause.kind == "failed_score" or _ends_with_empty_response(replayed):
        return CauseChange()
    return CauseChange("gone", old_cause.message)


def _is_same_finding(first: Finding, second: Finding) -> bool:
    return first.signature == second.signature and first.kind == second.kind


def _ends_with_empty_response(run: Run) -> bool:
    turn = last_turn(run.steps)
    return turn is not None and not turn.text.strip() and not turn.tool_calls
