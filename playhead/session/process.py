"""Runs a program in the background and captures its output: an agent's trial, a check, a reset or a replay's worker.

`terminal.py` runs the user's own command in the foreground instead.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.client.shim.pipes import shell_exit_code
from playhead.journal.scrub import Scrubber
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import replace_surrogates
from playhead.session.reaper import Reaper
from playhead.session.terminal import cannot_start_error, to_system_text

MAX_VARIABLE_BYTES = 100_000
"""The system refuses to start a program with a variable or an argument that is much longer."""

_KEPT_STDOUT_BYTES = 2**24
_KEPT_STDERR_BYTES = 2**16
_GRACE_SECONDS = 2.0
_STOP_POLL_SECONDS = 0.05
_DAEMON_PIPE_SECONDS = 0.1


class ProcessResult(NamedTuple):
    """How a program ended. Only the end of its output is kept."""

    exit_code: int
    """As a shell reports it: 128 + N after signal N."""
    stdout: bytes
    stderr: bytes
    seconds: float
    timed_out: bool = False

    def error_line(self, scrubber: Scrubber) -> str:
        """Return the line of stderr that best says what went wrong, with no secret in it."""
        return find_crash_line(scrubber.scrub_text(self.stderr.decode("utf-8", "replace"), is_error=True))


class ProcessStoppedError(Exception):
    """The `stop` event was set, so the program's result is not meaningful. `result` is None if it had not started."""

    def __init__(self, result: ProcessResult | None = None) -> None:
        self.result = result


def run_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    timeout_seconds: float,
    folder: Path | None = None,
    stdin: bytes = b"",
    stop: threading.Event | None = None,
    reaper: Reaper | None = None,
    may_leave_children: bool = False,
    kept_stderr_bytes: int = _KEPT_STDERR_BYTES,
) -> ProcessResult:
    """Run a program to its end, with no shell and no terminal.

    At the timeout, or once `stop` is set, it gets SIGTERM and two seconds later SIGKILL. Whatever it has started is
    killed when it ends, unless `may_leave_children` is set. The program is also killed if Playhead is killed. This
    needs a `Reaper`, which is a separate process, so share one reaper between many calls.

    Raises `PlayheadError` if the program cannot start, and `ProcessStoppedError` if `stop` was set.
    """
    stop = stop or threading.Event()
    if stop.is_set():
        raise ProcessStoppedError

    with contextlib.ExitStack() as cleanup:
        reaper = reaper or cleanup.enter_context(Reaper())
        started_at = time.perf_counter()
        process = _start(command, environment, folder, stdin)
        reaper.watch(process.pid)
        cleanup.callback(reaper.forget, process.pid)
        stdout = _OutputTail(process.stdout, _KEPT_STDOUT_BYTES)
        stderr = _OutputTail(process.stderr, kept_stderr_bytes)

        _wait(process, started_at + timeout_seconds, stop)
        seconds = time.perf_counter() - started_at
        timed_out = seconds >= timeout_seconds
        if timed_out or not may_leave_children:
            _kill_group(process)

    pipe_seconds = _DAEMON_PIPE_SECONDS if may_leave_children else _GRACE_SECONDS
    exit_code = shell_exit_code(process.returncode)
    result = ProcessResult(exit_code, stdout.finish(pipe_seconds), stderr.finish(pipe_seconds), seconds, timed_out)
    if stop.is_set():
        raise ProcessStoppedError(result)
    return result


def _start(
    command: Sequence[str], environment: Mapping[str, str], folder: Path | None, stdin: bytes
) -> "subprocess.Popen[bytes]":
    with tempfile.TemporaryFile() as stdin_file:
        stdin_file.write(stdin)
        stdin_file.seek(0)
        try:
            return subprocess.Popen(
                [to_system_text(argument) for argument in command],
                cwd=folder,
                env={name: to_system_text(value) for name, value in environment.items()},
                stdin=stdin_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            if folder and not folder.is_dir():
                raise PlayheadError(f"cannot run a command in {folder}: {error.strerror}. Check the folder.") from None
            raise cannot_start_error(command, error) from None


def _wait(process: "subprocess.Popen[bytes]", deadline: float, stop: threading.Event) -> None:
    """Wait for the process to end, and end it at the deadline, at `stop` or at Ctrl-C.

    A second thread watches the time, so that the calling thread can block and see the exit at once.
    """
    has_ended = threading.Event()

    def terminate_when_due() -> None:
        while not has_ended.wait(min(_STOP_POLL_SECONDS, deadline - time.perf_counter())):
            if stop.is_set() or time.perf_counter() >= deadline:
                _terminate_group(process)
                return

    threading.Thread(target=terminate_when_due, daemon=True).start()
    try:
        process.wait()
    except BaseException:
        _terminate_group(process)
        _kill_group(process)
        raise
    finally:
        has_ended.set()


def _terminate_group(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGTERM)
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        _kill_group(process)


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


class _OutputTail:
    """Reads a pipe in a thread, and keeps its last `max_bytes`."""

    def __init__(self, pipe: IO[bytes] | None, max_bytes: int) -> None:
        self._kept = bytearray()
        self._thread = threading.Thread(target=self._read, args=(pipe, max_bytes), daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes], max_bytes: int) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 2**16):
                self._kept += data
                del self._kept[:-max_bytes]

    def finish(self, timeout_seconds: float) -> bytes:
        """Return what was read. There is a timeout because a daemon that the program started may hold the pipe."""
        self._thread.join(timeout_seconds)
        return bytes(self._kept)


def check_command(command: Sequence[str], example: str) -> None:
    """Raise `PlayheadError` if there is no command, or if its program does not exist."""
    if not command:
        raise PlayheadError(f"name the command after --, as in: {example}")
    program = command[0]
    if shutil.which(to_system_text(program)):
        return
    message = f"cannot run '{program}': there is no such program, or it is not executable."
    if " " in program:
        message += " Give its words separately, without quotes around them all."
    raise PlayheadError(message)


def is_valid_variable(name: str, value: str = "") -> bool:
    """Whether the system accepts an environment variable with this name and value."""
    return bool(name) and "=" not in name and "\0" not in name + value


def task_as_variable(task: str, command: Sequence[str] = ()) -> str:
    """Return a task in a form that a variable can hold. A task that is too long becomes an empty string.

    Raises `PlayheadError` if it is too long and the command needs it for `{input}`.
    """
    task = replace_surrogates(task).replace("\0", "")
    if len(task.encode()) <= MAX_VARIABLE_BYTES:
        return task
    if any("{input}" in argument for argument in command):
        raise PlayheadError("the run's first message is too long to pass as {input}. Have the agent read a file.")
    return ""
