"""Puts a run together from its steps and events."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.analysis.findings import find
from playhead.analysis.steps import StepReader
from playhead.schemas.config import Price
from playhead.schemas.exchange import Event
from playhead.schemas.process import Exited, Started
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Finding, Floor, Run, Status, Step, Usage

_TOOL_PATIENCE = timedelta(minutes=10)
_ANSWERS = ("final_answer", "final_result")
_ONE_STEP = (
    "This run has one step. The stages of a chain share no history, so to see them as one run use `playhead run` "
    "or the x-playhead-run header."
)


def read_run(recording: Recording, prices: Mapping[str, Price], now: datetime) -> Run:
    """A run straight from its recording, with no store."""
    reader = StepReader(prices)
    steps = [reader.read(reader.open(call, body, recording.run)[0], call)[0] for call, body in recording.calls()]
    return assemble_run(recording.run, steps, recording.events, now)


def assemble_run(id: str, unordered: Iterable[Step], events: Sequence[Event], now: datetime) -> Run:
    ordered = sorted(unordered, key=lambda step: (step.started_at, step.id))
    steps = tuple(replace(step, n=n) for n, step in enumerate(ordered, 1))
    started, exited = Started.among(events), Exited.among(events)
    findings = find(steps, exited)
    calls = [step for step in steps if step.kind == "model"]
    moments = [*(event.time for event in events), *(step.started_at for step in steps), *map(_end, steps)] or [now]
    live = (started is not None and exited is None) or any(step.in_flight for step in steps)
    status = "running" if live else _outcome(calls or steps, findings, exited)
    quiet_at = None if live or exited or status == "failed" else _quiet_at(steps)
    tags = {key: value for step in steps for key, value in step.tags.items()}
    usage, cost, floor = _totals(calls)
    alone = len(calls) == len(steps) == 1 and not started and not steps[0].linked_by and not steps[0].tool_calls
    return Run(
        id=id,
        title=_title(steps, started),
        status=status if quiet_at is None else "running" if now < quiet_at else "incomplete",
        started_at=min(moments),
        duration_ms=round((max(moments) - min(moments)) / timedelta(milliseconds=1), 3),
        tags=tags | (started.tags if started else {}),
        command=started.command if started else None,
        replay_of=started.replay_of if started else None,
        exit_code=exited.code if exited else None,
        cause=next((finding for finding in findings if not finding.recovered), None),
        step_count=len(steps),
        model_calls=len(calls),
        models=tuple(dict.fromkeys(step.model for step in _billed(calls) or calls if step.model)),
        usage=usage,
        cost_usd=cost,
        at_least=floor,
        quiet_at=quiet_at,
        hints=(*dict.fromkeys(hint for step in steps for hint in step.hints), *[_ONE_STEP] * alone),
        findings=tuple(findings),
        steps=steps,
    )


def _end(step: Step) -> datetime:
    return step.started_at + timedelta(milliseconds=step.latency_ms or 0)


def _title(steps: Sequence[Step], started: Started | None) -> str:
    talks_first = sorted((step for step in steps if step.task), key=lambda step: step.api == "openai-embeddings")
    if talks_first:
        return talks_first[0].task or ""
    if started:
        return shlex.join(started.command)[:500]
    return f"{steps[0].method} /{steps[0].upstream}{steps[0].path}"[:500] if steps else "(no calls)"


def _outcome(calls: Sequence[Step], findings: Sequence[Finding], exited: Exited | None) -> Status:
    if (exited and exited.code) or (calls and calls[-1].error):
        return "failed"
    if exited and exited.code is None:
        return "incomplete"
    if not findings:
        return "clean"
    return "recovered" if all(finding.recovered for finding in findings) else "degraded"


def _quiet_at(steps: Sequence[Step]) -> datetime | None:
    """When the run stops waiting for its unanswered tool calls, if it has any."""
    continued = {step.parent for step in steps}
    waiting = [
        step
        for step in steps
        if step.id not in continued and not step.error and any(call.name not in _ANSWERS for call in step.tool_calls)
    ]
    return max(map(_end, waiting)) + _TOOL_PATIENCE if waiting else None


def _billed(calls: Sequence[Step]) -> list[Step]:
    """A call that the provider refused used no tokens. One that was cut or left may have."""
    return [step for step in calls if not step.in_flight and (step.status or 0) < 300]


def _totals(calls: Sequence[Step]) -> tuple[Usage, float | None, Floor]:
    """A total is known only if each of its terms is."""
    billed = _billed(calls)
    inputs = [step.usage.input_tokens for step in billed]
    outputs = [0 if step.api == "openai-embeddings" else step.usage.output_tokens for step in billed]
    costs = [step.cost_usd for step in billed]
    floor = Floor(sum(filter(None, inputs)), sum(filter(None, outputs)), round(sum(filter(None, costs), 0.0), 12))

    def detail(name: str) -> int | None:
        known = [number for step in billed if (number := getattr(step.usage, name)) is not None]
        return sum(known) if known else None

    usage = Usage(
        input_tokens=floor.input_tokens if billed and None not in inputs else None,
        output_tokens=floor.output_tokens if billed and None not in outputs else None,
        cached_tokens=detail("cached_tokens"),
        cache_write_tokens=detail("cache_write_tokens"),
        reasoning_tokens=detail("reasoning_tokens"),
    )
    return usage, floor.cost_usd if billed and None not in costs else None, floor
