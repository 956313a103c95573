"""Traffic, errors, latency, tokens and cost over time, in all and by model, module or tag.

Groups failed runs by the signature of their cause, and finds what was new when each began.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import TRIAL_TAG, Finding
from playhead.schemas.stats import CallFigures, Failure, Failures, Group, Overview, RecentChange, Window
from playhead.store.database import Database, Row, as_hex, microseconds, moment
from playhead.store.filters import (
    CALLS,
    CAUSE_NOW,
    FIGURES,
    MODEL,
    RUNS,
    STATUS_NOW,
    Conditions,
    check_length,
    figures_in,
    slot_in,
    window_of,
)
from playhead.store.read import about_runs, list_policies
from playhead.store.runs import RunFilter, list_runs, summaries_of
from playhead.store.versions import MOST_VERSIONS, list_versions

_MOST_SLOTS, _MOST_FAILURES, _MOST_WAITING = 24, 100, 20
# A prompt or a policy is new for its first day, or, where runs are few, for its first calls.
_NEW_FOR, _FIRST_CALLS = timedelta(days=1), 50
_REAL = f"(SELECT * FROM {RUNS} WHERE NOT mapContains(tags, '{TRIAL_TAG}'))"


def get_failures(database: Database, tags: Sequence[str] = (), since: str = "") -> Failures:
    check_length(tags)
    tagged, recent = Conditions.of(tags), Conditions.of(tags, since)
    window, runs = window_of(database, _REAL, recent, _MOST_SLOTS)
    is_recent = f"toUnixTimestamp64Micro(ts) >= {microseconds(recent.start) if recent.start else 0}"
    rows = database.query(
        f"SELECT countIf({is_recent}) AS recent, sumMapIf(map({slot_in(window)}, 1), {is_recent}), "
        "toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)) AS last, argMin(id, (ts, id)), "
        f"argMax(id, (ts, id)) FROM {_REAL} WHERE {tagged} AND {CAUSE_NOW} != '' GROUP BY cause "
        f"HAVING recent > 0 ORDER BY recent DESC, last DESC LIMIT {_MOST_FAILURES + 1}",
        tagged.parameters,
    )
    latest = {run.id: run for run in summaries_of(database, [row[-1].decode() for row in rows])}
    runs_of = ((row, latest.get(row[-1].decode())) for row in rows[:_MOST_FAILURES])
    failures = [_failure(window, row, run.id, run.cause) for row, run in runs_of if run and run.cause]
    # However long ago it began: it waits until someone has seen to it.
    waiting = list_runs(database, RunFilter(tags=tags, limit=_MOST_WAITING, attention=True, real=True))
    return Failures(
        window, runs, waiting.runs, bool(waiting.next), _with_novelties(database, failures), len(rows) > _MOST_FAILURES
    )


def _failure(window: Window, row: Row, latest: str, cause: Finding) -> Failure:
    runs, by_slot, first, last, first_run, _ = row
    trend = [by_slot.get(slot, 0) for slot in range(window.slots)]
    return Failure(cause.signature, cause, runs, trend, moment(first), moment(last), first_run.decode(), latest, [])


def _with_novelties(database: Database, failures: list[Failure]) -> list[Failure]:
    if not failures:
        return []
    known, used = {one.id: one for one in _successors(database)}, defaultdict[str, list[RecentChange]](list)
    sql = "SELECT DISTINCT run, arrayJoin([setup, toString(policy)]) AS name FROM steps WHERE %s ORDER BY name"
    for run, id in about_runs(database, sql, list({one.first_run for one in failures}) if known else []):
        used[run.decode()] += filter(None, [known.get(id.decode())])
    return [
        replace(failure, new=[one for one in used[failure.first_run] if _was_new(database, one, failure)])
        for failure in failures
    ]


def _successors(database: Database) -> Iterator[RecentChange]:
    """The first of its line took nothing's place, so it explains nothing."""
    for version in list_versions(database, limit=MOST_VERSIONS, with_calls=False):
        if version.previous:
            name = ", ".join(version.modules) or version.title
            yield RecentChange("version", version.id, name, version.first_seen, version.changes)
    policies = list_policies(database)
    if policies and not _has_calls_before(database, policies[-1].first_seen):
        policies.pop()
    yield from (RecentChange("policy", one.id, one.id[:8], one.first_seen) for one in policies)


def _has_calls_before(database: Database, time: datetime) -> bool:
    sql = "SELECT 1 FROM steps WHERE kind = 'model' AND toUnixTimestamp64Micro(ts) < {time:Int64} LIMIT 1"
    return bool(database.query(sql, {"time": microseconds(time)}))


