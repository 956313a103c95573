"""How tools and routes are doing."""

from collections.abc import Sequence

from msgspec import Struct

from playhead.schemas.policy_text import PolicyUse
from playhead.schemas.stats import CauseStats, GateStats, RouteStats, TargetStats, ToolStats
from playhead.schemas.trends import Reason
from playhead.store import reasons
from playhead.store.database import Database
from playhead.store.policies import list_policies
from playhead.store.stats import StatsFilter, get_stats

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
