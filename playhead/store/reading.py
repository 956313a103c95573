"""Reads steps, events and exchanges. `LIMIT 1 BY` picks each row's latest version, faster than FINAL does."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from playhead.analysis.linker import Ending
from playhead.analysis.runs import assemble_run
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError
from playhead.schemas.exchange import Event, Exchange, now
from playhead.schemas.pieces import Cut, digest
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Run, Step
from playhead.store.database import Database, Row, StoreError, as_hex, microseconds, moment

_IN_RUNS = "run IN (SELECT unhex(arrayJoin({runs:Array(String)})))"
_IN_RUN = "run = unhex({run:String})"
_IS_STEP = "id = unhex({step:String})"
_LATEST = "ORDER BY version DESC LIMIT 1 BY id"
_IDS_PER_QUERY = 200  # a server takes parameters in the URL, which has a limit


def _about_runs(database: Database, sql: str, runs: Sequence[str]) -> list[Row]:
    groups = (runs[at : at + _IDS_PER_QUERY] for at in range(0, len(runs), _IDS_PER_QUERY))
    return [row for group in groups for row in database.query(sql, {"runs": [as_hex(run) for run in group]})]


def steps_of(database: Database, runs: Sequence[str]) -> list[Step]:
    rows = _about_runs(database, f"SELECT step FROM steps WHERE {_IN_RUNS} {_LATEST}, run", runs)
    return [jsontext.decode(step, Step) for (step,) in rows]


def events_of(database: Database, runs: Sequence[str]) -> list[Event]:
    sql = f"SELECT id, toUnixTimestamp64Micro(ts), run, kind, data FROM events WHERE {_IN_RUNS} ORDER BY ts, id"
    return [
        Event(id.decode(), moment(ts), run.decode(), kind.decode(), jsontext.decode(data, dict[str, Any]))
        for id, ts, run, kind, data in _about_runs(database, f"{sql} LIMIT 1 BY id, run", runs)
    ]


def get_run(database: Database, id: str) -> Run:
    steps, events = steps_of(database, [id]), events_of(database, [id])
    if not steps and not events:
        raise NotFoundError(f"there is no run '{id}'. `playhead runs` lists them.")
    return assemble_run(id, steps, events, now())


def get_step(database: Database, id: str) -> Step:
    found = database.query(f"SELECT step FROM steps WHERE {_IS_STEP} {_LATEST}", {"step": as_hex(id)})
    if not found:
        raise NotFoundError(f"there is no step '{id}'. A step's id is in its reply's x-playhead-step header.")
    step = jsontext.decode(found[0][0], Step)
    [(n,)] = database.query(
        f"SELECT uniqExact(id) FROM steps WHERE {_IN_RUN} AND (ts, id) <= "
        "(fromUnixTimestamp64Micro({ts:Int64}, 'UTC'), unhex({step:String}))",
        {"run": as_hex(step.run), "step": as_hex(id), "ts": microseconds(step.started_at)},
    )
    return replace(step, n=n)


def get_recording(database: Database, run: str, step: str | None = None, verify: bool = True) -> Recording:
    """A run's exchanges and events, or one step's exchange. `verify` checks each request against its digest."""
    parameters = {"run": as_hex(run)} | ({"step": as_hex(step)} if step else {})
    chosen = f"FROM exchanges WHERE {_IN_RUN}" + (f" AND {_IS_STEP}" if step else "")
    # Exchanges first: their pieces were written before them, so none is missing from the second answer.
    rows = database.query(
        f"SELECT exchange, request_gaps, request_pieces, request_digest, response {chosen} {_LATEST}", parameters
    )
    needed = f" AND hash IN (SELECT arrayJoin(request_pieces) {chosen})" if step else ""
    found = database.query(f"SELECT hash, body FROM pieces WHERE {_IN_RUN}{needed} LIMIT 1 BY hash", parameters)
    pieces = {hash: body for hash, body in found}  # noqa: C416 - rows are lists when they come through `serve`
    recording = Recording(run)
    for bare, gaps, hashes, whole, reply in rows:
        exchange = jsontext.decode(bare, Exchange)
        body = Cut(tuple(gaps), tuple(pieces.get(hash, b"") for hash in hashes), tuple(hashes))
        if verify and digest(body.join()) != whole:
            raise StoreError(f"the stored request of step {exchange.id} is damaged. Restore the store from a backup.")
        recording.add(replace(exchange, response=exchange.response and replace(exchange.response, body=reply)), body)
    if not step:
        recording.events += events_of(database, [run])
    return recording


def latest_version(database: Database) -> int:
    [(version,)] = database.query("SELECT max(version) FROM steps")
    return int(version)


def latest_endings(database: Database, most: int) -> list[Ending]:
    """Oldest first, each step's latest state last."""
    sql = "SELECT ending FROM steps WHERE ending != '' ORDER BY version DESC, ts DESC LIMIT {most:UInt32}"
    decode = msgspec.msgpack.Decoder(Ending).decode
    return [decode(ending) for (ending,) in reversed(database.query(sql, {"most": most}))]
