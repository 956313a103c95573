"""Decides whether a replay checks its original's failure again. If it does not, its lack of errors proves nothing."""

from playhead.analysis.findings.summary import is_stop
from playhead.schemas.runs import UNCHECKED_TAG, Run

# These failures come from the agent's own code, so a replay with no agent cannot have them.
_AGENT_FAILURES = ("gate_failed", "crash", "failed_span", "limit", "history_dropped")


def skips_failure(original: Run, has_agent: bool) -> bool:
    """Return whether a replay could not have the original's failure, whatever its model does."""
    if original.passed is False or original.shown_status == "unchecked":
        return True
    cause = original.cause
    if not cause:
        return False
    if is_stop(cause):
        return True
    if has_agent:
        return False
    agent_crashed = cause.kind == "unanswered_call" and bool(original.exit_code)
    no_model_asked_for_it = any(step.id == cause.step and not (step.api or step.parent) for step in original.steps)
    return cause.kind in _AGENT_FAILURES or agent_crashed or no_model_asked_for_it


def tag_if_unchecked(original: Run, has_agent: bool) -> dict[str, str]:
    """Return the tag that shows a replay as not checked until it gets a score, or no tag if it needs none."""
    return {UNCHECKED_TAG: "true"} if skips_failure(original, has_agent) else {}
