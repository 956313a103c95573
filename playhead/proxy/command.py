"""Runs a command as if it had been typed: it keeps the terminal and gets the signals. Only its stderr is watched."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence

from playhead.schemas.errors import PlayheadError

_KEPT_BYTES = 2**16
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGWINCH")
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


def run_command(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, bytes]:
    """Its exit code as a shell reports it, and the end of its stderr.

    Signals stay caught afterwards, so that a second Ctrl-C cannot cost the recording.
    """
    stderr = _Stderr()
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, from_terminal: bool) -> None:
        name = signal.Signals(number).name
        if name == "SIGWINCH":
            stderr.copy_size()
        if process is None:
            early.append(number)
        elif not (from_terminal and name in _FROM_KEYBOARD):  # the terminal sent that to the command as well
            process.send_signal(number)

    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command inherits
            signal.signal(number, lambda number, _: pass_on(number, _in_foreground()))
    try:
        process = subprocess.Popen(command, env=environment, stderr=stderr.inlet)
    except OSError as error:
        raise PlayheadError(f"cannot run '{command[0]}': {error.strerror}. Check its first line and mode.") from None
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
    return code if code >= 0 else 128 - code, stderr.finish()


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class _Stderr:
    """Copies the command's stderr to ours. If ours is a terminal, so is the command's, for its colours and bars."""

    def __init__(self) -> None:
        self._is_terminal = sys.platform != "win32" and os.isatty(2)
        self._outlet, self.inlet = os.openpty() if self._is_terminal else os.pipe()
        self._kept = bytearray()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        if self._is_terminal:
            import tty

            tty.setraw(self.inlet)  # the real terminal does the translating
            self.copy_size()

    def copy_size(self) -> None:
        if self._is_terminal:
            import termios

            with contextlib.suppress(termios.error, OSError):
                termios.tcsetwinsize(self._outlet, termios.tcgetwinsize(2))

    def start(self) -> None:
        os.close(self.inlet)
        self._thread.start()

    def finish(self) -> bytes:
        self._ended.set()
        self._thread.join(2 if sys.platform == "win32" else None)
        return bytes(self._kept)

    def _copy(self) -> None:
        owed = 2**20  # more than a pipe holds: a child that outlives the command must not keep us here
        with contextlib.suppress(OSError):  # a terminal reports its end as an error
            while owed > 0:
                ended = self._ended.is_set()
                if sys.platform != "win32" and not select.select([self._outlet], [], [], 0.1)[0]:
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
