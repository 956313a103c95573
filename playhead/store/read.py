"""Read stored runs, steps, events, exchanges and reports.

`LIMIT 1 BY` picks the latest version of each row here, because it is faster than FINAL for a few runs.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from playhead.analysis.error_path import build_error_path
from playhead.analysis.linking.index import LinkRecord
from playhead.analysis.runs import LongResults, assemble_run
from playhead.formats.pieces import SplitBody, content_hash
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.events import PolicyText, PolicyUse
from playhead.schemas.exchange import Event, Exchange, now
from playhead.schemas.readings import Reading, StepFacts, get_exchange_id
from playhead.schemas.runs import Run, RunSummary
from playhead.schemas.stats import VersionText
from playhead.schemas.steps import Step, steps_by_id
from playhead.store import id_filters
from playhead.store.confinement import id_is_in
from playhead.store.database import Database, Row, StoreError, from_microseconds
from playhead.store.filters import START, Conditions
from playhead.store.id_filters import query_batches

_Report = TypeVar("_Report")

_MAX_REPORTS = 100
_MAX_POLICIES = 1000

_LATEST_BY_ID = "ORDER BY version DESC LIMIT 1 BY id"
_LATEST_BY_ID_AND_RUN = f"{_LATEST_BY_ID}, run"  # an imported tape can put the same step in two runs
_EXCHANGE_COLUMNS = "exchange, request_gaps, request_pieces, request_digest, response"
_EVENT_COLUMNS = f"id, {START}, run, kind, data"
_HAS_NO_RUN = "run = ''"


class DamagedError(StoreError):
    """The store returned something other than what was written to it."""


# Runs and steps


def get_run(database: Database, run: str) -> Run:
    """Assemble a whole run, with its steps and findings."""
    readings = get_readings(database, [run])
    events = get_events(database, [run])
    if not readings and not events:
        raise no_such_run(run)
    assembled = assemble_run(run, readings, events, _get_long_results(database, run, readings), now())
    if assembled.passed is False:
        return _with_explained_cause(database, assembled)
    return assembled


def _with_explained_cause(database: Database, run: Run) -> Run:
    """Give a failed run the cause that lists show for it, which the recorder has worked out from other runs too."""
    where = Conditions().equals("id", run.id)
    for (row,) in database.query(f"SELECT summary FROM runs FINAL WHERE {where}", where.parameters):
        summary = jsontext.decode(row, RunSummary)
        if summary.passed is False and summary.step_count == run.step_count and summary.cause != run.cause:
            run = replace(run, cause=summary.cause)
            return replace(run, error_path=build_error_path(run))
    return run


def get_step(database: Database, step_id: str) -> Step:
    """Return a step as it appears in its run. A tool step is also found by the id of an exchange that carried it."""
    run = get_stored_step(database, get_exchange_id(step_id)).run
    readings = get_readings(database, [run])

    def find_step(long_results: LongResults) -> Step:
        steps = steps_by_id(assemble_run(run, readings, (), long_results, now()).steps)
        if step_id not in steps:
            raise _no_such_step(step_id)
        return steps[step_id]

    step = find_step(LongResults())
    if not step.tool:
        return step
    # Load only the long results that may be this tool's: from its own traffic, or from the request that reported it.
    caller_id = get_exchange_id(step.id)
    source_ids = {caller_id, *step.tool.exchanges}
    sources = [reading for reading in readings if reading.step.id in source_ids or reading.step.parent == caller_id]
    return find_step(_get_long_results(database, run, sources))


def get_stored_step(database: Database, exchange_id: str) -> Step:
    """Return an exchange's step as it is stored. It lacks what depends on the rest of its run, such as its number."""
    where = Conditions().equals("id", exchange_id)
    rows = database.query(f"SELECT step FROM steps WHERE {where} {_LATEST_BY_ID}", where.parameters)
    if not rows:
        raise _no_such_step(exchange_id)
    return jsontext.decode(rows[0][0], Step)


