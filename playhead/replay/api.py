"""`playhead.read_tape`, and the tape that it returns.

The values of the Python API. They are public, so they hold only what every release can keep.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from playhead.config.load import parse_upstream_flags
from playhead.formats import tape as tape_reader
from playhead.formats.tape import check_tape_path
from playhead.replay.comparator import RunComparator
from playhead.replay.mocks import mocks_from
from playhead.replay.options import ReplayOptions, allowed_hosts
from playhead.replay.recordings import find_task, read_run_as_paid
from playhead.replay.worker import WorkerRequest, WorkerResult, replay_apart
from playhead.schemas import runs
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config, Rules, as_tuple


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


_File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tape(RunView):
    """A recorded run. `task` is its first user message, and `text` its last answer."""

    path: Path
    id: str
    task: str

    def replay(
        self,
        command: Sequence[_File] = (),
        *,
        model: str | None = None,
        live_from: int | Literal["miss"] | None = None,
        mode: Literal["loop", "steps"] = "loop",
        only: Sequence[str] = (),
        system: str | None = None,
        replace: Mapping[str, str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        mocks: _File | Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        allow_tools: Sequence[str] = (),
        live_tools: Sequence[str] = (),
        allow_network: bool | Sequence[str] = False,
        allow_unverified: bool = False,
        via: Sequence[str] = (),
        save: _File | None = None,
        config: _File | None = None,
        upstreams: Mapping[str, str] | None = None,
        cwd: _File = ".",
        env: Mapping[str, str] | None = None,
        timeout: float = 3600,
    ) -> Replay:
        """Does what `playhead replay` does, in a process of its own. Raises PlayheadError where that would exit with 2.

        `mocks` is a mocks file, or results by tool, of which an exception stands for an error. `env` is added to this
        process's environment.
        """
        if isinstance(command, str | os.PathLike):
            raise PlayheadError('the command is a list of words, such as ["python", "agent.py"].')
        if save:
            check_tape_path(Path(save))
        plan = ReplayOptions(
            command=tuple(str(word) for word in command),
            model=model,
            live_from=live_from,
            mode=mode,
            only=as_tuple(only),
            system=system,
            replacements=tuple((replace or {}).items()),
            parameters=dict(parameters or {}),
            mocks=mocks_from(mocks),
            ignore=as_tuple(ignore),
            allow_tools=as_tuple(allow_tools),
            live_tools=as_tuple(live_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
            via=as_tuple(via),
        )
        plan.check()
        moved = parse_upstream_flags([f"{name}={url}" for name, url in (upstreams or {}).items()])
        job = WorkerRequest(
            tape=str(self.path), plan=plan, config_file=_absolute(config), upstreams=moved, save=_absolute(save)
        )
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        return view_of(replay_apart(job, Path(cwd), environment, timeout))


def read_tape(path: _File) -> Tape:
    """Raises PlayheadError for a file that is no tape, or a damaged one."""
    recording = tape_reader.read_tape(Path(path))
    run = read_run_as_paid(recording, Config())
    text, task = RunComparator(run.steps, (), Rules()).final_answer(run.steps), find_task(recording)
    return Tape(**fields_of(run, text), path=Path(path).absolute(), id=run.id, task=task)


def _absolute(path: _File | None) -> str | None:
    return None if path is None else str(Path(path).absolute())
