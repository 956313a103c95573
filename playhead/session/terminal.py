"""Runs the user's command in the foreground, as if it had been typed.

The command keeps stdin, stdout and the terminal, and gets the signals that are sent to Playhead. Only its stderr
passes through Playhead, which keeps the end of it for the record. So stderr may show slightly after stdout, and an
interactive bash has no job control.
"""

import atexit
import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from playhead.client.shim.pipes import shell_exit_code
from playhead.schemas.errors import PlayheadError
from playhead.session.reaper import Reaper

if sys.platform != "win32":
    import termios

# Signals are listed by name, since Windows lacks most of them.
_KEYBOARD_SIGNALS = {"SIGINT", "SIGQUIT"}
_TERMINATION_SIGNALS = {"SIGTERM", "SIGHUP"}
_FORWARDED_NAMES = _KEYBOARD_SIGNALS | _TERMINATION_SIGNALS | {"SIGUSR1", "SIGUSR2", "SIGWINCH"}
_FORWARDED_SIGNALS = {signal.Signals[name] for name in _FORWARDED_NAMES if hasattr(signal, name)}

_STDERR = 2
_KEPT_STDERR_BYTES = 2**16
_MAX_BYTES_AFTER_EXIT = 2**20  # More than a pipe holds.
_MIN_COUNTED_READ_BYTES = 2**12
_IDLE_POLL_SECONDS = 0.1
_KEY_POLL_SECONDS = 0.002

# Indexes into the list that `termios.tcgetattr` returns.
_OUTPUT_MODES = 1
_LOCAL_MODES = 3
_CONTROL_CHARACTERS = 6


class CommandResult(NamedTuple):
    """How the user's command ended."""

    exit_code: int
    """As a shell reports it: 128 + N after signal N."""
    stderr: bytes
    """The end of what the command wrote to stderr."""
    was_interrupted: bool
    """Whether a signal asked it to end, whatever exit code it then chose."""


def run_in_terminal(command: Sequence[str], environment: Mapping[str, str]) -> CommandResult:
    """Run the command to its end.

    Signals stay caught afterwards, so that a second Ctrl-C cannot lose the recording. If Ctrl-C ended the command, this
    process also ends by SIGINT once its work is done. A shell loop stops for that signal, but not for an exit code.
    """
    arguments = [to_system_text(argument) for argument in command]
    variables = {name: to_system_text(value) for name, value in environment.items()}
    with Reaper() as reaper:
        stderr = _StderrRelay()
        signals = _SignalForwarder(stderr)
        try:
            process = subprocess.Popen(arguments, env=variables | reaper.variables, stderr=stderr.write_end)
        except OSError as error:
            raise cannot_start_error(command, error) from None
        signals.attach(process)
        reaper.watch(process.pid)

        with block_signals():
            stderr.start()
            signals.forward_until_exit(process)
        return_code = process.wait()

        was_killed = return_code < 0
        if signals.received & _TERMINATION_SIGNALS or (was_killed and signals.received & _KEYBOARD_SIGNALS):
            reaper.end_survivors()
        reaper.forget(process.pid)
        if return_code == -signal.SIGINT and "SIGINT" in signals.typed:
            atexit.register(_exit_by_interrupt)
        was_interrupted = was_killed or bool(signals.received & (_KEYBOARD_SIGNALS | _TERMINATION_SIGNALS))
        return CommandResult(shell_exit_code(return_code), stderr.finish(), was_interrupted)


