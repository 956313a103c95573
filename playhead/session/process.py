"""Runs a command as if it had been typed: it keeps the terminal and gets the signals. Only its stderr is watched.

What the system lets a program be started with.

Runs an agent, a check or a reset: with no shell and no terminal, and so that it can be ended whole.

Stands between a command and our stderr, to keep the end of what it writes there.
"""

import atexit
import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from playhead.analysis.reading.tool_results import last_words
from playhead.client.exit_codes import as_in_a_shell
from playhead.journal.scrub import Scrubber
from playhead.schemas.errors import PlayheadError
from playhead.schemas.jsontext import encodable
from playhead.session.reaper import Reaper

if sys.platform != "win32":
    import termios

_KEPT_BYTES = 2**16
_IDLE_SECONDS, _LENT_SECONDS = 0.1, 0.002
_OUTPUT_MODES, _LOCAL_MODES, _CHARACTERS = 1, 3, 6


def in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class Stderr:
    """If ours is a terminal, so is the command's, for its colours and bars."""

    def __init__(self) -> None:
        is_terminal = sys.platform != "win32" and os.isatty(2)
        self._outlet, self.inlet = os.openpty() if is_terminal else os.pipe()
        self._keyboard = _Keyboard(self._outlet, self.inlet) if is_terminal else None
        self._kept = bytearray()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self.copy_size()

    def copy_size(self) -> None:
        if self._keyboard:
            with contextlib.suppress(termios.error, OSError):
                termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(2))

    def start(self) -> None:
        os.close(self.inlet)
        self._thread.start()

    def finish(self) -> bytes:
        self._ended.set()
        self._thread.join(2 if sys.platform == "win32" else None)
        if self._keyboard:
            self._keyboard.finish()
        return bytes(self._kept)

    def _copy(self) -> None:
        owed = 2**20  # more than a pipe holds: a child that outlives the command must not keep us here
        with contextlib.suppress(OSError):  # a terminal reports its end as an error
            while owed > 0:
                ended = self._ended.is_set()
                seconds = _LENT_SECONDS if self._keyboard and self._keyboard.pass_keys() else _IDLE_SECONDS
                if sys.platform != "win32" and not select.select([self._outlet], [], [], seconds)[0]:
                    if ended:
                        return
                    continue
                if not (data := os.read(self._outlet, 2**16)):
                    return
                owed -= max(len(data), 2**12) * ended
                self._kept += data
                del self._kept[:-_KEPT_BYTES]
                with contextlib.suppress(OSError):
                    while data:
                        data = data[os.write(2, data) :]


