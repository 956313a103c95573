"""Starts and supervises the process in which `serve` applies evaluators. `evaluator_process.py` is that process.

It is a process of its own, with a low priority, so that reading long runs never delays the recorder. It exists only
while the settings have an evaluator, and new settings replace it.
"""

import contextlib
import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from playhead.config.home import Home
from playhead.dashboard.launch import StartupMessage
from playhead.evals.online.selection import update_start_times
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5.0
_STOP_SECONDS = 5.0
_RETRY_SECONDS = 30.0


class EvaluatorStartup(msgspec.Struct, frozen=True):
    """What the process reads from the first line of its standard input. It ends when that input does."""

    home: str
    config: Config
    is_demo: bool
    added_at: dict[str, datetime]
    """When each evaluator was added to the settings."""


class EvaluatorProcess:
    """Keeps the process running with the latest settings. Its methods may be called from any thread."""

    def __init__(self, startup: StartupMessage) -> None:
        self._startup = startup
        self._is_stopping = False
        self._changed = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="evaluators", daemon=True)

    def start(self) -> None:
        self._supervisor.start()

    def configure(self, startup: StartupMessage) -> None:
        """Replace the process, if the settings have changed."""
        if startup.config != self._startup.config:
            self._startup = startup
            self._changed.set()

    def stop(self) -> None:
        """End the process. The next `serve` takes up the evaluations that this interrupts."""
        self._is_stopping = True
        self._changed.set()
        if self._supervisor.is_alive():
            self._supervisor.join()

    def _supervise(self) -> None:
        while True:
            self._changed.clear()
            if self._is_stopping:
                return
            try:
                self._run_until_changed(self._startup)
            except (PlayheadError, OSError) as error:
                log.error("cannot start the evaluators: %s", error)
                self._changed.wait(_RETRY_SECONDS)

    def _run_until_changed(self, startup: StartupMessage) -> None:
        added_at = update_start_times(Home(Path(startup.home)), startup.config, startup.configured_at)
        if not added_at:
            self._changed.wait()
            return
        with _run_process(EvaluatorStartup(startup.home, startup.config, startup.is_demo, added_at)) as process:
            while not self._changed.wait(_CHECK_SECONDS):
                if process.poll() is not None:
                    log.error("the evaluators' process ended with %d; starting it again.", process.returncode)
                    return


@contextlib.contextmanager
def _run_process(startup: EvaluatorStartup) -> Iterator["subprocess.Popen[bytes]"]:
    command = [sys.executable, "-P", "-m", "playhead.dashboard.evaluator_process"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE)
    assert process.stdin
    try:
        process.stdin.write(msgspec.json.encode(startup) + b"\n")
        process.stdin.flush()
        yield process
    finally:
        with contextlib.suppress(OSError):
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
        process.wait()