def to_system_text(text: str) -> str:
    """Prepare an argument, a variable or a path. It goes out as UTF-8 if the locale's encoding cannot hold it."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode("utf-8", "replace"))
    return text


def cannot_start_error(command: Sequence[str], error: OSError) -> PlayheadError:
    return PlayheadError(f"cannot run '{command[0]}': {error.strerror}. Check its first line and mode.")


def _exit_by_interrupt() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def block_signals() -> Iterator[None]:
    """Block signals in this thread.

    Threads started meanwhile inherit the block, so the main thread gets every signal.
    """
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED_SIGNALS, signal.SIGCHLD})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def is_in_foreground() -> bool:
    """Whether this process is in the foreground of a terminal."""
    if sys.platform == "win32":
        return True
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


class _SignalForwarder:
    """Catches this process's signals, and passes them on to the command."""

    def __init__(self, stderr: "_StderrRelay") -> None:
        self.received: set[str] = set()
        self.typed: set[str] = set()
        """The signals that came from the keyboard. The terminal sends those to the command itself."""
        self._stderr = stderr
        self._process: subprocess.Popen[bytes] | None = None
        self._received_before_start: list[int] = []
        for number in _FORWARDED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # The command inherits what is ignored, as under nohup.
                signal.signal(number, lambda number, _: self._forward(number, is_from_terminal=is_in_foreground()))

    def attach(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        for number in self._received_before_start:
            process.send_signal(number)

    def forward_until_exit(self, process: "subprocess.Popen[bytes]") -> None:
        """On Linux, forward signals until the command exits. Unlike a handler, `sigtimedwait` reports who sent a
        signal.
        """
        while sys.platform == "linux" and process.poll() is None:
            info = signal.sigtimedwait({*_FORWARDED_SIGNALS, signal.SIGCHLD}, 0.5)
            if info and info.si_signo != signal.SIGCHLD:
                self._forward(info.si_signo, is_from_terminal=info.si_code > 0)

    def _forward(self, number: int, is_from_terminal: bool) -> None:
        name = signal.Signals(number).name
        self.received.add(name)
        if name == "SIGWINCH":
            self._stderr.copy_window_size()
        if self._process is None:
            self._received_before_start.append(number)
        elif is_from_terminal and name in _KEYBOARD_SIGNALS:
            self.typed.add(name)
        else:
            self._process.send_signal(number)


class _StderrRelay:
    """Copies the command's stderr to ours, and keeps the end of it.

    If our stderr is a terminal, the command gets a pseudo-terminal, so that its colours and progress bars still work.
    """

    def __init__(self) -> None:
        self._keyboard: _PagerKeyboard | None = None
        if sys.platform != "win32" and os.isatty(_STDERR):
            self._read_end, self.write_end = os.openpty()
            self._keyboard = _PagerKeyboard(self._read_end, self.write_end)
        else:
            self._read_end, self.write_end = os.pipe()
        self._kept = bytearray()
        self._has_command_ended = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self.copy_window_size()

    def copy_window_size(self) -> None:
        if self._keyboard:
            with contextlib.suppress(termios.error, OSError):
                termios.tcsetwinsize(self._read_end, termios.tcgetwinsize(_STDERR))

    def start(self) -> None:
        os.close(self.write_end)
        self._thread.start()

    def finish(self) -> bytes:
        """Copy what is left once the command has ended, and return the end of its stderr."""
        self._has_command_ended.set()
        self._thread.join(2 if sys.platform == "win32" else None)
        if self._keyboard:
            self._keyboard.finish()
        return bytes(self._kept)

    def _copy(self) -> None:
        # A child that outlives the command may write forever, so only so much is copied after the command's end.
        bytes_after_exit = 0
        with contextlib.suppress(OSError):  # A pseudo-terminal reports its end as an error.
            while bytes_after_exit < _MAX_BYTES_AFTER_EXIT:
                has_ended = self._has_command_ended.is_set()
                if not self._wait_for_output():
                    if has_ended:
                        return
                    continue
                data = os.read(self._read_end, 2**16)
                if not data:
                    return
                if has_ended:
                    bytes_after_exit += max(len(data), _MIN_COUNTED_READ_BYTES)
                self._write(data)

    def _wait_for_output(self) -> bool:
        """Wait briefly, and return whether there is something to read."""
        if sys.platform == "win32":
            return True  # It cannot wait on a pipe, so the read blocks instead.
        seconds = _IDLE_POLL_SECONDS
        if self._keyboard and self._keyboard.forward_keys():
            seconds = _KEY_POLL_SECONDS
        return _is_readable(self._read_end, seconds)

    def _write(self, data: bytes) -> None:
        self._kept += data
        del self._kept[:-_KEPT_STDERR_BYTES]
        with contextlib.suppress(OSError):
            while data:
                written = os.write(_STDERR, data)
                data = data[written:]


class _PagerKeyboard:
    """Forwards the user's keys to a pager such as `less`, which reads them from the terminal that its stderr is on.

    Playhead assumes that a pager is running when line input is turned off on the pseudo-terminal.
    """

    def __init__(self, read_end: int, write_end: int) -> None:
        self._pseudo_terminal = read_end
        self._modes_at_start = termios.tcgetattr(_STDERR)
        self._modes_before_pager: list[Any] | None = None
        self._is_forwarding = False
        modes = termios.tcgetattr(write_end)
        modes[_OUTPUT_MODES] &= ~termios.OPOST  # The real terminal translates line ends.
        termios.tcsetattr(write_end, termios.TCSANOW, modes)

    def forward_keys(self) -> bool:
        """Forward the keys that were typed, if a pager is waiting for them. Returns whether it still is."""
        with contextlib.suppress(termios.error, OSError):
            if not _has_line_input(self._pseudo_terminal) and is_in_foreground():
                return self._forward_typed_keys()
        self._stop_forwarding()
        return False

    def finish(self) -> None:
        if self._modes_before_pager:
            _restore_modes(self._modes_at_start)

    def _forward_typed_keys(self) -> bool:
        if _has_line_input(_STDERR):  # Line input is on at first, and again after Ctrl-Z and `fg`.
            self._start_forwarding()
        if not _is_readable(_STDERR, 0):
            return True
        keys = os.read(_STDERR, 1024)
        if b"q" in keys.lower():
            # Restore the modes before the pager exits, or else the next program would keep ours.
            self._stop_forwarding()
        os.write(self._pseudo_terminal, keys)
        return self._is_forwarding

    def _start_forwarding(self) -> None:
        """Make the real terminal deliver each key at once, with no echo."""
        self._modes_before_pager = termios.tcgetattr(_STDERR)
        self._is_forwarding = True
        modes = termios.tcgetattr(_STDERR)
        modes[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
        modes[_CONTROL_CHARACTERS][termios.VMIN] = 1
        modes[_CONTROL_CHARACTERS][termios.VTIME] = 0
        termios.tcsetattr(_STDERR, termios.TCSANOW, modes)

    def _stop_forwarding(self) -> None:
        if self._is_forwarding:
            self._is_forwarding = False
            _restore_modes(self._modes_before_pager)


def _has_line_input(terminal: int) -> bool:
    return bool(termios.tcgetattr(terminal)[_LOCAL_MODES] & termios.ICANON)


def _is_readable(descriptor: int, timeout_seconds: float) -> bool:
    readable, _, _ = select.select([descriptor], [], [], timeout_seconds)
    return bool(readable)


def _restore_modes(modes: list[Any] | None) -> None:
    if modes and is_in_foreground():
        with contextlib.suppress(termios.error):
            termios.tcsetattr(_STDERR, termios.TCSANOW, modes)