def get_readings(database: Database, runs: Sequence[str], last: int | None = None) -> list[Reading]:
    """Return the stored steps of these runs with their facts.

    `last` keeps only that many of each run's latest steps.
    """
    latest_rows = f"SELECT step, facts, run, version, ts FROM steps WHERE $where {_LATEST_BY_ID_AND_RUN}"
    sql = f"SELECT step, facts FROM ({latest_rows})"
    if last:
        sql += f" ORDER BY version DESC, ts DESC LIMIT {last} BY run"
    return [
        Reading(jsontext.decode(step, Step), jsontext.decode(facts or b"{}", StepFacts))  # old rows have no facts
        for step, facts in query_batches(database, sql, id_filters.by_runs(runs))
    ]


def get_step_ids(database: Database, runs: Sequence[str]) -> set[str]:
    rows = query_batches(database, "SELECT id FROM steps WHERE $where", id_filters.by_runs(runs))
    return {step_id.decode() for (step_id,) in rows}


def find_steps_outside(database: Database, project: str, step_ids: Sequence[str]) -> set[str]:
    """Return those of these ids that belong to steps of other projects."""
    batches = id_filters.by_ids("id", step_ids, f"NOT {id_is_in(project, 'run')}")
    return {step_id.decode() for (step_id,) in query_batches(database, "SELECT id FROM steps WHERE $where", batches)}


def _get_long_results(database: Database, run: str, readings: Sequence[Reading]) -> LongResults:
    """Load the full text of the tool results that are truncated in these readings."""
    piece_hashes = set()
    clipped_ids = []
    for reading in readings:
        piece_hashes |= {result.piece for result in reading.facts.results if result.piece}
        if reading.facts.wire and reading.facts.wire.is_clipped:
            clipped_ids.append(reading.step.id)

    pieces = _get_pieces(database, id_filters.pieces_by_hash(run, list(piece_hashes)))
    sql = f"SELECT id, response FROM exchanges WHERE $where {_LATEST_BY_ID}"
    rows = query_batches(database, sql, id_filters.steps_in_run(run, clipped_ids))
    return LongResults(pieces, {exchange_id.decode(): body for exchange_id, body in rows})


def get_version_texts(database: Database, version_ids: Sequence[str]) -> dict[str, VersionText]:
    """Return the prompt and tools of each version. A version that the store lacks gets an empty text."""
    texts = dict.fromkeys(version_ids, VersionText("", ()))
    sql = "SELECT id, setup FROM versions WHERE $where ORDER BY day LIMIT 1 BY id"
    for version_id, text in query_batches(database, sql, id_filters.by_ids("id", version_ids)):
        texts[version_id.decode()] = jsontext.decode(text, VersionText)
    return texts


def no_such_run(name: str) -> NotFoundError:
    return NotFoundError(f"there is no run '{name}'. `playhead runs` lists them.")


def _no_such_step(step_id: str) -> NotFoundError:
    return NotFoundError(f"there is no step '{step_id}'. A step's id is in its response's x-playhead-step header.")


# Events


def get_events(database: Database, runs: Sequence[str]) -> list[Event]:
    """Return the events of these runs. Each run's events are in chronological order."""
    sql = f"SELECT {_EVENT_COLUMNS} FROM events WHERE $where ORDER BY ts, id LIMIT 1 BY id, run"
    return [_parse_event(row) for row in query_batches(database, sql, id_filters.by_runs(runs))]


def get_events_without_run(database: Database) -> list[Event]:
    """Return the latest form of each report, and each day's copy of each routing policy, oldest first."""
    where = Conditions(_HAS_NO_RUN)
    policy_day = "if(kind = 'policy', toString(toDate(ts)), '')"
    sql = f"SELECT {_EVENT_COLUMNS} FROM events WHERE {where} ORDER BY ts DESC LIMIT 1 BY id, kind, {policy_day}"
    return [_parse_event(row) for row in reversed(database.query(sql, where.parameters))]


def _parse_event(row: Row) -> Event:
    event_id, time, run, kind, data = row
    return Event(
        id=event_id.decode(),
        time=from_microseconds(time),
        run=run.decode() or None,
        kind=kind.decode(),
        data=jsontext.decode(data, dict[str, Any]),
    )


# Exchanges


