"""How long pages take with five million steps stored.

Recording them would take over an hour. So some runs are recorded, and ClickHouse copies their rows under other ids and
times.
"""

import contextlib
import functools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from benchmarks import conversations
from benchmarks.calling import call_in_turn
from benchmarks.figures import Figure, at_most
from benchmarks.lab import Lab, Serve, fetch, seconds_for, wait_until
from benchmarks.relaying import in_turns
from playhead.config.home import Home
from playhead.schemas.settings import Config
from playhead.store.connection import open_clickhouse

STEPS = 5_000_000
_RECORDED, _TURNS, _DAYS, _ROUNDS = 40, 25, 30, 7
_COPIES = STEPS // (_RECORDED * 2 * _TURNS)  # a turn is a model's step and a tool's
_RARE = "booking ZX-48213 was refused"

_MARK = "leftPad(lower(hex(copy)), 4, '0')"  # it takes the place of the start of a step's id
_TS = f"source.ts - toIntervalDay(1 + copy % {_DAYS}) - toIntervalSecond(intDiv(copy, {_DAYS})) AS ts"
_DAY = f"source.day - 1 - copy % {_DAYS} AS day"


def measure(lab: Lab) -> Iterator[Figure]:
    serve = lab.serve("large")
    for run in range(_RECORDED):
        call_in_turn(serve, _requests(run))
    serve.stop()
    multiply(serve.home)
    serve = lab.serve("large")
    call_in_turn(serve, [request.replace(b"before each call", _RARE.encode()) for request in _requests(_RECORDED)])
    yield from pages_of(serve)
    small, large = in_turns([lab.serve("small"), serve], range(_RECORDED + 1, 2 * _RECORDED))
    beside = f"{large.cpu_ms:.2f} ms against {small.cpu_ms:.2f}"
    yield at_most(
        "CPU for a call with 100,000 runs stored, against under 40", large.cpu_ms / small.cpu_ms, 1.5, "×", 2, beside
    )


def pages_of(serve: Serve) -> Iterator[Figure]:
    def seconds(path: str) -> float:
        return statistics.median(seconds_for(functools.partial(fetch, serve.dashboard + path)) for _ in range(_ROUNDS))

    [old] = json.loads(fetch(f"{serve.dashboard}/api/runs?until=15d&limit=1"))["runs"]
    pages = {
        "the runs list": "/",
        "the list of degraded runs": "/?status=degraded",
        "a run's page": f"/runs/{old['id']}",
        "the failures page": "/failures",
    }
    for name, path in pages.items():
        yield at_most(f"5 million steps: {name}", seconds(path), 0.3, " s")
    searches = {
        "a common word": "return",
        "a phrase that one run in 40 has": _longest_line(conversations.passage(7, 3)[:1000]),
        "an id that one run has": "ZX-48213",
        "a phrase that none has, with a rare word": "return to zanzibar",
    }
    for name, text in searches.items():
        yield at_most(f"5 million steps: search for {name}", seconds(f"/?q={quote(text)}"), 1, " s")
    slow, work = quote("return import return"), "5 million steps: search for a phrase that none has, of common words"
    yield at_most(f"{work}: the page, which stops early and says so", seconds(f"/?q={slow}"), 1, " s")
    whole = seconds_for(lambda: fetch(f"{serve.dashboard}/api/runs?q={slow}"))
    yield at_most("the same through all runs", whole, 1, " s", 0)


def _longest_line(text: str) -> str:
    return max((line.strip() for line in text.splitlines()), key=len)


def _requests(run: int) -> list[bytes]:
    """In every fifth run, the last tool fails."""
    requests = list(conversations.requests(run, turns=_TURNS))
    if run % 5 == 0:
        last = json.loads(requests[-1])
        last["messages"][-1]["content"] = f"Error: the {('disk', 'queue', 'index', 'lock')[run % 4]} is not there"
        requests[-1] = json.dumps(last).encode()
    return requests


def multiply(home: Path) -> None:
    run, step, summary = _run("source.run"), _step("source.id"), _json("source.summary", "source.id")
    changes = {
        "terms": f"{run} AS run, {_DAY}",
        "pieces": f"{run} AS run, {_DAY}",
        "exchanges": f"{run} AS run, {_TS}, {step} AS id, {_json('source.exchange', 'source.run')} AS exchange",
        "steps": f"{run} AS run, {_TS}, {step} AS id, {_json('source.step', 'source.run')} AS step",
        "runs": f"{_run('source.id')} AS id, {_TS}, NULL AS quiet_at, {summary} AS summary",
    }
    with contextlib.closing(open_clickhouse(Home(home), Config())) as database:
        for table, changed in changes.items():
            database.execute(f"CREATE TABLE recorded ENGINE = Memory AS SELECT * FROM {table} FINAL")
            for day in range(_DAYS):
                copies = f"(SELECT number AS copy FROM numbers({_COPIES}) WHERE number % {_DAYS} = {day}) AS copies"
                rows = f"SELECT source.* REPLACE ({changed}) FROM {copies} CROSS JOIN recorded AS source"
                database.execute(f"INSERT INTO {table} {rows}", patient=True)
            database.execute("DROP TABLE recorded")
        wait_until(lambda: not database.query("SELECT 1 FROM system.merges"), every=2)


def _run(id: str) -> str:
    return f"leftPad(lower(hex(cityHash64({id}, copy))), 16, '0')"


def _step(id: str) -> str:
    return f"concat({_MARK}, substring({id}, 5))"


def _json(column: str, run: str) -> str:
    """Each id in it becomes the copy's."""
    marked = f"""replaceRegexpAll({column}, '"[0-9a-f]{{4}}([0-9a-f]{{12}}["~])', concat('"', {_MARK}, '\\\\1'))"""
    return f"replaceAll({marked}, {_step(run)}, {_run(run)})"
