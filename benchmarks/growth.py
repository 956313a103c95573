"""What a step costs the recorder in a long run, against a short one, with ClickHouse included.

The two kinds of batch take turns on one store, so that its size and the machine's mood count alike for both.
"""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterable, Iterator

from benchmarks import conversations
from benchmarks.figures import Figure, at_most
from benchmarks.lab import Lab
from playhead.config.home import Home
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse

_Call = tuple[str, bytes, object]  # a path, a request and its reply
_BATCH, _ROUNDS, _EARLIER_BATCHES = 100, 20, 200


def measure(lab: Lab) -> Iterator[Figure]:
    home = Home(lab.home("home"))
    with JournalWriter(home) as journal, contextlib.closing(open_clickhouse(home, Config())) as database:
        recorder = Recorder(home, database, Config())

        def cost_of(calls: Iterable[_Call]) -> float:
            for path, request, reply in calls:
                journal.append(
                    RequestEntry(call := Exchange(new_id(), now(), "openai", "", Request("POST", path, (), request)))
                )
                journal.append(ResponseEntry(call.id, 0.001, Response(200, (), json.dumps(reply).encode())))
            began = time.process_time()
            while recorder.take_batch():
                pass
            return time.process_time() - began

        def ratio(pairs: Iterable[tuple[Iterable[_Call], Iterable[_Call]]]) -> float:
            return statistics.median(cost_of(long) / cost_of(short) for long, short in pairs)

        runs = itertools.count()
        for turns, sizes in ((50, "100 KB against 18"), (500, "1 MB against 100 KB")):
            resent = ratio((_resending(runs, 500, turns), _resending(runs, 500, turns // 10)) for _ in range(5))
            work = f"the recorder's CPU for a call in a run of {2 * turns:,} steps, against {turns // 5}"
            yield at_most(f"{work}; requests average {sizes}", resent, 1.5, "×")
        long = _continuing("long")
        for _ in range(_EARLIER_BATCHES):
            cost_of(itertools.islice(long, _BATCH))
        kept = ratio(
            [itertools.islice(one, _BATCH) for one in (long, _continuing(f"short{n}"))] for n in range(_ROUNDS)
        )
        yield at_most(
            "the same in one of 40,000 steps, against 200, where the provider keeps the history", kept, 1.5, "×"
        )


def _resending(runs: Iterator[int], calls: int, turns: int) -> Iterator[_Call]:
    for run in itertools.islice(runs, calls // turns):
        for request in conversations.requests(run, turns=turns):
            yield "/chat/completions", request, conversations.answer_to(request)


def _continuing(run: str) -> Iterator[_Call]:
    """Every seventh result is an error, so that findings pile up too."""
    for n in itertools.count():
        output = "ok" if n % 7 else "Error: busy"
        result = {"type": "function_call_output", "call_id": f"call_{n - 1}", "output": output}
        body = {"previous_response_id": f"resp_{run}_{n - 1}", "input": [result]} if n else {"input": "Go"}
        call = {"type": "function_call", "call_id": f"call_{n}", "name": f"tool_{n % 5}", "arguments": f'{{"n": {n}}}'}
        yield (
            "/responses",
            json.dumps(body).encode(),
            {"id": f"resp_{run}_{n}", "status": "completed", "output": [call]},
        )