def get_recording(database: Database, run: str, step: str | None = None, verify: bool = True) -> Recording:
    """Return a run's exchanges and events, or only the exchange of one step.

    With `verify`, each request is checked against its digest, and a mismatch raises DamagedError. Do that whenever a
    request is served raw, exported or replayed.
    """
    if step:
        return get_calls(database, run, [step], verify)
    return get_recordings(database, [run], verify)[run]


def get_recordings(database: Database, runs: Sequence[str], verify: bool) -> dict[str, Recording]:
    """Return the exchanges and events of each of these runs."""
    # Pieces are written before their exchanges, so reading in the opposite order cannot miss a piece.
    sql = f"SELECT run, {_EXCHANGE_COLUMNS} FROM exchanges WHERE $where {_LATEST_BY_ID_AND_RUN}"
    rows = list(query_batches(database, sql, id_filters.by_runs(runs)))
    pieces = _get_pieces(database, id_filters.by_runs(runs))

    recordings = {run: Recording(run) for run in runs}
    for run, *row in rows:
        recordings[run.decode()].add(*_parse_exchange(row, pieces, verify))
    for event in get_events(database, runs):
        recordings[event.run or ""].events.append(event)
    return recordings


def get_calls(database: Database, run: str, step_ids: Sequence[str], verify: bool) -> Recording:
    """Return some of a run's exchanges, loading only the pieces that they need."""
    sql = f"SELECT {_EXCHANGE_COLUMNS} FROM exchanges WHERE $where {_LATEST_BY_ID}"
    rows = list(query_batches(database, sql, id_filters.steps_in_run(run, step_ids)))
    pieces = _get_pieces(database, id_filters.pieces_of_steps(run, step_ids))

    recording = Recording(run)
    for row in rows:
        recording.add(*_parse_exchange(row, pieces, verify))
    return recording


def get_traceparents(database: Database, runs: Sequence[str]) -> dict[str, str]:
    """Return the first `traceparent` header of each run that has one."""
    header = """extract(exchange, '"traceparent","([0-9a-f-]+)"')"""
    sql = f"SELECT run, argMin({header} AS header, ts) FROM exchanges WHERE $where GROUP BY run"
    rows = query_batches(database, sql, id_filters.by_runs(runs, "header != ''"))
    return {run.decode(): traceparent.decode() for run, traceparent in rows}


def _get_pieces(database: Database, batches: Iterator[Conditions]) -> dict[bytes, bytes]:
    rows = query_batches(database, "SELECT hash, body FROM pieces WHERE $where LIMIT 1 BY hash", batches)
    return {row[0]: row[1] for row in rows}


def _parse_exchange(row: Row, pieces: dict[bytes, bytes], verify: bool) -> tuple[Exchange, SplitBody]:
    """Rebuild an exchange with its response's body. The request's body is returned separately, in pieces."""
    exchange_json, gaps, hashes, request_digest, response_body = row
    exchange = jsontext.decode(exchange_json, Exchange)
    if exchange.response:
        exchange = replace(exchange, response=replace(exchange.response, body=response_body))
    request_pieces = tuple(pieces.get(piece_hash, b"") for piece_hash in hashes)
    request_body = SplitBody(tuple(gaps), request_pieces, tuple(hashes))
    if verify and content_hash(request_body.join()) != request_digest:
        raise DamagedError(f"the stored request of step {exchange.id} is damaged. Restore the store from a backup.")
    return exchange, request_body


# What a recorder needs in order to continue from earlier recorders


def get_latest_row_version(database: Database) -> int:
    sql = "SELECT max(version) FROM (SELECT version FROM steps UNION ALL SELECT version FROM runs)"
    [(version,)] = database.query(sql)
    return int(version)


def get_row_versions(database: Database, runs: Sequence[str]) -> dict[tuple[str, str], int]:
    """Return the version of each step's latest row, by run and step id."""
    sql = "SELECT run, id, max(version) FROM steps WHERE $where GROUP BY run, id"
    rows = query_batches(database, sql, id_filters.by_runs(runs))
    return {(run.decode(), step_id.decode()): version for run, step_id, version in rows}


