"""Sends a model call to the model of a replay, and brings the reply back in the caller's API.

What changes in a live request whichever model gets it: its rebuilt history, and the edits that were asked for.

The model that `--model` names, and the URLs and keys of live calls. None of those comes from a tape.

Listens to the models' replies as they pass, before they are scrubbed.

Later calls need them: to rebuild a history that a provider would have kept, to tell the new model's signatures from the
recorded one's, and to know which tool an HTTP request belongs to.
"""

import dataclasses
import functools
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from playhead.analysis.reading.steps import final_destination
from playhead.config.shape import suggest_name
from playhead.journal.credentials import find_api_key
from playhead.proxy.addressing import build_candidate_request
from playhead.proxy.asgi import json_headers
from playhead.proxy.settings import Settings
from playhead.proxy.transports.base import (
    BufferedResponse,
    DeclinedError,
    PreparedCall,
    ResponseStream,
    Transport,
    TruncatedError,
    read_all,
)
from playhead.replay.options import RECORDED, ReplayOptions
from playhead.replay.player import TapeResponse
from playhead.replay.report import Origin
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Exchange, Fault, Request, get_header
from playhead.schemas.messages import ToolCallPart
from playhead.schemas.routing import Attempt, Candidate
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, without_userinfo
from playhead.session.environment import SDKS
from playhead.wire.errors import error_body, error_of_status
from playhead.wire.providers.base import RequestChanges
from playhead.wire.responses import read_reply
from playhead.wire.translation import edits, fitting
from playhead.wire.translation import fitting as refusals
from playhead.wire.translation.cache import HistoryCache, UnknownHistoryError
from playhead.wire.translation.edits import in_camel_case, marks_of, set_parameter, without_foreign
from playhead.wire.translation.system_prompt import with_system
from playhead.wire.translation.translator import Translated, Translator
from playhead.wire.translation.writers import Framing, content_type, framing_of, write_reply
from playhead.wire.values import Json, obj

_MOST_CALLS = 200


@dataclass(eq=False)
class _Passing:
    api: Api
    request: bytes
    origin: Origin
    is_swapped: bool
    body: bytearray = field(default_factory=bytearray)
    has_ended: bool = False


class _Tapped:
    def __init__(self, passing: _Passing, answer: ResponseStream) -> None:
        self.status, self.headers = answer.status, answer.headers
        self.usage_added, self.step = answer.usage_added, answer.step
        self._passing = passing
        self._answer = answer

    async def read(self) -> tuple[bytes, bool]:
        chunk, last = await self._answer.read()
        self._passing.body += chunk
        return chunk, last

    def close(self) -> None:
        self._passing.has_ended = True
        self._answer.close()


class ResponseObserver:
    def __init__(self) -> None:
        self.histories = HistoryCache()
        self.own: set[str] = set()  # the marks of what the swapped-in model has said
        self.stored_response_ids: set[str] = set()  # the ids of replies that their live upstream keeps
        self.tool_calls: deque[ToolCallPart] = deque(maxlen=_MOST_CALLS)  # the latest first
        self._passing: list[_Passing] = []

    def watch(
        self, api: Api, request: bytes, origin: Origin, is_swapped: bool = False
    ) -> Callable[[ResponseStream], ResponseStream]:
        return functools.partial(self._tapped, _Passing(api, request, origin, is_swapped))

    def _tapped(self, passing: _Passing, answer: ResponseStream) -> ResponseStream:
        if answer.status != 200:
            return answer
        self._passing.append(passing)
        return _Tapped(passing, answer)

    def catch_up(self) -> None:
        """A client may go on at a stream's terminal event, before the stream has ended here."""
        for passing in list(self._passing):
            reply = read_reply(passing.api, body := bytes(passing.body))
            is_whole = reply.complete and not reply.error
            if is_whole or passing.has_ended:
                self._passing.remove(passing)
            if not is_whole:
                continue
            self.histories.learn(passing.api, passing.request, body)
            self.tool_calls.extendleft(reversed(reply.message.calls))
            if passing.is_swapped:
                self.own |= marks_of(reply.message)
            elif passing.origin == "live" and reply.id:
                self.stored_response_ids.add(reply.id)


_BY_NAME: dict[str, tuple[Api, ...]] = {
    "openai": ("openai-chat", "openai-responses"),
    "anthropic": ("anthropic",),
    "gemini": ("gemini",),
}


