"""An answer to why a run failed, in both of the forms in which Playhead shows it."""

from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import finding_signature
from playhead.schemas.runs import Finding, Run
from playhead.schemas.steps import Step
from playhead.schemas.why import Explanation

SIMULATION_REMARK = "rests on simulation"
NO_SINGLE_STEP = "no single step"
"""The pattern of the runs whose replays fail from the very start."""


class Answer(NamedTuple):
    """An explanation, and the cause that lists and groups show for it.

    The cause is stored with the run, so it must not quote any other run: that run may be deleted.
    """

    explanation: Explanation
    cause: Finding | None


def get_failing_score(run: Run) -> Finding | None:
    """Return the finding of the run's first failing score."""
    return next((finding for finding in run.findings if finding.kind == "failed_score"), None)


def build_cause(run: Run, message: str, step: Step | None, tool: str | None, pattern: str) -> Finding | None:
    """Point the run's failing score to what decided it. Runs with the same `tool` and `pattern` form a group."""
    score = get_failing_score(run)
    if not score:
        return None
    return replace(
        score,
        step=step.id if step else None,
        tool=tool,
        message=message,
        signature=finding_signature("deciding_call", tool, pattern),
    )


def is_only_a_score(cause: Finding) -> bool:
    """Whether a cause says no more than that a score has failed the run."""
    is_located = cause.step or cause.tool or cause.signature == finding_signature("deciding_call", None, NO_SINGLE_STEP)
    return cause.kind == "failed_score" and not is_located


def as_sentence(text: str) -> str:
    """End a text with a full stop, unless it ends a sentence already."""
    if text.rstrip("”\"'").endswith((".", "!", "?", "…", "。")):
        return text
    return f"{text}."
