"""Measures the disk space that streamed agent loops take, against the size of their requests and responses.

With long streams, a turn takes about 5,100 bytes: 2,650 for the response, 1,200 for the request's new pieces and 950
for the two steps. Half of the response's share is the provider's random padding. The target allows 3,800 bytes.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.client import send_requests
from benchmarks.conversations import agent_loop
from benchmarks.environment import Environment
from benchmarks.figures import Figure
from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.delete import wait_for_cleanup

_RUNS = 40
_TEXT_TOKENS = {"a tool call in 25 events": 0, "a text and a call in 200 events": 175}


def measure(environment: Environment) -> Iterator[Figure]:
    for name, tokens in _TEXT_TOKENS.items():
        serve = environment.start_serve(f"disk-{tokens}")
        traffic = 0
        for run in range(_RUNS):
            calls = send_requests(serve, agent_loop(run, tokens, stream=True))
            traffic += sum(call.size for call in calls)
        serve.stop()
        work = f"disk for agent loops, each response {name}: straight after a stop"
        yield _disk_figure(work, serve.home, traffic, min_ratio=15)
        _merge_tables(serve.home)
        yield _disk_figure("the same: once merged", serve.home, traffic, min_ratio=50)


def _merge_tables(home: Path) -> None:
    """Do now the merges that ClickHouse would do over time."""
    with contextlib.closing(open_clickhouse(Home(home), Config())) as database:
        for (table,) in database.query("SELECT DISTINCT table FROM system.parts"):
            database.execute(f"OPTIMIZE TABLE {table.decode()} FINAL")
        wait_for_cleanup(database)


def _disk_figure(work: str, home: Path, traffic: int, min_ratio: int) -> Figure:
    size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    measured = f"1/{traffic // size} ({size / 1e6:.1f} MB of {traffic / 1e6:.0f})"
    return Figure(work, measured, f"at most 1/{min_ratio}", traffic / size >= min_ratio)
