"""Starts and supervises the child process of `playhead serve`, which runs the recorder and the dashboard.

The proxy's process imports this module, so it must not import the store or the web framework. It sends the child
messages as lines of JSON on the child's standard input, which works even when the disk or the store fails.
"""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from datetime import datetime

import msgspec
from msgspec.structs import replace

from playhead.proxy.access import Access
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)

_RESTART_DELAY_SECONDS = 1.0
_STATUS_INTERVAL_SECONDS = 1.0


class StartupMessage(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """The child's settings, which it gets when it starts and again after each reload.

    They are not command-line arguments, because a URL may hold a password.
    """

    home: str
    config: Config
    is_demo: bool
    base_urls: dict[str, str]
    access: Access
    configured_at: datetime = msgspec.field(default_factory=now)
    """When the proxy took these settings, which is a moment before the child gets them."""
    address: tuple[str, int] = ("", 0)
    listener: int | None = None
    """The descriptor of the dashboard's inherited socket. On Windows it is None, and the child listens on `address`."""


class ProxyStatus(msgspec.Struct, frozen=True, tag=True):
    """The counters that only the proxy has, for the dashboard's metrics and warnings."""

    relayed: int = 0
    connections: int = 0
    refused: dict[str, int] = msgspec.field(default_factory=dict)
    unfiled_drops: int = 0
    """Calls that were not recorded while the disk was too full even to count them."""


class RecorderProcess:
    """The child process. It starts at once, and is restarted whenever it dies."""

    def __init__(self, startup: StartupMessage, listener: socket.socket, get_status: Callable[[], ProxyStatus]) -> None:
        self._startup = replace(startup, address=listener.getsockname()[:2])
        if sys.platform == "win32":  # a child cannot inherit the socket there
            listener.close()
        else:
            self._startup = replace(self._startup, listener=listener.fileno())
        self._get_status = get_status
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._process = self._start()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def configure(self, config: Config, base_urls: dict[str, str]) -> None:
        """Pass reloaded settings on to the child."""
        with self._lock:
            self._startup = replace(self._startup, config=config, base_urls=base_urls, configured_at=now())
            if not self._stopping.is_set():
                _send(self._process, self._startup)

    def stop(self) -> None:
        """Tell the child to end, and wait until it has stored the rest of the journal."""
        with self._lock:
            self._stopping.set()
            self._close_stdin()
        self._supervisor.join()

    def kill(self) -> None:
        """End the child at once. What it has not stored stays in the journal."""
        self._stopping.set()
        self._process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        inherited = [] if self._startup.listener is None else [self._startup.listener]
        # With -P, a playhead.py or yarl.py in the user's folder cannot shadow a real module.
        command = [sys.executable, "-P", "-m", "playhead.dashboard"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=inherited)
        _send(process, self._startup)
        return process

    def _close_stdin(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _supervise(self) -> None:
        while True:
            exit_code = self._send_status_until_exit()
            if not self._stopping.is_set():
                log.error("the recorder ended with %d; starting it again. Calls wait in the journal.", exit_code)
            self._stopping.wait(_RESTART_DELAY_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._close_stdin()
                try:
                    self._process = self._start()
                except OSError as error:
                    log.error("cannot start the recorder: %s", error.strerror)

    def _send_status_until_exit(self) -> int:
        """Send the proxy's status whenever it has changed, and return the child's exit code once it ends."""
        process = self._process
        waiter = threading.Thread(target=process.wait, daemon=True)  # `wait` with a timeout would poll
        waiter.start()

        last_sent = ProxyStatus()
        while True:
            waiter.join(_STATUS_INTERVAL_SECONDS)
            if not waiter.is_alive():
                return process.returncode
            with self._lock:
                if self._stopping.is_set():
                    continue
                status = self._get_status()
                if status != last_sent:
                    _send(process, status)
                    last_sent = status


def _send(process: "subprocess.Popen[bytes]", message: StartupMessage | ProxyStatus) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError, ValueError):  # the child has ended, or its input has been closed
        process.stdin.write(msgspec.json.encode(message) + b"\n")
        process.stdin.flush()
