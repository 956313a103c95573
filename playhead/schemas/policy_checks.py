"""What the types of models, routes and the handoff cannot say: how their settings must fit together."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator

from playhead.schemas.config import Config, is_http_url
from playhead.schemas.config_shape import dotted, nearest
from playhead.schemas.policy import FINGERPRINT_LENGTH, HandoffSettings, Route, When, each, meets
from playhead.schemas.webhook_body import template_problem

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FINGERPRINT = re.compile(rf"[0-9a-fA-F]{{{FINGERPRINT_LENGTH},64}}")


def policy_problems(config: Config) -> Iterator[str]:
    """None of them quotes a value that may be a key which was put in the wrong place."""
    for name, upstream in config.upstreams.items():
        if upstream.api_key_env and not _VARIABLE.fullmatch(upstream.api_key_env):
            yield f"{dotted('upstreams', name, 'api_key_env')} takes the name of a variable, not the key. Export that."
    for route in config.routes:
        yield from (f"the route '{route.name}' {problem}" for problem in _route_problems(route, config))
    yield from (f"handoff.{problem}" for problem in _handoff_problems(config.handoff))


def unknown_upstreams(config: Config) -> Iterator[str]:
    """Checked only where a proxy starts: other commands do not get the --upstream flags that may add the missing."""
    advice = "Add it under [upstreams], or with --upstream NAME=URL."
    used = {name for route in config.routes for name in route.candidates}
    for name, model in config.models.items():
        if name in used and model.upstream not in config.upstreams:
            near = nearest(model.upstream, config.upstreams, "upstreams")
            yield f"{dotted('models', name, 'upstream')} is '{model.upstream}', which is no upstream. {near} {advice}"


def idle_routes(config: Config) -> Iterator[str]:
    """Warnings, since an upstream may come with a flag, and a route may be meant to refuse."""
    for place, route in enumerate(config.routes):
        if earlier := next((one for one in config.routes[:place] if _covers(one.when, route.when)), None):
            yield f"the route '{route.name}' takes no call, since '{earlier.name}' takes them all first. Swap the two."
        for pattern in each(route.when.upstream):
            if not fnmatch.filter(config.upstreams, pattern):
                near = nearest(pattern, config.upstreams, "upstreams")
                yield f"the route '{route.name}' waits for calls to '{pattern}', which is no upstream. {near}"
        if not any(meets(config.models[name], route) for name in route.candidates):
            yield f"no candidate of the route '{route.name}' has the tags that it requires, so it refuses every call."


def _covers(wide: When, narrow: When) -> bool:
    """Whether `wide` takes every call that `narrow` would."""
    pairs = [(getattr(wide, name), getattr(narrow, name)) for name in ("model", "upstream", "module", "api", "key")]
    pairs += ((wanted, narrow.tags.get(name)) for name, wanted in wide.tags.items())
    may_be_embeddings = narrow.api == "openai-embeddings" or "embed" in "".join(each(narrow.model))
    is_wider = all(not ours or (theirs and set(each(theirs)) <= set(each(ours))) for ours, theirs in pairs)
    return is_wider and not (may_be_embeddings and not (wide.api or wide.model))


def _route_problems(route: Route, config: Config) -> Iterator[str]:
    for name, times in Counter(route.candidates).items():
        if name not in config.models:
            yield f"has the candidate '{name}', which is not under [models]. {nearest(name, config.models, 'models')}"
        if times > 1:
            yield f"has the candidate '{name}' twice. To try it again, set retries."
    for name in route.weights:
        if name not in route.candidates:
            yield f"has a weight for '{name}', which is no candidate. {nearest(name, route.candidates, 'candidates')}"
    if route.pick != "weighted" and (route.weights or route.sticky):
        yield f'has {"weights" if route.weights else "sticky"}, which only pick = "weighted" uses. Add that.'
    if not any(route.weights.get(name, 1) for name in route.candidates):
        yield "gives every candidate the weight 0. Raise one."
    if not all(map(_FINGERPRINT.fullmatch, each(route.when.key))):
        yield (
            "has a when.key that is no fingerprint. Never write the key itself; this makes its fingerprint: "
            f'printf %s "$KEY" | sha256sum | cut -c1-{FINGERPRINT_LENGTH}'
        )


def _handoff_problems(handoff: HandoffSettings) -> Iterator[str]:
    for name, url in (("webhook", handoff.webhook), ("dashboard_url", handoff.dashboard_url)):
        if url and not is_http_url(url):
            yield f"{name} is not a URL. Write it with its https://."
    if handoff.webhook_env and not _VARIABLE.fullmatch(handoff.webhook_env):
        yield "webhook_env takes the name of a variable. For the URL itself, use webhook."
    if handoff.body is not None and (problem := template_problem(handoff.body)):
        yield f"body {problem}"
