"""Starts the recorder's process for `serve`, and starts it again if it dies. The proxy imports this, so it is light."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from playhead.proxy.access import Access
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)

_RESTART_SECONDS = _PULSE_SECONDS = 1.0


class StartupMessage(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Sent as one line on standard input, since a URL may hold a password, and again after a reload."""

    home: str
    config: Config
    is_demo: bool
    base_urls: dict[str, str]
    access: Access
    address: tuple[str, int] = ("", 0)
    listener: int | None = None  # the inherited socket, where the system passes one on


class ProxyStatus(msgspec.Struct, frozen=True, tag=True):
    """What only the proxy knows. It takes the same way, which needs neither the disk nor the store."""

    relayed: int = 0
    connections: int = 0
    refused: dict[str, int] = msgspec.field(default_factory=dict)
    unfiled_drops: int = 0  # those for whose count the disk had no room either


class RecorderProcess:
    def __init__(self, briefing: StartupMessage, listener: socket.socket, pulse: Callable[[], ProxyStatus]) -> None:
        address, descriptor = listener.getsockname()[:2], None if sys.platform == "win32" else listener.fileno()
        if descriptor is None:
            listener.close()
        self._briefing = replace(briefing, address=address, listener=descriptor)
        self._pulse = pulse
        self._stopping = threading.Event()
        self._mutex = threading.Lock()
        self._process = self._start()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def configure(self, config: Config, base_urls: dict[str, str]) -> None:
        with self._mutex:
            self._briefing = replace(self._briefing, config=config, base_urls=base_urls)
            if not self._stopping.is_set():
                _tell(self._process, self._briefing)

    def stop(self) -> None:
        """Returns once it has drained the journal."""
        with self._mutex:
            self._stopping.set()
            self._close_input()
        self._keeper.join()

    def kill(self) -> None:
        """What it has not stored stays in the journal."""
        self._stopping.set()
        self._process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        shared = [] if self._briefing.listener is None else [self._briefing.listener]
        # -P: a playhead.py or yarl.py in the user's folder must not take a module's place.
        command = [sys.executable, "-P", "-m", "playhead.dashboard"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=shared)
        _tell(process, self._briefing)
        return process

    def _close_input(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.close()

    def _keep(self) -> None:
        while True:
            code = self._attend()
            if not self._stopping.is_set():
                log.error("the recorder ended with %d; starting it again. Calls wait in the journal.", code)
            self._stopping.wait(_RESTART_SECONDS)
            with self._mutex:
                if self._stopping.is_set():
                    return
                self._close_input()
                try:
                    self._process = self._start()
                except OSError as error:
                    log.error("cannot start the recorder: %s", error.strerror)

    def _attend(self) -> int:
        """Until the process ends."""
        ended, told, process = threading.Event(), ProxyStatus(), self._process

        def wait() -> None:
            process.wait()
            ended.set()

        threading.Thread(target=wait, daemon=True).start()
        while not ended.wait(_PULSE_SECONDS):
            with self._mutex:
                if not self._stopping.is_set() and (pulse := self._pulse()) != told:
                    _tell(process, told := pulse)
        return process.returncode


def _tell(process: "subprocess.Popen[bytes]", news: StartupMessage | ProxyStatus) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError, ValueError):
        process.stdin.write(msgspec.json.encode(news) + b"\n")
        process.stdin.flush()
