"""Figures over many runs, and the versions of prompts and policies.

How tools and routes are doing.
"""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query
from msgspec import Struct

from playhead.dashboard.routes.parameters import Since, Tags
from playhead.dashboard.routing import RouteRegistry
from playhead.dashboard.services import Services
from playhead.schemas.events import PolicyUse
from playhead.schemas.stats import (
    CauseStats,
    Failures,
    GateStats,
    Overview,
    Reason,
    RouteStats,
    Stats,
    TargetStats,
    ToolStats,
    Version,
    VersionDetail,
)
from playhead.store import stats as reasons
from playhead.store.database import Database
from playhead.store.read import get_policy, list_policies
from playhead.store.stats import StatsFilter, get_stats
from playhead.store.trends import OverviewFilter, get_failures, get_overview
from playhead.store.versions import get_version, list_versions

_MOST_ROWS = 200


class ToolHealth(Struct, frozen=True):
    figures: ToolStats
    cause: CauseStats | None  # the one that it is most often to blame for


class Tools(Struct, frozen=True):
    tools: list[ToolHealth]  # those with the most bad calls first
    gates: list[GateStats]
    shortened: bool


class RouteView(Struct, frozen=True):
    figures: RouteStats
    targets: list[TargetStats]
    chosen: list[Reason]
    ruled_out: list[Reason]


class Routes(Struct, frozen=True):
    routes: list[RouteView]
    policies: list[PolicyUse]


def tools_of(database: Database, tags: Sequence[str], since: str) -> Tools:
    stats = get_stats(database, StatsFilter(tags, since, limit=_MOST_ROWS, parts=("tools", "gates", "causes")))
    causes = {one.cause.tool: one for one in reversed(stats.causes)}
    worst_first = sorted(stats.tools, key=lambda one: -one.failed - one.malformed)
    return Tools(
        [ToolHealth(one, causes.get(one.name)) for one in worst_first], stats.gates, "tools" in stats.shortened
    )


def routes_of(database: Database, tags: Sequence[str], since: str) -> Routes:
    stats = get_stats(database, StatsFilter(tags, since, limit=_MOST_ROWS, parts=("routes", "targets")))
    chosen, ruled_out = (
        ask(database, tags, since) if stats.routes else [] for ask in (reasons.chosen, reasons.ruled_out)
    )
    routes = [
        RouteView(
            figures,
            [one for one in stats.targets if one.route == figures.route],
            [one for one in chosen if one.route == figures.route],
            [one for one in ruled_out if one.route == figures.route],
        )
        for figures in stats.routes
    ]
    return Routes(routes, list_policies(database))


class Policies(Struct, frozen=True):
    policies: list[PolicyUse]


class Versions(Struct, frozen=True):
    versions: list[Version]


def add_figures(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.page("/failures", "failures.html", "Figures")
    def failures(tag: Tags = None, since: Since = "") -> Failures:
        """Group failed runs by their cause, and list those that need a person."""
        return get_failures(recorder.current(), tag or (), since)

    @site.page("/overview", "overview.html", "Figures")
    def overview(
        tag: Tags = None,
        since: Since = "",
        model: str = "",
        module: str = "",
        by: Annotated[str, Query(description="model, module or tag:KEY.")] = "model",
    ) -> Overview:
        """Get traffic, errors, latency, tokens and cost over time."""
        return get_overview(recorder.current(), OverviewFilter(tag or (), since, model, module, by or "model"))

    @site.page("/tools", "tools.html", "Figures")
    def tools(tag: Tags = None, since: Since = "") -> Tools:
        """Get the health of tools and gates."""
        return tools_of(recorder.current(), tag or (), since)

    @site.page("/routes", "routes.html", "Figures")
    def routes(tag: Tags = None, since: Since = "") -> Routes:
        """Get where each route sent its calls, and why."""
        return routes_of(recorder.current(), tag or (), since)

    @site.get("/api/stats", "Figures")
    def stats(
        tag: Tags = None,
        since: Since = "",
        by: Annotated[str, Query(description="A tag's key, to split every figure by.")] = "",
        limit: int = 50,
    ) -> Stats:
        """Get the tables of `playhead stats`."""
        return get_stats(recorder.current(), StatsFilter(tag or (), since, by, limit))


def add_versions(site: RouteRegistry, services: Services) -> None:
    recorder = services.recorder

    @site.page("/versions", "versions.html", "Versions")
    def versions(module: str = "", limit: int = 50) -> Versions:
        """List the versions of system prompts and tools, newest first."""
        return Versions(list_versions(recorder.current(), module, limit))

    @site.page("/versions/{id}", "version.html", "Versions")
    def version(id: str) -> VersionDetail:
        """Get a version, with its diff from the one before."""
        return get_version(recorder.current(), id)

    @site.get("/api/policies", "Versions")
    def policies() -> Policies:
        """List the routing policies that calls were made under, newest first."""
        return Policies(list_policies(recorder.current()))

    @site.page("/policies/{id}", "policy.html", "Versions")
    def policy(id: str) -> PolicyUse:
        """Get a routing policy."""
        return get_policy(recorder.current(), id)
