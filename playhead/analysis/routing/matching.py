"""Finds the route that takes a call."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from playhead.schemas.apis import Api
from playhead.schemas.exchange import Exchange, Labels
from playhead.schemas.policy import FINGERPRINT_LENGTH, Route, When, each
from playhead.wire.needs import asked_model
from playhead.wire.retarget import is_editable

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
        model=asked_model(request),
        labels=replace(labels, tags={**labels.tags, **tags}),
        key=key,
        is_readable=is_readable,
    )


def fingerprint(key: str) -> str:
    return hashlib.sha256(key.encode("utf-8", "surrogatepass")).hexdigest()[:FINGERPRINT_LENGTH]


def fingerprints_in(when: When) -> list[str]:
    return [one[:FINGERPRINT_LENGTH].lower() for one in each(when.key)]


def route_for(routes: Iterable[Route], asked: RouteQuery) -> Route | None:
    return next((route for route in routes if _is_for(route.when, asked.api) and fits(route.when, asked)), None)


def _is_for(when: When, api: Api | None) -> bool:
    """A route takes embeddings only if it names an API or a model: a chat model could not answer them."""
    return bool(when.api or "".join(each(when.model)).strip("*")) if api == "openai-embeddings" else bool(api)


def fits(when: When, asked: RouteQuery) -> bool:
    models = [pattern.lower() for pattern in each(when.model)]
    # What a body that cannot be read asks for is unknown, so it must not slip past a route by its model.
    return (
        when.api in (None, asked.api)
        and (not when.key or asked.key in fingerprints_in(when))
        and (_fits(models, (asked.model or "").lower()) or not (asked.is_readable or asked.model))
        and _fits(each(when.upstream), asked.upstream)
        and _fits(each(when.module), asked.labels.module)
        and all(_fits(each(wanted), asked.labels.tags.get(name)) for name, wanted in when.tags.items())
    )


def _fits(patterns: Iterable[str], value: str | None) -> bool:
    """No pattern at all fits anything."""
    if not (patterns := list(patterns)):
        return True
    return value is not None and any(value == one or fnmatchcase(value[:_LONGEST_MATCHED], one) for one in patterns)
