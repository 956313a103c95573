"""Finds the route that takes a call, and versions the settings that routing depends on.

The first route whose `when` matches takes the call. Embeddings are taken only by a route that names their API or a
model. Other calls, such as uploads and batches, cannot be routed, but a route's `require` still guards them: see
`sends_data_to_provider` and `find_violation`.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Self

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.digests import short_hash
from playhead.schemas.events import PolicyText
from playhead.schemas.exchange import Exchange, Labels
from playhead.schemas.messages import Api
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
from playhead.wire.paths import carries_a_prompt, is_provider_storage
from playhead.wire.providers.registry import is_embedding
from playhead.wire.requests import read_requested_model

_MAX_GLOBBED_LENGTH = 1000


class Policy(Struct, frozen=True):
    """The routes, with the models, upstreams and prices that they use. A decision depends on no other setting."""

    document: PolicyText
    """The whole policy as TOML, with the hash that serves as its version."""
    routes: tuple[Route, ...]
    models: dict[str, Model]
    upstreams: dict[str, Upstream]
    prices: dict[str, Price]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Extract the policy. Comments, layout and unused models do not change its version."""
        models: dict[str, Model] = {}
        for route in config.routes:
            models |= {name: config.models[name] for name in route.candidates}
        upstreams = {name: config.upstreams[name] for name in sorted({model.upstream for model in models.values()})}
        uses_prices = any(route.pick == "cheapest" for route in config.routes)
        prices = config.prices if uses_prices else {}

        tables = {
            "routes": _sort_keys(msgspec.to_builtins(config.routes)),
            "models": _sort_keys(msgspec.to_builtins(models)),
            "upstreams": _without_empty({name: _describe_upstream(upstream) for name, upstream in upstreams.items()}),
            "prices": msgspec.to_builtins(prices),  # The first pattern that matches wins, so their order counts.
        }
        text = tomli_w.dumps(_without_empty(tables))
        return cls(PolicyText(short_hash(text), text), config.routes, models, upstreams, prices)

    @property
    def version(self) -> str:
        return self.document.version


def _describe_upstream(upstream: Upstream) -> dict[str, Any]:
    """List the settings that affect routing. The URL is left out, because it may hold a key."""
    table: dict[str, Any] = {"api": upstream.apis, "api_key_env": upstream.api_key_env}
    if upstream.max_concurrent:
        table["max_concurrent"] = upstream.max_concurrent
        table["max_queue"] = upstream.max_queue
        table["queue_seconds"] = upstream.queue_seconds
    return {name: value for name, value in table.items() if value not in (None, ())}


def _without_empty(tables: dict[str, Any]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if table}


def _sort_keys(value: Any) -> Any:
    """Sort the keys of every table, with `name` first."""
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value, key=lambda key: (key != "name", key))}
    if isinstance(value, list | tuple):
        return [_sort_keys(item) for item in value]
    return value


class RouteQuery(Struct, frozen=True, kw_only=True):
    """What routes match on: everything that is known of a call without parsing its messages."""

    time: datetime
    api: Api | None
    """None for a call that Playhead does not parse, such as one that counts tokens."""
    upstream: str
    path: str
    model: str | None
    labels: Labels
    key: str | None
    """The fingerprint of the caller's key."""
    is_readable: bool = True
    """Whether the body is a JSON object whose model can be read and changed."""


def build_query(exchange: Exchange, api: Api | None, run_tags: Mapping[str, str], key: str | None) -> RouteQuery:
    """Describe a call for matching.

    `run_tags` are the tags given to `playhead run`, and override the call's own tags.
    """
    request = exchange.request
    # A batch names its models in nested requests, or in a file.
    is_batch = api is None and request.path.partition("?")[0].rstrip("/").endswith("/batches")
    return RouteQuery(
        time=exchange.started_at,
        api=api,
        upstream=exchange.upstream,
        path=request.path,
        model=read_requested_model(request),
        labels=replace(exchange.labels, tags={**exchange.labels.tags, **run_tags}),
        key=key,
        is_readable=not request.encoded and not is_batch and is_editable(request.body),
    )


