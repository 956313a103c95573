"""The room that agent loops with streamed replies take, against the bytes of their requests and replies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks import conversations
from benchmarks.calling import call_in_turn
from benchmarks.figures import Figure
from benchmarks.lab import Lab
from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse
from playhead.store.delete import sweep

_RUNS = 40
_REPLIES = {"a tool call in 25 events": 0, "a text and a call in 200 events": 175}  # the tokens of the text


def measure(lab: Lab) -> Iterator[Figure]:
    for name, tokens in _REPLIES.items():
        serve, raw = lab.serve(f"disk-{tokens}"), 0
        for run in range(_RUNS):
            raw += sum(called.size for called in call_in_turn(serve, conversations.requests(run, tokens, stream=True)))
        serve.stop()
        work = f"disk for agent loops, each reply {name}"
        yield _share(f"{work}: straight after a stop", serve.home, raw, 15)
        with contextlib.closing(open_clickhouse(Home(serve.home), Config())) as database:
            for (table,) in database.query("SELECT DISTINCT table FROM system.parts"):
                database.execute(f"OPTIMIZE TABLE {table.decode()} FINAL")
            sweep(database)
        yield _share("the same: once merged", serve.home, raw, 50)


def _share(work: str, home: Path, raw: int, least: int) -> Figure:
    size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    measured = f"1/{raw // size} ({size / 1e6:.1f} MB of {raw / 1e6:.0f})"
    return Figure(work, measured, f"at most 1/{least}", raw / size >= least)
