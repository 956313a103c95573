"""Measures how long the page of a very large run takes to open."""

import base64
import json
import random
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.environment import Environment
from benchmarks.figures import Figure
from playhead.config.home import Home
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.schemas.exchange import Exchange, Labels, Request, Response, new_id, now

_ROUNDS = 7
_RANDOM_TEXT = base64.b64encode(random.Random(1).randbytes(22_500_000)).decode()
_IMAGE = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,iVBORw0KGgoA{_RANDOM_TEXT}"}}]


class SampleRun(NamedTuple):
    """A run to record. `task` is the content of its first message."""

    id: str
    description: str
    turns: int
    task: object


_SMALL_RUN = SampleRun("small", "5 steps", turns=3, task="Go")
_LARGE_RUNS = [
    SampleRun("long", "1,001 steps", turns=501, task="Go"),
    SampleRun("image", "a 30 MB image", turns=1, task=_IMAGE),
    SampleRun("text", "a 30 MB text", turns=1, task=_RANDOM_TEXT),
]


def measure(environment: Environment) -> Iterator[Figure]:
    runs = [_SMALL_RUN, *_LARGE_RUNS]
    with JournalWriter(Home(environment.make_home("home"))) as journal:
        for run in runs:
            _write_run(journal, run)
    serve = environment.start_serve("home")
    serve.wait_until_idle()

    times: dict[str, list[float]] = {run.id: [] for run in runs}
    for _ in range(_ROUNDS):
        for run in runs:
            times[run.id].append(serve.time_fetch(f"/runs/{run.id}"))
    small = statistics.median(times[_SMALL_RUN.id])
    for run in _LARGE_RUNS:
        seconds = statistics.median(times[run.id])
        measured = f"{seconds:.2f} s ({seconds / small:.1f}× one of 5 steps)"
        yield Figure(f"the page of a run with {run.description}", measured)


def _write_run(journal: JournalWriter, run: SampleRun) -> None:
    """Write a tool loop in which each request repeats the history, and each result has 1 KB."""
    messages: list[object] = [{"role": "user", "content": run.task}]
    for n in range(run.turns):
        call = {"id": f"call_{n}", "type": "function", "function": {"name": "look", "arguments": f'{{"n": {n}}}'}}
        message: dict[str, object] = {"role": "assistant", "tool_calls": [call]}
        if n == run.turns - 1:
            message = {"role": "assistant", "content": "Done"}
        request_body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
        response_body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        request = Request("POST", "/chat/completions", (), request_body)
        exchange = Exchange(new_id(), now(), "openai", "", request, labels=Labels(run.id))
        journal.append(RequestEntry(exchange))
        journal.append(ResponseEntry(exchange.id, 0.001, Response(200, (), response_body)))
        result = _RANDOM_TEXT[n * 1000 : (n + 1) * 1000]
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]
