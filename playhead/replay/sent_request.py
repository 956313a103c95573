"""Rebuilds the request that went upstream, for a call that a replay or a route sent to another model.

A recording has each request as its caller wrote it, so that the caller can be replayed. The request is rebuilt with
the code that sent it. That restores the upstream, the model, the API and what was adapted to the model. It does not
restore a field that the model refused, or what `--set` and a command's other edits changed: a report lists those.
Nor does it restore the signatures and the history that a route had kept in memory.
"""

from msgspec.structs import replace

from playhead.proxy.transports.translation import request_in_other_api
from playhead.replay.swap_targets import SwapTarget, choose_api
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request
from playhead.schemas.messages import Api
from playhead.schemas.settings import Config
from playhead.wire.neutral import RequestChanges
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import detect_api, get_provider, get_translation
from playhead.wire.requests import read_requested_model
from playhead.wire.translation import edits
from playhead.wire.translation.translator import Translator
from playhead.wire.values import load_object


def as_sent(exchange: Exchange, config: Config) -> Exchange:
    """Return the exchange with the upstream and the request of its last attempt."""
    api = detect_api(exchange.request)
    attempt = exchange.attempts[-1] if exchange.attempts else None
    if not api or not attempt or not attempt.model or exchange.request.encoded:
        return exchange
    is_other_upstream = attempt.upstream != exchange.upstream
    is_adapted = attempt.api or attempt.changes
    if not is_other_upstream and not is_adapted and attempt.model == read_requested_model(exchange.request):
        return exchange

    request = exchange.request
    configured = config.models.get(attempt.target)
    target = SwapTarget(attempt.target, attempt.upstream, attempt.model, configured.max_output if configured else None)
    if attempt.api:
        request = _translate(request, api, attempt.api, target)
        api = attempt.api
    elif exchange.swapped and target.upstream in config.upstreams:
        # Older recordings do not say whether a call was translated.
        target_api = choose_api(target, api, exchange.upstream, config)
        if target_api == api:
            request = _adapt(request, api, target)
        else:
            request = _translate(request, api, target_api, target)
        api = target_api
    elif attempt.changes:
        body_json = edits.strip_translated_output(api, load_object(request.body), target.model, RequestChanges())
        request = replace(request, body=jsontext.dumps(body_json))

    provider = get_provider(api)
    path = provider.retarget_path(request.path, target.model, exchange.sent_to if is_other_upstream else None)
    must_name_model = is_other_upstream and provider.has_model_in_body
    body = retarget_body(request.body, target.model, target.max_output, must_name_model)
    return replace(exchange, upstream=target.upstream, request=replace(request, path=path, body=body))


def _translate(request: Request, api: Api, target_api: Api, target: SwapTarget) -> Request:
    body = load_object(request.body)
    framing = get_translation(api, body).detect_framing(request, body)
    streams = framing != "json"
    translated = Translator().translate_for_model(api, target_api, body, streams, target.model, RequestChanges())
    return replace(request_in_other_api(request, target_api, framing), body=jsontext.dumps(translated.body))


def _adapt(request: Request, api: Api, target: SwapTarget) -> Request:
    """Fit a request to another model of its own API, as `ModelSwap` does."""
    changes = RequestChanges()
    body = load_object(request.body)
    if get_provider(api).omits_stream_usage(body):
        body = get_provider(api).with_stream_usage(body)
    translation = get_translation(api, body)
    body = edits.strip_foreign_output(api, body, target.model, set(), changes)
    body = translation.fit_request(translation.normalize(body), target.model, request.headers, changes)
    return replace(request, body=jsontext.dumps(body))
