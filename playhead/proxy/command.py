"""Runs a command as if it had been typed: it keeps the terminal and gets the signals. Only its stderr is watched."""

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from playhead.client.exit_codes import as_in_a_shell
from playhead.proxy.reaper import Reaper
from playhead.proxy.stderr import Stderr, in_foreground
from playhead.schemas.errors import PlayheadError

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
