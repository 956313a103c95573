"""Replays from a step, two runs side by side, and comparisons."""

from typing import Annotated

from fastapi import Query
from msgspec import Struct

from playhead.dashboard.routes.parameters import Posted
from playhead.dashboard.services import Services
from playhead.dashboard.site import Site
from playhead.dashboard.views.comparisons import ComparisonPage, Comparisons, comparison_page, comparisons_in
from playhead.dashboard.views.replays import ForkPoint, ReplayForm, SideBySide, side_by_side
from playhead.replay.comparing.selections import SELECTIONS
from playhead.replay.from_here.fork import Cost, Wish
from playhead.schemas.events import read_posted


class StartedReplay(Struct, frozen=True):
    run: str


def add_replays(site: Site, services: Services) -> None:
    @site.page("/steps/{id}/replay", "replay.html", "Replays")
    def replay_form(id: str) -> ReplayForm:
        """Get what a replay from a step can change, and the models that it can use."""
        return ForkPoint(services, id).form()

    @site.post("/api/steps/{id}/replay/estimate", "Replays", Wish, 200)
    def estimate(id: str, body: Posted) -> Cost:
        """Estimate the cost of a replay from a step. Nothing is sent."""
        wish = read_posted(body or b"{}", Wish)
        return ForkPoint(services, id).fork(wish).cost()

    @site.post("/api/steps/{id}/replay", "Replays", Wish, 202)
    def replay(id: str, body: Posted) -> StartedReplay:
        """Start a replay from a step.

        It calls a model with the server's key, and runs no tool. Follow it at /api/diff?b=RUN.
        """
        wish = read_posted(body or b"{}", Wish)
        return StartedReplay(services.replays.start(ForkPoint(services, id).fork(wish).replay))

    @site.page("/diff", "diff.html", "Replays")
    def diff(
        b: Annotated[str, Query(description="A run's id.")],
        a: Annotated[str, Query(description="Another. The default is the run that b replays.")] = "",
    ) -> SideBySide:
        """Get two runs side by side."""
        return side_by_side(services, a, b)

    @site.page("/comparisons", "comparisons.html", "Replays")
    def comparisons() -> Comparisons:
        """List what `playhead compare` has found, newest first."""
        return comparisons_in(services.recorder.current())

    @site.page("/comparisons/{id}", "comparison.html", "Replays")
    def comparison(
        id: str, only: Annotated[str, Query(description=f"One of {', '.join(SELECTIONS)}.")] = "", start: int = 0
    ) -> ComparisonPage:
        """Get a comparison, with the runs behind one of its numbers."""
        return comparison_page(services.recorder.current(), id, only, start)
