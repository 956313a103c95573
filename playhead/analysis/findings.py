"""What went wrong in a run's calls, its tools and its process."""

from collections.abc import Iterator, Sequence
from typing import Literal

from playhead.schemas.process import Exited
from playhead.schemas.runs import Finding, Step, ToolOutcome

_KINDS = {
    "rate_limited": "rate_limited",
    "stream_cut": "stream_cut",
    "abandoned": "stream_cut",
    "interrupted": "stream_cut",
}


def find(steps: Sequence[Step], exited: Exited | None) -> list[Finding]:
    """In the order in which they happened."""
    timed = sorted([*_tool_errors(steps), *_call_errors(steps)], key=lambda pair: pair[0])
    findings = [finding for _, finding in timed]
    if exited and exited.code:
        message = f"the command exited with {exited.code}"
        findings.append(Finding(kind="crash", class_="fatal", message=message, evidence=exited.stderr))
    return findings


def _call_errors(steps: Sequence[Step]) -> Iterator[tuple[int, Finding]]:
    got_over: set[str] = set()
    for step in reversed(steps):
        succeeded = not step.error and not step.in_flight
        if step.retry_of and (succeeded or step.id in got_over):
            got_over.add(step.retry_of)
        if step.error:
            status = f"{step.status}, " if step.status and step.status >= 300 else ""
            finding = Finding(
                kind=_KINDS.get(step.error.kind, "provider_error"),
                class_=_class_of(step),
                step=step.id,
                recovered=step.id in got_over,
                message=f"step {step.n}: {status}{_one_line(step.error.message)}",
                evidence=step.error.message,
            )
            yield step.n, finding


def _tool_errors(steps: Sequence[Step]) -> Iterator[tuple[int, Finding]]:
    """Each is found at the first step that reports it. It was got over if that tool worked in a later turn."""
    by_id = {step.id: step for step in steps}
    first_seen: dict[tuple[str | None, int, ToolOutcome], tuple[Step, str | None]] = {}
    for step in steps:
        asked = by_id[step.parent].tool_calls if step.parent in by_id else ()
        names = {call.id: call.name for call in asked}
        for index, outcome in enumerate(step.tool_results):  # a retry or a second branch repeats them
            first_seen.setdefault((step.parent, index, outcome), (step, outcome.name or names.get(outcome.id)))
    last_success = {name: step.n for (_, _, outcome), (step, name) in first_seen.items() if not outcome.error}
    for (_, _, outcome), (step, name) in first_seen.items():
        if outcome.error:
            verb = "seems to have failed (a guess from its text)" if outcome.guess else "failed"
            finding = Finding(
                kind="tool_error",
                class_="strategy",
                step=step.id,
                tool=name,
                recovered=name is not None and last_success.get(name, 0) > step.n,
                guess=outcome.guess,
                message=f"step {step.n}: {name or 'a tool'} {verb}: {_one_line(outcome.error)}",
                evidence=outcome.error,
            )
            yield step.n, finding


def _class_of(step: Step) -> Literal["retryable", "fatal"]:
    return "fatal" if step.status and 300 <= step.status < 500 and step.status not in (408, 409, 429) else "retryable"


def _one_line(detail: str) -> str:
    line = " ".join(detail.split())
    return line if len(line) <= 200 else line[:199] + "…"