class _Keyboard:
    """Pagers such as less read their keys from stderr's terminal. While one waits for single keys, it gets ours."""

    def __init__(self, outlet: int, inlet: int) -> None:
        self._outlet = outlet
        self._before: list[Any] | None = None  # our terminal's modes before it was last lent
        self._at_start = termios.tcgetattr(2)
        self._is_lent = False
        modes = termios.tcgetattr(inlet)
        modes[_OUTPUT_MODES] &= ~termios.OPOST  # the real terminal does the translating
        termios.tcsetattr(inlet, termios.TCSANOW, modes)

    def pass_keys(self) -> bool:
        """Returns whether the keyboard is lent."""
        with contextlib.suppress(termios.error, OSError):
            if not termios.tcgetattr(self._outlet)[_LOCAL_MODES] & termios.ICANON and in_foreground():
                if (modes := termios.tcgetattr(2))[_LOCAL_MODES] & termios.ICANON:  # again after Ctrl-Z and fg
                    self._before, self._is_lent = termios.tcgetattr(2), True
                    modes[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
                    modes[_CHARACTERS][termios.VMIN], modes[_CHARACTERS][termios.VTIME] = 1, 0
                    termios.tcsetattr(2, termios.TCSANOW, modes)
                if select.select([2], [], [], 0)[0]:
                    keys = os.read(2, 1024)
                    if b"q" in keys.lower():  # ahead of the pager's exit, or what runs next would keep our modes
                        self._take_back()
                    os.write(self._outlet, keys)
                    return self._is_lent
                return True
        self._take_back()
        return False

    def _take_back(self) -> None:
        if self._is_lent:
            self._is_lent = False
            _set_modes(self._before)

    def finish(self) -> None:
        if self._before:
            _set_modes(self._at_start)


def _set_modes(modes: list[Any] | None) -> None:
    if modes and in_foreground():
        with contextlib.suppress(termios.error):
            termios.tcsetattr(2, termios.TCSANOW, modes)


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


LONGEST_VARIABLE = 100_000  # bytes; the system refuses to start a program with a much longer one


def is_a_variable(name: str, value: str = "") -> bool:
    return bool(name) and "=" not in name and "\0" not in name + value


def passable(task: str, command: Sequence[str] = ()) -> str:
    """The task as a variable can hold it, or nothing if it is too long for one."""
    task = encodable(task).replace("\0", "")
    if len(task.encode()) <= LONGEST_VARIABLE:
        return task
    if any("{input}" in argument for argument in command):
        raise PlayheadError("the run's first message is too long to pass as {input}. Have the agent read a file.")
    return ""


_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_ENDING = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP")
_PASSED_ON = (*_ENDING, "SIGUSR1", "SIGUSR2", "SIGWINCH")
_SIGNALS = {signal.Signals[name] for name in _PASSED_ON if hasattr(signal, name)}


def check_command(command: Sequence[str], example: str) -> None:
    if not command:
        raise PlayheadError(f"name the command after --, as in: {example}")
    if not shutil.which(command[0]):
        hint = " Give its words separately, without quotes around them all." if " " in command[0] else ""
        raise PlayheadError(f"cannot run '{command[0]}': there is no such program, or it is not executable.{hint}")


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Threads started in here never take a signal, which leaves all of them to the main thread."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_SIGNALS, signal.SIGCHLD})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class CommandResult(NamedTuple):
    code: int  # as a shell reports it
    stderr: bytes  # its end
    was_interrupted: bool  # a signal asked it to end, whatever code it then chose


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> CommandResult:
    """Runs the command to its end.

    Signals stay caught afterwards, so that a second Ctrl-C cannot cost the recording. If Ctrl-C ended the command, it
    also ends this process once its work is done: a shell stops its loop for that, and not for an exit code.
    """
    with Reaper() as reaper:
        return _run(command, environment, reaper)


def _run(command: Sequence[str], environment: Mapping[str, str], reaper: Reaper) -> CommandResult:
    stderr = Stderr()
    received: set[str] = set()
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    typed: set[int] = set()

    def pass_on(number: int, from_terminal: bool) -> None:
        name = signal.Signals(number).name
        received.add(name)
        if name == "SIGWINCH":
            stderr.copy_size()
        if process is None:
            early.append(number)
        elif from_terminal and name in _FROM_KEYBOARD:  # the terminal sent that to the command as well
            typed.add(number)
        else:
            process.send_signal(number)

    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command inherits
            signal.signal(number, lambda number, _: pass_on(number, in_foreground()))
    try:
        process = subprocess.Popen(command, env={**environment, **reaper.variables}, stderr=stderr.inlet)
    except OSError as error:
        raise PlayheadError(f"cannot run '{command[0]}': {error.strerror}. Check its first line and mode.") from None
    reaper.watch(process.pid)
    with signals_held():
        stderr.start()
        for waiting in early:
            process.send_signal(waiting)
        # Where the system tells who sent a signal, that beats the handlers' guess.
        while sys.platform == "linux" and process.poll() is None:
            sent = signal.sigtimedwait({*_SIGNALS, signal.SIGCHLD}, 0.5)
            if sent and sent.si_signo != signal.SIGCHLD:
                pass_on(sent.si_signo, from_terminal=sent.si_code > 0)
    code = process.wait()
    if not received.isdisjoint(("SIGTERM", "SIGHUP")) or (code < 0 and not received.isdisjoint(_FROM_KEYBOARD)):
        reaper.end_survivors()
    reaper.forget(process.pid)
    if code == -signal.SIGINT and signal.SIGINT in typed:
        atexit.register(_end_by_interrupt)
    was_interrupted = code < 0 or not received.isdisjoint(_ENDING)
    return CommandResult(as_in_a_shell(code), stderr.finish(), was_interrupted)


def _end_by_interrupt() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGINT)
