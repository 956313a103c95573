"""Lines in and out of file descriptors, past Python's own streams, which a daemon thread must not hold at exit."""

import contextlib
import io
import os
import select
from collections.abc import Iterator

_BUFFER = 2**16


class LineRefusedError(Exception):
    """The client's line must not reach the server. `reply` is what the client gets for it."""

    def __init__(self, reply: bytes) -> None:
        self.reply = reply


class _Patient(io.RawIOBase):
    """It waits even if whoever shares the descriptor has made it non-blocking."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        while True:
            try:
                data = os.read(self._descriptor, min(len(buffer), _BUFFER))
            except BlockingIOError:
                select.select([self._descriptor], [], [])
            except OSError:
                return 0
            else:
                buffer[: len(data)] = data
                return len(data)


def lines_of(descriptor: int) -> Iterator[bytes]:
    return iter(io.BufferedReader(_Patient(descriptor), _BUFFER))


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def warn(message: str) -> None:
    with contextlib.suppress(OSError):
        write_all(2, f"playhead: {message}\n".encode("utf-8", "replace"))
