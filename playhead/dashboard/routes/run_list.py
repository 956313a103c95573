"""The routes for the list of runs, with its filters and search."""

import math
from dataclasses import asdict, replace
from datetime import datetime
from typing import Annotated, NamedTuple, get_args
from urllib.parse import urlencode

from fastapi import Depends, Query, Request, Response

from playhead.dashboard.routing import AppServices, RouteRegistry, ScopeQuery
from playhead.dashboard.templating import render_page
from playhead.schemas.runs import RunPage, Status
from playhead.store.database import Database
from playhead.store.filters import MAX_WORDS, RunFilter
from playhead.store.runs import Choices, get_choices, list_runs, list_runs_within

# The page repeats its search every few seconds to stay up to date, so it stops reading older runs after this long.
_SEARCH_SECONDS = 0.3
_STATUSES = get_args(Status)

routes = RouteRegistry("Runs")


def _parse_run_filter(
    scope: ScopeQuery,
    status: Annotated[str, Query(description=f"Only runs with this status: {', '.join(_STATUSES)}.")] = "",
    score: Annotated[str, Query(description="Only runs that have `passed` or `failed`, or that are `unscored`.")] = "",
    q: Annotated[
        str,
        Query(
            description="Only runs with this text in a message, or in a tool's name or description. Case is ignored."
        ),
    ] = "",
    limit: Annotated[int, Query(description="Return at most this many runs, from 1 to 1000.")] = 50,
    cursor: Annotated[str, Query(description="Return the page after the one that had this value as `next`.")] = "",
    cause: Annotated[str, Query(description="Only runs whose cause has this signature.")] = "",
    attention: Annotated[bool, Query(description="If true, only runs that need a person.")] = False,
    model: Annotated[str, Query(description="Only runs with a call to this model.")] = "",
    tool: Annotated[str, Query(description="Only runs with a call to this tool.")] = "",
    module: Annotated[str, Query(description="Only runs with a step of this module.")] = "",
    route: Annotated[str, Query(description="Only runs with a call that took this route.")] = "",
    target: Annotated[
        str, Query(description="Only runs with a routed call whose last attempt went to this target.")
    ] = "",
    version: Annotated[str, Query(description="Only runs with a call that used the prompt version with this id.")] = "",
    replay_of: Annotated[str, Query(description="Only the replays of the run with this id.")] = "",
    real: Annotated[
        bool,
        Query(
            description="If true, leave out replays, trials and judges' runs. With the tag `experiment`, trials stay."
        ),
    ] = False,
    batches: Annotated[
        bool, Query(description="If false, leave out trials, judges' runs and the replays that a comparison made.")
    ] = True,
    words: Annotated[
        str, Query(description="Only runs that have each of these words, up to 8, in any place that `q` searches.")
    ] = "",
) -> RunFilter:
    return RunFilter(
        **asdict(scope),
        status=status,
        score=score,
        q=q,
        limit=limit,
        cursor=cursor,
        cause=cause,
        attention=attention,
        model=model,
        tool=tool,
        module=module,
        route=route,
        target=target,
        version=version,
        replay_of=replay_of,
        real=real,
        batches=batches,
        words=words,
    )


_RunFilterQuery = Annotated[RunFilter, Depends(_parse_run_filter)]


@routes.get("/api/runs")
def runs(services: AppServices, run_filter: _RunFilterQuery) -> RunPage:
    """List runs, newest first.

    A listed run has no steps and no findings. To get the next page, pass the response's `next` as `cursor`.
    """
    return list_runs(services.database(), run_filter)


@routes.get("/api/choices", stable=False)
def choices(services: AppServices) -> Choices:
    """List the models, tools, tags and causes that you can filter runs by."""
    return get_choices(services.database())


@routes.unlisted("GET", "/")
def runs_page(request: Request, services: AppServices, run_filter: _RunFilterQuery, thorough: bool = False) -> Response:
    """Show the list of runs. With `thorough`, a search reads all runs, however long that takes."""
    database = services.database()
    is_filtered = run_filter != RunFilter(limit=run_filter.limit, batches=run_filter.batches)
    api_query = _without(request.query_params.multi_items(), "thorough")

    # The replays of one comparison would fill the page. To see them, a user filters by a tag or by their original.
    wants_batches = run_filter.tags or run_filter.replay_of or "batches" in request.query_params
    if not wants_batches:
        run_filter = replace(run_filter, batches=False)
        api_query.append(("batches", "false"))

    found = _search(database, run_filter, math.inf if thorough else _SEARCH_SECONDS)
    if found.fallback_words:
        api_query = [("words", found.fallback_words), *_without(api_query, "q", "words")]
    return render_page(
        request,
        "runs.html",
        f"/api/runs?{urlencode(api_query)}".rstrip("?"),
        view=found.page,
        searched_back_to=found.searched_back_to,
        fallback_words=found.fallback_words,
        is_live=not (run_filter.cursor or thorough),
        run_filter=run_filter,
        is_filtered=is_filtered,
        choices=get_choices(database),
        statuses=_STATUSES,
    )


def _without(query: list[tuple[str, str]], *names: str) -> list[tuple[str, str]]:
    return [(name, value) for name, value in query if name not in names]


class _PageSearch(NamedTuple):
    """The runs that the page found, and how it found them."""

    page: RunPage
    searched_back_to: datetime | None
    """If the search ran out of time, when the oldest run that it read started."""
    fallback_words: str = ""
    """If no run had the phrase, the words that were searched for instead."""


def _search(database: Database, run_filter: RunFilter, seconds: float) -> _PageSearch:
    """List the runs that match. If no run has the searched phrase, list the runs that have all of its words."""
    page, phrase_back_to = list_runs_within(database, run_filter, seconds)
    phrase = run_filter.q.split()
    words = phrase + run_filter.words.split()
    # Only the first page falls back to words. Its links to later pages then ask for those words.
    can_fall_back = len(phrase) > 1 and len(words) <= MAX_WORDS and not run_filter.cursor
    if page.runs or not can_fall_back:
        return _PageSearch(page, phrase_back_to)

    fallback_words = " ".join(words)
    page, words_back_to = list_runs_within(database, replace(run_filter, q="", words=fallback_words), seconds)
    back_to = max(filter(None, [phrase_back_to, words_back_to]), default=None)
    return _PageSearch(page, back_to, fallback_words)
