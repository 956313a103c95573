"""The process that `apart` starts. It reads a job from one file, and writes its answer to another.

Runs a replay in a process of its own, which can have its own folder and signals, and be ended whole.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from playhead.analysis.reading.tool_results import find_crash_line
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape
from playhead.replay.agent import AgentReplay
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.replay.recordings import read_run_as_paid
from playhead.replay.report import ReplayReport, ReplayResult
from playhead.replay.run import play, prepared, reason_to_keep, save
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.session.process import check_command
from playhead.session.reaper import Reaper

_KEPT_OUTPUT = 2**24
_GRACE_SECONDS, _LOOK_SECONDS = 3.0, 0.05


class WorkerRequest(Struct, frozen=True, kw_only=True):
    """Its paths are absolute, since the worker has a folder of its own."""

    tape: str | None  # with none, the command is recorded afresh
    plan: ReplayOptions
    config_file: str | None = None
    upstreams: dict[str, str] = field(default_factory=dict)
    save: str | None = None
    is_for_tests: bool = False  # so the saved tape is cleaned of keys


class WorkerResult(Struct, frozen=True):
    report: ReplayReport
    run: Run  # with the cost that its calls once had
    warnings: list[str]
    stdout: str = ""
    stderr: str = ""


class WorkerReply(Struct, frozen=True):
    finished: WorkerResult | None = None
    refusal: str | None = None


class OverdueError(PlayheadError):
    def __init__(self, seconds: float, stderr: str) -> None:
        super().__init__(
            f"the replay had not ended after {seconds:g} s. Look for a wait in the agent, or allow longer."
        )
        self.stderr = stderr


def replay_apart(
    job: WorkerRequest,
    folder: Path,
    environment: Mapping[str, str],
    seconds: float,
    stop: threading.Event | None = None,
) -> WorkerResult:
    """Raises PlayheadError if it was refused, and OverdueError after `seconds` or once `stop` is set."""
    with tempfile.TemporaryDirectory(prefix="playhead-") as name, Reaper() as reaper:
        asked, answered, out, err = (Path(name, file) for file in ("job", "answer", "out", "err"))
        asked.write_bytes(jsontext.dumps(job))
        # -P, since the agent's folder may have a file with the name of a library.
        command = [sys.executable, "-P", "-m", "playhead.replay.worker", str(asked), str(answered)]
        with out.open("wb") as stdout, err.open("wb") as stderr:
            try:
                worker = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise PlayheadError(f"cannot start a replay in {folder}: {error.strerror}. Check the folder.") from None
        reaper.watch(worker.pid)
        try:
            has_ended = _wait(worker, seconds, stop)
        finally:
            _end(worker)
            reaper.forget(worker.pid)
        if not has_ended:
            raise OverdueError(seconds, _end_of(err))
        if not answered.exists():
            raise PlayheadError(
                f"the replay's process exited with {worker.returncode}: {find_crash_line(_end_of(err))}"
            )
        answer = jsontext.decode(answered.read_bytes(), WorkerReply)
        if not (done := answer.finished):
            raise PlayheadError(answer.refusal)
        return WorkerResult(done.report, done.run, done.warnings, _end_of(out), _end_of(err))


def _wait(worker: "subprocess.Popen[bytes]", seconds: float, stop: threading.Event | None) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not (stop and stop.is_set()):
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(_LOOK_SECONDS)
            return True
    return False


def _end(worker: "subprocess.Popen[bytes]") -> None:
    """With whatever its agent has left running."""
    if worker.poll() is None:
        worker.terminate()
        _wait(worker, _GRACE_SECONDS, None)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)
    worker.kill()
    worker.wait()


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _KEPT_OUTPUT))
        return file.read().decode("utf-8", "replace")


def _do(job: WorkerRequest) -> WorkerResult:
    surroundings = ReplayContext(os.environ, Path(job.config_file) if job.config_file else None, job.upstreams)
    if job.plan.command:
        check_command(job.plan.command, "")
    source = read_tape(Path(job.tape)) if job.tape else Recording("")
    replay = (prepared if job.tape else AgentReplay)(source, job.plan, surroundings)
    replayed = play(replay, surroundings, is_recorded=bool(job.plan.playhead))
    notes = _save(job, replayed, source)
    return WorkerResult(
        replayed.report, read_run_as_paid(replayed.recording, replay.config), [*replay.warnings, *notes]
    )


def _save(job: WorkerRequest, replayed: ReplayResult, source: Recording) -> list[str]:
    if not job.save:
        return []
    if reason := reason_to_keep(Path(job.save), replayed, Path(job.tape) if job.tape else None):
        return [f"{job.save} is kept as it was, since {reason}"]
    return save(replayed.recording, Path(job.save), source, job.is_for_tests)


def _main() -> None:
    logging.basicConfig(format="playhead: %(message)s")
    asked, answered = map(Path, sys.argv[1:])
    try:
        answer = WorkerReply(_do(jsontext.decode(asked.read_bytes(), WorkerRequest)))
    except PlayheadError as error:
        answer = WorkerReply(refusal=str(error))
    answered.write_bytes(jsontext.dumps(answer))


if __name__ == "__main__":
    _main()
