"""The routing policies that calls were made under.

Reports that belong to no run, such as a comparison's. One that is resumed is written again under its id.

Reads steps, events and exchanges. `LIMIT 1 BY` picks each row's latest version, faster than FINAL does.
"""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.runs import LongResults, assemble_run
from playhead.formats.pieces import SplitBody, digest
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import PolicyText, PolicyUse
from playhead.schemas.exchange import Event, Exchange, now
from playhead.schemas.readings import Reading, StepFacts, get_exchange_id
from playhead.schemas.runs import Run, Step, steps_by_id
from playhead.store.database import Database, Parameters, Row, StoreError, as_hex, moment

IDS_PER_QUERY = 200
_LONGEST_PARAMETER = 100_000  # a server takes 128 KB

_IN_RUNS = "run IN (SELECT unhex(arrayJoin({ids:Array(String)})))"
_IN_RUN = "run = unhex({run:String})"
_IS_STEP = "id = unhex({step:String})"
_LATEST = "ORDER BY version DESC LIMIT 1 BY id"
_EXCHANGE = "exchange, request_gaps, request_pieces, request_digest, response"
_NO_STEP = "there is no step '%s'. A step's id is in its reply's x-playhead-step header."


class DamagedError(StoreError):
    """The store answers, and what it has is not what was written."""


