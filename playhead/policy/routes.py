"""Holds a route's `require` for calls that carry the user's data but cannot be routed, such as an upload.

A policy: all of the settings that a decision depends on, with their text and its hash.

Finds the route that takes a call.
"""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Self

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.schemas.apis import Api
from playhead.schemas.events import PolicyText
from playhead.schemas.exchange import Exchange, Labels
from playhead.schemas.settings import (
    BUILT_IN_UPSTREAMS,
    FINGERPRINT_LENGTH,
    Config,
    Model,
    Price,
    Route,
    Upstream,
    When,
    as_tuple,
    has_required_tags,
)
from playhead.wire.options import is_editable
from playhead.wire.paths import carries_a_prompt
from playhead.wire.paths import is_provider_storage as is_a_providers_path
from playhead.wire.requests import read_requested_model

_LONGEST_MATCHED = 1000


class RouteQuery(Struct, frozen=True, kw_only=True):
    """A call to a model, as far as it is known without reading a message."""

    time: datetime
    api: Api | None  # None for a call such as one that counts tokens
    upstream: str
    path: str
    model: str | None
    labels: Labels
    key: str | None  # its fingerprint
    is_readable: bool = True  # its body is a JSON object


def asked_in(exchange: Exchange, api: Api | None, tags: Mapping[str, str], key: str | None) -> RouteQuery:
    """`tags` are those that `run` was given, which go before a call's own."""
    request, labels = exchange.request, exchange.labels
    is_readable = not request.encoded and is_editable(request.body)
    if not api and request.path.partition("?")[0].rstrip("/").endswith("/batches"):
        is_readable = False  # its models are named further in, or in a file
    return RouteQuery(
        time=exchange.started_at,
        api=api,
        upstream=exchange.upstream,
        path=request.path,
        model=read_requested_model(request),
        labels=replace(labels, tags={**labels.tags, **tags}),
        key=key,
        is_readable=is_readable,
    )


def fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:FINGERPRINT_LENGTH]


def fingerprints_in(when: When) -> list[str]:
    return [one[:FINGERPRINT_LENGTH].lower() for one in as_tuple(when.key)]


def route_for(routes: Iterable[Route], asked: RouteQuery) -> Route | None:
    return next((route for route in routes if _is_for(route.when, asked.api) and fits(route.when, asked)), None)


def _is_for(when: When, api: Api | None) -> bool:
    """A route takes embeddings only if it names an API or a model: a chat model could not answer them."""
    return bool(when.api or "".join(as_tuple(when.model)).strip("*")) if api == "openai-embeddings" else bool(api)


def fits(when: When, asked: RouteQuery) -> bool:
    models = [pattern.lower() for pattern in as_tuple(when.model)]
    # What a body that cannot be read asks for is unknown, so it must not slip past a route by its model.
    return (
        when.api in (None, asked.api)
        and (not when.key or asked.key in fingerprints_in(when))
        and (_fits(models, (asked.model or "").lower()) or not (asked.is_readable or asked.model))
        and _fits(as_tuple(when.upstream), asked.upstream)
        and _fits(as_tuple(when.module), asked.labels.module)
        and all(_fits(as_tuple(wanted), asked.labels.tags.get(name)) for name, wanted in when.tags.items())
    )


def _fits(patterns: Iterable[str], value: str | None) -> bool:
    """No pattern at all fits anything."""
    if not (patterns := list(patterns)):
        return True
    return value is not None and any(value == one or fnmatchcase(value[:_LONGEST_MATCHED], one) for one in patterns)


class Policy(Struct, frozen=True):
    written: PolicyText
    routes: tuple[Route, ...]
    models: dict[str, Model]
    upstreams: dict[str, Upstream]
    prices: dict[str, Price]

    @classmethod
    def of(cls, config: Config) -> Self:
        """Comments, layout and unused models do not change the version. URLs are left out: they may hold a key."""
        models = {name: config.models[name] for route in config.routes for name in route.candidates}
        upstreams = {name: config.upstreams[name] for name in sorted({model.upstream for model in models.values()})}
        prices = config.prices if any(route.pick == "cheapest" for route in config.routes) else {}
        tables = {
            "routes": _sorted(msgspec.to_builtins(config.routes)),
            "models": _sorted(msgspec.to_builtins(models)),
            "upstreams": {name: table for name, one in upstreams.items() if (table := _described(one))},
            "prices": msgspec.to_builtins(prices),  # the first pattern that matches wins, so their order counts
        }
        text = tomli_w.dumps({name: table for name, table in tables.items() if table})
        return cls(PolicyText(short_hash(text), text), config.routes, models, upstreams, prices)

    @property
    def version(self) -> str:
        return self.written.version


def _described(upstream: Upstream) -> dict[str, Any]:
    table = {"api": upstream.speaks, "api_key_env": upstream.api_key_env}
    if upstream.max_concurrent:
        table |= {name: getattr(upstream, name) for name in ("max_concurrent", "max_queue", "queue_seconds")}
    return {name: value for name, value in table.items() if value not in (None, ())}


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=lambda key: (key != "name", key))}
    return [_sorted(item) for item in value] if isinstance(value, list | tuple) else value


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
    if any(model.upstream == asked.upstream and has_required_tags(model, route) for model in policy.models.values()):
        return None
    wanted = ", ".join(f"{tag} {' or '.join(as_tuple(values))}" for tag, values in route.require.items())
    own_route = ', or put a route with when.api = "openai-embeddings" first' * (asked.api == "openai-embeddings")
    return (
        f"the route '{route.name}' requires {wanted}, and '{asked.upstream}' has no candidate that meets that. "
        f"The route cannot take this kind of call elsewhere. Send it to an upstream that has one{own_route}."
    )
