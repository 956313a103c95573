"""Compute figures over time: the overview of traffic, and the trend of each cause of failure."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas.exchange import now
from playhead.schemas.runs import RunPage
from playhead.schemas.stats import (
    MAX_SERIES,
    CallFigures,
    Failure,
    Failures,
    Group,
    Overview,
    RecentChange,
    Spending,
    Window,
)
from playhead.store import filters, id_filters
from playhead.store.call_filters import MODEL_OUTCOMES, SORT_KEYS, CallFilter, listed_calls
from playhead.store.database import Database, Row, from_microseconds, to_microseconds
from playhead.store.filters import (
    ALL_MODEL_CALLS,
    CURRENT_CAUSE,
    CURRENT_STATUS,
    EVERYTHING,
    LIVE_RUNS,
    NOT_IN_A_JUDGES_RUN,
    ORIGIN,
    REAL_RUNS,
    START,
    Conditions,
    RunFilter,
    Scope,
)
from playhead.store.id_filters import query_batches
from playhead.store.read import list_policies
from playhead.store.run_filters import listed_runs
from playhead.store.runs import get_summaries, list_runs
from playhead.store.stats import FIGURES, MEDIAN_LATENCY, parse_figures
from playhead.store.versions import MAX_VERSIONS, list_versions

# The overview

_MAX_OVERVIEW_SLOTS = 48
_MAX_GROUPS = 50
_CHART_MEASURES = (
    "count()",
    f"sum({SORT_KEYS['tokens']})",
    "sum(ifNull(cost_usd, 0))",
    f"avg({MODEL_OUTCOMES['error']})",
    MEDIAN_LATENCY,
)


@dataclass(frozen=True)
class OverviewFilter(Scope):
    """Which calls the overview covers, and how it groups them."""

    model: str = ""
    module: str = ""
    by: str = "model"

    def calls(self) -> CallFilter:
        """Return the filter of the list of calls that has the same calls."""
        return CallFilter(**vars(self.scope()), model=self.model, module=self.module, real=True)


def get_overview(database: Database, wanted: OverviewFilter) -> Overview:
    """Compute traffic, errors, latency, tokens and cost over time, in total and for each model, module or tag value."""
    filters.check_length(wanted.tags, wanted.model, wanted.module, wanted.by)
    where = listed_calls(wanted.calls())
    name = where.call_field(wanted.by)
    window, _ = _choose_window(database, ALL_MODEL_CALLS, where, _MAX_OVERVIEW_SLOTS)
    slot = _sql_slot(window)

    def query(columns: str, rest: str = "", where: Conditions = where) -> Sequence[Row]:
        return database.query(f"SELECT {columns} FROM {ALL_MODEL_CALLS} WHERE {where} {rest}", where.parameters)

    [total_row] = query(FIGURES)
    total_slots = query(f"{slot} AS slot, {FIGURES}", "GROUP BY slot")
    total = Group(None, parse_figures(total_row), _build_series(window, total_slots))

    group_rows = query(
        f"{name} AS name, {_sql_is_charted()} AS is_charted, {FIGURES}",
        f"GROUP BY name ORDER BY is_charted DESC, count() DESC, name LIMIT {_MAX_GROUPS + 1}",
    )
    charted_groups = where.copy().is_in("name", [row[0].decode() for row in group_rows if row[1]])
    slots_by_group = defaultdict[bytes, list[Row]](list)
    for group_name, *row in query(f"{name} AS name, {slot} AS slot, {FIGURES}", "GROUP BY name, slot", charted_groups):
        slots_by_group[group_name].append(row)

    groups = []
    for group_name, is_charted, *figures in group_rows[:_MAX_GROUPS]:
        series = []
        if is_charted:
            series = _build_series(window, slots_by_group[group_name])
        groups.append(Group(group_name.decode() or None, parse_figures(figures), series))
    groups.sort(key=lambda group: group.figures.calls, reverse=True)

    return Overview(
        window=window,
        by=wanted.by,
        splits=_list_splits(database, wanted),
        statuses=_count_statuses(database, wanted),
        total=total,
        groups=groups,
        shortened=len(group_rows) > _MAX_GROUPS,
        other_spending=_sum_other_spending(database, wanted),
    )


def _sql_is_charted() -> str:
    """Return the SQL for whether a group is among the largest by what any of the charts measures."""
    ranks = [f"row_number() OVER (ORDER BY {measure} DESC, count() DESC, name)" for measure in _CHART_MEASURES]
    return f"least({', '.join(ranks)}) <= {MAX_SERIES}"


def _sum_other_spending(database: Database, wanted: OverviewFilter) -> list[Spending]:
    """Sum the calls that the overview's total leaves out, for each feature that made some."""
    where = listed_calls(dataclasses.replace(wanted.calls(), real=False, live=True))
    where.add(f"NOT (replay_of = '' AND {where.nested().only_real(wanted.tags)})")
    where.add(f"run IN (SELECT id FROM runs WHERE {ORIGIN} != 'real')")  # so that the real runs' steps are not read
    sql = f"SELECT {ORIGIN} AS origin, {FIGURES} FROM {ALL_MODEL_CALLS} WHERE {where} GROUP BY origin ORDER BY origin"
    rows = database.query(sql, where.parameters)
    return [Spending(origin.decode(), parse_figures(figures)) for origin, *figures in rows]


