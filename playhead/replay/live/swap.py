"""Sends a model call to the model of a replay, and brings the reply back in the caller's API."""

import contextlib
import dataclasses
import functools
import time
from collections import defaultdict

from msgspec.structs import replace

from playhead.journal.credentials import key_in
from playhead.proxy.addressing import for_candidate
from playhead.proxy.answers import BufferedResponse
from playhead.proxy.asgi import json_headers
from playhead.proxy.settings import Settings
from playhead.proxy.source import PreparedCall, ResponseStream, Transport, TruncatedError, UpstreamRequest
from playhead.replay.live.hearing import ReplyObserver
from playhead.replay.live.models import SwapTarget, api_for
from playhead.replay.live.rewriting import Rewriter
from playhead.replay.playing.played import TapeResponse
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Exchange, Request, header
from playhead.schemas.routing import Attempt, Candidate
from playhead.wire.errors import error_body, error_of_status
from playhead.wire.replies import read_reply
from playhead.wire.translation import fitting, refusals
from playhead.wire.translation.signatures import marks_of, without_foreign
from playhead.wire.translation.translator import Translated, Translator
from playhead.wire.translation.writers import Framing, content_type, framing_of, write_reply
from playhead.wire.values import Json, obj

_PATHS: dict[Api, str] = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
}
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_RETRY_HEADERS = (b"retry-after", b"retry-after-ms", b"x-should-retry")
_MOST_REFUSALS = 6


class ModelSwap:
    def __init__(self, settings: Settings, live: Transport, hearing: ReplyObserver, rewriter: Rewriter) -> None:
        self._settings = settings
        self._live = live
        self._hearing = hearing
        self._rewriter = rewriter
        self._changes = rewriter.changes
        self._translator = Translator()
        self._limits: dict[SwapTarget, int] = {}  # on output, as their errors have named them
        self._refused: defaultdict[SwapTarget, list[str]] = defaultdict(list)  # the fields that each will not take

    def cue(self, exchange: Exchange, request: Request, api: Api, target: SwapTarget) -> PreparedCall:
        """`request` is decoded, and has no placeholder for a key."""
        config = self._settings.config
        spoken, body = api_for(target, api, exchange.upstream, config), obj(jsontext.loads_or_none(request.body))
        is_unasked = (
            api == "openai-chat"
            and body.get("stream") is True
            and not obj(body.get("stream_options")).get("include_usage")
        )
        exchange = replace(
            exchange,
            swapped=True,
            usage_added=is_unasked,
            attempts=(Attempt(target=target.label, upstream=target.upstream, model=target.model),),
            sent_to=config.upstreams[target.upstream].url,
        )
        tap = self._hearing.tap(api, request.body, "live", is_swapped=True)
        return PreparedCall(
            exchange, request, functools.partial(self._answer, exchange, api, spoken, target, body), tap
        )

    async def _answer(
        self, exchange: Exchange, api: Api, spoken: Api, target: SwapTarget, body: Json, call: UpstreamRequest
    ) -> ResponseStream:
        request, changes = call.request, self._changes
        framing, body = framing_of(api, request, body), self._rewriter.with_history_and_words(api, body)
        translated = None
        if spoken != api:
            changes.adapted(f"{api} is translated to {spoken}")
            translated = self._translator.request(api, spoken, body, framing != "json", changes)
            request, body = _fresh_request(request, spoken, framing), translated.body
        elif exchange.usage_added:
            body = body | {"stream_options": obj(body.get("stream_options")) | {"include_usage": True}}
        if not target.is_recorded:
            body = without_foreign(spoken, body, target.model, self._hearing.own, changes)
        request, body = self._rewriter.with_parameters(spoken, request, body)
        body = fitting.fitted(spoken, body, target.model, header(request.headers, "anthropic-version") or "", changes)
        answer = await self._sent(exchange.upstream, spoken, request, body, target)
        if translated:
            answer = await self._translated(answer, api, spoken, translated, framing, exchange, target)
        answer.usage_added = exchange.usage_added
        return answer

    async def _sent(self, named: str, api: Api, request: Request, body: Json, target: SwapTarget) -> ResponseStream:
        """A field that the model refuses by name is left out, from then on."""
        settings, refused = self._settings, self._refused[target]
        if key_in(request) and target.upstream == named and not settings.config.upstreams[named].api_key_env:
            settings = dataclasses.replace(settings, keys={})
        candidate = Candidate(
            target=target.label, upstream=target.upstream, model=target.model, eligible=True, reason=""
        )
        while True:
            sent = dict(body)
            for known in refused:
                refusals.without_refused(sent, known, self._changes)
            if limit := self._limits.get(target) or target.max_output:
                refusals.within_limit(api, sent, limit, self._changes)
            plain = jsontext.dumps(sent)
            answer = await self._live.answer(
                for_candidate(settings, named, api, replace(request, body=plain), plain, candidate)
            )
            answer.headers = [pair for pair in answer.headers if pair[0].lower() != b"location"]
            if answer.status not in (400, 422) or len(refused) >= _MOST_REFUSALS:
                return answer
            said = await _whole(answer)
            name = refusals.refused_in(sent, message := error_of_status(answer.status, said).message)
            if target not in self._limits and (limit := refusals.limit_named_in(sent, message)):
                self._limits[target] = limit
                continue
            if name is None or name in refused or self._rewriter.insists_on(name):
                return BufferedResponse(answer.status, answer.headers, said)
            refused.append(name)

    async def _translated(
        self,
        answer: ResponseStream,
        api: Api,
        spoken: Api,
        asked: Translated,
        framing: Framing,
        exchange: Exchange,
        target: SwapTarget,
    ) -> ResponseStream:
        said = await _whole(answer)
        reply = read_reply(spoken, said) if answer.status == 200 else None
        if reply is None or reply.error:
            fault = (reply and reply.error) or error_of_status(answer.status, said)
            status = answer.status if answer.status >= 400 else 429 if fault.kind == "rate_limited" else 502
            error = error_body(api, status, fault.kind, f"{target.label} said: {fault.message}")
            return BufferedResponse(
                status,
                [*json_headers(error), *(one for one in answer.headers if one[0].lower() in _RETRY_HEADERS)],
                error,
            )
        if not reply.complete:
            raise TruncatedError("the stream ended without its terminal event")
        self._hearing.own |= marks_of(reply.message)
        reply = replace(reply, model=reply.model or target.model)
        ready = self._translator.answer(reply, asked.ask, exchange.id, int(time.time()), self._changes)
        return TapeResponse(200, [("content-type", content_type(framing))], write_reply(api, ready, framing))


def _fresh_request(request: Request, api: Api, framing: Framing) -> Request:
    """Of the caller's headers only its key means anything to another API."""
    method = "generateContent" if framing == "json" else "streamGenerateContent?alt=sse"
    headers = [("content-type", "application/json"), *(pair for pair in request.headers if pair[0] in _KEY_HEADERS)]
    headers += [("anthropic-version", fitting.ANTHROPIC_VERSION)] * (api == "anthropic")
    return Request("POST", _PATHS.get(api, f"/v1beta/models/model:{method}"), tuple(headers))


async def _whole(answer: ResponseStream) -> bytes:
    body, last = bytearray(), False
    with contextlib.closing(answer):
        while not last:
            chunk, last = await answer.read()
            body += chunk
    return bytes(body)
