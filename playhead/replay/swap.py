"""Sends a replay's model call to another model, and brings the response back in the caller's own API."""

import dataclasses
import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from playhead.journal.credentials import find_api_key
from playhead.proxy.addressing import build_candidate_request
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import (
    BufferedResponse,
    DeclinedError,
    PreparedCall,
    ResponseStream,
    Transport,
    read_all,
    remove_header,
)
from playhead.proxy.transports.translation import request_in_other_api, translate_response
from playhead.replay.options import ReplayOptions
from playhead.replay.report import Origin
from playhead.replay.swap_targets import (
    SwapTarget,
    choose_api,
)
from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault, Request
from playhead.schemas.messages import Api, ToolCallPart
from playhead.schemas.routing import Attempt, Candidate
from playhead.wire.errors import parse_error_response
from playhead.wire.neutral import ModelResponse, RequestChanges
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.responses import parse_response
from playhead.wire.translation import edits
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.translation.refusals import KnownRefusals
from playhead.wire.translation.stream import TranslatedCall
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import Translator, note_lost_headers
from playhead.wire.values import Json, as_dict

_MAX_REMEMBERED_TOOL_CALLS = 200


@dataclass(frozen=True)
class _SwappedCall:
    """The responder of a call that goes to another model."""

    swap: "ModelSwap"
    target: SwapTarget
    callers_api: Api
    target_api: Api
    is_translated: bool
    body: Json

    async def send(self, call: PreparedCall) -> ResponseStream:
        return await self.swap.send(self, call)


