"""Kills the commands that Playhead started if Playhead itself is killed, so that no command runs on unrecorded.

SIGKILL cannot be caught, so this takes a second process. It runs this file, and reads a process id from each line of
its input: positive when a command starts, and negated when it has ended. The input ends when Playhead does.

An orphaned process is no longer in the command's process tree, so the reaper finds it by an inherited environment
variable.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import psutil

_VARIABLE = "PLAYHEAD_COMMAND_ID"
_GRACE_SECONDS = 3


class Reaper:
    """Starts the second process, and tells it which commands are running."""

    def __init__(self) -> None:
        self._id = secrets.token_hex(8)
        self.variables = {_VARIABLE: self._id}
        """Variables to add to a command's environment, by which its orphans can be found."""

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self._id],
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

    def end_survivors(self) -> None:
        """End the processes that a command left running. A shell does not pass a termination signal to its children."""
        import psutil

        survivors = _find_processes(self._id)
        for process in survivors:
            with contextlib.suppress(psutil.Error):
                process.terminate()
        psutil.wait_procs(survivors, _GRACE_SECONDS)
        _kill(_find_processes(self._id))

    def _send(self, number: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % number)


def _find_processes(command_id: str) -> list["psutil.Process"]:
    """Return the processes that have inherited a command's id."""
    import psutil

    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get(_VARIABLE) == command_id]


def _kill(processes: list["psutil.Process"]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _kill_with_descendants(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        command = psutil.Process(pid)
        _kill([command, *command.children(recursive=True)])
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # Only some commands have a process group of their own.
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
    if running:
        _kill(_find_processes(sys.argv[1]))


if __name__ == "__main__":
    _main()