def get_latest_link_records(database: Database, limit: int) -> Iterator[LinkRecord]:
    """Yield the link records that were written last, oldest first, so that a step's latest record comes last."""
    rows = database.query(f"SELECT ending FROM steps WHERE ending != '' ORDER BY version DESC, ts DESC LIMIT {limit}")
    for (packed,) in reversed(rows):
        if record := _parse_link_record(packed):
            yield record


def get_link_records(database: Database, runs_and_ids: Sequence[tuple[str, str]]) -> list[tuple[datetime, LinkRecord]]:
    """Return the start time and the link record of each of these steps that has ended, oldest first."""
    sql = f"SELECT {START}, ending FROM steps WHERE $where {_LATEST_BY_ID}"
    rows = query_batches(database, sql, id_filters.steps_in_runs(runs_and_ids, "ending != ''"))
    records = []
    for start, packed in sorted(map(tuple, rows)):
        if record := _parse_link_record(packed):
            records.append((from_microseconds(start), record))
    return records


def _parse_link_record(packed: bytes) -> LinkRecord | None:
    try:
        return msgspec.msgpack.decode(packed, type=LinkRecord)
    except msgspec.ValidationError:
        return None  # another release wrote it in a different shape, until `playhead reindex` replaces it


# Reports and routing policies, which are events that belong to no run


def list_reports(database: Database, kind: str, report_type: type[_Report]) -> list[tuple[datetime, _Report]]:
    """Return the latest reports of a kind with their times, newest first. `report_type` may omit fields."""
    return _query_reports(database, Conditions(_HAS_NO_RUN).equals("kind", kind), report_type)


def get_report(database: Database, kind: str, report_id: str, report_type: type[_Report]) -> tuple[datetime, _Report]:
    """Return one report with its time. The id may lack its project, as it does where a laptop has printed it."""
    report_id = report_id[:200]
    where = Conditions(_HAS_NO_RUN).equals("kind", kind)
    where.add(f"(id = {where.bind_text(report_id)} OR endsWith(id, {where.bind_text(f':{report_id}')}))")
    reports = _query_reports(database, where, report_type)
    if not reports:
        raise NotFoundError(f"there is no {kind} '{report_id}'. The {kind}s page lists them.")
    return reports[0]


def _query_reports(database: Database, where: Conditions, report_type: type[_Report]) -> list[tuple[datetime, _Report]]:
    # Work that is resumed writes its report again under the same id.
    sql = f"SELECT {START}, data FROM events WHERE {where} ORDER BY ts DESC LIMIT 1 BY id LIMIT {_MAX_REPORTS}"
    rows = database.query(sql, where.parameters)
    return [(from_microseconds(time), jsontext.decode(data, report_type)) for time, data in rows]


def list_policies(database: Database, prefix: str = "") -> list[PolicyUse]:
    """Return the routing policies that decided stored calls, newest first.

    A policy that is known only from an imported tape has no text.
    """
    where = Conditions("policy != ''").starts_with("policy", prefix[:100])
    uses = database.query(
        "SELECT policy, toUnixTimestamp64Micro(min(ts)) AS first, toUnixTimestamp64Micro(max(ts)), uniqExact(id) "
        f"FROM steps WHERE {where} GROUP BY policy ORDER BY first DESC LIMIT {_MAX_POLICIES}",
        where.parameters,
    )
    batches = id_filters.by_ids("id", [use[0].decode() for use in uses], _HAS_NO_RUN, "kind = 'policy'")
    rows = query_batches(database, "SELECT id, any(data) FROM events WHERE $where GROUP BY id", batches)
    texts = {version: jsontext.decode(data, PolicyText).text for version, data in rows}
    return [
        PolicyUse(
            id=version.decode(),
            first_seen=from_microseconds(first),
            last_seen=from_microseconds(last),
            calls=calls,
            text=texts.get(version),
        )
        for version, first, last, calls in uses
    ]


def get_policy(database: Database, name: str) -> PolicyUse:
    """Return a routing policy by its version, or by a unique prefix of its version."""
    policies = list_policies(database, name)
    if not policies:
        raise NotFoundError(f"no recorded call was made under a policy '{name[:100]}'. `playhead policies` lists them.")
    if len(policies) > 1:
        raise PlayheadError(f"several policies start with '{name}'. Give more of the version.")
    return policies[0]
