"""Kills the commands that Playhead has started if Playhead itself is killed, so that none goes on unrecorded.

SIGKILL cannot be caught, so this takes a second process. It runs this file, and reads a process id from each line of
its input: above zero when a command starts, and below zero when it has ended. The input ends when Playhead does.
"""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Self


class Reaper:
    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self

    def __exit__(self, *error: object) -> None:
        self._process.communicate()

    def watch(self, pid: int) -> None:
        self._send(pid)

    def forget(self, pid: int) -> None:
        self._send(-pid)

    def _send(self, number: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % number)


def _kill_with_descendants(pid: int) -> None:
    import psutil

    processes = []
    with contextlib.suppress(psutil.Error):
        command = psutil.Process(pid)
        processes = [command, *command.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # only some commands have a process group of their own
            os.killpg(pid, signal.SIGKILL)


def _main() -> None:
    running: set[int] = set()
    for number in map(int, sys.stdin):
        if number > 0:
            running.add(number)
        else:
            running.discard(-number)
    for pid in running:
        _kill_with_descendants(pid)


if __name__ == "__main__":
    _main()
