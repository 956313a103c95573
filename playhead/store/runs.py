"""List runs, find a run by the name that a person types, and suggest values to filter by."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from msgspec import Struct

from playhead.analysis.findings.scores import format_group_title
from playhead.schemas import jsontext
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.projects import DEFAULT_PROJECT, NAME_PATTERN, project_of
from playhead.schemas.runs import RunPage, RunSummary
from playhead.schemas.stats import RunList
from playhead.store import filters, id_filters
from playhead.store.confinement import id_is_in
from playhead.store.database import Database
from playhead.store.filters import (
    IS_JUDGE,
    IS_TRIAL,
    IS_WHY_REPLAY,
    MODEL_NAME,
    NOT_IN_A_JUDGES_RUN,
    START,
    Conditions,
    RunFilter,
    Scope,
)
from playhead.store.id_filters import query_batches
from playhead.store.read import no_such_run
from playhead.store.run_filters import finished_runs, listed_runs, runs_to_delete
from playhead.store.search import SearchResult, find_newest_runs, search_runs
from playhead.store.stats import RUN_TOTALS, parse_run_totals
from playhead.store.unlisted_traces import find_unlisted_traces

_NO_LIMIT = 2**31
_MAX_CHOICES = 100
_RUNS_FOR_CHOICES = 5000
_MAX_AMBIGUOUS_IDS = 5

_MAY_NAME_A_PROJECT = "startsWith(id, '@')"  # the table's key finds these rows at once
_LABEL = f"replaceRegexpOne(id, '^@{NAME_PATTERN}:', '')"

# Each is a whole number, so that a cursor can hold it exactly.
_SORT_KEYS = {
    "time": START,
    "steps": "toInt64(JSONExtractUInt(summary, 'step_count'))",
    "duration": "toInt64(duration_ms * 1000)",
    "cost": "toInt64(known_cost_usd * 1e12)",
}


def list_runs(database: Database, wanted: RunFilter) -> RunPage:
    """Return one page of the runs that match a filter, newest first."""
    page, _ = list_runs_within(database, wanted, math.inf)
    return page


def list_runs_within(database: Database, wanted: RunFilter, seconds: float) -> tuple[RunPage, datetime | None]:
    """Like `list_runs`, but a slow text search gives up after that many seconds.

    The second result is how far back the search had looked when it gave up, or None if it finished.
    """
    result = _find_ids(database, wanted, listed_runs(wanted), wanted.limit + 1, seconds)
    return _load_page(database, result.ids, wanted.limit), result.searched_back_to


def list_sorted_runs(database: Database, wanted: RunFilter, sort: str) -> RunPage:
    """Return one page of the runs that match a filter, with the largest first."""
    filters.check_choice("an order", sort, _SORT_KEYS)
    if sort == "time":
        return list_runs(database, wanted)
    if search_texts(wanted):
        raise PlayheadError("a search lists the newest runs first. Remove `sort`, or remove `q` and `words`.")

    where = listed_runs(replace(wanted, cursor=""))
    order = f"{_SORT_KEYS[sort]}, id"
    if wanted.cursor:
        filters.continue_from(where, wanted.cursor, "<", order)
    sql = f"SELECT {order} FROM runs FINAL WHERE {where} ORDER BY 1 DESC, 2 DESC LIMIT {wanted.limit + 1}"
    rows = database.query(sql, where.parameters)
    page = _load_page(database, [run_id.decode() for _, run_id in rows], wanted.limit)
    return RunPage(page.runs, filters.cursor_after(rows, wanted.limit))


def add_total(database: Database, wanted: RunFilter, page: RunPage, is_cut_short: bool = False) -> RunList:
    """Add the figures of a whole list to one of its pages. `is_cut_short` says that a search gave up."""
    if not search_texts(wanted):
        where = listed_runs(replace(wanted, cursor=""))
    elif page.next or wanted.cursor or is_cut_short:
        return RunList(page.runs, page.next, None)
    else:
        where = Conditions().is_among("id", [run.id for run in page.runs])
    [row] = database.query(f"SELECT {RUN_TOTALS} FROM runs FINAL WHERE {where}", where.parameters)
    total = parse_run_totals(row)
    return RunList(page.runs, page.next, total if total.runs else None)


def _load_page(database: Database, run_ids: Sequence[str], limit: int) -> RunPage:
    """Return a page with the first `limit` of these runs. One more id shows that there is a next page."""
    page_ids = run_ids[:limit]
    summaries = {summary.id: summary for summary in get_summaries(database, page_ids)}
    runs = [summaries[run_id] for run_id in page_ids if run_id in summaries]

    next_cursor = None
    if runs and len(run_ids) > limit:
        next_cursor = filters.format_cursor(runs[-1])
    return RunPage(runs, next_cursor)


def find_finished_runs(database: Database, wanted: RunFilter, limit: int | None) -> list[str]:
    """Return the ids of the matching runs that called a model, have ended and are not replays, newest first."""
    limit = min(limit or _NO_LIMIT, _NO_LIMIT)
    return _find_ids(database, wanted, finished_runs(wanted), limit, math.inf).ids


def find_matching_runs(database: Database, wanted: RunFilter, where: Conditions, limit: int = _NO_LIMIT) -> list[str]:
    """Return the ids of the runs that meet these conditions and contain the filter's texts, newest first."""
    return _find_ids(database, wanted, where, limit, math.inf).ids


