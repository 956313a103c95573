"""Runs the real MCP server, and passes every line between it and the client unchanged.

If recording fails, the lines still pass. Only the calls of a stopped run are held back. The client is waiting, so this
module starts the server first, and only then imports the code that records.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING

from playhead.client.shim.pipes import STDIN, STDOUT, LineRefusedError, iter_lines, shell_exit_code, warn, write_all

if TYPE_CHECKING:
    from playhead.client.shim.log import RpcMatcher

_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_DRAIN_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


def relay_to_server(name: str, command: Sequence[str], proxy_url: str | None) -> int:
    """Run and record the server until it exits. Return its exit code, which is negative after a signal."""
    return _LiveRelay(name).run(command, proxy_url)


class _LiveRelay:
    """Passes lines both ways, with a thread for each direction, and records each line before passing it on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._server: subprocess.Popen[bytes] | None = None
        self._early_signals: list[int] = []  # those that arrived before the server had started
        self._client_left = False
        self._stdout_mutex = threading.Lock()

        self._matcher: RpcMatcher | None = None
        self._matcher_mutex = threading.Lock()
        self._has_warned = False

        self._is_forwarding_response = False
        self._forwarded_responses = 0

    def run(self, command: Sequence[str], proxy_url: str | None) -> int:
        self._install_signal_handlers()
        server = start_server(command)
        self._server = server
        for number in self._early_signals:
            server.send_signal(number)
        self._start_recording(command, proxy_url)  # The server starts up meanwhile.

        threading.Thread(target=self._forward_requests, args=(server.stdin,), daemon=True).start()
        responses = threading.Thread(target=self._forward_responses, args=(server.stdout,), daemon=True)
        responses.start()
        returncode = server.wait()
        self._drain(responses)

        if self._matcher:
            with self._recording():
                self._matcher.close(shell_exit_code(returncode), self._client_left)
        return returncode

    def _install_signal_handlers(self) -> None:
        for name in _FORWARDED_SIGNALS:
            number = getattr(signal, name, None)  # Windows lacks some.
            if number is not None and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._forward_signal)

    def _forward_signal(self, number: int, frame: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            self._client_left = True
        if self._server:
            self._server.send_signal(number)
        else:
            self._early_signals.append(number)

    def _start_recording(self, command: Sequence[str], proxy_url: str | None) -> None:
        with self._recording():
            from playhead.client.shim.log import RpcMatcher, open_exchange_log

            self._matcher = RpcMatcher(open_exchange_log(self._name, command, proxy_url))

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Lock the matcher for the block. An error in the block is swallowed, and only the first error logs a warning.
        `LineRefusedError` still propagates.
        """
        with self._matcher_mutex:
            try:
                yield
            except LineRefusedError:
                raise
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    warn(f"the MCP server '{self._name}' works, but is not fully recorded: {error}")

    def _forward_requests(self, server_stdin: IO[bytes]) -> None:
        with contextlib.suppress(OSError), server_stdin:
            for line in iter_lines(STDIN):
                self._forward_request(line, server_stdin)
            self._client_left = True

    def _forward_request(self, line: bytes, server_stdin: IO[bytes]) -> None:
        try:
            if self._matcher and line.strip():
                with self._recording():
                    self._matcher.add_client_line(line)
        except LineRefusedError as refusal:
            self._write_to_client(refusal.response + b"\n")
        else:
            write_all(server_stdin.fileno(), line)

    def _forward_responses(self, server_stdout: IO[bytes]) -> None:
        # If the client's pipe breaks, closing the server's stdout passes the broken pipe on to the server.
        with contextlib.suppress(OSError), server_stdout:
            for line in iter_lines(server_stdout.fileno()):
                self._is_forwarding_response = True
                if self._matcher and line.strip():
                    with self._recording():
                        self._matcher.add_server_line(line)
                self._write_to_client(line)
                self._forwarded_responses += 1
                self._is_forwarding_response = False
        self._is_forwarding_response = False

    def _write_to_client(self, line: bytes) -> None:
        with self._stdout_mutex:
            write_all(STDOUT, line)

    def _drain(self, responses: threading.Thread) -> None:
        """Wait for the lines that the server left in the pipe, but do not wait for a child of the server that keeps the
        pipe open.
        """
        while responses.is_alive():
            count_before = self._forwarded_responses
            responses.join(_DRAIN_SECONDS)
            if self._forwarded_responses == count_before and not self._is_forwarding_response:
                return


def start_server(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Start a server with pipes for stdin and stdout. It keeps this process's environment and stderr."""
    if sys.platform == "win32":  # There, npx is really npx.cmd.
        import shutil

        command = [shutil.which(command[0]) or command[0], *command[1:]]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, preexec_fn=_die_with_parent()
    )


def _die_with_parent() -> Callable[[], object] | None:
    """Return a function that asks Linux to kill the server when the shim dies, as SIGKILL cannot be forwarded."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return None


def exit_like_server(returncode: int) -> None:
    """End this process the way the server ended. It exits at once, because a thread may still wait for the client."""
    if returncode < 0:
        with contextlib.suppress(OSError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    os._exit(shell_exit_code(returncode))
