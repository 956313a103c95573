"""Runs a replay in a process of its own, for a suite's case, a comparison's command or `Tape.replay`.

A command needs its own folder and signal handlers, and must be stopped together with every process that it started.
Also, `playhead mcp` finds its replay by a process's id. The parent writes a `WorkerRequest` to one file, and starts
this module as a program, which writes its result to a second file.
"""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.analysis.conversation import Conversation
from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.analysis.runs import step_numbers
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape, write_tape
from playhead.replay.agent import CommandAgent
from playhead.replay.call_budget import BudgetShare, SharedBudget
from playhead.replay.matching.unmatched_paths import describe_unmatched_path
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import check_playable, read_run_as_paid
from playhead.replay.report import ReplayReport
from playhead.replay.run import Agent, create_agent, open_journal, replay_and_judge, save_replay
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.session.process import ProcessResult, ProcessStoppedError, check_command, run_process

_KEPT_STDERR_BYTES = 2**24


class WorkerRequest(Struct, frozen=True, kw_only=True):
    """The replay that a worker is to run. Its paths are absolute, since the worker has a folder of its own."""

    tape: str | None
    """With no tape, the worker records the command afresh."""
    options: ReplayOptions
    config_file: str | None = None
    upstreams: dict[str, str] = field(default_factory=dict)
    save: str | None = None
    is_for_tests: bool = False
    """Whether the saved tape is for tests, and so must be cleaned of keys."""
    tags: dict[str, str] = field(default_factory=dict)
    """The tags of a command's new run."""
    budget: BudgetShare | None = None
    """The budget that a command's model calls count against."""
    other_tapes: tuple[str, ...] = ()
    """The tapes of the context's `other_runs`. `replay_in_worker` writes them."""


class WorkerResult(Struct, frozen=True):
    """How a worker's replay went."""

    report: ReplayReport
    run: Run
    """The replay's own run. Each call has its original cost."""
    warnings: list[str]
    dialogue: Conversation = Conversation()
    """What the user and the agent said in the replay."""
    stdout: str = ""
    stderr: str = ""
    was_over_budget: bool = False
    """Whether the budget refused one of the command's calls."""
    has_unpriced_call: bool = False
    """Whether it did so because an earlier call had no price."""


class _WorkerReply(Struct, frozen=True):
    """What a worker writes: its result, or why the replay could not start."""

    result: WorkerResult | None = None
    error: str | None = None


class WorkerTimeoutError(PlayheadError):
    """A worker was ended before its replay had finished."""

    def __init__(self, seconds: float, stderr: str) -> None:
        super().__init__(
            f"the replay had not ended after {seconds:g} s. Look for a wait in the agent, or raise the timeout."
        )
        self.stderr = stderr


def replay_in_worker(
    request: WorkerRequest,
    folder: Path,
    environment: Mapping[str, str],
    timeout_seconds: float,
    stop: threading.Event | None = None,
    other_runs: Sequence[Recording] = (),
) -> WorkerResult:
    """Run a replay in a new process, and wait for it.

    Raises PlayheadError if the replay could not start, and WorkerTimeoutError at the timeout or once `stop` is set.
    """
    with tempfile.TemporaryDirectory(prefix="playhead-") as temporary_folder:
        request_file = Path(temporary_folder, "request")
        reply_file = Path(temporary_folder, "reply")
        request = replace(request, other_tapes=_write_tapes(other_runs, Path(temporary_folder)))
        request_file.write_bytes(jsontext.dumps(request))
        # -P keeps the agent's folder off the import path, since it may have a file with the name of a library.
        command = [sys.executable, "-P", "-m", "playhead.replay.worker", str(request_file), str(reply_file)]
        try:
            process = run_process(
                command,
                environment,
                timeout_seconds=timeout_seconds,
                folder=folder,
                stop=stop,
                kept_stderr_bytes=_KEPT_STDERR_BYTES,
            )
        except ProcessStoppedError:
            raise WorkerTimeoutError(timeout_seconds, stderr="") from None
        if process.timed_out:
            raise WorkerTimeoutError(timeout_seconds, _decode(process.stderr))
        return _read_reply(reply_file, process)


def _write_tapes(recordings: Sequence[Recording], folder: Path) -> tuple[str, ...]:
    paths = []
    for index, recording in enumerate(recordings):
        path = folder / f"other-{index}.jsonl"
        write_tape(recording, step_numbers(recording), path)
        paths.append(str(path))
    return tuple(paths)


def _read_reply(path: Path, process: ProcessResult) -> WorkerResult:
    stderr = _decode(process.stderr)
    if not path.exists():
        raise PlayheadError(f"the replay's process exited with {process.exit_code}: {find_crash_line(stderr)}")
    reply = jsontext.decode(path.read_bytes(), _WorkerReply)
    if not reply.result:
        raise PlayheadError(reply.error)
    return replace(reply.result, stdout=_decode(process.stdout), stderr=stderr)


def _decode(output: bytes) -> str:
    return output.decode("utf-8", "replace")


def _main() -> None:
    """Run the worker process: read the request file, replay, and write the result file."""
    logging.basicConfig(format="playhead: %(message)s")
    request_file, reply_file = map(Path, sys.argv[1:])
    # The parent removes this folder, so nothing private is left behind even if the worker is killed.
    tempfile.tempdir = str(reply_file.parent)
    try:
        reply = _WorkerReply(result=_replay(jsontext.decode(request_file.read_bytes(), WorkerRequest)))
    except PlayheadError as error:
        reply = _WorkerReply(error=str(error))
    reply_file.write_bytes(jsontext.dumps(reply))


def _replay(request: WorkerRequest) -> WorkerResult:
    options = request.options
    other_runs = [read_tape(Path(path)) for path in request.other_tapes]
    context = ReplayContext(os.environ, _to_path(request.config_file), request.upstreams, other_runs)
    if options.command:
        check_command(options.command, "")

    tape_path = _to_path(request.tape)
    source = Recording("")
    budget = SharedBudget(request.budget) if request.budget else None
    if tape_path:
        source = read_tape(tape_path)
        options.check()
        check_playable(source)
    agent: Agent
    if options.command:
        agent = CommandAgent(source, options, context, request.tags, budget)
    else:
        agent = create_agent(source, options, context)

    with open_journal(agent, context, is_stored=options.is_live) as journal:
        judged = replay_and_judge(agent, journal)
    warnings = list(agent.warnings)
    if judged.report.misses:  # a suite's paths need not all apply to a case that passes
        warnings += map(describe_unmatched_path, judged.result.unmatched_paths)
    if request.save:
        warnings += save_replay(judged, Path(request.save), source, tape_path, request.is_for_tests).notes
    run = read_run_as_paid(judged.result.recording, agent.config)
    result = WorkerResult(judged.report, run, warnings, judged.result.dialogues.received)
    if budget and (budget.has_run_out or budget.for_simulator.has_run_out):
        return replace(result, was_over_budget=True, has_unpriced_call=budget.has_unpriced_call)
    return result


def _to_path(path: str | None) -> Path | None:
    return Path(path) if path else None


if __name__ == "__main__":
    _main()