def search_texts(wanted: RunFilter) -> list[str]:
    """Return the phrase and the words that a filter searches for."""
    return [text for text in (wanted.q.strip(), *wanted.words.split()) if text]


def _find_ids(database: Database, wanted: RunFilter, where: Conditions, limit: int, seconds: float) -> SearchResult:
    if texts := search_texts(wanted):
        return search_runs(database, texts, where, limit, seconds)
    return SearchResult(find_newest_runs(database, where, limit))


def find_runs_to_delete(
    database: Database, tags: Sequence[str], ended_before: str, user: str = "", session: str = "", until: str = ""
) -> list[str]:
    """Return all runs that match these filters, or have a step that does. Replays and unlisted traces count too."""
    if user or session:
        _check_users_are_known(database)
    where = runs_to_delete(Scope(tags, until=until, user=user, session=session), ended_before)
    rows = database.query(f"SELECT id FROM runs FINAL WHERE {where} ORDER BY ts DESC", where.parameters)
    runs = [run_id.decode() for (run_id,) in rows]
    if not tags:  # Such a trace has no tags.
        runs += find_unlisted_traces(database, ended_before, user, session, until)

    projects = sorted(set(map(project_of, runs)))
    if len(projects) > 1 and (user or session or tags):
        raise PlayheadError(
            f"runs of {len(projects)} projects match ({', '.join(projects[:10])}), and one name may mean different "
            f"people in each. Choose one, as with --project {projects[0]}. Nothing was deleted."
        )
    return runs


def _check_users_are_known(database: Database) -> None:
    """Raise PlayheadError if a release that did not look for users has read any call. Its step lacks that field."""
    where = Conditions("kind = 'model'", "NOT JSONHas(step, 'user')", "run IN (SELECT id FROM runs)")
    if database.query(f"SELECT 1 FROM steps FINAL WHERE {where} LIMIT 1", where.parameters):
        raise PlayheadError(
            "an earlier release stored some runs, so their users and sessions are not known yet. "
            "Run `playhead reindex`, and then delete again. Nothing was deleted."
        )


def find_judges_runs(database: Database, runs: Sequence[str]) -> list[str]:
    """Return the runs in which a judge read one of these runs.

    Any sender can set a judge's tags, so only the runs of the same project count.
    """
    found = []
    for project in sorted(set(map(project_of, runs))):
        judges = id_filters.judges_of([run for run in runs if project_of(run) == project])
        rows = query_batches(database, "SELECT DISTINCT id FROM runs WHERE $where", judges)
        found += [run_id.decode() for (run_id,) in rows if project_of(run_id.decode()) == project]
    return found


def find_existing_runs(database: Database, runs: Sequence[str]) -> set[str]:
    """Return those of the runs that are in the store."""
    rows = query_batches(database, "SELECT DISTINCT id FROM runs WHERE $where", id_filters.by_ids("id", runs))
    return {run_id.decode() for (run_id,) in rows}


