"""Measures Playhead's fixed costs: an offline replay, starting a command, and an idle server."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.client import send_requests
from benchmarks.conversations import agent_loop
from benchmarks.environment import PLAYHEAD, Environment, cpu_seconds
from benchmarks.figures import Figure, at_most

_ROUNDS = 9
_IDLE_SECONDS = 30
_MCP_REQUEST = b'{"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {}}\n'
_MCP_SERVER = ["sh", "-c", """read line; echo '{"jsonrpc": "2.0", "id": 0, "result": {}}'; read line"""]


@dataclass
class CommandTimer:
    """Runs commands in one folder, and returns their times in seconds."""

    folder: Path
    variables: dict[str, str]

    def time_command(self, *command: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, check=True)
        return time.perf_counter() - start

    def time_first_mcp_response(self) -> float:
        start = time.perf_counter()
        command = [PLAYHEAD, "mcp", "tools", "--", *_MCP_SERVER]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=self.variables, stdin=pipe, stdout=pipe, bufsize=0) as process:
            assert process.stdin
            assert process.stdout
            process.stdin.write(_MCP_REQUEST)
            assert b"result" in process.stdout.readline()
            return time.perf_counter() - start


def measure(environment: Environment) -> Iterator[Figure]:
    home = environment.make_home("commands")
    variables = environment.variables | {"PLAYHEAD_HOME": str(home), "OPENAI_BASE_URL": environment.provider_url}
    timer = CommandTimer(environment.folder, variables)
    yield _measure_replay(timer)
    yield at_most("`playhead --help`", _median(lambda: timer.time_command(PLAYHEAD, "--help")), 0.3, " s")
    seconds = _median(timer.time_first_mcp_response)
    yield at_most("`playhead mcp`, until its server's first response", seconds, 0.3, " s")
    yield _measure_idle_server(environment)


def _measure_replay(timer: CommandTimer) -> Figure:
    (timer.folder / "requests").write_bytes(b"\n".join(agent_loop(0)))
    agent = [sys.executable, "-m", "benchmarks.agent", "requests"]
    timer.time_command(PLAYHEAD, "run", "--save", "tape.jsonl", "--", *agent)
    replay = [PLAYHEAD, "replay", "tape.jsonl", "--", *agent]
    added = _median(lambda: timer.time_command(*replay) - timer.time_command(*agent))
    return at_most("offline replay of an agent loop of 50 calls, on top of the agent's own time", added, 1, " s")


def _measure_idle_server(environment: Environment) -> Figure:
    serve = environment.start_serve()
    send_requests(serve, agent_loop(0))
    serve.wait_until_idle()
    before = cpu_seconds(*serve.processes)
    time.sleep(_IDLE_SECONDS)
    percent = (cpu_seconds(*serve.processes) - before) / _IDLE_SECONDS * 100
    return at_most("`serve`, idle", percent, 2, "% of a core", digits=1)


def _median(time_once: Callable[[], float]) -> float:
    return statistics.median(time_once() for _ in range(_ROUNDS))
