"""The routes for statistics over many runs."""

from dataclasses import asdict
from typing import Annotated

from fastapi import Query
from msgspec import Struct
from msgspec.structs import replace

from playhead.dashboard.routes.filters import FigureScope
from playhead.dashboard.routing import AppServices, RouteRegistry, ScopeQuery
from playhead.schemas.events import PolicyUse
from playhead.schemas.stats import (
    CauseStats,
    GateStats,
    Overview,
    Reason,
    RouteStats,
    Stats,
    TargetStats,
    ToolStats,
)
from playhead.store.confinement import confine
from playhead.store.read import list_policies
from playhead.store.stats import (
    StatsFilter,
    count_calls_by_policy,
    get_choice_reasons,
    get_exclusion_reasons,
    get_stats,
)
from playhead.store.trends import OverviewFilter, get_overview

_MAX_ROWS = 200

figure_routes = RouteRegistry("Figures")


class ToolHealth(Struct, frozen=True):
    """How one tool is doing."""

    figures: ToolStats
    cause: CauseStats | None
    """The most frequent cause of failed runs that involves this tool."""


class ToolsView(Struct, frozen=True):
    """How all tools and gates are doing."""

    tools: list[ToolHealth]
    """The tool with the most failed and malformed calls comes first."""
    gates: list[GateStats]
    shortened: bool
    """Whether there are more tools than these."""


class RouteView(Struct, frozen=True):
    """Where one route sent its calls, and why."""

    figures: RouteStats
    targets: list[TargetStats]
    chosen: list[Reason]
    ruled_out: list[Reason]


class RoutesView(Struct, frozen=True):
    """All routes, and the policies that calls have used."""

    routes: list[RouteView]
    policies: list[PolicyUse]
    """The `calls` of each are only the real model calls that match the filters."""


@figure_routes.page("/overview", "overview.html")
def overview(
    services: AppServices,
    scope: FigureScope,
    model: Annotated[str, Query(description="Only calls to this model.")] = "",
    module: Annotated[str, Query(description="Only calls of this module.")] = "",
    by: Annotated[str, Query(description="What to split the figures by: `model`, `module` or `tag:KEY`.")] = "model",
) -> Overview:
    """Get traffic, errors, latency, tokens and cost over time."""
    return get_overview(
        services.database(), OverviewFilter(**asdict(scope), model=model, module=module, by=by or "model")
    )


@figure_routes.page("/tools", "tools.html")
def tools(services: AppServices, scope: FigureScope) -> ToolsView:
    """Get how often each tool fails, and how often each gate passes."""
    stats_filter = StatsFilter(**asdict(scope), limit=_MAX_ROWS, parts=("tools", "gates", "causes"))
    found = get_stats(services.database(), stats_filter)

    top_causes: dict[str | None, CauseStats] = {}
    for cause in found.causes:  # the most frequent comes first
        top_causes.setdefault(cause.cause.tool, cause)
    worst_first = sorted(found.tools, key=lambda tool: tool.failed + tool.malformed, reverse=True)
    health = [ToolHealth(tool, top_causes.get(tool.name)) for tool in worst_first]
    return ToolsView(health, found.gates, shortened="tools" in found.shortened)


@figure_routes.page("/routes", "routes.html")
def routes(services: AppServices, scope: FigureScope) -> RoutesView:
    """Get where each route sent its calls, and why."""
    database = services.database()
    found = get_stats(database, StatsFilter(**asdict(scope), limit=_MAX_ROWS, parts=("routes", "targets")))
    policy_calls = count_calls_by_policy(database, scope)
    used_policies = list_policies(confine(database, scope.project))
    policies = [replace(policy, calls=policy_calls.get(policy.id, 0)) for policy in used_policies]
    if not found.routes:
        return RoutesView([], policies)

    choices = get_choice_reasons(database, scope)
    exclusions = get_exclusion_reasons(database, scope)
    views = [
        RouteView(
            figures=figures,
            targets=[target for target in found.targets if target.route == figures.route],
            chosen=[reason for reason in choices if reason.route == figures.route],
            ruled_out=[reason for reason in exclusions if reason.route == figures.route],
        )
        for figures in found.routes
    ]
    return RoutesView(views, policies)


@figure_routes.get("/api/stats")
def stats(
    services: AppServices,
    scope: ScopeQuery,
    by: Annotated[
        str, Query(description="Split every row by the tag with this key. Each row's `tag` is then its value.")
    ] = "",
    limit: Annotated[int, Query(description="Return this many of each list's largest rows, up to 1000.")] = 50,
) -> Stats:
    """Get statistics on runs, causes, tools, gates, models, modules, routes and targets.

    These are the tables of `playhead stats`. Replays do not count, and trials count only if you filter by the tag
    `experiment`. Models, modules, routes and targets use a call's own tag if the call has that tag. Everything else
    uses the run's tags.

    A rate with no denominator is null, and so is a total with an unknown term. Latencies are those of successful calls.
    A call whose client disconnected, or that a stop cancelled, counts as `abandoned` and not as an error. Calls that a
    limit or a stop refused do not count at all. If a response only adds a suffix, such as a date, to the model's name,
    the row has the requested name, so that errors and successes share one row.
    """
    return get_stats(services.database(), StatsFilter(**asdict(scope), by=by, limit=limit))
