"""What a step costs the recorder late in a long run, against early: .venv/bin/python benchmarks/run_length.py

The provider keeps the history, so requests are all of one size and only the run grows.
"""

import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playhead.journal.entries import Entry, Opened, Replied
from playhead.journal.folder import JournalFolder
from playhead.journal.writer import JournalWriter
from playhead.recorder.recorder import Recorder
from playhead.schemas.config import Config
from playhead.schemas.exchange import Exchange, Request, Response, new_id, now
from playhead.schemas.home import Home
from playhead.store.engines import open_clickhouse
from playhead.store.listing import RunFilter, list_runs

TURNS, TURNS_PER_BATCH, BATCHES_COMPARED = 20_000, 100, 15


def turn(n: int) -> Iterator[Entry]:
    """Every seventh result is an error, so that findings pile up too."""
    result = {"type": "function_call_output", "call_id": f"call_{n - 1}", "output": "ok" if n % 7 else "Error: busy"}
    body = {"previous_response_id": f"resp_{n - 1}", "input": [result]} if n else {"input": "Go"}
    call = {"type": "function_call", "call_id": f"call_{n}", "name": f"tool_{n % 5}", "arguments": f'{{"n": {n}}}'}
    reply = {"id": f"resp_{n}", "status": "completed", "output": [call]}
    exchange = Exchange(new_id(), now(), "openai", "", Request("POST", "/responses", (), json.dumps(body).encode()))
    yield Opened(exchange)
    yield Replied(exchange.id, 0.001, Response(200, (), json.dumps(reply).encode()))


def main() -> None:
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        with JournalWriter(home) as journal, contextlib.closing(open_clickhouse(home, Config())) as database:
            recorder = Recorder(JournalFolder(home.journal), database, Config())
            for first in range(0, TURNS, TURNS_PER_BATCH):
                for entry in (entry for n in range(first, first + TURNS_PER_BATCH) for entry in turn(n)):
                    journal.append(entry)
                began = time.process_time()
                recorder.take_batch()
                costs.append((time.process_time() - began) / TURNS_PER_BATCH)
            [run] = list_runs(database, RunFilter()).runs
    early, late = statistics.median(costs[5 : 5 + BATCHES_COMPARED]), statistics.median(costs[-BATCHES_COMPARED:])
    print(f"one run of {run.step_count:,} steps; CPU per turn, ClickHouse included")
    print(f"early {early * 1000:.2f} ms, late {late * 1000:.2f} ms, ratio {late / early:.2f}")


if __name__ == "__main__":
    main()
