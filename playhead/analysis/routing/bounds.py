"""Holds a route's `require` for calls that carry the user's data but cannot be routed, such as an upload."""

from msgspec.structs import replace

from playhead.analysis.routing.matching import RouteQuery, fits
from playhead.analysis.routing.policy import Policy
from playhead.schemas.config import BUILT_IN_UPSTREAMS, Config
from playhead.schemas.exchange import Exchange
from playhead.schemas.policy import Route, When, each, meets
from playhead.wire.apis import carries_a_prompt, is_a_providers_path


def sends_data_to_a_provider(config: Config, exchange: Exchange) -> bool:
    """Whether a call has a body for a model's provider. A tool's service has no candidates, so no route is about it."""
    name, request = exchange.upstream, exchange.request
    if carries_a_prompt(request):
        return True
    if not request.body:
        return False
    has_models = any(model.upstream == name for model in config.models.values())
    is_a_provider = name in BUILT_IN_UPSTREAMS or has_models or bool(config.upstreams[name].speaks)
    return is_a_provider or is_a_providers_path(request)


def _route_over(policy: Policy, asked: RouteQuery) -> Route | None:
    """The first route that fits the call, or that has a `require` and may be meant for it."""
    for route in policy.routes:
        if fits(route.when, asked):
            return route
        if route.require and _fits_its_sender(route.when, asked):
            return route
    return None


def _fits_its_sender(when: When, asked: RouteQuery) -> bool:
    """An upload has no API and names no model, so it is held by what the route says of its tags, key or module."""
    if not (when.tags or when.key or when.module):
        return False
    if not asked.api:
        when = replace(when, api=None)
    if not asked.model:
        when = replace(when, model=None)
    return fits(when, asked)


def crossed_bound(policy: Policy, asked: RouteQuery) -> str | None:
    """Why this call must not go to the upstream that it names, if it must not."""
    route = _route_over(policy, asked)
    if not route or not route.require:
        return None
    if any(model.upstream == asked.upstream and meets(model, route) for model in policy.models.values()):
        return None
    wanted = ", ".join(f"{tag} {' or '.join(each(values))}" for tag, values in route.require.items())
    own_route = ', or put a route with when.api = "openai-embeddings" first' * (asked.api == "openai-embeddings")
    return (
        f"the route '{route.name}' requires {wanted}, and '{asked.upstream}' has no candidate that meets that. "
        f"The route cannot take this kind of call elsewhere. Send it to an upstream that has one{own_route}."
    )
