"""Holds a route's `require` for calls that carry a prompt but cannot be routed, such as one that counts tokens."""

from playhead.analysis.routing.matching import Asked, fits
from playhead.analysis.routing.policy import Policy
from playhead.schemas.policy import each, meets


def crossed_bound(policy: Policy, asked: Asked) -> str | None:
    """Why this call must not go to the upstream that it names, if it must not."""
    route = next((route for route in policy.routes if fits(route.when, asked)), None)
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
