"""Measures the recorder's CPU for a call in a long run, against a short run. ClickHouse's time is included.

Long and short runs take turns on one store, so that the store's size and the machine's load affect both alike.
"""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.conversations import Json, agent_loop, build_response
from benchmarks.environment import Environment
from benchmarks.figures import Figure, at_most
from playhead.config.home import Home
from playhead.journal.entries import RequestEntry, ResponseEntry
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse


class Call(NamedTuple):
    """A request and its response, ready to be written to the journal."""

    path: str
    request: bytes
    response: Json


@dataclass
class RecorderTimer:
    """Writes calls to a journal, and times how long the recorder takes to store them."""

    journal: JournalWriter
    recorder: Recorder

    def cpu_seconds(self, calls: Iterable[Call]) -> float:
        for call in calls:
            exchange = Exchange(new_id(), now(), "openai", "", Request("POST", call.path, (), call.request))
            response = Response(200, (), json.dumps(call.response).encode())
            self.journal.append(RequestEntry(exchange))
            self.journal.append(ResponseEntry(exchange.id, 0.001, response))
        start = time.process_time()
        while self.recorder.take_batch():
            pass
        return time.process_time() - start


def measure(environment: Environment) -> Iterator[Figure]:
    home = Home(environment.make_home("home"))
    with JournalWriter(home) as journal, contextlib.closing(open_clickhouse(home, Config())) as database:
        timer = RecorderTimer(journal, Recorder(home, database, Config()))
        run_numbers = itertools.count()
        yield _measure_resent_history(timer, run_numbers, turns=50, sizes="100 KB against 18")
        yield _measure_resent_history(timer, run_numbers, turns=500, sizes="1 MB against 100 KB")
        yield _measure_kept_history(timer)


def _measure_resent_history(timer: RecorderTimer, run_numbers: Iterator[int], turns: int, sizes: str) -> Figure:
    """Compare runs of `turns` turns with runs a tenth as long. A turn is two steps: the model's and the tool's."""
    ratios = []
    for _ in range(5):
        long = timer.cpu_seconds(_agent_loops(run_numbers, turns))
        short = timer.cpu_seconds(_agent_loops(run_numbers, turns // 10))
        ratios.append(long / short)
    work = f"the recorder's CPU for a call in a run of {2 * turns:,} steps, against {turns // 5}"
    return at_most(f"{work}; requests average {sizes}", statistics.median(ratios), 1.5, "×")


def _agent_loops(run_numbers: Iterator[int], turns: int) -> Iterator[Call]:
    """Yield 500 calls, in as many new runs as that takes."""
    for run in itertools.islice(run_numbers, 500 // turns):
        for request in agent_loop(run, turns=turns):
            yield Call("/chat/completions", request, build_response(request))


def _measure_kept_history(timer: RecorderTimer) -> Figure:
    """Compare batches of 100 calls that continue a run of 20,000 calls with batches that start a run."""
    long_run = _stateful_run("long")
    for _ in range(200):
        timer.cpu_seconds(itertools.islice(long_run, 100))
    ratios = []
    for number in range(20):
        long = timer.cpu_seconds(itertools.islice(long_run, 100))
        short = timer.cpu_seconds(itertools.islice(_stateful_run(f"short{number}"), 100))
        ratios.append(long / short)
    work = "the same in one of 40,000 steps, against 200, where the provider keeps the history"
    return at_most(work, statistics.median(ratios), 1.5, "×")


def _stateful_run(run: str) -> Iterator[Call]:
    """Yield an endless run on the Responses API. Every seventh tool result is an error, so findings pile up too."""
    request: Json = {"input": "Go"}
    for n in itertools.count():
        call = {"type": "function_call", "call_id": f"call_{n}", "name": f"tool_{n % 5}", "arguments": f'{{"n": {n}}}'}
        response = {"id": f"resp_{run}_{n}", "status": "completed", "output": [call]}
        yield Call("/responses", json.dumps(request).encode(), response)
        output = "Error: busy" if n % 7 == 6 else "ok"
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        request = {"previous_response_id": response["id"], "input": [result]}
