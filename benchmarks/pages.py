"""How long large runs take to open, against a small one: .venv/bin/python benchmarks/pages.py"""

import base64
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from playhead.journal.entries import Opened, Replied
from playhead.journal.writer import JournalWriter
from playhead.schemas.config import BUILT_IN_UPSTREAMS
from playhead.schemas.exchange import Exchange, Labels, Request, Response, new_id, now
from playhead.schemas.home import Home

ROUNDS = 7
NOISE = base64.b64encode(random.Random(1).randbytes(22_500_000)).decode()
RUNS = {
    "5 steps": (3, "Go"),
    "300 turns": (300, "Go"),
    "1,001 steps": (501, "Go"),
    "a 30 MB image": (1, [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,iVBORw0KGgoA{NOISE}"}}]),
    "a 30 MB text": (1, NOISE),
}


def loop(run: str, turns: int, task: object) -> Iterator[Opened | Replied]:
    """Each request repeats the history, and each result has 1 KB."""
    messages: list[object] = [{"role": "user", "content": task}]
    for n in range(turns):
        call = {"id": f"call_{n}", "type": "function", "function": {"name": "look", "arguments": f'{{"n": {n}}}'}}
        said = {"role": "assistant"} | ({"content": "Done"} if n == turns - 1 else {"tool_calls": [call]})
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
        request = Request("POST", "/chat/completions", (), body)
        yield Opened(exchange := Exchange(new_id(), now(), "openai", "", request, labels=Labels(run)))
        reply = {"choices": [{"message": said, "finish_reason": "stop"}]}
        yield Replied(exchange.id, 0.001, Response(200, (), json.dumps(reply).encode()))
        messages += [said, {"role": "tool", "tool_call_id": call["id"], "content": NOISE[n * 1000 :][:1000]}]


def fetch(url: str) -> tuple[float, bytes]:
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        body = reply.read()
    return time.perf_counter() - began, body


def measure(base: str) -> None:
    while json.loads(fetch(f"{base}/healthz")[1])["pending"]:
        time.sleep(0.2)
    rounds = [[fetch(f"{base}/runs/run{place}") for place in range(len(RUNS))] for _ in range(ROUNDS)]
    medians = [statistics.median(seconds for seconds, _ in tries) for tries in zip(*rounds, strict=True)]
    for name, seconds, (_, page) in zip(RUNS, medians, rounds[0], strict=True):
        print(
            f"{name:>14}: {seconds * 1000:4.0f} ms, {seconds / medians[0]:4.1f} times the first, {len(page) // 1000} KB"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with JournalWriter(Home(Path(folder))) as journal:
            for place, (turns, task) in enumerate(RUNS.values()):
                for entry in loop(f"run{place}", turns, task):
                    journal.append(entry)
        command = [sys.executable, "-m", "playhead", "serve", "--port=0", "--dashboard-port=0"]
        command += [f"--upstream={name}=http://127.0.0.1:9" for name in BUILT_IN_UPSTREAMS]
        environment = {"PATH": os.environ["PATH"], "PLAYHEAD_HOME": folder}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as serve:
            try:
                measure(re.findall(r"http://\S+", serve.stdout.readline())[0])
            finally:
                serve.terminate()


if __name__ == "__main__":
    main()
