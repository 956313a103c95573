"""How a run went, in one plain sentence."""

from playhead.analysis.wording import clipped, counted
from playhead.schemas.runs import Run

_OPENINGS = {
    "failed": "The run failed",
    "degraded": "The run finished, but went wrong",
    "incomplete": "The run stopped short",
}


def headline(run: Run) -> str:
    if cause := run.cause:
        n = run.numbers.get(cause.step or "")
        if cause.kind == "failed_score":
            return f"No step failed, but {_ended(cause.message)}"
        return f"{_OPENINGS.get(run.status, 'The run went wrong')}{f' at step {n}' * bool(n)}: {_ended(cause.message)}"
    if run.status == "running":
        return f"The run is still going, after {counted(run.step_count, 'step')}."
    if run.status == "incomplete":
        return "The run stopped before it had an answer."
    if errors := [one for one in run.findings if one.recovered]:
        return f"The run finished, and recovered from {counted(len(errors), 'error')} on the way."
    return "The run finished with no error."


def _ended(message: str) -> str:
    text = clipped(message, 300)
    return text if text.rstrip("”\"'").endswith((".", "!", "?", "。", "…")) else f"{text}."
