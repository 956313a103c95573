"""The values of the Python API. They are public, so they hold only what every release can keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from playhead.replay.apart import WorkerResult
from playhead.schemas import runs


@dataclass(frozen=True)
class ToolCall:
    """`result` is None for a call that was never answered, and `error` for one that did not fail."""

    name: str
    arguments: Any
    result: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Step:
    """None always means unknown, or that this kind of step has no such thing."""

    n: int
    kind: Literal["model", "tool", "http"]
    model: str | None
    module: str | None
    text: str
    tool: ToolCall | None
    error: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    latency_ms: float | None


@dataclass(frozen=True, kw_only=True)
class RunView:
    """What a Tape and a Replay share. Its fields are public through those two, and its own name is not."""

    text: str
    status: str
    exit_code: int | None
    steps: tuple[Step, ...] = field(repr=False)
    calls: tuple[ToolCall, ...]
    tokens: int | None
    cost_usd: float | None


@dataclass(frozen=True, kw_only=True)
class Replay(RunView):
    """How a replay went. `passed` is whether `playhead replay` would exit with 0, and every mock fired."""

    passed: bool
    verdict: Literal["same", "different", "inconclusive"]
    reason: str
    cause: Literal["reproduced", "gone", "new"] | None
    warnings: tuple[str, ...]
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)
    report: Mapping[str, Any] = field(repr=False)


def view_of(finished: WorkerResult) -> Replay:
    report = finished.report
    return Replay(
        **fields_of(finished.run, report.text),
        passed=not (report.exit_status or report.unfired_mocks),
        verdict=report.verdict,
        reason=report.reason,
        cause=report.cause,
        warnings=tuple(finished.warnings),
        stdout=finished.stdout,
        stderr=finished.stderr,
        report=msgspec.to_builtins(report),
    )


def fields_of(run: runs.Run, text: str) -> dict[str, Any]:
    """Those of a RunView, as keyword arguments."""
    steps, retried = tuple(map(_step, run.steps)), {step.retry_of for step in run.steps}
    sent, made = run.usage.input_tokens, run.usage.output_tokens
    return {
        "text": text,
        "status": run.status,
        "exit_code": run.exit_code,
        "steps": steps,
        "calls": tuple(
            step.tool for step, own in zip(steps, run.steps, strict=True) if step.tool and own.id not in retried
        ),
        "tokens": 0 if not run.model_calls else None if sent is None or made is None else sent + made,
        "cost_usd": run.cost_usd if run.model_calls else 0.0,
    }


def _step(step: runs.Step) -> Step:
    error = step.error.message if step.error else None
    return Step(
        n=step.n,
        kind=step.kind,
        model=step.model,
        module=step.module,
        text=step.text,
        tool=ToolCall(step.tool.name, step.tool.arguments, step.tool.result, error) if step.tool else None,
        error=error,
        input_tokens=step.usage.input_tokens,
        output_tokens=step.usage.output_tokens,
        cost_usd=step.cost_usd,
        latency_ms=step.latency_ms,
    )
