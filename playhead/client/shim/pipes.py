"""Plumbing for talking to other processes: lines over file descriptors, and exit codes.

It bypasses `sys.stdin` and `sys.stdout`, because Python aborts at exit if a daemon thread holds one of their locks.
"""

import contextlib
import io
import os
import select
from collections.abc import Iterator

STDIN = 0
STDOUT = 1
_STDERR = 2
_BUFFER_SIZE = 2**16


class LineRefusedError(Exception):
    """The client's line must not reach the server. The client gets `response` instead."""

    def __init__(self, response: bytes) -> None:
        self.response = response


def iter_lines(descriptor: int) -> Iterator[bytes]:
    """Iterate over lines of any length, with their line breaks, until the input ends or fails."""
    return iter(io.BufferedReader(_BlockingReader(descriptor), _BUFFER_SIZE))


class _BlockingReader(io.RawIOBase):
    """Waits for data even if another process that shares the descriptor has made it non-blocking."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while True:
            try:
                data = os.read(self._descriptor, min(len(buffer), _BUFFER_SIZE))
            except BlockingIOError:
                select.select([self._descriptor], [], [])
            except OSError:
                return 0
            else:
                buffer[: len(data)] = data
                return len(data)


def write_all(descriptor: int, data: bytes) -> None:
    """Write all the data, waiting if the descriptor is non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            written = os.write(descriptor, rest)
        except BlockingIOError:
            select.select([], [descriptor], [])
        else:
            rest = rest[written:]


def warn(message: str) -> None:
    """Write a line to stderr, if that is still open."""
    with contextlib.suppress(OSError):
        write_all(_STDERR, f"playhead: {message}\n".encode("utf-8", "replace"))


def shell_exit_code(returncode: int) -> int:
    """Convert a return code to the form that is recorded. After signal N, `subprocess` gives -N and a shell 128 + N."""
    if returncode < 0:
        return 128 - returncode
    return returncode
