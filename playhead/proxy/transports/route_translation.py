"""Builds the attempts of a route with `translate`, whose candidates may speak other APIs than the caller."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import TTLCache
from msgspec.structs import replace

from playhead.journal.credentials import find_api_key
from playhead.policy.routes import fingerprint
from playhead.policy.translation import TranslatableRequest, TranslatedHistories
from playhead.proxy.addressing import BODY_HEADERS, build_candidate_request, without_headers
from playhead.proxy.transports.attempts import AttemptCall, AttemptFailure
from playhead.proxy.transports.base import PreparedCall, ResponseStream
from playhead.proxy.transports.translation import find_retry_headers, request_in_other_api, translate_response
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Api
from playhead.schemas.routing import Candidate
from playhead.wire.neutral import OutgoingResponse
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.translation import edits
from playhead.wire.translation.base import ESSENTIAL_PARAMETERS
from playhead.wire.translation.refusals import KnownRefusals
from playhead.wire.translation.stream import ResponseFailure, TranslatedCall
from playhead.wire.translation.translator import Translator
from playhead.wire.values import Json

_MAX_TRACKED_CALLERS = 10_000
_REFUSAL_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class _TranslatedAttempt(AttemptCall):
    """An attempt in another API than the caller's."""

    request: TranslatableRequest
    translated: TranslatedCall
    sent_body: Json
    refusals: KnownRefusals
    histories: TranslatedHistories

    def learn_from(self, failure: AttemptFailure) -> bool:
        if not self.refusals.can_learn_from(failure.status):
            return False
        return self.refusals.learn(self.translated.request.target, self.sent_body, failure.fault.message)

    def present_failure(self, failure: AttemptFailure) -> AttemptFailure:
        if failure.body is None:
            return failure
        body = self.translated.error_body(ResponseFailure(failure.status, failure.fault))
        headers = (("content-type", "application/json"), *find_retry_headers(failure.headers))
        return AttemptFailure(failure.status, failure.fault, body, headers)

    async def present_response(self, response: ResponseStream, on_new_changes: Callable[[], None]) -> ResponseStream:
        known_changes = list(self.changes)

        def on_finish(outgoing: OutgoingResponse) -> None:
            if list(self.changes) != known_changes:
                on_new_changes()
            translation = self.translated.request.callers_translation
            self.histories.learn(self.request.api, self.request.body, translation.encode_response(outgoing, "json"))

        max_bytes = self.call.settings.config.proxy.max_body_bytes
        # The attempt has already been held back for as long as the route allows.
        response = await translate_response(response, self.translated, max_bytes, False, on_finish)
        response.usage_added = self.call.outgoing.usage_added
        return response


class RouteTranslator:
    """Adapts calls to candidates, and keeps what later calls need: signatures, histories and refused fields."""

    def __init__(self) -> None:
        self.histories = TranslatedHistories()
        self._translators: defaultdict[tuple[str, str], Translator] = defaultdict(_create_translator)
        self._refusals: TTLCache[tuple[str, str, str], KnownRefusals] = TTLCache(_MAX_TRACKED_CALLERS, _REFUSAL_SECONDS)

    def plan_attempt(
        self, call: PreparedCall, request: TranslatableRequest, plain_body: bytes, candidate: Candidate
    ) -> Callable[[], AttemptCall]:
        """Look up what is known of a candidate, and return a function that builds its attempt in any thread."""
        if not candidate.api:
            return functools.partial(_build_native_attempt, call, request, plain_body, candidate)
        translator = self._translators[candidate.upstream, candidate.model]
        # What one caller's request makes a model refuse need not hold for other callers.
        key = (candidate.upstream, candidate.model, fingerprint(find_api_key(call.request) or ""))
        refusals = self._refusals.setdefault(key, KnownRefusals(lambda name: name in ESSENTIAL_PARAMETERS))
        return functools.partial(self._build_translated_attempt, call, request, candidate, translator, refusals)

    def _build_translated_attempt(
        self,
        call: PreparedCall,
        request: TranslatableRequest,
        candidate: Candidate,
        translator: Translator,
        refusals: KnownRefusals,
    ) -> AttemptCall:
        api = candidate.api
        assert api
        changes = request.changes.copy()
        framing = get_translation(request.api, request.body).detect_framing(call.request, request.body)
        streams = framing != "json"
        translated = translator.translate_for_model(request.api, api, request.body, streams, candidate.model, changes)
        max_output = candidate.output_limit or call.settings.config.models[candidate.target].max_output
        body = refusals.apply(api, translated.body, max_output, changes)

        sent = _address(call, api, request_in_other_api(call.request, api, framing), body, candidate)
        usage_added = get_provider(request.api).omits_stream_usage(request.body)
        translated_call = TranslatedCall(
            translator=translator,
            request=translated,
            framing=framing,
            response_id=call.exchange.id,
            created=int(time.time()),
            label=candidate.target,
            model=candidate.model,
            changes=changes,
        )
        return _TranslatedAttempt(
            call=replace(sent, outgoing=replace(sent.outgoing, usage_added=usage_added)),
            api=api,
            changes=changes,
            request=request,
            translated=translated_call,
            sent_body=body,
            refusals=refusals,
            histories=self.histories,
        )


def _create_translator() -> Translator:
    return Translator(has_one_caller=False)


def _build_native_attempt(
    call: PreparedCall, request: TranslatableRequest, plain_body: bytes, candidate: Candidate
) -> AttemptCall:
    """Build an attempt in the caller's own API. Its body is rewritten only if a translated turn makes that needed."""
    changes = request.changes.copy()
    body = edits.strip_translated_output(request.api, request.body, candidate.model, changes)
    if body == request.body and not list(changes):
        return AttemptCall.in_callers_api(call, request.api, plain_body, candidate)
    sent = _address(call, request.api, call.request, body, candidate)
    return AttemptCall(call=sent, api=request.api, changes=changes)


def _address(call: PreparedCall, api: Api, request: Request, body: Json, candidate: Candidate) -> PreparedCall:
    encoded = jsontext.dumps(body)
    request = replace(request, headers=without_headers(request.headers, BODY_HEADERS), body=encoded)
    outgoing = build_candidate_request(call.settings, call.outgoing.upstream, api, request, encoded, candidate)
    return replace(call, outgoing=outgoing, responder=None)
