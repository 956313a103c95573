"""The route for the page of failures."""

from playhead.dashboard.routing import AppServices, RouteRegistry, ScopeQuery
from playhead.schemas.stats import (
    Failures,
)
from playhead.store.trends import get_failures

routes = RouteRegistry("Figures")


@routes.page("/failures", "failures.html")
def failures(services: AppServices, scope: ScopeQuery) -> Failures:
    """Group failed runs by their cause, and list the runs that need a person."""
    return get_failures(services.database(), scope)
