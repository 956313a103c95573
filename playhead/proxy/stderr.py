"""Stands between a command and our stderr, to keep the end of what it writes there."""

import contextlib
import os
import select
import sys
import threading
from typing import Any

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
