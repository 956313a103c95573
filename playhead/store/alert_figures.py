"""Count what alerts watch.

Each count takes the filter of the list that the alert links to, and that list's SQL, so the two agree. Alerts ask every
few seconds, so table filters keep each query to the recent rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.schemas.stats import CallFigures
from playhead.store.call_filters import MODEL_OUTCOMES, CallFilter, listed_calls
from playhead.store.database import Database, TableFilters, from_microseconds, sql_time, to_microseconds
from playhead.store.filters import ALL_MODEL_CALLS, CALLS_IN_FLIGHT, CURRENT_CAUSE, START, RunFilter, parse_time
from playhead.store.run_filters import listed_runs
from playhead.store.stats import FIGURES, IS_BILLED, parse_figures

_LONGEST_CALL = timedelta(minutes=30)
_CLOCK_ERROR = timedelta(minutes=1)

# When a run got its cause, in microseconds. A row's version is the time at which it was written.
_CAUSE_TIME = "greatest(toInt64(version), if(status = 'incomplete', ifNull(toUnixTimestamp64Micro(quiet_at), 0), 0))"
_OLDEST_RUN_WITH_A_NEW_CAUSE = timedelta(days=1)  # an import or a reindex writes old runs anew


class EndedCalls(NamedTuple):
    """The model calls that began in a period and have ended."""

    figures: CallFigures
    unpriced: int
    """The calls that were billed, at a cost that is not known."""
    slow: int
    """The successful calls that took longer than was asked."""
    abandoned_late: int
    """The calls that the client left after waiting that long."""


def count_ended_calls(database: Database, wanted: CallFilter, slow_ms: float) -> EndedCalls:
    where = listed_calls(wanted)
    is_slow = f"ifNull(latency_ms > {slow_ms!r}, 0)"
    [(unpriced, slow, abandoned_late, *figures)] = database.query(
        f"SELECT countIf({IS_BILLED} AND cost_usd IS NULL), countIf({MODEL_OUTCOMES['ok']} AND {is_slow}), "
        f"countIf({MODEL_OUTCOMES['abandoned']} AND {is_slow}), {FIGURES} FROM {ALL_MODEL_CALLS} WHERE {where}",
        where.parameters,
        _keep_calls_since(parse_time(wanted.since)),
    )
    return EndedCalls(parse_figures(figures), unpriced, slow, abandoned_late)


def count_waiting_calls(database: Database, wanted: CallFilter, waited: timedelta) -> int:
    """Count the calls that are still in flight, and that had waited this long when the filter's period ended."""
    until = parse_time(wanted.until) - waited
    since = until - _LONGEST_CALL
    if not _has_step(database, since, f"status IS NULL AND error = '' AND {START} < {to_microseconds(until)}"):
        return 0
    where = listed_calls(replace(wanted, since=since.isoformat(), until=until.isoformat()))
    sql = f"SELECT count() FROM {CALLS_IN_FLIGHT} WHERE {where}"
    [(count,)] = database.query(sql, where.parameters, _keep_calls_since(since))
    return int(count)


def find_start_of_long_calls(database: Database, wanted: CallFilter) -> datetime | None:
    """Return when the first long call began that ended in the filter's period, if that was before the period.

    A call is long if it took over half of the period.
    """
    start = parse_time(wanted.since)
    earliest = start - _LONGEST_CALL
    long_ms = (parse_time(wanted.until) - start) / timedelta(milliseconds=2)
    has_just_ended = f"latency_ms > {long_ms} AND {START} + latency_ms * 1000 >= {to_microseconds(start)}"
    if not _has_step(database, earliest, has_just_ended):
        return None
    where = listed_calls(replace(wanted, since=earliest.isoformat(), until=wanted.since)).add(has_just_ended)
    sql = f"SELECT {START} FROM {ALL_MODEL_CALLS} WHERE {where} ORDER BY ts LIMIT 1"
    rows = database.query(sql, where.parameters, _keep_calls_since(earliest))
    if not rows:
        return None
    return from_microseconds(rows[0][0])


def count_scored_runs(database: Database, wanted: RunFilter) -> int:
    """Count the runs that match a filter with `match=scores`."""
    # A score makes the recorder write its run anew, so only the runs with a recent version can match.
    is_of_kept_run = "run IN (SELECT id FROM runs)"
    written_since = parse_time(wanted.since) - _CLOCK_ERROR
    recent = {"runs": f"version >= {to_microseconds(written_since)}", "events": is_of_kept_run, "steps": is_of_kept_run}
    where = listed_runs(wanted)
    [(count,)] = database.query(f"SELECT count() FROM runs FINAL WHERE {where}", where.parameters, recent)
    return int(count)


def list_recent_causes(database: Database, wanted: RunFilter, since: datetime) -> list[str]:
    """Return the signatures of the causes that matching runs have got since a time."""
    changed = f"SELECT id FROM runs WHERE cause != '' AND {_CAUSE_TIME} >= {to_microseconds(since)}"

    if not database.query(f"{changed} LIMIT 1"):
        return []
    where = listed_runs(replace(wanted, cause="any")).add(f"id IN ({changed})")
    rows = database.query(f"SELECT DISTINCT cause FROM runs FINAL WHERE {where}", where.parameters)
    return [signature.decode() for (signature,) in rows]


class CauseRuns(NamedTuple):
    """All the runs that have one cause."""

    signature: str
    runs: int
    is_new: bool
    kind: str
    tool: str


def find_causes(database: Database, wanted: RunFilter, signatures: Sequence[str], since: datetime) -> list[CauseRuns]:
    """Look these causes up among all matching runs. One is new if no run had it before `since`. The newest is first."""
    where = listed_runs(wanted).is_among(CURRENT_CAUSE, signatures)
    where.add(f"id IN (SELECT id FROM runs WHERE {where.nested().is_among('cause', signatures)})")
    is_new = (
        f"min({_CAUSE_TIME}) >= {where.bind_time(since)} "
        f"AND min({START}) >= {where.bind_time(since - _OLDEST_RUN_WITH_A_NEW_CAUSE)}"
    )
    cause = "JSONExtractRaw(any(summary), 'cause')"
    rows = database.query(
        f"SELECT cause, count(), {is_new}, JSONExtractString({cause}, 'kind'), JSONExtractString({cause}, 'tool') "
        f"FROM runs FINAL WHERE {where} GROUP BY cause ORDER BY min(ts) DESC",
        where.parameters,
    )
    return [
        CauseRuns(signature.decode(), runs, bool(is_new), kind.decode(), tool.decode(errors="replace"))
        for signature, runs, is_new, kind, tool in rows
    ]


def _has_step(database: Database, since: datetime, condition: str) -> bool:
    """Look for a recent step of any run. That is much cheaper than a query of calls, which it can often spare."""
    return bool(database.query(f"SELECT 1 FROM steps FINAL WHERE {_is_since(since)} AND {condition} LIMIT 1"))


def _keep_calls_since(time: datetime) -> TableFilters:
    """Hide the older steps, and the runs that have no newer one."""
    return {"steps": _is_since(time), "runs": "id IN (SELECT run FROM steps)"}


def _is_since(time: datetime) -> str:
    """Return a condition on `ts` itself, by which ClickHouse can skip older parts without reading them."""
    return f"ts >= {sql_time(time)}"
