"""Works out which candidates of a route with `translate` need a translation, and whether it would be faithful."""

import threading
from typing import NamedTuple

from msgspec.structs import replace

from playhead.policy.routes import Policy, RouteQuery
from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, Request
from playhead.schemas.messages import Api
from playhead.schemas.routing import RequestChange
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Route, Upstream
from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import (
    DEFAULT_API,
    apis_of_upstream,
    get_provider,
    get_translation,
    offers_makers_apis,
)
from playhead.wire.requests import PromptReader, ProviderState, Requirements, read_requirements
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.translation.translator import Translator, note_lost_headers
from playhead.wire.values import Json, load_object

_MAX_GENERATION_BYTES = 32 * 2**20


class TranslationTrial(NamedTuple):
    """What translating a request for one candidate would do."""

    api: Api
    changes: tuple[RequestChange, ...]
    losses: tuple[str, ...]
    """What would be dropped although the answer depends on it."""


def can_translate(api: Api | None) -> bool:
    """Whether Playhead can translate from and into an API."""
    return get_provider(api).translation is not None


def choose_api(name: str, upstream: Upstream, callers_api: Api, callers_upstream: str) -> Api:
    """Return the API in which to call an upstream: the caller's, unless the upstream is known not to take it."""
    apis = upstream.apis
    if not get_provider(callers_api).is_callable:  # The call came as a span.
        return next(filter(can_translate, apis or _usual_apis(name, upstream)), DEFAULT_API)
    if not apis and name != callers_upstream:
        apis = _usual_apis(name, upstream)
    writable = list(filter(can_translate, apis))
    if callers_api in apis or not writable:
        return callers_api
    return writable[0]


def _usual_apis(name: str, upstream: Upstream) -> tuple[Api, ...]:
    """Return the APIs that an upstream's name implies. The upstream of the provider that defines an API keeps that API
    even if its URL was changed.
    """
    if not offers_makers_apis(name, upstream.url):
        return ()
    makers_apis = tuple(apis_of_upstream(name))
    if not makers_apis and upstream.url == BUILT_IN_UPSTREAMS.get(name):
        return (DEFAULT_API,)
    return makers_apis


def _try_translations(
    policy: Policy, route: Route, query: RouteQuery, headers: Headers, body: Json
) -> dict[str, TranslationTrial]:
    """Translate a request for each candidate that needs it, and return the outcomes by the candidates' names."""
    assert query.api
    trials = {}
    for name in route.candidates:
        model = policy.models[name]
        api = choose_api(model.upstream, policy.upstreams[model.upstream], query.api, query.upstream)
        if api == query.api and get_translation(api, body).suits(model.name):
            continue
        changes = RequestChanges()
        note_lost_headers(query.api, headers, changes)
        try:
            Translator().translate_for_model(query.api, api, body, False, model.name, changes)
        except RecursionError:
            changes.lost("a value that is nested too deep")
        trials[name] = TranslationTrial(api, tuple(changes), tuple(changes.losses))
    return trials


class TranslatableRequest(NamedTuple):
    """The request of a call that a route with `translate` has taken."""

    api: Api
    body: Json
    """The body with its whole history."""
    requirements: Requirements
    """What that body needs from a model."""
    changes: RequestChanges
    """What it took to get that history."""
    trials: dict[str, TranslationTrial]


def read_translatable_request(
    policy: Policy,
    route: Route,
    query: RouteQuery,
    request: Request,
    reader: PromptReader,
    histories: "TranslatedHistories",
) -> TranslatableRequest | None:
    """Prepare a decoded request for the decision of a route. Returns None if the route will not translate it."""
    api = query.api
    if not route.translate or not query.is_readable or not api or not can_translate(api):
        return None
    body = load_object(request.body)
    changes = RequestChanges()
    requirements = read_requirements(reader, api, request)
    if restored := histories.restore(api, body, requirements.state, changes):
        body = restored
        requirements = read_requirements(reader, api, replace(request, body=jsontext.dumps(body)))
    trials = _try_translations(policy, route, query, request.headers, body)
    return TranslatableRequest(api, body, requirements, changes, trials)


class TranslatedHistories:
    """Keeps recent translated calls in the provider's place, for callers that name a response and omit the history.

    No provider has stored such a response under the id that the caller knows. Several threads may use this.
    """

    def __init__(self) -> None:
        self._young = HistoryCache()
        self._old = HistoryCache()
        self._young_bytes = 0
        self._lock = threading.Lock()

    def learn(self, api: Api, body: Json, response_body: bytes) -> None:
        """Remember a translated call, if a later request may continue from it. `body` has its whole history."""
        if not get_provider(api).stores_every_response or body.get("store") is False:
            return
        request_body = jsontext.dumps(body)
        with self._lock:
            if self._young_bytes > _MAX_GENERATION_BYTES:
                self._old = self._young
                self._young = HistoryCache()
                self._young_bytes = 0
            self._young.learn(api, request_body, response_body)
            self._young_bytes += len(request_body) + len(response_body)

    def restore(self, api: Api, body: Json, state: ProviderState | None, changes: RequestChanges) -> Json | None:
        """Return a request with its whole history, or None if it continues from no translated call that is known."""
        for cache in (self._young, self._old):
            if state and cache.has(state.id):
                try:
                    return cache.rebuild(api, body, changes)
                except UnknownHistoryError:
                    continue
        return None
