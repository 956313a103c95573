"""`playhead run` in a terminal."""

import contextlib
import os
import pty
import signal
import sys
import termios

import pytest

from support.http import PATIENCE, wait_for
from support.processes import PLAYHEAD

TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)
TERMINAL_USER = """
import os, signal, sys
signals = []
signal.signal(signal.SIGINT, lambda *_: (signals.append(1), os.write(1, b"interrupted\\n")))
print("terminals", *map(os.isatty, range(3)), os.get_terminal_size(2).columns, file=sys.stderr)
typed = input()
print("typed", typed, "after", len(signals))
"""
PAGER = """
import os, termios, tty
keys = os.open(os.ttyname(2), os.O_RDONLY | os.O_NOCTTY)
before = termios.tcgetattr(keys)
tty.setcbreak(keys)
key = os.read(keys, 1)
termios.tcsetattr(keys, termios.TCSANOW, before)
os.write(2, b"closed")
print("got", key.decode(), "then", input())
"""


class Terminal:
    def __init__(self, workspace):
        self.screen, self.device = pty.openpty()
        self._workspace, self._shown = workspace, bytearray()
        termios.tcsetwinsize(self.device, (30, 123))
        os.set_blocking(self.screen, False)

    def run(self, code):
        command = [sys.executable, "-c", TAKE_TERMINAL, *PLAYHEAD, "run", "--", sys.executable, "-c", code]
        return self._workspace.spawn(command, stdin=self.device, stdout=self.device, stderr=self.device)

    def type(self, keys):
        os.write(self.screen, keys)

    def shows(self, text):
        with contextlib.suppress(BlockingIOError):
            self._shown += os.read(self.screen, 4096)
        return text in self._shown

    def reads_lines(self):
        return bool(termios.tcgetattr(self.device)[3] & termios.ICANON)


@pytest.fixture
def terminal(workspace):
    terminal = Terminal(workspace)
    yield terminal
    os.close(terminal.screen)
    os.close(terminal.device)


def test_the_command_keeps_the_terminal_and_gets_one_ctrl_c(terminal):
    process = terminal.run(TERMINAL_USER)
    wait_for(lambda: terminal.shows(b"terminals True True True 123\r\n"))
    terminal.type(b"\x03")
    wait_for(lambda: terminal.shows(b"interrupted"))
    terminal.type(b"yes\n")
    wait_for(lambda: terminal.shows(b"model calls"))
    assert terminal.shows(b"typed yes after 1")
    assert process.wait(PATIENCE) == 0


def test_ctrl_c_that_ends_the_command_also_ends_a_shells_loop(terminal):
    process = terminal.run("import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); print('ready'); input()")
    wait_for(lambda: terminal.shows(b"ready"))
    terminal.type(b"\x03")
    wait_for(lambda: terminal.shows(b"failed (exit 130)"))
    assert process.wait(PATIENCE) == -signal.SIGINT


@pytest.mark.parametrize("key", [b"q", b"x"])
def test_a_pager_gets_its_keys_and_gives_the_keyboard_back(terminal, key):
    process = terminal.run(PAGER)
    wait_for(lambda: not terminal.reads_lines())
    terminal.type(key)
    wait_for(lambda: terminal.shows(b"closed"))
    wait_for(terminal.reads_lines)
    terminal.type(b"more\n")
    wait_for(lambda: terminal.shows(b"model calls"))
    assert terminal.shows(b"got %b then more" % key)
    assert process.wait(PATIENCE) == 0
