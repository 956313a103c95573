"""The routes for the list of calls, which the figures of other pages link to."""

from dataclasses import replace
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Query, Request, Response

from playhead.dashboard.routes.filters import RunFilterQuery, hides_batches
from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.dashboard.templating import render_page
from playhead.schemas.calls import CallList
from playhead.store.call_filters import CallFilter
from playhead.store.calls import list_calls
from playhead.store.confinement import confine
from playhead.store.runs import get_choices

routes = RouteRegistry("Runs")


def _parse_call_filter(
    run_filter: RunFilterQuery,
    kind: Annotated[
        str, Query(description="What to list: `model` calls, `tool` calls, each `attempt` of a route, or each `check`.")
    ] = "model",
    outcome: Annotated[
        str,
        Query(
            description="Only model calls or attempts with `ok`, `error` or `abandoned`; model calls that were "
            "`retried` or had a `fallback`; tool calls that were `malformed`, `returned`, `failed` or `recovered`; or "
            "checks that `passed` or `failed`."
        ),
    ] = "",
    sort: Annotated[
        str, Query(description="Order model calls by `time`, `latency`, `tokens` or `cost`, with the largest first.")
    ] = "time",
    live: Annotated[bool, Query(description="If true, leave out the calls that a replay took from its tape.")] = False,
    policy: Annotated[str, Query(description="Only calls that the routing policy with this id decided.")] = "",
    reason: Annotated[str, Query(description="Only calls that were routed for this reason. Numbers are ignored.")] = "",
    ruled_out: Annotated[
        str, Query(description="Only calls whose route ruled out this target. `reason` is then about that.")
    ] = "",
    gate: Annotated[str, Query(description="Only the checks of this gate.")] = "",
) -> CallFilter:
    return CallFilter(
        **vars(run_filter),
        kind=kind or "model",
        outcome=outcome,
        sort=sort or "time",
        live=live,
        policy=policy,
        reason=reason,
        ruled_out=ruled_out,
        gate=gate,
    )


_CallFilterQuery = Annotated[CallFilter, Depends(_parse_call_filter)]


@routes.get("/api/calls")
def calls(services: AppServices, call_filter: _CallFilterQuery) -> CallList:
    """List calls across runs, newest first, with their number, tokens and cost.

    It takes the filters of the list of runs. A model call or an attempt must match the period, the tags, `model`,
    `module`, `route`, `target` and `version` itself, and its run must match the rest. Calls in flight, and those that a
    limit or a stop refused, are left out. Tool calls are those of the runs that match, run by run.
    """
    return list_calls(services.database(), call_filter)


@routes.unlisted("GET", "/calls")
def calls_page(request: Request, services: AppServices, call_filter: _CallFilterQuery) -> Response:
    is_filtered = not set(request.query_params) <= {"kind", "sort", "limit", "cursor", "batches"}
    api_query = request.query_params.multi_items()
    if hides_batches(request, call_filter):
        call_filter = replace(call_filter, batches=False)
        api_query.append(("batches", "false"))
    return render_page(
        request,
        "calls.html",
        f"/api/calls?{urlencode(api_query)}",
        view=calls(services, call_filter),
        run_filter=call_filter,
        is_filtered=is_filtered,
        choices=get_choices(confine(services.database(), call_filter.project)),
    )