def _build_series(window: Window, rows: Sequence[Row]) -> list[CallFigures | None]:
    """Arrange rows that hold a slot and its figures as one entry for each slot of the window."""
    figures_by_slot = {slot: parse_figures(figures) for slot, *figures in rows}
    return [figures_by_slot.get(slot) for slot in range(window.slots)]


def _list_splits(database: Database, wanted: OverviewFilter) -> list[str]:
    """Return the values to offer for `by`, including the current one."""
    where = filters.real_traffic(dataclasses.replace(wanted, tags=()), "id")
    rows = database.query(
        f"SELECT arrayJoin(mapKeys(tags)) AS key FROM {LIVE_RUNS} WHERE {where} "
        f"GROUP BY key ORDER BY count() DESC, key LIMIT {_MAX_GROUPS}",
        where.parameters,
    )
    splits = ["model", "module", *(f"tag:{key.decode()}" for (key,) in rows)]
    if wanted.by not in splits:
        splits.append(wanted.by)
    return splits


def _count_statuses(database: Database, wanted: OverviewFilter) -> dict[str, int]:
    where = listed_runs(dataclasses.replace(wanted.calls(), match="either"))
    rows = database.query(
        f"SELECT toString({CURRENT_STATUS}) AS name, count() FROM runs FINAL WHERE {where} GROUP BY name ORDER BY name",
        where.parameters,
    )
    return {status.decode(): count for status, count in rows}


# Failures

_MAX_FAILURE_SLOTS = 24
_MAX_FAILURES = 100
_MAX_ATTENTION_RUNS = 20
# A prompt version or a routing policy counts as new for its first day or, where traffic is light, its first 50 calls.
_NEW_FOR_TIME = timedelta(days=1)
_NEW_FOR_CALLS = 50
_CHANGE_COLUMNS = {"version": "setup", "policy": "policy"}  # in `steps`


def get_failures(database: Database, scope: Scope = EVERYTHING) -> Failures:
    """Group failed runs by the signature of their cause, and find what had just changed when each cause first arose."""
    recent_runs = Conditions().within(scope, "id")
    window, run_count = _choose_window(database, REAL_RUNS, recent_runs, _MAX_FAILURE_SLOTS)
    rows = _query_causes(database, scope, recent_runs.start, window)
    failures = _build_failures(database, rows[:_MAX_FAILURES], window)
    attention = _list_runs_needing_attention(database, scope)
    return Failures(
        window=window,
        runs=run_count,
        attention=attention.runs,
        more_attention=attention.next is not None,
        failures=_add_recent_changes(database, failures),
        shortened=len(rows) > _MAX_FAILURES,
    )


def _list_runs_needing_attention(database: Database, scope: Scope) -> RunPage:
    """List the runs that need a person. `since` does not apply, because they need one until someone resolves them."""
    wanted = RunFilter(
        tags=scope.tags,
        until=scope.until,
        user=scope.user,
        session=scope.session,
        project=scope.project,
        limit=_MAX_ATTENTION_RUNS,
        attention=True,
        real=True,
    )
    return list_runs(database, wanted)


def _query_causes(database: Database, scope: Scope, start: datetime | None, window: Window) -> Sequence[Row]:
    """Count each cause since `start`. Earlier runs are read too, because a cause's first run may be among them."""
    where = Conditions(f"{CURRENT_CAUSE} != ''").within(dataclasses.replace(scope, since=""), "id")
    is_recent = f"{START} >= {to_microseconds(start) if start else 0}"
    return database.query(
        f"SELECT countIf({is_recent}) AS recent, sumMapIf(map({_sql_slot(window)}, 1), {is_recent}), "
        "toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)) AS last, "
        f"argMin(id, (ts, id)), argMax(id, (ts, id)) FROM {REAL_RUNS} WHERE {where} "
        f"GROUP BY cause HAVING recent > 0 ORDER BY recent DESC, last DESC LIMIT {_MAX_FAILURES + 1}",
        where.parameters,
    )


def _build_failures(database: Database, rows: Sequence[Row], window: Window) -> list[Failure]:
    latest_runs = get_summaries(database, [latest_run.decode() for *_, latest_run in rows])
    causes = {summary.id: summary.cause for summary in latest_runs}
    failures = []
    for runs, runs_by_slot, first_seen, last_seen, first_run, latest_run in rows:
        cause = causes.get(latest_run.decode())
        if cause is None:  # the run has changed or been deleted since it was counted
            continue
        failure = Failure(
            signature=cause.signature,
            cause=cause,
            runs=runs,
            trend=[runs_by_slot.get(slot, 0) for slot in range(window.slots)],
            first_seen=from_microseconds(first_seen),
            last_seen=from_microseconds(last_seen),
            first_run=first_run.decode(),
            latest_run=latest_run.decode(),
            new=[],
        )
        failures.append(failure)
    return failures