class SwapTarget(NamedTuple):
    label: str
    upstream: str
    model: str
    max_output: int | None = None
    is_recorded: bool = False  # it made the history, so it takes its signatures


def target_named(name: str | None, config: Config) -> SwapTarget | None:
    """None for no model, and for the recorded ones."""
    if name in (None, RECORDED):
        return None
    if known := config.models.get(name):
        target = SwapTarget(name, known.upstream, known.name, known.max_output)
    else:
        upstream, _, model = name.partition("/")
        if not model:
            near = f" {suggest_name(name, config.models, 'names')}" * bool(config.models)
            raise PlayheadError(
                f"--model takes UPSTREAM/MODEL, as in openai/{name}, a name under [models], or `{RECORDED}`.{near}"
            )
        target = SwapTarget(name, upstream, model)
    if target.upstream not in config.upstreams:
        near = suggest_name(target.upstream, config.upstreams, "upstreams")
        raise PlayheadError(f"--model {name}: '{target.upstream}' is no upstream. {near} --upstream NAME=URL adds one.")
    return target


def recorded_target(exchange: Exchange, asked: str | None, config: Config, upstream: str | None = None) -> SwapTarget:
    """Where a call went in the end. `upstream` is the name that it has now, if that is another."""
    name, model = final_destination(exchange, asked)
    check_reachable(exchange, upstream or name, config)
    return SwapTarget(f"{upstream or name}/{model}", upstream or name, model or "", is_recorded=True)


def check_reachable(exchange: Exchange, name: str, config: Config) -> None:
    """A prompt that was recorded on a local model must not go to a provider because a variable is no longer set."""
    was, now = exchange.sent_to or exchange.url, config.upstreams.get(name)
    is_default = now and now.url == BUILT_IN_UPSTREAMS.get(name)
    if not now or (is_default and _host(was) != _host(now.url)):
        would = f", and live calls would go to {_host(now.url)}" if now else f", as the upstream '{name}'"
        raise PlayheadError(
            f"the run was recorded on {_host(was)[:200]}{would}. A URL is never taken from a recording: "
            f"say where they go with --upstream {name}=URL, or name a model with --model."
        )


def _host(url: str) -> str:
    try:
        return urlsplit(without_userinfo(url)).netloc
    except ValueError:
        return ""


def api_for(target: SwapTarget, spoken: Api, named: str, config: Config) -> Api:
    """`named` is the caller's upstream. One that was moved still speaks its maker's API to the callers of another."""
    upstream = config.upstreams[target.upstream]
    by_name = _BY_NAME.get(target.upstream, ())
    if target.upstream in BUILT_IN_UPSTREAMS and not by_name and upstream.url == BUILT_IN_UPSTREAMS[target.upstream]:
        by_name = ("openai-chat",)
    speaks = [api for api in upstream.apis or by_name * (target.upstream != named) if api != "openai-embeddings"]
    return spoken if spoken in speaks or not speaks or target.is_recorded else speaks[0]


def key_variables(name: str) -> tuple[str, ...]:
    """Those that hold the key of an upstream with no api_key_env."""
    return SDKS[name].keys if name in SDKS else (f"{name.upper()}_API_KEY",) * (name in BUILT_IN_UPSTREAMS)


def key_variable(name: str, config: Config) -> str | None:
    """The one that a user should set to give this upstream a key."""
    return config.upstreams[name].api_key_env or next(iter(key_variables(name)), None)


def with_usual_keys(config: Config, environment: Mapping[str, str]) -> Settings:
    settings = Settings.live(config, environment)
    unnamed = (name for name, upstream in config.upstreams.items() if not upstream.api_key_env)
    given = ((name, environment.get(one, "").strip()) for name in unnamed for one in reversed(key_variables(name)))
    usual = {name: key for name, key in given if key and key.isascii() and key.isprintable()}
    return dataclasses.replace(settings, keys={**usual, **settings.keys})


