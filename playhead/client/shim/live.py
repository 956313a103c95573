"""Runs the real server, and passes every line on as it is.

Whatever befalls the recording, the lines still pass. Only a stopped run's calls are held back.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING

from playhead.client.exit_codes import as_in_a_shell
from playhead.client.shim.pipes import LineRefusedError, lines_of, warn, write_all

if TYPE_CHECKING:
    from playhead.client.shim.log import RpcMatcher

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_ENDING = (signal.SIGINT, signal.SIGTERM)
_LAST_WORDS_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


class _Recording:
    def __init__(self, name: str) -> None:
        self.client_left = False
        self._name = name
        self._conversation: RpcMatcher | None = None
        self._mutex = threading.Lock()
        self._stdout = threading.Lock()
        self._has_warned = False

    def start(self, command: Sequence[str], url: str | None) -> None:
        try:
            from playhead.client.shim.log import RpcMatcher, open_book

            self._conversation = RpcMatcher(open_book(self._name, command, url))
        except Exception as error:
            self._warn(error)

    def note(self, what: "Callable[[RpcMatcher], None]") -> None:
        with self._mutex:
            try:
                if self._conversation:
                    what(self._conversation)
            except LineRefusedError:
                raise
            except Exception as error:
                self._warn(error)

    def write_to_client(self, line: bytes) -> None:
        with self._stdout:
            write_all(1, line)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"the MCP server '{self._name}' works, but is not fully recorded: {error}")


def relay(name: str, command: Sequence[str], url: str | None) -> int:
    """Returns the server's exit code, which is negative after a signal."""
    recording, started, early = _Recording(name), list[subprocess.Popen[bytes]](), list[int]()

    def pass_on(number: int, _: object) -> None:
        recording.client_left |= number in _ENDING
        if started:
            started[0].send_signal(number)
        else:
            early.append(number)

    for number in (signal.Signals[name] for name in _PASSED_ON if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    started.append(server := start_server(command))
    for waiting in early:
        server.send_signal(waiting)
    recording.start(command, url)  # while the server is starting too
    assert server.stdin
    assert server.stdout
    replies = _Replies(server.stdout, recording)
    threading.Thread(target=_pass_requests, args=(server.stdin, recording), daemon=True).start()
    replies.start()
    code = server.wait()
    replies.finish()
    recording.note(lambda talk: talk.close(as_in_a_shell(code), recording.client_left))
    return code


def start_server(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    if sys.platform == "win32":  # where npx is npx.cmd
        import shutil

        command = [shutil.which(command[0]) or command[0], *command[1:]]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, preexec_fn=_tie())


def _tie() -> Callable[[], object] | None:
    """SIGKILL cannot be caught and passed on, but Linux will send it to a child whose parent has died."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return None


def _pass_requests(server: IO[bytes], recording: _Recording) -> None:
    with contextlib.suppress(OSError), server:
        for line in lines_of(0):
            try:
                if line.strip():
                    recording.note(lambda talk: talk.sent(line))  # noqa: B023 - it is called at once
            except LineRefusedError as refusal:
                recording.write_to_client(refusal.reply + b"\n")
            else:
                write_all(server.fileno(), line)
        recording.client_left = True


class _Replies(threading.Thread):
    def __init__(self, server: IO[bytes], recording: _Recording) -> None:
        super().__init__(daemon=True)
        self._server = server
        self._recording = recording
        self._is_busy = False
        self._bytes = 0

    def run(self) -> None:
        with contextlib.suppress(OSError), self._server:  # closed, it gives the server the broken pipe that we got
            for line in lines_of(self._server.fileno()):
                self._is_busy = True
                if line.strip():
                    self._recording.note(lambda talk: talk.received(line))  # noqa: B023 - it is called at once
                self._recording.write_to_client(line)
                self._is_busy, self._bytes = False, self._bytes + len(line)
        self._is_busy = False

    def finish(self) -> None:
        """Waits for what the server left in the pipe, but not for a child of its own that still holds that."""
        while self.is_alive():
            before = self._bytes
            self.join(_LAST_WORDS_SECONDS)
            if self._bytes == before and not self._is_busy:
                return


def end_as(code: int) -> None:
    """Ends this process as the server ended, at once: a thread may still be waiting for the client."""
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(as_in_a_shell(code))
