"""Replays from a step, and two runs side by side."""

from typing import Annotated

from fastapi import Query, Response
from msgspec import Struct

from playhead.dashboard.routes.parameters import Posted
from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry, as_json
from playhead.dashboard.views.forks import ForkPoint, ReplayForm
from playhead.dashboard.views.replays import SideBySide, side_by_side
from playhead.replay.from_here.fork import ForkRequest
from playhead.schemas.events import read_posted


class StartedReplay(Struct, frozen=True):
    run: str


def add_replays(site: RouteRegistry, services: Services) -> None:
    @site.page("/steps/{id}/replay", "replay.html", "Replays")
    def replay_form(id: str) -> ReplayForm:
        """Get what a replay from a step can change, and the models that it can use."""
        return ForkPoint(services, id).form()

    @site.private("POST", "steps/{id}/estimate")
    def estimate(id: str, body: Posted) -> Response:
        """The likely cost of a replay from a step. Nothing is sent."""
        wish = read_posted(body or b"{}", ForkRequest)
        return as_json(ForkPoint(services, id).fork(wish).cost())

    @site.post("/api/steps/{id}/replay", "Replays", ForkRequest, 202)
    def replay(id: str, body: Posted) -> StartedReplay:
        """Start a replay from a step.

        It calls a model with the server's key, and runs no tool. Follow it at /api/diff?b=RUN.
        """
        wish = read_posted(body or b"{}", ForkRequest)
        return StartedReplay(services.replays.start(ForkPoint(services, id).fork(wish).replay))

    @site.page("/diff", "diff.html", "Replays")
    def diff(
        b: Annotated[str, Query(description="A run's id.")],
        a: Annotated[str, Query(description="Another. The default is the run that b replays.")] = "",
    ) -> SideBySide:
        """Get two runs side by side."""
        return side_by_side(services, a, b)
