"""Starts the recorder's process for `serve`, and starts it again if it dies. The proxy imports this, so it is light."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading

import msgspec
from msgspec.structs import replace

from playhead.schemas.config import Config

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


class Briefing(msgspec.Struct, frozen=True):
    """Sent as one line on standard input, since a URL may hold a password, and again after a reload."""

    home: str
    config: Config
    is_demo: bool
    base_urls: dict[str, str]
    host: str
    port: int
    listener: int | None  # the inherited socket, where the system passes one on


class RecorderProcess:
    def __init__(
        self, home: str, config: Config, base_urls: dict[str, str], listener: socket.socket, is_demo: bool
    ) -> None:
        host, port = listener.getsockname()[:2]
        descriptor = None if sys.platform == "win32" else listener.fileno()
        if descriptor is None:
            listener.close()
        self._briefing = Briefing(home, config, is_demo, base_urls, host, port, descriptor)
        self._stopping = threading.Event()
        self._mutex = threading.Lock()
        self._process = self._start()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def configure(self, config: Config, base_urls: dict[str, str]) -> None:
        with self._mutex:
            self._briefing = replace(self._briefing, config=config, base_urls=base_urls)
            if not self._stopping.is_set():
                self._brief(self._process)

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
        self._brief(process)
        return process

    def _brief(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(self._briefing) + b"\n")
            process.stdin.flush()

    def _close_input(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.close()

    def _keep(self) -> None:
        while True:
            code = self._process.wait()
            if not self._stopping.is_set():
                log.error("the recorder ended with %d; starting it again. Calls wait in the journal.", code)
            self._stopping.wait(_RESTART_SECONDS)
            with self._mutex:
                if self._stopping.is_set():
                    return
                self._close_input()
                self._process = self._start()
