"""Runs an agent, a check or a reset: with no shell and no terminal, and so that it can be ended whole."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

from playhead.analysis.reading.tool_errors import last_words
from playhead.client.exit_codes import as_in_a_shell
from playhead.journal.scrub import Scrubber
from playhead.proxy.reaper import Reaper
from playhead.schemas.errors import PlayheadError

_KEPT_STDOUT, _KEPT_STDERR = 2**24, 2**16
_GRACE_SECONDS = 2.0


class ProcessResult(NamedTuple):
    code: int  # as a shell reports it
    stdout: bytes
    stderr: bytes
    seconds: float
    is_overdue: bool = False

    def last_words(self, scrubber: Scrubber) -> str:
        return last_words(scrubber.text(self.stderr.decode("utf-8", "replace"), is_error=True))


class StoppedError(Exception):
    """The experiment was stopped, so what this process did says nothing."""

    def __init__(self, ended: ProcessResult | None = None) -> None:
        self.ended = ended


class Processes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mutex = threading.Lock()
        self._living: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False
        self._reaper = Reaper()

    def __enter__(self) -> Self:
        self._reaper.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._reaper.__exit__()

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        seconds: float,
        stdin: bytes = b"",
        may_leave_some: bool = False,
    ) -> ProcessResult:
        """Unless it `may_leave_some`, what it has started ends with it. Raises PlayheadError if it cannot start."""
        with tempfile.TemporaryFile() as given:
            given.write(stdin)
            given.seek(0)
            try:
                began, process = self._start(command, environment, given)
            except OSError as error:
                advice = "Check its first line and mode."
                raise PlayheadError(f"cannot run '{command[0]}': {error.strerror}. {advice}") from None
        stdout, stderr = _OutputTail(process.stdout, _KEPT_STDOUT), _OutputTail(process.stderr, _KEPT_STDERR)
        alarm = threading.Timer(seconds, _end, [process])
        alarm.start()
        code, took = process.wait(), time.perf_counter() - began
        alarm.cancel()
        if not may_leave_some or took >= seconds:
            _kill(process)
        with self._mutex:
            self._living.remove(process)
            self._reaper.forget(process.pid)
        patience = 0.1 if may_leave_some else _GRACE_SECONDS
        ended = ProcessResult(as_in_a_shell(code), stdout.end(patience), stderr.end(patience), took, took >= seconds)
        if self._is_stopped:
            raise StoppedError(ended)
        return ended

    def _start(
        self, command: Sequence[str], environment: Mapping[str, str], stdin: IO[bytes]
    ) -> tuple[float, "subprocess.Popen[bytes]"]:
        command = list(map(_for_the_system, command))
        environment = {name: _for_the_system(value) for name, value in environment.items()}
        with self._mutex:
            if self._is_stopped:
                raise StoppedError
            began, pipe = time.perf_counter(), subprocess.PIPE
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=environment,
                stdin=stdin,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
            self._living.add(process)
            self._reaper.watch(process.pid)
        return began, process

    def stop(self) -> None:
        with self._mutex:
            self._is_stopped = True
            for process in self._living:
                threading.Thread(target=_end, args=(process,), daemon=True).start()


class _OutputTail:
    """The end of what comes through a pipe."""

    def __init__(self, pipe: IO[bytes] | None, most: int) -> None:
        self._kept = bytearray()
        self._thread = threading.Thread(target=self._read, args=(pipe, most), daemon=True)
        self._thread.start()

    def _read(self, pipe: IO[bytes], most: int) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 2**16):
                self._kept += data
                del self._kept[:-most]

    def end(self, seconds: float) -> bytes:
        """A daemon that the command has started may hold the pipe for good."""
        self._thread.join(seconds)
        return bytes(self._kept)


def _for_the_system(text: str) -> str:
    """What the locale cannot spell goes as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode("utf-8", "replace"))
    return text


def _end(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGTERM)
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        _kill(process)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError):
        process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