class ModelSwap:
    """Adapts each request to its target, translating between APIs if it must. `rewriter.changes` lists what it does."""

    def __init__(
        self, settings: Settings, upstream: Transport, observer: "ResponseObserver", rewriter: "Rewriter"
    ) -> None:
        self._settings = settings
        self._upstream = upstream
        self._observer = observer
        self._rewriter = rewriter
        self._changes = rewriter.changes
        self._translator = Translator()
        self._refusals: defaultdict[SwapTarget, KnownRefusals] = defaultdict(
            lambda: KnownRefusals(rewriter.is_under_test)
        )

    def prepare(self, call: PreparedCall, api: Api, target: SwapTarget) -> PreparedCall:
        """Have `target` answer the call. The call's request must be decoded, and have no placeholder for a key."""
        config = self._settings.config
        body = as_dict(jsontext.loads_or_none(call.request.body))
        target_api = choose_api(target, api, call.exchange.upstream, config)
        is_translated = target_api != api or not get_translation(api, body).suits(target.model)
        attempt = Attempt(target=target.label, upstream=target.upstream, model=target.model)
        if is_translated:
            attempt = replace(attempt, api=target_api)
        exchange = replace(
            call.exchange,
            swapped=True,
            usage_added=get_provider(api).omits_stream_usage(body),
            attempts=(attempt,),
            sent_to=config.upstreams[target.upstream].url,
        )
        return replace(
            call,
            exchange=exchange,
            responder=_SwappedCall(self, target, api, target_api, is_translated, body),
            wrap_response=self._observer.watch(api, call.request.body, "live", is_swapped=True),
        )

    async def send(self, swapped: _SwappedCall, call: PreparedCall) -> ResponseStream:
        """Send a prepared call to its target."""
        api = swapped.callers_api
        body = self._rewriter.prepare_for_swap(api, swapped.body)
        if swapped.is_translated:
            response = await self._send_translated(swapped, call, body)
        else:
            if call.exchange.usage_added:
                body = get_provider(api).with_stream_usage(body)
            response = await self._send_adapted(swapped, call, body)
        response.usage_added = call.exchange.usage_added
        return response

    async def _send_translated(self, swapped: _SwappedCall, call: PreparedCall, body: Json) -> ResponseStream:
        api = swapped.callers_api
        framing = get_translation(api, body).detect_framing(call.request, body)
        self._changes.adapted(f"{api} is translated to {swapped.target_api}")
        note_lost_headers(api, call.request.headers, self._changes)
        request = self._translator.translate_request(api, swapped.target_api, body, framing != "json", self._changes)
        self._observer.swapped_model_marks |= request.own_marks
        translated = TranslatedCall(
            translator=self._translator,
            request=request,
            framing=framing,
            response_id=call.exchange.id,
            created=int(time.time()),
            label=swapped.target.label,
            model=swapped.target.model,
            changes=self._changes,
        )
        call = call.with_request(request_in_other_api(call.request, swapped.target_api, framing))
        response = await self._send_adapted(swapped, call, request.body)
        max_bytes = self._settings.config.proxy.max_body_bytes
        return await translate_response(response, translated, max_bytes, waits_for_output=True)

    async def _send_adapted(self, swapped: _SwappedCall, call: PreparedCall, body: Json) -> ResponseStream:
        """Adapt a request in the target's API to the target, and send it.

        If the target refuses a field or an output limit by name, the request is sent again without it.
        """
        api = swapped.target_api
        target = swapped.target
        if swapped.is_translated or not target.is_recorded:
            body = edits.strip_foreign_output(
                api, body, target.model, self._observer.swapped_model_marks, self._changes
            )
        request, body = self._rewriter.apply_parameters(api, call.request, body)
        body = get_translation(api, body).fit_request(body, target.model, request.headers, self._changes)
        call = call.with_request(request)

        refusals = self._refusals[target]
        while True:
            accepted_body = refusals.apply(api, body, target.max_output, self._changes)
            response = await self._send_once(swapped, call, accepted_body)
            if not refusals.can_learn_from(response.status):
                return response
            error_body = await read_all(response)
            message = parse_error_response(response.status, error_body).message
            if not refusals.learn(api, accepted_body, message):
                return BufferedResponse(response.status, response.headers, error_body)

    async def _send_once(self, swapped: _SwappedCall, call: PreparedCall, body: Json) -> ResponseStream:
        target = swapped.target
        callers_upstream = call.exchange.upstream
        settings = self._settings
        if self._uses_callers_key(call, target):
            settings = dataclasses.replace(settings, keys={})

        candidate = Candidate(
            target=target.label, upstream=target.upstream, model=target.model, eligible=True, reason=""
        )
        encoded = jsontext.dumps(body)
        request = replace(call.request, body=encoded)
        outgoing = build_candidate_request(settings, callers_upstream, swapped.target_api, request, encoded, candidate)
        response = await self._upstream.send(replace(call, outgoing=outgoing))
        remove_header(response, b"location")  # The client would follow a redirect, and take its own key along.
        return response

    def _uses_callers_key(self, call: PreparedCall, target: SwapTarget) -> bool:
        """Return whether to send the agent's own key. The key goes only to the upstream that the agent sent it to, and
        only if that upstream has no `api_key_env`.
        """
        if target.upstream != call.exchange.upstream or not find_api_key(call.request):
            return False
        return not self._settings.config.upstreams[target.upstream].api_key_env


class Rewriter:
    """Changes a live request as the user asked, with `--system`, `--replace` and the like, and rebuilds its history.

    The engine rebuilds and edits the text of a request before it is recorded. It passes `edits_swapped_text=False`, so
    that this is not done twice.
    """

    def __init__(self, options: ReplayOptions, histories: HistoryCache, edits_swapped_text: bool = True) -> None:
        self.changes = RequestChanges()
        self.has_edited = False
        self._options = options
        self._histories = histories
        self._edits_swapped_text = edits_swapped_text
        self._matched: set[str] = set()

    def unmatched_replacements(self) -> list[str]:
        """Return the texts of `--replace` that no request has had so far."""
        return [old for old, _ in self._options.replacements if old not in self._matched]

    def is_under_test(self, parameter: str) -> bool:
        """Whether the user has set a parameter, so that a call without it would test nothing.

        `max_tokens` does not count, since Playhead only renames that parameter if a model refuses it.
        """
        return parameter in self._options.parameters and parameter != "max_tokens"

    def prepare_for_swap(self, api: Api, body: Json) -> Json:
        if not self._edits_swapped_text:
            return body
        return self.apply_text_edits(api, self.rebuild_history(api, body))

    def rebuild_history(self, api: Api, body: Json) -> Json:
        """Replace a reference to an earlier response with the messages that it stands for. Raises `DeclinedError`."""
        try:
            return self._histories.rebuild(api, body, self.changes)
        except UnknownHistoryError as error:
            raise DeclinedError(400, Fault("no_candidate", f"the call was not sent live: {error}.")) from None

    def apply_text_edits(self, api: Api, body: Json) -> Json:
        self.has_edited = True
        if self._options.system is not None:
            body = with_system(api, body, self._options.system)
        for old, new in self._options.replacements:
            edited = edits.replace_text(body, old, new)
            if edited != body:
                self._matched.add(old)
            body = edited
        if self._options.descriptions:
            body = edits.with_descriptions(body, self._options.descriptions)
        return body

    def apply_parameters(self, api: Api, request: Request, body: Json) -> tuple[Request, Json]:
        """Set the parameters in the body. The request is returned too, since they may need another header."""
        translation = get_translation(api, body)
        parameters = self._options.parameters
        body = translation.normalize(body)
        for name, value in parameters.items():
            translation.set_parameter(body, name, value, self.changes)
        headers = translation.headers_for_parameters(request.headers, parameters, self.changes)
        return replace(request, headers=headers), body


