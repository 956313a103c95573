"""What a step costs the recorder in a long run, against a short one: .venv/bin/python benchmarks/run_length.py

The provider keeps the history, so requests are all of one size and only the run grows. The two kinds of batch
take turns on one store, so that its size and the machine's mood count alike for both.
"""

import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playhead.journal.entries import Entry, Opened, Replied
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.home import Home
from playhead.store.engines import open_clickhouse
from playhead.store.listing import RunFilter, list_runs

TURNS, TURNS_PER_BATCH, ROUNDS = 20_000, 100, 40


def turn(run: str, n: int) -> Iterator[Entry]:
    """Every seventh result is an error, so that findings pile up too."""
    result = {"type": "function_call_output", "call_id": f"call_{n - 1}", "output": "ok" if n % 7 else "Error: busy"}
    body = {"previous_response_id": f"resp_{run}_{n - 1}", "input": [result]} if n else {"input": "Go"}
    call = {"type": "function_call", "call_id": f"call_{n}", "name": f"tool_{n % 5}", "arguments": f'{{"n": {n}}}'}
    reply = {"id": f"resp_{run}_{n}", "status": "completed", "output": [call]}
    exchange = Exchange(new_id(), now(), "openai", "", Request("POST", "/responses", (), json.dumps(body).encode()))
    yield Opened(exchange)
    yield Replied(exchange.id, 0.001, Response(200, (), json.dumps(reply).encode()))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        with JournalWriter(home) as journal, contextlib.closing(open_clickhouse(home, Config())) as database:
            recorder = Recorder(home, database, Config())

            def cost_of_batch(run: str, number: int) -> float:
                for n in range(number * TURNS_PER_BATCH, (number + 1) * TURNS_PER_BATCH):
                    for entry in turn(run, n):
                        journal.append(entry)
                began = time.process_time()
                recorder.take_batch()
                return (time.process_time() - began) / TURNS_PER_BATCH

            long, short, filled = [], [], TURNS // TURNS_PER_BATCH
            for number in range(filled):
                cost_of_batch("long", number)
            for number in range(ROUNDS):
                cost_of_batch(f"short{number}", 0)
                short.append(cost_of_batch(f"short{number}", 1))
                long.append(cost_of_batch("long", filled + number))
            steps = sorted({run.step_count for run in list_runs(database, RunFilter()).runs})
    medians = statistics.median(short), statistics.median(long)
    for count, cost in zip(steps, medians, strict=True):
        print(f"a run of {count:>6,} steps: {cost * 1000:.2f} ms of CPU per turn, ClickHouse included")
    print(f"ratio {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