def _was_new(database: Database, novelty: RecentChange, failure: Failure) -> bool:
    if failure.first_seen - novelty.first_seen <= _NEW_FOR:
        return True
    column = "setup" if novelty.kind == "version" else "policy"
    earlier = database.query(
        f"SELECT DISTINCT id FROM steps WHERE {column} = unhex({{id:String}}) "
        f"AND toUnixTimestamp64Micro(ts) < {{time:Int64}} LIMIT {_FIRST_CALLS}",
        {"id": as_hex(novelty.id), "time": microseconds(failure.first_seen)},
    )
    return len(earlier) < _FIRST_CALLS


_MOST_SLOTS_OVERVIEW, _MOST_GROUPS, _MOST_SERIES = 48, 50, 4
_NAMES = {"model": MODEL, "module": "module", "tag": "tags[unhex({key:String})]"}


@dataclass(frozen=True)
class OverviewFilter:
    """As the user gave it. An empty value filters nothing."""

    tags: Sequence[str] = ()
    since: str = ""
    model: str = ""
    module: str = ""
    by: str = "model"


def get_overview(database: Database, wanted: OverviewFilter) -> Overview:
    kind, _, key = wanted.by.partition(":")
    if kind not in _NAMES or bool(key) != (kind == "tag"):
        raise PlayheadError("by is model, module, or tag:KEY, as in tag:release.")
    check_length(wanted.tags, wanted.model, wanted.module, wanted.by)
    calls = _conditions(wanted)
    calls.parameters["key"] = as_hex(key)
    (window, _), source = window_of(database, CALLS, calls, _MOST_SLOTS_OVERVIEW), f"FROM {CALLS} WHERE {calls}"
    name, slot = f"toString({_NAMES[kind]})", slot_in(window)
    [total] = database.query(f"SELECT {FIGURES} {source}", calls.parameters)
    in_all = database.query(f"SELECT {slot} AS slot, {FIGURES} {source} GROUP BY slot", calls.parameters)
    groups = database.query(
        f"SELECT {name} AS name, {FIGURES} {source} GROUP BY name ORDER BY count() DESC, name LIMIT {_MOST_GROUPS + 1}",
        calls.parameters,
    )
    largest = [row[0] for row in groups[:_MOST_SERIES]]
    each = database.query(
        f"SELECT {name} AS name, {slot} AS slot, {FIGURES} {source} "
        "AND has(arrayMap(one -> unhex(one), {names:Array(String)}), name) GROUP BY name, slot",
        calls.parameters | {"names": [one.hex() for one in largest]},
    )
    series = {one: _series(window, [row[1:] for row in each if row[0] == one]) for one in largest}
    return Overview(
        window,
        wanted.by,
        list(dict.fromkeys(["model", "module", *_by_tags(database, wanted), wanted.by])),
        _statuses(database, wanted),
        Group(None, _figures(total), _series(window, in_all)),
        [Group(one.decode() or None, _figures(rest), series.get(one, [])) for one, *rest in groups[:_MOST_GROUPS]],
        len(groups) > _MOST_GROUPS,
    )


def _conditions(wanted: OverviewFilter) -> Conditions:
    conditions = Conditions.of_real_use(wanted.tags, wanted.since)
    if wanted.model:
        conditions.add(f"{MODEL} = unhex({{model:String}})", model=as_hex(wanted.model))
    if wanted.module:
        conditions.add("module = unhex({module:String})", module=as_hex(wanted.module))
    return conditions


def _by_tags(database: Database, wanted: OverviewFilter) -> list[str]:
    runs = Conditions.of_real_use((), wanted.since)
    sql = f"SELECT arrayJoin(mapKeys(tags)) AS key FROM {RUNS} WHERE {runs} GROUP BY key ORDER BY count() DESC, key"
    return [f"tag:{key.decode()}" for (key,) in database.query(f"{sql} LIMIT {_MOST_GROUPS}", runs.parameters)]


def _statuses(database: Database, wanted: OverviewFilter) -> dict[str, int]:
    runs = Conditions.of_real_use(wanted.tags, wanted.since)
    runs.having_steps(model=wanted.model, module=wanted.module)
    sql = f"SELECT toString({STATUS_NOW}) AS name, count() FROM {RUNS} WHERE {runs} GROUP BY name ORDER BY name"
    return {name.decode(): count for name, count in database.query(sql, runs.parameters)}


def _figures(row: Sequence[object]) -> CallFigures:
    return CallFigures(**figures_in(None, row))


def _series(window: Window, rows: Sequence[Sequence[object]]) -> list[CallFigures | None]:
    by_slot = {slot: _figures(rest) for slot, *rest in rows}
    return [by_slot.get(slot) for slot in range(window.slots)]
