"""Real processes in a temporary folder, with a clean environment and no way to a real provider."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from playhead.schemas.settings import BUILT_IN_UPSTREAMS

CHECKOUT = Path(__file__).resolve().parents[1]
PLAYHEAD = [str(Path(sys.executable).with_name("playhead"))]
KEY = "sk-dummy-3f9a1c7e5b2d4086"


def wait_until(condition: Callable[[], object], every: float = 0.1, seconds: float = 1800) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(every)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def fetch(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=120) as reply:
        return bytes(reply.read())


def seconds_for(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cpu_of(*processes: psutil.Process) -> float:
    """Seconds of user and system time, with those of children that have ended."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


@dataclass
class Relay:
    """Something that listens on a port, and passes calls on to the provider."""

    name: str
    process: psutil.Popen
    port: int

    @property
    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def settle(self) -> None:
        """Waits until the work for the calls so far is done."""

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


@dataclass
class Serve(Relay):
    home: Path
    dashboard: str

    def health(self) -> dict[str, int]:
        return dict(json.loads(fetch(f"{self.dashboard}/healthz")))

    def settle(self) -> None:
        wait_until(lambda: not self.health()["pending"], every=0.5)


class Lab(contextlib.ExitStack):
    """Whatever it starts ends with it."""

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="playhead-benchmark-")))
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "PYTHONPATH": str(CHECKOUT)}
        self.provider_port = self._module("provider").port
        self.provider = f"http://127.0.0.1:{self.provider_port}"
        return self

    def start(self, name: str, command: Sequence[str], port: int, more: Mapping[str, str] | None = None) -> Relay:
        log = self.folder / f"{port}.log"
        with log.open("wb") as output:
            process = psutil.Popen(
                command,
                cwd=self.folder,
                env={**self.environment, **(more or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(_end, process)
        wait_until(lambda: process.poll() is not None or _listens(port))
        if process.poll() is not None:
            raise RuntimeError(f"{name} did not start:\n{log.read_text()}")
        return Relay(name, process, port)

    def bare(self) -> Relay:
        return self._module("bare", self.provider)

    def home(self, name: str) -> Path:
        """Its settings send every built-in upstream to the provider."""
        (home := self.folder / name).mkdir(exist_ok=True)
        upstreams = "".join(f'{one} = {{ url = "{self.provider}" }}\n' for one in BUILT_IN_UPSTREAMS)
        (home / "playhead.toml").write_text(f"[upstreams]\n{upstreams}")
        return home

    def serve(self, name: str = "home", settings: str = "") -> Serve:
        home, port, pages = self.home(name), free_port(), free_port()
        with (home / "playhead.toml").open("a") as file:
            file.write(settings)
        command = [*PLAYHEAD, "serve", f"--port={port}", f"--dashboard-port={pages}"]
        started = self.start("Playhead", command, port, {"PLAYHEAD_HOME": str(home)})
        serve = Serve(started.name, started.process, port, home, f"http://127.0.0.1:{pages}")
        fetch(f"{serve.dashboard}/api/runs?limit=1")  # it answers once the store is open
        return serve

    def _module(self, name: str, *arguments: str) -> Relay:
        port = free_port()
        return self.start(name, [sys.executable, "-m", f"benchmarks.{name}", str(port), *arguments], port)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _end(process: psutil.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
