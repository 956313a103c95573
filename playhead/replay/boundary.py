"""Holds a judge or a simulator to the routes' `require`, so that it reads no run that could not go to its model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from playhead.formats.recording import Recording
from playhead.policy.routes import RouteQuery, build_query, find_route
from playhead.schemas.events import Started
from playhead.schemas.settings import Config, Model, Route, as_tuple
from playhead.wire.providers.registry import detect_api


class Boundary(NamedTuple):
    """What one route requires of a model."""

    route: str
    require: Mapping[str, str | tuple[str, ...]]


def find_crossed_boundary(
    config: Config, model: Model, recordings: Iterable[Recording], own_call: RouteQuery, role: str
) -> str | None:
    """Say why these recordings may not be sent to the model, or return None if they may.

    The model must meet the `require` of every route that takes one of their calls, or its `own_call`. `role` says
    what the model is for, as in "judge".
    """
    boundaries = list(_boundary_of(find_route(config.routes, own_call)))
    for recording in recordings:
        boundaries += _boundaries_of_calls(config, recording)

    for boundary in boundaries:
        for tag, wanted in boundary.require.items():
            if set(as_tuple(model.tags.get(tag))).isdisjoint(as_tuple(wanted)):
                return (
                    f"the run was not sent to {model.name}, because the route '{boundary.route}' requires "
                    f"{tag} {' or '.join(as_tuple(wanted))}. Give the {role} a model under [models] that has that tag"
                )
    return None


def _boundaries_of_calls(config: Config, recording: Recording) -> Iterator[Boundary]:
    started = Started.find_latest(recording.events)
    run_tags = started.route_tags if started else {}
    routes = {route.name: route for route in config.routes}
    for exchange in recording.exchanges():
        decision = exchange.decision
        query = build_query(exchange, detect_api(exchange.request), run_tags, decision.key if decision else None)
        yield from _boundary_of(find_route(config.routes, query))
        if decision and decision.rule:
            # These settings may be another project's, which know nothing of the route that took the call.
            route = routes.get(decision.rule)
            yield Boundary(decision.rule, route.require if route else decision.require)


def _boundary_of(route: Route | None) -> Iterator[Boundary]:
    if route:
        yield Boundary(route.name, route.require)
