"""What `playhead compare` has found."""

from typing import Annotated

from fastapi import Query

from playhead.dashboard.services import Services
from playhead.dashboard.site import RouteRegistry
from playhead.dashboard.views.comparisons import ComparisonPage, Comparisons, comparison_page, comparisons_in
from playhead.replay.comparing.selections import SELECTIONS


def add_comparisons(site: RouteRegistry, services: Services) -> None:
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
