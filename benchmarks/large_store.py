"""Measures pages, searches and calls with five million steps in the store.

Recording that many would take over an hour. So this records 40 runs, and has ClickHouse copy their rows under other ids
and times.
"""

import contextlib
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from benchmarks.client import send_requests
from benchmarks.conversations import agent_loop, passage
from benchmarks.environment import Environment, Serve, wait_until
from benchmarks.figures import Figure, at_most
from benchmarks.relaying import measure_relays
from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse

_STEPS = 5_000_000
_RECORDED_RUNS = 40
_TURNS = 25
_COPIES = _STEPS // (_RECORDED_RUNS * _TURNS * 2)  # a turn is two steps: the model's and the tool's
_DAYS = 30
_ROUNDS = 7
_RARE_ID = "ZX-48213"

# In the SQL below, `source` is a recorded row and `copy` is the number of the copy that is being made.
_STEP_ID_PREFIX = "leftPad(lower(hex(copy)), 4, '0')"
_COPIED_TIME = f"source.ts - toIntervalDay(1 + copy % {_DAYS}) - toIntervalSecond(intDiv(copy, {_DAYS})) AS ts"
_COPIED_DAY = f"source.day - 1 - copy % {_DAYS} AS day"


def measure(environment: Environment) -> Iterator[Figure]:
    serve = environment.start_serve("large")
    for run in range(_RECORDED_RUNS):
        send_requests(serve, _build_requests(run))
    serve.stop()
    _copy_runs(serve.home)

    serve = environment.start_serve("large")
    rare_text = f"booking {_RARE_ID} was refused".encode()
    rare_run = [request.replace(b"before each call", rare_text) for request in _build_requests(_RECORDED_RUNS)]
    send_requests(serve, rare_run)
    yield from _measure_pages(serve)
    yield from _measure_searches(serve)

    new_runs = range(_RECORDED_RUNS + 1, 2 * _RECORDED_RUNS)
    small, large = measure_relays([environment.start_serve("small"), serve], new_runs)
    work = "CPU for a call with 100,000 runs stored, against under 40"
    detail = f"{large.cpu_ms:.2f} ms against {small.cpu_ms:.2f}"
    yield at_most(work, large.cpu_ms / small.cpu_ms, 1.5, "×", detail=detail)


def _measure_pages(serve: Serve) -> Iterator[Figure]:
    [old_run] = json.loads(serve.fetch("/api/runs?until=15d&limit=1"))["runs"]
    pages = {
        "the runs list": "/",
        "the list of degraded runs": "/?status=degraded",
        "a run's page": f"/runs/{old_run['id']}",
        "the failures page": "/failures",
    }
    for name, path in pages.items():
        yield at_most(f"5 million steps: {name}", _median_seconds(serve, path), 0.3, " s")
    for name in ("users", "tools", "routes", "versions", "calls", "overview"):
        yield at_most(f"5 million steps: the {name} page", _median_seconds(serve, f"/{name}"), 0.5, " s")


def _measure_searches(serve: Serve) -> Iterator[Figure]:
    lines_of_one_result = [line.strip() for line in passage(7, 3)[:1000].splitlines()]
    common_words = "return import return"
    searches = {
        "a common word": "return",
        "a phrase that one run in 40 has": max(lines_of_one_result, key=len),
        "an id that one run has": _RARE_ID,
        "a phrase that none has, with a rare word": "return to zanzibar",
        "a phrase that none has, of common words: the page, which stops early and says so": common_words,
    }
    for name, text in searches.items():
        yield at_most(f"5 million steps: search for {name}", _median_seconds(serve, f"/?q={quote(text)}"), 1, " s")
    seconds = serve.time_fetch(f"/api/runs?q={quote(common_words)}")
    yield at_most("the same through all runs", seconds, 1, " s", digits=0)


def _median_seconds(serve: Serve, path: str) -> float:
    return statistics.median(serve.time_fetch(path) for _ in range(_ROUNDS))


def _build_requests(run: int) -> list[bytes]:
    """Build an agent loop. In every fifth run, the last tool fails."""
    requests = list(agent_loop(run, turns=_TURNS))
    if run % 5 == 0:
        missing = ("disk", "queue", "index", "lock")[run % 4]
        last = json.loads(requests[-1])
        last["messages"][-1]["content"] = f"Error: the {missing} is not there"
        requests[-1] = json.dumps(last).encode()
    return requests


def _copy_runs(home: Path) -> None:
    """Copy every recorded row many times, spread over the last 30 days, and wait for ClickHouse to merge them."""
    run = f"{_copied_run_id('source.run')} AS run"
    call = f"{run}, {_COPIED_TIME}, {_copied_step_id('source.id')} AS id"
    summary = _copied_json("source.summary", "source.id")
    replaced_columns = {
        "terms": f"{run}, {_COPIED_DAY}",
        "pieces": f"{run}, {_COPIED_DAY}",
        "exchanges": f"{call}, {_copied_json('source.exchange', 'source.run')} AS exchange",
        "steps": f"{call}, {_copied_json('source.step', 'source.run')} AS step",
        "runs": f"{_copied_run_id('source.id')} AS id, {_COPIED_TIME}, NULL AS quiet_at, {summary} AS summary",
    }
    with contextlib.closing(open_clickhouse(Home(home), Config())) as database:
        for table, columns in replaced_columns.items():
            database.execute(f"CREATE TABLE recorded ENGINE = Memory AS SELECT * FROM {table} FINAL")
            for day in range(_DAYS):
                copies = f"(SELECT number AS copy FROM numbers({_COPIES}) WHERE number % {_DAYS} = {day}) AS copies"
                rows = f"SELECT source.* REPLACE ({columns}) FROM {copies} CROSS JOIN recorded AS source"
                database.execute_slow(f"INSERT INTO {table} {rows}")
            database.execute("DROP TABLE recorded")
        wait_until(lambda: not database.query("SELECT 1 FROM system.merges"), interval=2)


def _copied_run_id(column: str) -> str:
    return f"leftPad(lower(hex(cityHash64({column}, copy))), 16, '0')"


def _copied_step_id(column: str) -> str:
    return f"concat({_STEP_ID_PREFIX}, substring({column}, 5))"


def _copied_json(column: str, run_column: str) -> str:
    """Return SQL that replaces each id in a JSON column with the copy's id.

    It first treats every id as a step's, and then corrects the run's.
    """
    any_id = """'"[0-9a-f]{4}([0-9a-f]{12}["~])'"""
    as_steps = f"""replaceRegexpAll({column}, {any_id}, concat('"', {_STEP_ID_PREFIX}, '\\\\1'))"""
    return f"replaceAll({as_steps}, {_copied_step_id(run_column)}, {_copied_run_id(run_column)})"