def in_groups(
    database: Database, sql: str, ids: Sequence[str], more: Parameters | None = None, at_once: int = IDS_PER_QUERY
) -> Iterator[Row]:
    """Binds so many of the ids at a time to `ids`."""
    most = min(at_once, _LONGEST_PARAMETER // (max(map(len, ids), default=0) + 4)) or 1
    for at in range(0, len(ids), most):
        yield from database.query(sql, {"ids": list(ids[at : at + most]), **(more or {})})


def about_runs(database: Database, sql: str, runs: Sequence[str]) -> Iterator[Row]:
    """The condition that picks the runs takes the place of `%s`."""
    return in_groups(database, sql % _IN_RUNS, [as_hex(run) for run in runs])


def readings_of(database: Database, runs: Sequence[str], last: int | None = None) -> list[Reading]:
    """With `last`, only so many of each run: those that were written last."""
    sql = f"SELECT step, facts, run, version, ts FROM steps WHERE %s {_LATEST}, run"
    latest = f" ORDER BY version DESC, ts DESC LIMIT {last} BY run" if last else ""
    rows = about_runs(database, f"SELECT step, facts FROM ({sql}){latest}", runs)
    return [Reading(jsontext.decode(step, Step), jsontext.decode(facts or b"{}", StepFacts)) for step, facts in rows]


def row_versions(database: Database, runs: Sequence[str]) -> dict[tuple[str, str], int]:
    rows = about_runs(database, "SELECT run, id, max(version) FROM steps WHERE %s GROUP BY run, id", runs)
    return {(run.decode(), id.decode()): version for run, id, version in rows}


def events_of(database: Database, runs: Sequence[str]) -> list[Event]:
    sql = "SELECT id, toUnixTimestamp64Micro(ts), run, kind, data FROM events WHERE %s ORDER BY ts, id"
    return [
        Event(id.decode(), moment(ts), run.decode(), kind.decode(), jsontext.decode(data, dict[str, Any]))
        for id, ts, run, kind, data in about_runs(database, f"{sql} LIMIT 1 BY id, run", runs)
    ]


def traceparents_of(database: Database, runs: Sequence[str]) -> dict[str, str]:
    """For each run that has any, the first."""
    header = """extract(exchange, '"traceparent","([0-9a-f-]+)"')"""
    sql = f"SELECT run, argMin({header} AS found, ts) FROM exchanges WHERE %s AND found != '' GROUP BY run"
    return {run.decode(): found.decode() for run, found in about_runs(database, sql, runs)}


def events_of_no_run(database: Database) -> list[Event]:
    """A report that was written several times has its latest. A policy has one for each day, as the store has."""
    rows = database.query(
        "SELECT id, toUnixTimestamp64Micro(ts), kind, data FROM events WHERE run = '' "
        "ORDER BY ts DESC LIMIT 1 BY id, kind, if(kind = 'policy', toString(toDate(ts)), '')"
    )
    return [
        Event(id.decode(), moment(ts), None, kind.decode(), jsontext.decode(data, dict[str, Any]))
        for id, ts, kind, data in reversed(rows)
    ]


def get_run(database: Database, id: str) -> Run:
    readings, events = readings_of(database, [id]), events_of(database, [id])
    if not readings and not events:
        raise NotFoundError(f"there is no run '{id}'. `playhead runs` lists them.")
    return assemble_run(id, readings, events, _long_results(database, id, readings), now())


def _long_results(database: Database, run: str, readings: Sequence[Reading]) -> LongResults:
    wanted = list({result.piece for reading in readings for result in reading.facts.results if result.piece})
    among = "SELECT toFixedString(unhex(arrayJoin({ids:Array(String)})), 16)"
    sql = f"SELECT hash, body FROM pieces WHERE {_IN_RUN} AND hash IN ({among}) LIMIT 1 BY hash"
    pieces = {row[0]: row[1] for row in in_groups(database, sql, wanted, {"run": as_hex(run)})}
    clipped = [one.step.id for one in readings if one.facts.wire and one.facts.wire.is_clipped]
    sql = f"SELECT id, response FROM exchanges WHERE {_IN_RUN} AND id IN {{ids:Array(String)}} {_LATEST}"
    return LongResults(
        pieces, {id.decode(): body for id, body in in_groups(database, sql, clipped, {"run": as_hex(run)})}
    )


def stored_step(database: Database, id: str) -> Step:
    """An exchange's step as it is stored, which is without what only its whole run can tell."""
    for (step,) in database.query(f"SELECT step FROM steps WHERE {_IS_STEP} {_LATEST}", {"step": as_hex(id)}):
        return jsontext.decode(step, Step)
    raise NotFoundError(_NO_STEP % id)


def get_step(database: Database, id: str) -> Step:
    """By its own id, or by that of an exchange that carried it."""
    run = stored_step(database, get_exchange_id(id)).run
    readings = readings_of(database, [run])
    if not (step := steps_by_id(assemble_run(run, readings, (), LongResults(), now()).steps).get(id)):
        raise NotFoundError(_NO_STEP % id)
    if not step.tool:
        return step
    sources = {get_exchange_id(step.id), *step.tool.exchanges}
    tellers = [one for one in readings if one.step.id in sources or one.step.parent == get_exchange_id(step.id)]
    return steps_by_id(assemble_run(run, readings, (), _long_results(database, run, tellers), now()).steps)[id]


def get_recording(database: Database, run: str, step: str | None = None, verify: bool = True) -> Recording:
    """A run's exchanges and events, or one step's exchange. `verify` checks each request against its digest."""
    return get_calls(database, run, [step], verify) if step else get_recordings(database, [run], verify)[run]


def get_calls(database: Database, run: str, ids: Sequence[str], verify: bool) -> Recording:
    """Some of a run's exchanges, and only the pieces that they need."""
    more, ids = {"run": as_hex(run)}, [as_hex(id) for id in ids]
    chosen = f"FROM exchanges WHERE {_IN_RUN} AND id IN (SELECT unhex(arrayJoin({{ids:Array(String)}})))"
    rows = list(in_groups(database, f"SELECT {_EXCHANGE} {chosen} {_LATEST}", ids, more))
    needed = f"hash IN (SELECT arrayJoin(request_pieces) {chosen})"
    found = in_groups(
        database, f"SELECT hash, body FROM pieces WHERE {_IN_RUN} AND {needed} LIMIT 1 BY hash", ids, more
    )
    recording, pieces = Recording(run), {row[0]: row[1] for row in found}
    for row in rows:
        recording.add(*_call(row, pieces, verify))
    return recording


def get_recordings(database: Database, runs: Sequence[str], verify: bool) -> dict[str, Recording]:
    recordings = {run: Recording(run) for run in runs}
    # Exchanges first: their pieces were written before them, so none is missing from the second answer.
    rows = list(about_runs(database, f"SELECT run, {_EXCHANGE} FROM exchanges WHERE %s {_LATEST}, run", runs))
    found = about_runs(database, "SELECT hash, body FROM pieces WHERE %s LIMIT 1 BY hash", runs)
    pieces = {row[0]: row[1] for row in found}
    for run, *row in rows:
        recordings[run.decode()].add(*_call(row, pieces, verify))
    for event in events_of(database, runs):
        recordings[event.run or ""].events.append(event)
    return recordings


def _call(row: Row, pieces: dict[bytes, bytes], verify: bool) -> tuple[Exchange, SplitBody]:
    bare, gaps, hashes, whole, reply = row
    exchange = jsontext.decode(bare, Exchange)
    body = SplitBody(tuple(gaps), tuple(pieces.get(hash, b"") for hash in hashes), tuple(hashes))
    if verify and digest(body.join()) != whole:
        raise DamagedError(f"the stored request of step {exchange.id} is damaged. Restore the store from a backup.")
    return replace(exchange, response=exchange.response and replace(exchange.response, body=reply)), body


def latest_version(database: Database) -> int:
    [(version,)] = database.query(
        "SELECT max(version) FROM (SELECT version FROM steps UNION ALL SELECT version FROM runs)"
    )
    return int(version)


def latest_endings(database: Database, most: int) -> Iterator[LinkRecord]:
    """Oldest first, each step's latest state last."""
    sql = "SELECT ending FROM steps WHERE ending != '' ORDER BY version DESC, ts DESC LIMIT {most:UInt32}"
    return filter(None, (_ending(ending) for (ending,) in reversed(database.query(sql, {"most": most}))))


def endings_of(database: Database, steps: Sequence[tuple[str, str]]) -> list[tuple[datetime, LinkRecord]]:
    """Of those that have ended, each with its start, oldest first. A step is given as its run and its id."""
    found: list[Row] = []
    for at in range(0, len(steps), IDS_PER_QUERY):
        runs, ids = (list(map(as_hex, set(column))) for column in zip(*steps[at : at + IDS_PER_QUERY], strict=True))
        found += in_groups(
            database,
            f"SELECT toUnixTimestamp64Micro(ts), ending FROM steps WHERE {_IN_RUNS} AND ending != '' "
            f"AND id IN (SELECT unhex(arrayJoin({{steps:Array(String)}}))) {_LATEST}",
            runs,
            {"steps": ids},
        )
    return [(moment(time), ending) for time, packed in sorted(map(tuple, found)) if (ending := _ending(packed))]


def _ending(packed: bytes) -> LinkRecord | None:
    with contextlib.suppress(msgspec.ValidationError):  # of another shape, until `playhead reindex` renews it
        return msgspec.msgpack.decode(packed, type=LinkRecord)
    return None


_MOST = 100
_LATEST_REPORTS = "FROM events WHERE run = '' AND kind = {kind:String} %s ORDER BY ts DESC LIMIT 1 BY id"
_Report = TypeVar("_Report")


def list_reports(database: Database, kind: str, shape: type[_Report]) -> list[tuple[datetime, _Report]]:
    """Newest first. `shape` may have only some of the fields."""
    rows = database.query(
        f"SELECT toUnixTimestamp64Micro(ts), data {_LATEST_REPORTS % ''} LIMIT {_MOST}", {"kind": kind}
    )
    return [(moment(time), jsontext.decode(data, shape)) for time, data in rows]


def get_report(database: Database, kind: str, id: str, shape: type[_Report]) -> tuple[datetime, _Report]:
    sql = f"SELECT toUnixTimestamp64Micro(ts), data {_LATEST_REPORTS % 'AND id = unhex({id:String})'}"
    for time, data in database.query(sql, {"kind": kind, "id": as_hex(id[:200])}):
        return moment(time), jsontext.decode(data, shape)
    raise NotFoundError(f"there is no {kind} '{id[:200]}'. The page of {kind}s lists them.")


_MOST_POLICIES = 1000
_USES = f"""
    SELECT policy, toUnixTimestamp64Micro(min(ts)) AS first, toUnixTimestamp64Micro(max(ts)), uniqExact(id) FROM steps
    WHERE policy != '' AND startsWith(policy, unhex({{name:String}}))
    GROUP BY policy ORDER BY first DESC LIMIT {_MOST_POLICIES}"""
_TEXTS = "SELECT id, any(data) FROM events WHERE run = '' AND kind = 'policy' AND id IN {ids:Array(String)} GROUP BY id"


def list_policies(database: Database, prefix: str = "") -> list[PolicyUse]:
    """Newest first. One that is known only from an imported tape has no text."""
    uses = database.query(_USES, {"name": as_hex(prefix[:100])})
    rows = in_groups(database, _TEXTS, [id.decode() for id, *_ in uses])
    texts = {id: jsontext.decode(data, PolicyText).text for id, data in rows}
    return [
        PolicyUse(id=id.decode(), first_seen=moment(first), last_seen=moment(last), calls=calls, text=texts.get(id))
        for id, first, last, calls in uses
    ]


def get_policy(database: Database, name: str) -> PolicyUse:
    """By its version, or a prefix of just one."""
    if not (found := list_policies(database, name)):
        raise NotFoundError(f"no recorded call was made under a policy '{name[:100]}'. `playhead policies` lists them.")
    if len(found) > 1:
        raise PlayheadError(f"'{name}' starts several policies. Give more of the version.")
    return found[0]