def find_replays(database: Database, runs: Collection[str]) -> list[str]:
    """Return the replays of these runs, the replays of those replays, and so on. `runs` themselves are left out."""
    where = Conditions("replay_of != ''")
    replays_by_original = defaultdict[str, list[str]](list)
    for replay, original in database.query(f"SELECT id, replay_of FROM runs FINAL WHERE {where}", where.parameters):
        replays_by_original[original.decode()].append(replay.decode())

    found = set()
    pending = list(runs)
    while pending:
        replays = replays_by_original.pop(pending.pop(), [])
        found.update(replays)
        pending += replays
    return sorted(found.difference(runs))


def get_summary(database: Database, run_id: str) -> RunSummary:
    where = Conditions().equals("id", run_id)
    rows = database.query(f"SELECT summary FROM runs FINAL WHERE {where}", where.parameters)
    if not rows:
        raise no_such_run(run_id)
    return _parse_summary(rows[0][0])


def get_summaries(database: Database, run_ids: Sequence[str]) -> list[RunSummary]:
    """Return the summaries of these runs, in no particular order. A run that does not exist is skipped."""
    rows = query_batches(database, "SELECT summary FROM runs FINAL WHERE $where", id_filters.by_ids("id", run_ids))
    return [_parse_summary(summary) for (summary,) in rows]


def _parse_summary(summary: bytes) -> RunSummary:
    return jsontext.decode(summary, RunSummary).as_of(now())


def get_step_counts(database: Database) -> dict[str, int]:
    """Return the number of steps in every run, newest run first."""
    where = Conditions()
    sql = f"SELECT id, JSONExtractUInt(summary, 'step_count') FROM runs FINAL WHERE {where} ORDER BY ts DESC"
    return {run_id.decode(): count for run_id, count in database.query(sql, where.parameters)}


def get_verdicts(database: Database) -> dict[bytes, bytes]:
    """Return every run's status and cause as one opaque value, so that a caller can count the runs that changed."""
    where = Conditions()
    sql = f"SELECT id, concat(toString(status), cause) FROM runs FINAL WHERE {where}"
    return {row[0]: row[1] for row in database.query(sql, where.parameters)}


def resolve_run(database: Database, name: str, replays: bool = True) -> str:
    """Return the id of the run that a person means: an id, a prefix of exactly one id, or `last`.

    An id may lack its project. `last` skips judges' runs and the replays of proofs and fixes, and without `replays`
    all replays.
    """
    if name == "last":
        return _find_last_run(database, replays)
    if not name:
        raise no_such_run(name)

    if run_id := find_run_id(database, name):
        return run_id

    where = Conditions()
    start = where.bind_text(name)
    where.add(f"startsWith(id, {start}) OR ({_MAY_NAME_A_PROJECT} AND startsWith({_LABEL}, {start}))")
    ids = _find_some_ids(database, where)
    if not ids:
        raise no_such_run(name)
    if len(ids) > 1:
        raise PlayheadError(f"several runs start with '{name}', such as {', '.join(ids)}. Give more of the id.")
    return ids[0]


def find_run_id(database: Database, name: str) -> str | None:
    """Return the id of the run that has this id, or else of the only run whose id is this without its project."""
    if _find_some_ids(database, Conditions().equals("id", name)):
        return name
    ids = _find_some_ids(database, Conditions(_MAY_NAME_A_PROJECT).equals(_LABEL, name))
    if len(ids) > 1:
        raise PlayheadError(f"several projects have a run '{name}'. Give its whole id: {' or '.join(ids)}.")
    return next(iter(ids), None)


def _find_some_ids(database: Database, where: Conditions) -> list[str]:
    sql = f"SELECT DISTINCT id FROM runs WHERE {where} ORDER BY id LIMIT {_MAX_AMBIGUOUS_IDS}"
    return [run_id.decode() for (run_id,) in database.query(sql, where.parameters)]


def list_projects(database: Database) -> list[str]:
    """Return the names of the projects that have a run, in alphabetical order."""
    rows = database.query(
        f"SELECT DISTINCT extract(id, '^@({NAME_PATTERN}):') AS name FROM runs WHERE {_MAY_NAME_A_PROJECT} "
        f"UNION ALL (SELECT '{DEFAULT_PROJECT}' FROM runs WHERE {id_is_in(DEFAULT_PROJECT, 'id')} LIMIT 1)"
    )
    return sorted({name.decode() or DEFAULT_PROJECT for (name,) in rows})


