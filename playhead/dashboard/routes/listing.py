"""The list of runs."""

import math
from dataclasses import replace
from typing import Annotated, get_args
from urllib.parse import urlencode

from fastapi import Depends, Query, Request, Response

from playhead.dashboard.routes.parameters import Since, Tags
from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry
from playhead.schemas.runs import RunPage, Status
from playhead.store.choices import Choices, get_choices
from playhead.store.listing import MOST_WORDS, RunFilter, list_runs, list_runs_within


def _run_filter(
    status: Annotated[str, Query(description=f"One of {', '.join(get_args(Status))}.")] = "",
    tag: Tags = None,
    q: Annotated[str, Query(description="Text in any message or tool description, in any case.")] = "",
    since: Since = "",
    until: Since = "",
    limit: Annotated[int, Query(description="From 1 to 1000.")] = 50,
    cursor: Annotated[str, Query(description="The `next` of an earlier answer.")] = "",
    cause: Annotated[str, Query(description="A cause's signature.")] = "",
    attention: Annotated[bool, Query(description="Only those that need a person.")] = False,
    model: str = "",
    tool: str = "",
    module: str = "",
    route: str = "",
    replay_of: Annotated[str, Query(description="Only the replays of this run.")] = "",
    real: Annotated[bool, Query(description="Leave out replays and the trials of experiments.")] = False,
    batches: Annotated[bool, Query(description="If false, leave out trials and the replays of comparisons.")] = True,
    words: Annotated[str, Query(description="Words that must each be somewhere in the run.")] = "",
) -> RunFilter:
    return RunFilter(
        status=status,
        tags=tuple(filter(None, tag or ())),
        q=q,
        since=since,
        until=until,
        limit=limit,
        cursor=cursor,
        cause=cause,
        attention=attention,
        model=model,
        tool=tool,
        module=module,
        route=route,
        replay_of=replay_of,
        real=real,
        batches=batches,
        words=words,
    )


_PATIENCE = 0.3  # seconds for a search, since the page repeats it to stay live
_Wanted = Annotated[RunFilter, Depends(_run_filter)]


def _as_words(wanted: RunFilter) -> str:
    """What to search for if no run has the phrase. The first page chooses, and its links keep to that."""
    words = [*wanted.q.split(), *wanted.words.split()]
    return " ".join(words) if len(wanted.q.split()) > 1 and len(words) <= MOST_WORDS and not wanted.cursor else ""


def add_listing(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.get("/api/runs", "Runs")
    def runs(wanted: _Wanted) -> RunPage:
        """List runs, newest first."""
        return list_runs(recorder.current(), wanted)

    @site.get("/api/choices", "Runs")
    def choices() -> Choices:
        """List the models, tools, tags and causes that runs can be filtered by."""
        return get_choices(recorder.current())

    @site.router.get("/", include_in_schema=False)
    def page(request: Request, wanted: _Wanted, thorough: bool = False) -> Response:
        database, query = recorder.current(), request.query_params.multi_items()
        query = [pair for pair in query if pair[0] != "thorough"]
        is_filtered = wanted != RunFilter(limit=wanted.limit, batches=wanted.batches)
        # One comparison would fill the page. A tag or an original is how its runs are asked for.
        if not (wanted.tags or wanted.replay_of or "batches" in request.query_params):
            wanted, query = replace(wanted, batches=False), [*query, ("batches", "false")]
        patience = math.inf if thorough else _PATIENCE
        view, back_to = list_runs_within(database, wanted, patience)
        if by_words := "" if view.runs else _as_words(wanted):
            view, words_back_to = list_runs_within(database, replace(wanted, q="", words=by_words), patience)
            back_to = max(filter(None, [back_to, words_back_to]), default=None)
            query = [("words", by_words), *(pair for pair in query if pair[0] not in ("q", "words"))]
        return site.templates.page(
            request,
            "runs.html",
            f"/api/runs?{urlencode(query)}".rstrip("?"),
            view=view,
            by_words=by_words,
            back_to=back_to,
            is_live=not (wanted.cursor or thorough),
            wanted=wanted,
            is_filtered=is_filtered,
            choices=get_choices(database),
            statuses=get_args(Status),
        )
