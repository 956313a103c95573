"""The public Python API for tapes: `playhead.read_tape`, and the values that it and `Tape.replay` return.

These types are public, so they have only fields that future releases can keep supporting.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import msgspec

from playhead.analysis.conversation import Conversation, read_conversation
from playhead.config.load import parse_upstream_flags
from playhead.formats import tape as tape_format
from playhead.formats.recording import Recording
from playhead.replay.comparator import RunComparator
from playhead.replay.mocks import mocks_from
from playhead.replay.options import ReplayOptions, Simulated, allowed_hosts
from playhead.replay.recordings import find_task, read_run_as_paid
from playhead.replay.worker import WorkerRequest, WorkerResult, replay_in_worker
from playhead.schemas import runs
from playhead.schemas import steps as step_schemas
from playhead.schemas.errors import PlayheadError
from playhead.schemas.outcome import Outcome
from playhead.schemas.settings import Config, Rules, as_tuple

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool."""

    name: str
    """The tool's name."""
    arguments: Any
    """The call's arguments, usually as a dict."""
    result: str | None = None
    """What the tool returned, as text. It is `None` if the call never got a result."""
    error: str | None = None
    """Why the call failed, or `None` if it did not."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of a run. `None` means that a value is unknown, or that this kind of step has no such value."""

    n: int
    """The step's number, from 1, as `playhead show` prints it."""
    kind: Literal["model", "tool", "http"]
    """Whether the step called a model, a tool or another HTTP service."""
    model: str | None
    """The model that answered."""
    module: str | None
    """The part of your agent that made the call, if you labelled it."""
    text: str
    """The text of the model's response."""
    tool: ToolCall | None
    """The call, if this is a tool step."""
    error: str | None
    """Why the step failed, or `None` if it did not."""
    input_tokens: int | None
    """The tokens of the request."""
    output_tokens: int | None
    """The tokens of the response."""
    cost_usd: float | None
    """The cost in US dollars. A step that a tape answered has its originally recorded cost."""
    latency_ms: float | None
    """How long the step took, in milliseconds."""
    simulated: bool = False
    """Whether a simulator made up the tool's result, or the user's message that the model was sent."""


@dataclass(frozen=True, kw_only=True)
class RunView:
    """The attributes that `Tape` and `Replay` share. The attributes are public, but this class is not."""

    text: str
    """The run's last answer."""
    answers: tuple[str, ...] = field(repr=False)
    """Each text that the agent showed the user, in order."""
    user_turns: tuple[str, ...] = field(repr=False)
    """Each of the user's messages, in order."""
    status: str
    """The run's status, such as `clean` or `failed`."""
    exit_code: int | None
    """The command's exit code, or `None` if the run has none."""
    steps: tuple[Step, ...] = field(repr=False)
    """All steps, in order."""
    calls: tuple[ToolCall, ...]
    """The tool calls, in order. If a call was retried, only its last attempt is listed."""
    tokens: int | None
    """The input and output tokens together, or `None` if any count is unknown."""
    cost_usd: float | None
    """The cost in US dollars, or `None` if it is unknown."""


@dataclass(frozen=True, kw_only=True)
class Replay(RunView):
    """How a replay went. `Tape.replay` returns it."""

    passed: bool
    """Whether `playhead replay` would exit with 0, and every mock was used."""
    verdict: Literal["same", "different", "inconclusive"]
    """Whether the agent did what it did on the tape."""
    reason: str
    """Why the replay got this verdict."""
    cause: Literal["reproduced", "gone", "new"] | None
    """Whether a fork reproduced the tape's failure, removed it or had a new failure. `None` if that does not apply."""
    warnings: tuple[str, ...]
    """Warnings, such as which tools really ran."""
    stdout: str = field(repr=False)
    """What the command printed on stdout."""
    stderr: str = field(repr=False)
    """What the command printed on stderr."""
    report: Mapping[str, Any] = field(repr=False)
    """The whole report, as `playhead replay --report` writes it."""
    simulated: bool = False
    """Whether the verdict rests on a tool result or a user's turn that a simulator made up."""