def _find_last_run(database: Database, replays: bool) -> str:
    where = Conditions(f"NOT {IS_JUDGE}", f"NOT {IS_WHY_REPLAY}")
    if not replays:
        where.add("replay_of = ''")
    ids = find_newest_runs(database, where, limit=1)
    if not ids:
        raise NotFoundError("no run has been recorded yet. Record one with `playhead run -- python agent.py`.")
    return ids[0]


class Cause(Struct, frozen=True):
    """A cause of failure to filter runs by."""

    signature: str
    """The value for the `cause` filter."""
    message: str
    """A title for the runs with this cause, which is usually the message of the latest."""


class Choices(Struct, frozen=True):
    """Values to filter runs by: the 100 most common among the latest 5,000 runs, without trials and judges' runs."""

    models: list[str]
    """The names of models."""
    tools: list[str]
    """The names of tools."""
    tags: list[str]
    """Tags, each written as `KEY=VALUE`."""
    causes: list[Cause]
    """Causes, the most common first."""


def get_choices(database: Database) -> Choices:
    """Return the values that the list of runs suggests for its filters."""
    runs = Conditions().only_real(tags=())
    latest_runs = f"SELECT ts FROM runs FINAL WHERE {runs} ORDER BY ts DESC LIMIT {_RUNS_FOR_CHOICES}"
    [(start,)] = database.query(f"SELECT toUnixTimestamp64Micro(min(ts)) FROM ({latest_runs})", runs.parameters)
    is_recent = f"ts >= fromUnixTimestamp64Micro({start}, 'UTC')"

    runs.add(is_recent)
    tag_texts = "arrayMap((key, value) -> if(value = '', key, concat(key, '=', value)), mapKeys(tags), mapValues(tags))"
    [(tools, tags, failed_runs)] = database.query(
        f"SELECT topKArray({_MAX_CHOICES})(tools.1), topKArray({_MAX_CHOICES})({tag_texts}), "
        f"groupArrayIf((cause, {START}, id), cause != '' AND NOT ifNull(passed, false)) "
        f"FROM runs FINAL WHERE {runs}",
        runs.parameters,
    )

    steps = Conditions(is_recent, f"run NOT IN (SELECT id FROM runs WHERE {IS_TRIAL} OR {IS_JUDGE})")
    [(models,)] = database.query(
        f"SELECT topKIf({_MAX_CHOICES})(toString({MODEL_NAME}) AS name, name != '') FROM steps WHERE {steps}",
        steps.parameters,
    )
    return Choices(
        models=_sort_names(models),
        tools=_sort_names(tools),
        tags=_sort_names(tags),
        causes=_get_common_causes(database, failed_runs),
    )


def _sort_names(names: list[bytes]) -> list[str]:
    return sorted(name.decode() for name in names if name)


def _get_common_causes(database: Database, failed_runs: list[tuple[bytes, int, bytes]]) -> list[Cause]:
    """Describe the most common causes. Each failed run is given as its cause's signature, its start and its id."""
    counts = Counter[bytes]()
    latest_run = {}
    for signature, _, run_id in sorted(failed_runs):
        counts[signature] += 1
        latest_run[signature] = run_id.decode()

    run_ids = [latest_run[signature] for signature, _ in counts.most_common(_MAX_CHOICES)]
    causes = {
        summary.id: Cause(summary.cause.signature, format_group_title(summary.cause))
        for summary in get_summaries(database, run_ids)
        if summary.cause
    }
    return [causes[run_id] for run_id in run_ids if run_id in causes]


def get_served_models(database: Database) -> dict[str, list[str]]:
    """Return, for each upstream, the chat models that have responded to unrouted calls there, the most used first."""
    where = Conditions(
        "kind = 'model' AND error = '' AND name != ''",
        f"NOT {filters.IS_EMBEDDING}",
        "length(attempts) <= 1 AND rule = ''",
        NOT_IN_A_JUDGES_RUN,
    )
    rows = database.query(
        f"SELECT toString(upstream), toString({MODEL_NAME}) AS name FROM steps WHERE {where} "
        f"GROUP BY upstream, name ORDER BY count() DESC, name LIMIT {_MAX_CHOICES}",
        where.parameters,
    )
    models: dict[str, list[str]] = {}
    for upstream, name in rows:
        models.setdefault(upstream.decode(), []).append(name.decode())
    return models