def fingerprint(key: str) -> str:
    """Return the start of an API key's SHA-256, by which routes name the key."""
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:FINGERPRINT_LENGTH]


def listed_fingerprints(when: When) -> list[str]:
    """Return the fingerprints in `when.key`, spelled as `fingerprint` spells them."""
    return [key[:FINGERPRINT_LENGTH].lower() for key in as_tuple(when.key)]


def find_route(routes: Iterable[Route], query: RouteQuery) -> Route | None:
    """Return the first route that takes a call."""
    if query.api is None:
        return None
    if is_embedding(query.api):  # A catch-all route leads to chat models, which could not answer.
        routes = [route for route in routes if _names_api_or_model(route.when)]
    return next((route for route in routes if _matches(route.when, query)), None)


def _names_api_or_model(when: When) -> bool:
    return bool(when.api) or any(pattern.strip("*") for pattern in as_tuple(when.model))


def _matches(when: When, query: RouteQuery) -> bool:
    return (
        when.api in (None, query.api)
        and (not when.key or query.key in listed_fingerprints(when))
        and _matches_model(when, query)
        and _matches_globs(as_tuple(when.upstream), query.upstream)
        and _matches_globs(as_tuple(when.module), query.labels.module)
        and all(_matches_globs(as_tuple(globs), query.labels.tags.get(tag)) for tag, globs in when.tags.items())
    )


def _matches_model(when: When, query: RouteQuery) -> bool:
    if not query.is_readable and not query.model:
        return True  # A call must not bypass the route just because its model is unknown.
    globs = [glob.lower() for glob in as_tuple(when.model)]
    return _matches_globs(globs, (query.model or "").lower())


def _matches_globs(globs: Sequence[str], value: str | None) -> bool:
    """Whether any of the globs matches. An empty list of globs matches everything."""
    if not globs:
        return True
    if value is None:
        return False
    return any(value == glob or fnmatchcase(value[:_MAX_GLOBBED_LENGTH], glob) for glob in globs)


def sends_data_to_provider(config: Config, exchange: Exchange) -> bool:
    """Whether a call has a body for a model's provider, so that a route's `require` applies to it.

    An upstream is a provider if it is built in, has a model or an `api` in the settings, or is called at a path that
    is usual for providers. Routes never apply to a tool's HTTP service.
    """
    request = exchange.request
    if carries_a_prompt(request):
        return True
    if not request.body:
        return False
    name = exchange.upstream
    has_models = any(model.upstream == name for model in config.models.values())
    return name in BUILT_IN_UPSTREAMS or has_models or bool(config.upstreams[name].apis) or is_provider_storage(request)


def find_violation(policy: Policy, query: RouteQuery) -> str | None:
    """Check a call that cannot be routed against `require`. Return why it is refused, or None.

    Such a call is allowed only if the upstream that it names has a candidate that meets the route's `require`.
    """
    route = _find_guarding_route(policy, query)
    if not route or not route.require:
        return None
    if any(model.upstream == query.upstream and has_required_tags(model, route) for model in policy.models.values()):
        return None
    required = ", ".join(f"{tag} {' or '.join(as_tuple(values))}" for tag, values in route.require.items())
    advice = "Send it to an upstream that has one"
    if is_embedding(query.api):
        advice += f', or put a route with when.api = "{query.api}" first'
    return (
        f"the route '{route.name}' requires {required}, and '{query.upstream}' has no candidate that meets that. "
        f"The route cannot take this kind of call elsewhere. {advice}."
    )


def _find_guarding_route(policy: Policy, query: RouteQuery) -> Route | None:
    """Return the first route that matches the call, or that has a `require` and matches its sender."""
    for route in policy.routes:
        if _matches(route.when, query):
            return route
        if route.require and _matches_sender(route.when, query):
            return route
    return None


def _matches_sender(when: When, query: RouteQuery) -> bool:
    """Whether a route's conditions on tags, key or module match a call. Conditions on the API and the model are ignored
    if the call has no API or no model, as with an upload.
    """
    if not (when.tags or when.key or when.module):
        return False
    if not query.api:
        when = replace(when, api=None)
    if not query.model:
        when = replace(when, model=None)
    return _matches(when, query)
