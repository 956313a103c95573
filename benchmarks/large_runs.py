"""How long the page of a very large run takes to open."""

import base64
import functools
import json
import random
import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.lab import Lab, fetch, seconds_for
from playhead.config.home import Home
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.schemas.exchange import Exchange, Labels, Request, Response, new_id, now

_ROUNDS = 7
_NOISE = base64.b64encode(random.Random(1).randbytes(22_500_000)).decode()
_IMAGE = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,iVBORw0KGgoA{_NOISE}"}}]
_RUNS = {"5 steps": (3, "Go"), "1,001 steps": (501, "Go"), "a 30 MB image": (1, _IMAGE), "a 30 MB text": (1, _NOISE)}


def measure(lab: Lab) -> Iterator[Figure]:
    with JournalWriter(Home(lab.home("home"))) as journal:
        for place, (turns, task) in enumerate(_RUNS.values()):
            for entry in _loop(f"run{place}", turns, task):
                journal.append(entry)
    (serve := lab.serve("home")).settle()
    pages = [functools.partial(fetch, f"{serve.dashboard}/runs/run{place}") for place in range(len(_RUNS))]
    rounds = [list(map(seconds_for, pages)) for _ in range(_ROUNDS)]
    small, *large = map(statistics.median, zip(*rounds, strict=True))
    for name, seconds in zip(list(_RUNS)[1:], large, strict=True):
        yield Figure(f"the page of a run with {name}", f"{seconds:.2f} s ({seconds / small:.1f}× one of 5 steps)")


def _loop(run: str, turns: int, task: object) -> Iterator[RequestEntry | ResponseEntry]:
    """Each request repeats the history, and each result has 1 KB."""
    messages: list[object] = [{"role": "user", "content": task}]
    for n in range(turns):
        call = {"id": f"call_{n}", "type": "function", "function": {"name": "look", "arguments": f'{{"n": {n}}}'}}
        said = {"role": "assistant"} | ({"content": "Done"} if n == turns - 1 else {"tool_calls": [call]})
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages}).encode()
        request = Request("POST", "/chat/completions", (), body)
        yield RequestEntry(exchange := Exchange(new_id(), now(), "openai", "", request, labels=Labels(run)))
        reply = {"choices": [{"message": said, "finish_reason": "stop"}]}
        yield ResponseEntry(exchange.id, 0.001, Response(200, (), json.dumps(reply).encode()))
        messages += [said, {"role": "tool", "tool_call_id": call["id"], "content": _NOISE[n * 1000 :][:1000]}]
