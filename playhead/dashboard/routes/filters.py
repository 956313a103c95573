"""The query parameters that pages with figures, and the lists that they link to, have in common."""

from dataclasses import asdict, replace
from typing import Annotated, get_args

from fastapi import Depends, Query, Request

from playhead.dashboard.routing import ScopeQuery
from playhead.dashboard.row_links import RowLinks, format_time
from playhead.schemas.exchange import now
from playhead.schemas.runs import Status
from playhead.schemas.stats import Origin
from playhead.store.filters import RunFilter, Scope, is_age, parse_time

_STATUSES = get_args(Status)


async def _fix_period(request: Request, scope: ScopeQuery) -> Scope:
    """Replace a period such as "the last 15 minutes" by fixed times, and give the page its `links`."""
    if is_age(scope.until):
        scope = replace(scope, until=format_time(parse_time(scope.until)))
    if is_age(scope.since):
        scope = replace(scope, since=format_time(parse_time(scope.since)), until=scope.until or format_time(now()))
    request.state.links = RowLinks.of_real_traffic(scope)
    return scope


FigureScope = Annotated[Scope, Depends(_fix_period)]
"""The filters of a page with figures. A link that is followed later still lists the period that was counted."""


def _parse_run_filter(
    scope: ScopeQuery,
    status: Annotated[
        str, Query(description=f"Only runs with this status, or one of several with commas: {', '.join(_STATUSES)}.")
    ] = "",
    score: Annotated[
        str, Query(description="Only runs that have `passed` or `failed`, or that are `scored` or `unscored`.")
    ] = "",
    q: Annotated[
        str,
        Query(
            description="Only runs with this text in a message, or in a tool's name or description. Case is ignored."
        ),
    ] = "",
    limit: Annotated[int, Query(description="Return at most this many, from 1 to 1000.")] = 50,
    cursor: Annotated[str, Query(description="Return the page after the one that had this value as `next`.")] = "",
    cause: Annotated[
        str, Query(description="Only runs whose cause has this signature, one of several with commas, or `any` cause.")
    ] = "",
    cause_message: Annotated[
        str, Query(description="Only runs whose cause has one message, given by its key from `/api/failures`.")
    ] = "",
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
    origin: Annotated[str, Query(description=f"Only runs with this origin: {', '.join(get_args(Origin))}.")] = "",
    match: Annotated[
        str,
        Query(
            description="With `calls`, the period and the tags select the runs that have such a model call, whenever "
            "they began. With `either`, they select those runs too. With `scores`, the period, `score` and "
            "`evaluator` select the runs that got such a score, whoever gave it."
        ),
    ] = "",
    without: Annotated[
        list[str] | None,
        Query(
            description="Only model calls that have no `model`, `module`, `target` or `tag:KEY`. With `=VALUE` added, "
            "only those that do not have this value. You can repeat it. For runs, it needs `match`."
        ),
    ] = None,
    evaluator: Annotated[str, Query(description="Only finished runs on which this evaluator gave a verdict.")] = "",
    verdict: Annotated[
        str,
        Query(
            description="With `evaluator`, only runs on which it was `unsure`, or on which its verdict was `compared` "
            "with a person's, `agreed` with it, or was a `false_pass` or a `false_failure`."
        ),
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
        cause_message=cause_message,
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
        origin=origin,
        match=match,
        without=tuple(filter(None, without or ())),
        evaluator=evaluator,
        verdict=verdict,
    )


RunFilterQuery = Annotated[RunFilter, Depends(_parse_run_filter)]
"""The filters of the lists of runs and of calls."""


def hides_batches(request: Request, run_filter: RunFilter) -> bool:
    """Return whether a list's page leaves out batches by default.

    The replays of one comparison would fill the page. To see them, a user filters by a tag, an original or an origin.
    """
    return not (run_filter.tags or run_filter.replay_of or run_filter.origin or "batches" in request.query_params)
