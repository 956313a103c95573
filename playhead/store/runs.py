"""The values that the filters of a list can take.

Lists runs, and finds one by the name that a person types.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import TRIAL_TAG, RunPage, RunSummary, Status
from playhead.store.database import Database, as_hex, microseconds
from playhead.store.filters import CAUSE_NOW, MODEL, STATUS_NOW, Conditions, check_length
from playhead.store.read import in_groups
from playhead.store.search import SearchResult, runs_saying

MOST_RUNS = 1000
_LONGEST_ID = 1000
MOST_WORDS = 8


@dataclass(frozen=True)
class RunFilter:
    """As the user gave it. An empty value filters nothing."""

    status: str = ""
    tags: Sequence[str] = ()
    q: str = ""
    since: str = ""
    limit: int = 50
    cursor: str = ""
    cause: str = ""
    attention: bool = False
    model: str = ""
    tool: str = ""
    module: str = ""
    route: str = ""
    until: str = ""
    replay_of: str = ""
    real: bool = False  # no replays, and no trials unless a tag names their experiment
    batches: bool = True  # the replays of comparisons, and trials
    words: str = ""  # each anywhere in the run


def list_runs(database: Database, wanted: RunFilter) -> RunPage:
    return list_runs_within(database, wanted, math.inf)[0]


def list_runs_within(database: Database, wanted: RunFilter, seconds: float) -> tuple[RunPage, datetime | None]:
    """A slow search may give up, and then comes with the time back to which it has looked."""
    ids, back_to = _newest(database, wanted, _conditions(wanted), wanted.limit + 1, seconds)
    found = {run.id: run for run in summaries_of(database, ids[: wanted.limit])}
    runs = [found[id] for id in ids if id in found]
    more = runs and len(ids) > wanted.limit
    return RunPage(runs, f"{microseconds(runs[-1].started_at)}-{as_hex(runs[-1].id)}" if more else None), back_to


def finished_runs(database: Database, wanted: RunFilter, most: int | None) -> list[str]:
    """The ids of those that have called a model, have ended and are no replays, newest first."""
    conditions = _conditions(wanted)
    conditions.without_trials(wanted.tags)
    conditions.add(f"replay_of = '' AND {STATUS_NOW} != 'running' AND JSONExtractUInt(summary, 'model_calls') > 0")
    return _newest(database, wanted, conditions, min(most or 2**31, 2**31), math.inf).ids


def _newest(database: Database, wanted: RunFilter, conditions: Conditions, most: int, patience: float) -> SearchResult:
    if texts := list(filter(None, [wanted.q.strip(), *wanted.words.split()])):
        return runs_saying(database, texts, conditions, most, patience)
    sql = f"SELECT id FROM runs FINAL WHERE {conditions} ORDER BY ts DESC, id DESC LIMIT {most}"
    return SearchResult([id.decode() for (id,) in database.query(sql, conditions.parameters)])


def runs_like(database: Database, tags: Sequence[str], ended_before: str) -> list[str]:
    """All that had ended by that time, and have these tags or a step with them. Replays and trials count too."""
    check_length(tags)
    tagged, conditions = Conditions.of(tags), Conditions()
    if tags:
        conditions.add(f"({tagged} OR id IN (SELECT run FROM steps WHERE {tagged}))")
        conditions.parameters |= tagged.parameters
    conditions.until(ended_before, "+ toInt64(JSONExtractFloat(summary, 'duration_ms') * 1000)")
    rows = database.query(f"SELECT id FROM runs FINAL WHERE {conditions} ORDER BY ts DESC", conditions.parameters)
    return [id.decode() for (id,) in rows]


def replays_of(database: Database, runs: Collection[str]) -> list[str]:
    """And the replays of those, but for any that are among `runs` themselves."""
    by_original = defaultdict[str, list[str]](list)
    for id, original in database.query("SELECT id, replay_of FROM runs FINAL WHERE replay_of != ''"):
        by_original[original.decode()].append(id.decode())
    found, todo = [], list(runs)
    while todo:
        found += (replays := by_original.pop(todo.pop(), []))
        todo += replays
    return sorted(set(found).difference(runs))


def _conditions(wanted: RunFilter) -> Conditions:
    if not 1 <= wanted.limit <= MOST_RUNS:
        raise PlayheadError(f"limit must be from 1 to {MOST_RUNS}. Follow `next` for more.")
    check_length(
        wanted.tags, wanted.q, wanted.words, wanted.cause, wanted.model, wanted.tool, wanted.module, wanted.route
    )
    conditions = Conditions.of(wanted.tags, wanted.since)
    conditions.until(wanted.until)
    conditions.having_steps(model=wanted.model, module=wanted.module, rule=wanted.route)
    if wanted.tool:
        conditions.add("arrayExists(one -> one.1 = unhex({tool:String}), tools)", tool=as_hex(wanted.tool))
    if wanted.replay_of:
        conditions.add("replay_of = unhex({replay_of:String})", replay_of=as_hex(wanted.replay_of[:_LONGEST_ID]))
    if wanted.real:
        conditions.add("replay_of = ''")
    if wanted.real or wanted.attention:
        conditions.without_trials(wanted.tags)
    if not wanted.batches:
        conditions.add(f"NOT (mapContains(tags, '{TRIAL_TAG}') OR replay_of != '' AND mapContains(tags, 'comparison'))")
    if wanted.status:
        if wanted.status not in get_args(Status):
            raise PlayheadError(f"'{wanted.status}' is not a status. Use one of {', '.join(get_args(Status))}.")
        conditions.add(f"{STATUS_NOW} = {{status:String}}", status=wanted.status)
    if wanted.cause:
        conditions.add(f"{CAUSE_NOW} = unhex({{cause:String}})", cause=as_hex(wanted.cause))
    if wanted.attention:
        conditions.add("attention != ''")
    if len(wanted.words.split()) > MOST_WORDS:
        raise PlayheadError(f"words may have {MOST_WORDS} words. Use fewer, or q for a phrase.")
    if wanted.cursor:
        if not (found := re.fullmatch(r"([0-9]{1,18})-((?:[0-9a-f]{2}){1,800})", wanted.cursor)):
            raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier answer unchanged.")
        earlier = "(toUnixTimestamp64Micro(ts), id) < ({before:Int64}, unhex({before_id:String}))"
        conditions.add(earlier, before=int(found[1]), before_id=found[2])
    return conditions


def summary_of(database: Database, id: str) -> RunSummary:
    for (summary,) in database.query(
        "SELECT summary FROM runs FINAL WHERE id = unhex({id:String})", {"id": as_hex(id)}
    ):
        return jsontext.decode(summary, RunSummary).as_of(now())
    raise NotFoundError(f"there is no run '{id}'. `playhead runs` lists them.")


def summaries_of(database: Database, ids: Sequence[str]) -> list[RunSummary]:
    sql = "SELECT summary FROM runs FINAL WHERE id IN (SELECT unhex(arrayJoin({ids:Array(String)})))"
    rows = in_groups(database, sql, [as_hex(id) for id in ids])
    return [jsontext.decode(summary, RunSummary).as_of(now()) for (summary,) in rows]


def resolve_run(database: Database, name: str, replays: bool = True) -> str:
    """`name` is an id, a prefix of just one, or `last`, which may be told to pass over replays."""
    if name == "last":
        wanted = "1" if replays else "replay_of = ''"
        for (newest,) in database.query(f"SELECT id FROM runs FINAL WHERE {wanted} ORDER BY ts DESC, id DESC LIMIT 1"):
            return str(newest.decode())
        raise NotFoundError("no run has been recorded yet. Record one with `playhead run -- python agent.py`.")
    sql = "SELECT DISTINCT id FROM runs WHERE startsWith(id, unhex({name:String})) ORDER BY id LIMIT 6"
    ids: list[str] = [id.decode() for (id,) in database.query(sql, {"name": as_hex(name)})] if name else []
    if not ids:
        raise NotFoundError(f"there is no run '{name}'. `playhead runs` lists them.")
    if len(ids) > 1 and name not in ids:
        raise PlayheadError(f"'{name}' starts several runs, such as {', '.join(ids[:5])}. Give more of the id.")
    return ids[0]


_MOST, _LATEST = 100, 5000
_REAL = f"runs FINAL WHERE NOT mapContains(tags, '{TRIAL_TAG}')"
_TRIALS = f"SELECT id FROM runs WHERE mapContains(tags, '{TRIAL_TAG}')"
_TAGS = "arrayMap((key, value) -> if(value = '', key, concat(key, '=', value)), mapKeys(tags), mapValues(tags))"


class Cause(Struct, frozen=True):
    signature: str
    message: str


class Choices(Struct, frozen=True):
    """The most common among the latest runs, leaving out trials."""

    models: list[str]
    tools: list[str]
    tags: list[str]  # each as KEY=VALUE
    causes: list[Cause]


def get_choices(database: Database) -> Choices:
    [(first,)] = database.query(
        f"SELECT toUnixTimestamp64Micro(min(ts)) FROM (SELECT ts FROM {_REAL} ORDER BY ts DESC LIMIT {_LATEST})"
    )
    is_late = f"ts >= fromUnixTimestamp64Micro({first}, 'UTC')"
    [(tools, tagged, by_cause)] = database.query(
        f"SELECT topKArray({_MOST})(tools.1), topKArray({_MOST})({_TAGS}), "
        f"groupArrayIf((cause, toUnixTimestamp64Micro(ts), id), cause != '') FROM {_REAL} AND {is_late}"
    )
    [(models,)] = database.query(
        f"SELECT topKIf({_MOST})(toString({MODEL}) AS name, name != '') FROM steps "
        f"WHERE {is_late} AND run NOT IN ({_TRIALS})"
    )
    by_cause = sorted(by_cause)
    latest = {cause: id.decode() for cause, _, id in by_cause}
    ids = [latest[cause] for cause, _ in Counter(cause for cause, _, _ in by_cause).most_common(_MOST)]
    causes = {run.id: run.cause for run in summaries_of(database, ids)}
    listed = [Cause(cause.signature, cause.message) for id in ids if (cause := causes.get(id))]
    return Choices(_names(models), _names(tools), _names(tagged), listed)


def _names(found: list[bytes]) -> list[str]:
    return sorted(name.decode() for name in found if name)


def served_models(database: Database) -> dict[str, list[str]]:
    """By upstream, the models that have answered there, the most used first."""
    rows = database.query(
        f"SELECT toString(upstream), toString({MODEL}) AS name FROM steps WHERE kind = 'model' AND error = '' "
        "AND name != '' AND api != 'openai-embeddings' AND length(attempts) <= 1 AND rule = '' "
        f"GROUP BY upstream, name ORDER BY count() DESC, name LIMIT {_MOST}"
    )
    found: dict[str, list[str]] = {}
    for upstream, name in rows:
        found.setdefault(upstream.decode(), []).append(name.decode())
    return found
