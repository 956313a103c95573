"""Starts the benchmarks' processes in a temporary folder, with clean variables and no way to reach a real provider."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

import psutil

from playhead.schemas.settings import BUILT_IN_UPSTREAMS

CHECKOUT = Path(__file__).resolve().parents[1]
PLAYHEAD = str(Path(sys.executable).with_name("playhead"))
KEY = "sk-dummy-3f9a1c7e5b2d4086"


@dataclass
class Relay:
    """A process that listens on a port and forwards requests to the provider."""

    chat_path: ClassVar[str] = "/chat/completions"

    name: str
    process: psutil.Popen
    port: int
    playhead_key: str | None = field(default=None, kw_only=True)
    """The Playhead key that calls to the relay carry."""

    @property
    def processes(self) -> list[psutil.Process]:
        """The process and all its descendants."""
        return [self.process, *self.process.children(recursive=True)]

    def wait_until_idle(self) -> None:
        """Wait for any work that the relay does after it has responded."""

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


@dataclass
class Serve(Relay):
    """A running `playhead serve`."""

    chat_path: ClassVar[str] = "/openai/chat/completions"

    home: Path
    dashboard_url: str

    def health(self) -> dict[str, int]:
        return dict(json.loads(self.fetch("/healthz")))

    def wait_until_idle(self) -> None:
        wait_until(lambda: not self.health()["pending"], interval=0.5)

    def fetch(self, path: str) -> bytes:
        """Get a page from the dashboard, bypassing any HTTP proxy."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.dashboard_url + path, timeout=120) as response:
            return bytes(response.read())

    def time_fetch(self, path: str) -> float:
        """Return how many seconds it takes to get a page."""
        start = time.perf_counter()
        self.fetch(path)
        return time.perf_counter() - start


class Environment(contextlib.ExitStack):
    """A temporary folder with a running provider. Leaving the context ends every process that it started."""

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="playhead-benchmark-")))
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "PYTHONPATH": str(CHECKOUT)}
        self.provider_port = self.start_module("provider").port
        self.provider_url = f"http://127.0.0.1:{self.provider_port}"
        return self

    def start(self, name: str, command: Sequence[str], port: int, variables: Mapping[str, str] | None = None) -> Relay:
        """Start a command, and wait until it listens on the port."""
        log = self.folder / f"{port}.log"
        with log.open("wb") as output:
            process = psutil.Popen(
                command,
                cwd=self.folder,
                env={**self.variables, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(_kill_group, process)
        wait_until(lambda: process.poll() is not None or _is_listening(port))
        if process.poll() is not None:
            raise RuntimeError(f"{name} did not start:\n{log.read_text()}")
        return Relay(name, process, port)

    def start_bare_relay(self) -> Relay:
        return self.start_module("bare", self.provider_url)

    def start_serve(self, home_name: str = "home", settings: str = "") -> Serve:
        """Start `playhead serve`, and wait until its store is open. A home that exists already keeps its data."""
        home = self.make_home(home_name, settings)
        port = free_port()
        dashboard_port = free_port()
        command = [PLAYHEAD, "serve", f"--port={port}", f"--dashboard-port={dashboard_port}"]
        relay = self.start("Playhead", command, port, {"PLAYHEAD_HOME": str(home)})
        serve = Serve(relay.name, relay.process, port, home, f"http://127.0.0.1:{dashboard_port}")
        serve.fetch("/api/runs?limit=1")
        return serve

    def make_home(self, name: str, settings: str = "") -> Path:
        """Create a home whose settings send every built-in upstream to the provider."""
        home = self.folder / name
        home.mkdir(exist_ok=True)
        upstreams = "".join(f'{upstream} = {{ url = "{self.provider_url}" }}\n' for upstream in BUILT_IN_UPSTREAMS)
        (home / "playhead.toml").write_text(f"[upstreams]\n{upstreams}\n{settings}")
        return home

    def start_module(self, name: str, *arguments: str) -> Relay:
        """Start a server among the benchmarks. It gets its port as its first argument."""
        port = free_port()
        return self.start(name, [sys.executable, "-m", f"benchmarks.{name}", str(port), *arguments], port)


def cpu_seconds(*processes: psutil.Process) -> float:
    """Add up the user and system time of processes, and of their children that have ended."""
    times = [process.cpu_times() for process in processes]
    return sum(used.user + used.system + used.children_user + used.children_system for used in times)


def wait_until(condition: Callable[[], object], interval: float = 0.1, timeout: float = 1800) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {timeout} s")
        time.sleep(interval)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _kill_group(process: psutil.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