@dataclass(eq=False)
class _ObservedCall:
    """A model call whose response is passing through."""

    api: Api
    request_body: bytes
    origin: Origin
    is_swapped: bool
    response_body: bytearray = field(default_factory=bytearray)
    has_ended: bool = False


class _ObservedResponse:
    """Copies a response's chunks as the client reads them."""

    def __init__(self, response: ResponseStream, call: _ObservedCall) -> None:
        self.status = response.status
        self.headers = response.headers
        self.usage_added = response.usage_added
        self.step = response.step
        self._response = response
        self._call = call

    async def read(self) -> tuple[bytes, bool]:
        chunk, is_last = await self._response.read()
        self._call.response_body += chunk
        return chunk, is_last

    def close(self) -> None:
        self._call.has_ended = True
        self._response.close()


class ResponseObserver:
    """Reads model responses before they are scrubbed, and keeps what the replay's later calls need."""

    def __init__(self) -> None:
        self.histories = HistoryCache()
        """The conversations so far, to rebuild a history that a provider would have stored."""
        self.stored_response_ids: set[str] = set()
        """The responses that a live upstream has really stored."""
        self.swapped_model_marks: set[str] = set()
        """The signatures and ids that came from the new model, to tell them from the recorded model's."""
        self.tool_calls: deque[ToolCallPart] = deque(maxlen=_MAX_REMEMBERED_TOOL_CALLS)
        """The tool calls that the models have asked for, newest first, to tell which tool an HTTP request is from."""
        self._unread: list[_ObservedCall] = []

    def watch(
        self, api: Api, request_body: bytes, origin: Origin, is_swapped: bool = False
    ) -> Callable[[ResponseStream], ResponseStream]:
        """Return the `wrap_response` for one call."""
        return functools.partial(self._wrap, _ObservedCall(api, request_body, origin, is_swapped))

    def _wrap(self, call: _ObservedCall, response: ResponseStream) -> ResponseStream:
        if response.status != 200:
            return response
        self._unread.append(call)
        return _ObservedResponse(response, call)

    def catch_up(self) -> None:
        """Read the responses that are complete. Call it before each new call.

        It cannot wait for a response to be closed, since a client may go on as soon as it has the terminal event.
        """
        for call in list(self._unread):
            body = bytes(call.response_body)
            response = parse_response(call.api, body)
            is_complete = response.complete and not response.error
            if is_complete or call.has_ended:
                self._unread.remove(call)
            if is_complete:
                self._learn(call, body, response)

    def _learn(self, call: _ObservedCall, body: bytes, response: ModelResponse) -> None:
        self.histories.learn(call.api, call.request_body, body)
        self.tool_calls.extendleft(reversed(response.message.calls))
        if call.is_swapped:
            self.swapped_model_marks |= edits.find_authorship_marks(response.message)
        elif call.origin == "live" and response.id:
            self.stored_response_ids.add(response.id)
