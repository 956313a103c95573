"""The route for the page of failures."""

from msgspec.structs import asdict

from playhead.analysis.findings.scores import quotes_a_note
from playhead.dashboard.routes.filters import FigureScope
from playhead.dashboard.routing import AppServices, RouteRegistry
from playhead.schemas.stats import Failures
from playhead.store.cause_messages import CauseMessage, count_runs_with_a_cause, get_cause_messages
from playhead.store.trends import get_failures

routes = RouteRegistry("Figures")


class FailuresPage(Failures, frozen=True):
    """The causes of failure, with the different reasons that people and evaluators gave for them."""

    runs_with_a_cause: int
    """The number of runs in the window that went wrong, including those whose causes are not listed."""
    reasons: dict[str, list[CauseMessage]]
    """By signature, the five most common messages of each cause that quotes a note, such as a score's."""


@routes.page("/failures", "failures.html")
def failures(services: AppServices, scope: FigureScope) -> FailuresPage:
    """Group failed runs by their cause, and list the runs that need a person."""
    database = services.database()
    found = get_failures(database, scope)
    with_notes = [failure.signature for failure in found.failures if quotes_a_note(failure.cause)]
    return FailuresPage(
        **asdict(found),
        runs_with_a_cause=count_runs_with_a_cause(database, scope),
        reasons=get_cause_messages(database, scope, with_notes),
    )
