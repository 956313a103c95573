"""What went wrong in a run's calls and its process."""

from collections.abc import Sequence
from typing import Literal

from playhead.schemas.process import Exited
from playhead.schemas.runs import Finding, Step

_KINDS = {
    "rate_limited": "rate_limited",
    "stream_cut": "stream_cut",
    "abandoned": "stream_cut",
    "interrupted": "stream_cut",
}


def find(steps: Sequence[Step], exited: Exited | None) -> list[Finding]:
    """In the order in which they happened."""
    got_over: set[str] = set()
    for step in reversed(steps):
        succeeded = not step.error and not step.in_flight
        if step.retry_of and (succeeded or step.id in got_over):
            got_over.add(step.retry_of)
    findings = [
        Finding(
            kind=_KINDS.get(step.error.kind, "provider_error"),
            class_=_class_of(step),
            step=step.id,
            recovered=step.id in got_over,
            message=_sentence(step, step.error.message),
            evidence=step.error.message,
        )
        for step in steps
        if step.error
    ]
    if exited and exited.code:
        message = f"the command exited with {exited.code}"
        findings.append(Finding(kind="crash", class_="fatal", message=message, evidence=exited.stderr))
    return findings


def _class_of(step: Step) -> Literal["retryable", "fatal"]:
    return "fatal" if step.status and 300 <= step.status < 500 and step.status not in (408, 409, 429) else "retryable"


def _sentence(step: Step, detail: str) -> str:
    status = f"{step.status}, " if step.status and step.status >= 300 else ""
    line = " ".join(detail.split())
    return f"step {step.n}: {status}{line if len(line) <= 200 else line[:199] + '…'}"
