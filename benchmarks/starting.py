"""What Playhead costs with next to nothing to do: a replay, a start, and idling."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from benchmarks import conversations
from benchmarks.calling import call_in_turn
from benchmarks.figures import Figure, at_most
from benchmarks.lab import PLAYHEAD, Lab, cpu_of, seconds_for

_ROUNDS, _IDLE_SECONDS = 9, 30
_HELLO = b'{"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {}}\n'
_SERVER = ["sh", "-c", """read line; echo '{"jsonrpc": "2.0", "id": 0, "result": {}}'; read line"""]


def measure(lab: Lab) -> Iterator[Figure]:
    environment = lab.environment | {"PLAYHEAD_HOME": str(lab.home("commands")), "OPENAI_BASE_URL": lab.provider}

    def run(*command: str) -> float:
        work = functools.partial(subprocess.run, command, cwd=lab.folder, env=environment, capture_output=True)
        return seconds_for(lambda: work(check=True))

    def first_reply() -> float:
        began, command = time.perf_counter(), [*PLAYHEAD, "mcp", "tools", "--", *_SERVER]
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as shim:
            assert shim.stdin
            assert shim.stdout
            shim.stdin.write(_HELLO)
            assert b"result" in shim.stdout.readline()
            return time.perf_counter() - began

    (lab.folder / "requests").write_bytes(b"\n".join(conversations.requests(0)))
    agent = [sys.executable, "-m", "benchmarks.agent", "requests"]
    run(*PLAYHEAD, "run", "--save", "tape.jsonl", "--", *agent)
    added = _median(lambda: run(*PLAYHEAD, "replay", "tape.jsonl", "--", *agent) - run(*agent))
    yield at_most("offline replay of an agent loop of 50 calls, on top of the agent's own time", added, 1, " s")
    yield at_most("`playhead --help`", _median(lambda: run(*PLAYHEAD, "--help")), 0.3, " s")
    yield at_most("`playhead mcp`, until its server's first reply", _median(first_reply), 0.3, " s")
    yield _idle(lab)


def _median(seconds: Callable[[], float]) -> float:
    return statistics.median(seconds() for _ in range(_ROUNDS))


def _idle(lab: Lab) -> Figure:
    call_in_turn(serve := lab.serve(), conversations.requests(0))
    serve.settle()
    before = cpu_of(*serve.family)
    time.sleep(_IDLE_SECONDS)
    return at_most("`serve`, idle", (cpu_of(*serve.family) - before) / _IDLE_SECONDS * 100, 2, "% of a core", 1)