def _add_recent_changes(database: Database, failures: list[Failure]) -> list[Failure]:
    """Give each failure the versions and policies that its first run used while they were still new."""
    if not failures:
        return failures
    changes = {change.id: change for change in _iter_changes(database)}
    if not changes:
        return failures

    changes_by_run = defaultdict[str, list[RecentChange]](list)
    sql = "SELECT DISTINCT run, arrayJoin([setup, toString(policy)]) AS name FROM steps WHERE $where ORDER BY name"
    first_runs = list({failure.first_run for failure in failures})
    for run, change_id in query_batches(database, sql, id_filters.by_runs(first_runs)):
        if change := changes.get(change_id.decode()):
            changes_by_run[run.decode()].append(change)

    updated = []
    for failure in failures:
        new = [change for change in changes_by_run[failure.first_run] if _was_new(database, change, failure.first_seen)]
        updated.append(replace(failure, new=new))
    return updated


def _iter_changes(database: Database) -> Iterator[RecentChange]:
    """Yield the versions and policies that replaced something. A first version or policy replaced nothing, so it cannot
    explain a new failure.
    """
    for version in list_versions(database, limit=MAX_VERSIONS, with_calls=False):
        if version.previous:
            name = ", ".join(version.modules) or version.title
            yield RecentChange("version", version.id, name, version.first_seen, version.changes)

    policies = list_policies(database)
    # The oldest policy is a change only if it replaced calls that were not routed.
    if policies and not _has_model_calls_before(database, policies[-1].first_seen):
        policies.pop()
    for policy in policies:
        yield RecentChange("policy", policy.id, policy.id[:8], policy.first_seen)


def _has_model_calls_before(database: Database, time: datetime) -> bool:
    where = Conditions("kind = 'model'", NOT_IN_A_JUDGES_RUN).before(time)
    return bool(database.query(f"SELECT 1 FROM steps WHERE {where} LIMIT 1", where.parameters))


def _was_new(database: Database, change: RecentChange, time: datetime) -> bool:
    if time - change.first_seen <= _NEW_FOR_TIME:
        return True
    where = Conditions(f"run IN (SELECT id FROM {REAL_RUNS})")
    where.equals(_CHANGE_COLUMNS[change.kind], change.id).before(time)
    calls = database.query(f"SELECT DISTINCT id FROM steps WHERE {where} LIMIT {_NEW_FOR_CALLS}", where.parameters)
    return len(calls) < _NEW_FOR_CALLS


# Windows

_MINUTE = 60
_HOUR = 3600
_DAY = 86_400
_ROUND_SLOT_SECONDS = (
    *(1, 2, 5, 10, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * _DAY for days in (1, 2, 7, 30)),
)


def _choose_window(database: Database, source: str, where: Conditions, max_slots: int) -> tuple[Window, int]:
    """Return the window that a chart of these rows covers, and the number of rows.

    The window runs from the filter's `since` to its `until` or to now. Without `since`, it runs from the first row to
    the last.
    """
    [(row_count, first, last)] = database.query(
        f"SELECT count(), toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)) FROM {source} WHERE {where}",
        where.parameters,
    )
    start = end = now()
    if where.end:
        last_moment = max(where.end, from_microseconds(1)) - timedelta(microseconds=1)
        start = end = min(end, last_moment)
    latest_end = end
    if row_count:
        start = from_microseconds(first)
        end = from_microseconds(last)
    if where.start:
        start = max(where.start, from_microseconds(0))
        end = max(end, latest_end)
    return _divide_into_slots(min(start, end), end, max_slots), row_count


def _divide_into_slots(start: datetime, end: datetime, max_slots: int) -> Window:
    first_second = to_microseconds(start) // 10**6
    last_second = to_microseconds(end) // 10**6
    slot_seconds = _choose_slot_seconds(first_second, last_second, max_slots)
    first_slot = first_second // slot_seconds
    last_slot = last_second // slot_seconds
    return Window(from_microseconds(first_slot * slot_seconds * 10**6), slot_seconds, last_slot - first_slot + 1)


def _choose_slot_seconds(first_second: int, last_second: int, max_slots: int) -> int:
    """Return the shortest round slot length with which the span fits, or else enough whole days."""
    for seconds in _ROUND_SLOT_SECONDS:
        if last_second // seconds - first_second // seconds < max_slots:
            return seconds
    days = (last_second - first_second) // (max_slots - 2) // _DAY + 1  # the first and last slots may be partial
    return days * _DAY


def _sql_slot(window: Window) -> str:
    """Return the SQL for a row's slot. A row that arrived after the window was chosen goes into the nearest slot."""
    offset = f"{START} - {to_microseconds(window.start)}"
    return f"toUInt32(greatest(0, least({window.slots - 1}, intDiv({offset}, {window.slot_seconds * 10**6}))))"