@dataclass(frozen=True, kw_only=True)
class Tape(RunView):
    """A recorded run. `read_tape` returns it."""

    path: Path
    """The absolute path of the tape's file."""
    id: str
    """The id of the recorded run."""
    task: str
    """The run's first user message."""

    def replay(
        self,
        command: Sequence[_PathLike] = (),
        *,
        model: str | None = None,
        live_from: int | Literal["miss"] | None = None,
        mode: Literal["loop", "steps"] = "loop",
        only: Sequence[str] = (),
        system: str | None = None,
        replace: Mapping[str, str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        mocks: _PathLike | Mapping[str, Any] | None = None,
        simulate: Sequence[Literal["tools", "user"]] = (),
        simulator: str | None = None,
        ignore: Sequence[str] = (),
        ignore_paths: Sequence[str] = (),
        allow_tools: Sequence[str] = (),
        live_tools: Sequence[str] = (),
        allow_network: bool | Sequence[str] = False,
        allow_unverified: bool = False,
        sandbox: bool = False,
        via: Sequence[str] = (),
        save: _PathLike | None = None,
        config: _PathLike | None = None,
        upstreams: Mapping[str, str] | None = None,
        cwd: _PathLike = ".",
        env: Mapping[str, str] | None = None,
        timeout: float = 3600,
    ) -> Replay:
        """Replay the tape as `playhead replay` does, in a process of its own.

        It raises `PlayheadError` at the timeout, and wherever the command line would exit with 2.

        - `command`: your agent, as a list of words. Without a command, give a `model`, and Playhead plays the agent's
          part.
        - `model`: the model for live calls, as `UPSTREAM/MODEL`, a name under `[models]`, or `recorded`.
        - `live_from`: the step at which to go live, or `miss` for the first call that the tape cannot answer.
        - `mode`: with no command, `loop` plays whole conversations, and `steps` sends each recorded request alone.
        - `only`: globs for the models or modules whose calls get `model`, `system`, `replace` and `parameters`.
        - `system`: the text of a new system prompt for live calls.
        - `replace`: text replacements for live requests, as a mapping from old text to new text.
        - `parameters`: parameters for live requests, such as `{"temperature": 0}`.
        - `mocks`: a mocks file, or results by tool. An exception stands for an error.
        - `simulate`: what a model makes up in a live replay where the tape has no answer: `tools`, `user` or both.
        - `simulator`: the model that does so. By default, it is the model that the replay calls.
        - `ignore`: regular expressions for text that does not count when requests are compared.
        - `ignore_paths`: JSON paths, such as `input[*].meta.time`, whose values do not count either.
        - `allow_tools`: tools that may really run, although they have side effects.
        - `live_tools`: tools that run once the replay is live, even where the tape could answer.
        - `allow_network`: hosts that an offline replay may reach, or `True` for any.
        - `allow_unverified`: whether steps that cannot be verified count as the same.
        - `sandbox`: whether to run the command on a throwaway layer over its project, which needs bubblewrap.
        - `via`: variables to point at services on the tape, each as `VAR=NAME`.
        - `save`: a file to write the replay to, as a tape. It replaces this tape only if the replay passed.
        - `config`: a settings file to use in place of `playhead.toml`.
        - `upstreams`: URLs by upstream name, which override the settings.
        - `cwd`: the folder that the command runs in.
        - `env`: variables to add to this process's environment.
        - `timeout`: the longest that the replay may take, in seconds.
        """
        if isinstance(command, str | os.PathLike):
            raise PlayheadError('the command is a list of words, such as ["python", "agent.py"].')
        if save:
            tape_format.check_tape_path(Path(save))
        options = ReplayOptions(
            command=tuple(str(word) for word in command),
            model=model,
            live_from=live_from,
            mode=mode,
            only=as_tuple(only),
            system=system,
            replacements=tuple((replace or {}).items()),
            parameters=dict(parameters or {}),
            mocks=mocks_from(mocks),
            simulate=cast("tuple[Simulated, ...]", as_tuple(simulate)),
            simulator=simulator,
            ignore=as_tuple(ignore),
            ignore_paths=as_tuple(ignore_paths),
            allow_tools=as_tuple(allow_tools),
            live_tools=as_tuple(live_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
            sandbox=sandbox,
            via=as_tuple(via),
        )
        options.check()

        upstream_flags = [f"{name}={url}" for name, url in (upstreams or {}).items()]
        request = WorkerRequest(
            tape=str(self.path),
            options=options,
            config_file=_absolute(config),
            upstreams=parse_upstream_flags(upstream_flags),
            save=_absolute(save),
        )
        added_variables = {name: str(value) for name, value in (env or {}).items()}
        return to_public_replay(replay_in_worker(request, Path(cwd), os.environ | added_variables, timeout))


def read_tape(path: _PathLike) -> Tape:
    """Read a tape file. It raises `PlayheadError` if the file is not a tape, or is damaged."""
    recording = tape_format.read_tape(Path(path))
    run = read_run_as_paid(recording, Config())
    return Tape(**vars(view_run(run, recording)), path=Path(path).absolute(), id=run.id, task=find_task(recording))


def view_run(run: runs.Run, recording: Recording) -> RunView:
    """Return a run as users' own Python code sees it."""
    answer = RunComparator(run.steps, (), Rules()).final_answer(run.steps)
    return _to_run_view(run, answer, read_conversation(run, recording))


def to_public_replay(result: WorkerResult) -> Replay:
    report = result.report
    return Replay(
        **vars(_to_run_view(result.run, report.text, result.dialogue)),
        passed=report.outcome is Outcome.PASSED and not report.unfired_mocks,
        verdict=report.verdict,
        reason=report.reason,
        cause=report.cause,
        warnings=tuple(result.warnings),
        stdout=result.stdout,
        stderr=result.stderr,
        report=msgspec.to_builtins(report),
        simulated=report.simulated,
    )


def _to_run_view(run: runs.Run, answer: str, dialogue: Conversation) -> RunView:
    retried_ids = {step.retry_of for step in run.steps}
    last_attempts = [_to_tool_call(step) for step in run.steps if step.id not in retried_ids]
    return RunView(
        text=answer,
        answers=tuple(dialogue.answers),
        user_turns=tuple(dialogue.user_turns),
        status=run.status,
        exit_code=run.exit_code,
        steps=tuple(_to_step(step) for step in run.steps),
        calls=tuple(call for call in last_attempts if call),
        tokens=_total_tokens(run),
        cost_usd=run.cost_usd if run.model_calls else 0.0,
    )


def _total_tokens(run: runs.Run) -> int | None:
    if not run.model_calls:
        return 0
    if run.usage.input_tokens is None or run.usage.output_tokens is None:
        return None
    return run.usage.input_tokens + run.usage.output_tokens


def _to_step(step: step_schemas.Step) -> Step:
    return Step(
        n=step.n,
        kind=step.kind,
        model=step.model,
        module=step.module,
        text=step.text,
        tool=_to_tool_call(step),
        error=_error_message(step),
        input_tokens=step.usage.input_tokens,
        output_tokens=step.usage.output_tokens,
        cost_usd=step.cost_usd,
        latency_ms=step.latency_ms,
        simulated=step.simulated,
    )


def _to_tool_call(step: step_schemas.Step) -> ToolCall | None:
    if not step.tool:
        return None
    return ToolCall(step.tool.name, step.tool.arguments, step.tool.result, _error_message(step))


def _error_message(step: step_schemas.Step) -> str | None:
    return step.error.message if step.error else None


def _absolute(path: _PathLike | None) -> str | None:
    return None if path is None else str(Path(path).absolute())
