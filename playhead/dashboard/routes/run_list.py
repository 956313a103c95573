"""The routes for the list of runs, with its filters and search."""

import math
from dataclasses import replace
from datetime import datetime
from typing import Annotated, NamedTuple
from urllib.parse import urlencode

from fastapi import Query, Request, Response

from playhead.dashboard.routes.filters import RunFilterQuery, hides_batches
from playhead.dashboard.routing import AppServices, ProjectQuery, RouteRegistry
from playhead.dashboard.templating import render_page
from playhead.schemas.runs import RunPage
from playhead.schemas.stats import RunList
from playhead.store.confinement import confine
from playhead.store.database import Database
from playhead.store.filters import MAX_WORDS, RunFilter
from playhead.store.runs import (
    Choices,
    add_total,
    get_choices,
    list_runs_within,
    list_sorted_runs,
    search_texts,
)

# The page repeats its search every few seconds to stay up to date, so it stops reading older runs after this long.
_SEARCH_SECONDS = 0.3

routes = RouteRegistry("Runs")


_Sort = Annotated[
    str, Query(description="Order by `time`, `steps`, `duration` or `cost`, with the largest first. Not for a search.")
]


@routes.get("/api/runs")
def runs(services: AppServices, run_filter: RunFilterQuery, sort: _Sort = "time") -> RunList:
    """List runs, newest first, with their number, tokens and cost.

    A listed run has no steps and no findings. To get the next page, pass the response's `next` as `cursor`.
    """
    database = services.database()
    return add_total(database, run_filter, list_sorted_runs(database, run_filter, sort or "time"))


@routes.get("/api/choices", stable=False)
def choices(services: AppServices, project: ProjectQuery) -> Choices:
    """List the models, tools, tags and causes that you can filter runs by."""
    return get_choices(confine(services.database(), project))


@routes.unlisted("GET", "/")
def runs_page(
    request: Request, services: AppServices, run_filter: RunFilterQuery, sort: _Sort = "time", thorough: bool = False
) -> Response:
    """Show the list of runs. With `thorough`, a search reads all runs, however long that takes."""
    database = services.database()
    is_filtered = run_filter != RunFilter(limit=run_filter.limit, batches=run_filter.batches)
    api_query = _without(request.query_params.multi_items(), "thorough")

    if hides_batches(request, run_filter):
        run_filter = replace(run_filter, batches=False)
        api_query.append(("batches", "false"))

    if search_texts(run_filter):
        sort = ""  # a search has only one order, so the page offers no other
        api_query = _without(api_query, "sort")
        found = _search(database, run_filter, math.inf if thorough else _SEARCH_SECONDS)
    else:
        sort = sort or "time"
        found = _PageSearch(list_sorted_runs(database, run_filter, sort), run_filter, None)
    if found.fallback_words:
        api_query = [("words", found.fallback_words), *_without(api_query, "q", "words")]
    return render_page(
        request,
        "runs.html",
        f"/api/runs?{urlencode(api_query)}".rstrip("?"),
        view=add_total(database, found.run_filter, found.page, is_cut_short=found.searched_back_to is not None),
        searched_back_to=found.searched_back_to,
        fallback_words=found.fallback_words,
        # `match` and `evaluator` read all calls or all scores, which is too much to repeat every few seconds.
        is_live=not (run_filter.cursor or thorough or run_filter.match or run_filter.evaluator),
        run_filter=run_filter,
        sort=sort,
        is_filtered=is_filtered,
        choices=get_choices(confine(database, run_filter.project)),
    )


def _without(query: list[tuple[str, str]], *names: str) -> list[tuple[str, str]]:
    return [(name, value) for name, value in query if name not in names]


class _PageSearch(NamedTuple):
    """The runs that the page found, and how it found them."""

    page: RunPage
    run_filter: RunFilter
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
        return _PageSearch(page, run_filter, phrase_back_to)

    fallback_words = " ".join(words)
    word_filter = replace(run_filter, q="", words=fallback_words)
    page, words_back_to = list_runs_within(database, word_filter, seconds)
    back_to = max(filter(None, [phrase_back_to, words_back_to]), default=None)
    return _PageSearch(page, word_filter, back_to, fallback_words)