class Rewriter:
    """The engine rebuilds and edits a request before it is recorded, and so turns `edits_words` off."""

    def __init__(self, plan: ReplayOptions, kept: HistoryCache, edits_words: bool = True) -> None:
        self.changes = RequestChanges()
        self.has_edited = False
        self._plan = plan
        self._kept = kept
        self._edits_words = edits_words
        self._found: set[str] = set()

    def unfound(self) -> list[str]:
        return [old for old, _ in self._plan.replacements if old not in self._found]

    def insists_on(self, parameter: str) -> bool:
        """To leave out what is being tried would be to try nothing. A limit is only spelled another way."""
        return parameter in self._plan.parameters and parameter != "max_tokens"

    def with_history(self, api: Api, body: Json) -> Json:
        try:
            return self._kept.rebuilt(api, body, self.changes)
        except UnknownHistoryError as error:
            raise DeclinedError(400, Fault("no_candidate", f"the call was not sent live: {error}.")) from None

    def with_history_and_words(self, api: Api, body: Json) -> Json:
        return self.with_words(api, self.with_history(api, body)) if self._edits_words else body

    def with_words(self, api: Api, body: Json) -> Json:
        self.has_edited = True
        if self._plan.system is not None:
            body = with_system(api, body, self._plan.system)
        for old, new in self._plan.replacements:
            before, body = body, edits.replaced(body, old, new)
            if body != before:
                self._found.add(old)
        return body

    def with_parameters(self, api: Api, request: Request, body: Json) -> tuple[Request, Json]:
        body, parameters = in_camel_case(body) if api == "gemini" else dict(body), self._plan.parameters
        for name, value in parameters.items():
            set_parameter(api, body, name, value, self.changes)
        version = get_header(request.headers, "anthropic-version") or ""
        if api == "anthropic" and any(parameters.get(name) is not None for name in fitting.refused_by_version(version)):
            self.changes.adapted(
                f"Anthropic's API is called in version {fitting.ANTHROPIC_VERSION}, which has sampling"
            )
            headers = dict(request.headers) | {"anthropic-version": fitting.ANTHROPIC_VERSION}
            request = replace(request, headers=tuple(headers.items()))
        return request, body


_PATHS: dict[Api, str] = {
    "openai-chat": "/chat/completions",
    "openai-responses": "/responses",
    "anthropic": "/v1/messages",
}
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_RETRY_HEADERS = (b"retry-after", b"retry-after-ms", b"x-should-retry")
_MOST_REFUSALS = 6


class _SwapResponder:
    def __init__(self, send: Callable[[PreparedCall], Awaitable[ResponseStream]]) -> None:
        self._send = send

    async def send(self, call: PreparedCall) -> ResponseStream:
        return await self._send(call)


class ModelSwap:
    def __init__(self, settings: Settings, live: Transport, hearing: ResponseObserver, rewriter: Rewriter) -> None:
        self._settings = settings
        self._live = live
        self._hearing = hearing
        self._rewriter = rewriter
        self._changes = rewriter.changes
        self._translator = Translator()
        self._limits: dict[SwapTarget, int] = {}  # on output, as their errors have named them
        self._refused: defaultdict[SwapTarget, list[str]] = defaultdict(list)  # the fields that each will not take

    def prepare(self, call: PreparedCall, api: Api, target: SwapTarget) -> PreparedCall:
        """`request` is decoded, and has no placeholder for a key."""
        config, exchange, request = self._settings.config, call.exchange, call.request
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
        tap = self._hearing.watch(api, request.body, "live", is_swapped=True)
        responder = _SwapResponder(functools.partial(self._answer, exchange, api, spoken, target, body))
        return replace(call, exchange=exchange, responder=responder, wrap_response=tap)

    async def _answer(
        self, exchange: Exchange, api: Api, spoken: Api, target: SwapTarget, body: Json, call: PreparedCall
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
        body = fitting.fitted(
            spoken, body, target.model, get_header(request.headers, "anthropic-version") or "", changes
        )
        answer = await self._sent(call, exchange.upstream, spoken, request, body, target)
        if translated:
            answer = await self._translated(answer, api, spoken, translated, framing, exchange, target)
        answer.usage_added = exchange.usage_added
        return answer

    async def _sent(
        self, call: PreparedCall, named: str, api: Api, request: Request, body: Json, target: SwapTarget
    ) -> ResponseStream:
        """A field that the model refuses by name is left out, from then on."""
        settings, refused = self._settings, self._refused[target]
        if find_api_key(request) and target.upstream == named and not settings.config.upstreams[named].api_key_env:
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
            answer = await self._live.send(
                replace(
                    call,
                    outgoing=build_candidate_request(
                        settings, named, api, replace(request, body=plain), plain, candidate
                    ),
                )
            )
            answer.headers = [pair for pair in answer.headers if pair[0].lower() != b"location"]
            if answer.status not in (400, 422) or len(refused) >= _MOST_REFUSALS:
                return answer
            said = await read_all(answer)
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
        said = await read_all(answer)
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
