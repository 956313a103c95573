"""What `playhead mcp` adds to a server's start and to a call: .venv/bin/python benchmarks/shim.py

The server is the example's, on the mcp SDK. With and without the shim take turns, so that the machine's mood counts
alike for both.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SERVER = [sys.executable, str(Path(__file__).parents[1] / "examples" / "mcp_trip" / "server.py")]
SHIM = [sys.executable, "-m", "playhead", "mcp", "trip", "--"]
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
ROUNDS, CALLS = 9, 200


def session(command: list[str]) -> tuple[float, float]:
    """The seconds until the first reply, and those of the median call."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def send(**message: object) -> float:
            assert server.stdin
            assert server.stdout
            sent = time.perf_counter()
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            assert "id" not in message or "result" in json.loads(server.stdout.readline())
            return time.perf_counter() - sent

        send(id=0, method="initialize", params=HELLO)
        start = time.perf_counter() - began
        send(method="notifications/initialized")
        call = {"name": "get_weather", "arguments": {"city": "Rome"}}
        return start, statistics.median(send(id=n + 1, method="tools/call", params=call) for n in range(CALLS))


def compare(where: str) -> None:
    rounds = [(session(SERVER), session([*SHIM, *SERVER])) for _ in range(ROUNDS)]
    for place, what in enumerate(("start", "call")):
        bare, shimmed = (statistics.median(pair[side][place] for pair in rounds) for side in (0, 1))
        print(f"{where}, {what}: {shimmed / bare:.2f} times the bare server's {bare * 1000:.1f} ms", flush=True)


if os.environ.get("PLAYHEAD_URL"):
    compare("under run")
else:
    with tempfile.TemporaryDirectory() as os.environ["PLAYHEAD_HOME"]:
        compare("on its own")
        again = [sys.executable, "-m", "playhead", "run", "--", sys.executable, __file__]
        subprocess.run(again, check=True, stderr=subprocess.DEVNULL)
