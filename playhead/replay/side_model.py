"""Calls a model for Playhead's own ends: to judge a run, or to simulate a tool or a user.

The call takes the same path as a replay's call with `--model`: it is adapted to the model, gets its key, and is
scrubbed and recorded. It is recorded as a run of its own, with the tags that the caller gives it.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from playhead.analysis.formatting import format_error, shorten
from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.analysis.reading.responses import call_error, read_response
from playhead.config.home import Home
from playhead.config.validate import suggest_name
from playhead.formats.recording import Recording
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.policy.routes import build_query, fingerprint
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import PreparedCall, ResponderTransport, UpstreamRequest
from playhead.proxy.transports.retries import parse_retry_after
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.boundary import find_crossed_boundary
from playhead.replay.budget import BUDGET_SPENT, SAFETY_FACTOR, ReservingBudget
from playhead.replay.options import ReplayOptions
from playhead.replay.swap import ModelSwap, ResponseObserver, Rewriter
from playhead.replay.swap_targets import SwapTarget, choose_api, key_variable, settings_with_default_keys
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import Exchange, Fault, Labels, Request, new_id, now
from playhead.schemas.messages import Api, Message, RefusalPart
from playhead.schemas.projects import project_of
from playhead.schemas.runs import JUDGED_RUN_TAG
from playhead.schemas.settings import Config, Model
from playhead.schemas.spending import CHARGE_TO_VARIABLE
from playhead.schemas.steps import Usage
from playhead.schemas.urls import without_userinfo
from playhead.session.session import RunSession
from playhead.wire.errors import ErrorCode, classify_error, is_retryable
from playhead.wire.neutral import Finish, JsonFormat, ModelRequest, ModelResponse, RequestChanges
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import DEFAULT_API, get_provider, get_translation
from playhead.wire.requests import estimate_tokens
from playhead.wire.translation.cache import HistoryCache

_DEFAULT_CONTEXT_TOKENS = 100_000
_DEFAULT_OUTPUT_TOKENS = 4096  # a reasoning model spends most of them before it answers
_LIKELY_OUTPUT_TOKENS = 500
_BACKOFF_SECONDS = (0.5, 1.0)  # two retries, as the SDKs make
_MAX_WAIT_SECONDS = 20.0
_DEFAULT_TIMEOUT_SECONDS = 300.0


class SidePrompt(NamedTuple):
    """A request that is ready to be sent."""

    request: Request
    tags: dict[str, str]
    """The tags of the run that the call is recorded in."""
    input_tokens: int
    obstacle: str | None
    """Why it must not be sent, if it must not."""


class SideEstimate(NamedTuple):
    """What one call will take. The costs are in US dollars, and are None if the model has no price."""

    model: str
    usage: Usage
    cost_usd: float | None
    most_usd: float | None
    """What a budget should reserve: a generous count of the input, and all the output that the request allows."""


class SideAnswer(NamedTuple):
    """What the model answered, or why it did not."""

    text: str = ""
    failure: str | None = None
    """Why there is no whole answer, if there is none."""
    run: str | None = None
    """The id of the run that holds the call, or None if nothing was sent."""
    cost_usd: float | None = 0.0
    """None if the cost is unknown."""
    may_retry: bool = False
    """The failure may pass, as a provider's outage does."""
    tokens: int = 0
    """The input and output tokens together, as far as the provider reported them."""


class SideModel:
    """A model that Playhead itself asks. It can answer many prompts at once, but all on one event loop.

    `label` is UPSTREAM/MODEL or a name under [models]. `role` says in messages what the model is for, as in "judge".
    It is called in `api`, unless its upstream is known to speak another.

    The constructor sends nothing, and raises PlayheadError if the model or its upstream is unknown.
    """

    def __init__(
        self,
        label: str,
        config: Config,
        environment: Mapping[str, str],
        journal: Sink | None,
        *,
        role: str,
        timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS,
        api: Api = DEFAULT_API,
    ) -> None:
        self._config = config
        self._environment = environment
        self._journal = journal
        self._role = role
        self._timeout_seconds = timeout_seconds
        self._model = _find_model(label, config)
        self._target = SwapTarget(label, self._model.upstream, self._model.name, self._model.max_output)
        self._url = config.upstreams[self._target.upstream].url
        self._api = choose_api(self._target, api, "", config)
        self._translation = get_translation(self._api)
        self._proxy_settings = settings_with_default_keys(config, environment)
        self._upstream: UpstreamTransport | None = None

        self._context_tokens = self._model.context or _DEFAULT_CONTEXT_TOKENS
        self._output_tokens = min(self._model.max_output or _DEFAULT_OUTPUT_TOKENS, self._context_tokens // 4)

    @property
    def room_tokens(self) -> int:
        """How many tokens a prompt may take."""
        return self._context_tokens - self._output_tokens

    def prepare(
        self,
        messages: Sequence[Message],
        json_format: JsonFormat | None,
        tags: Mapping[str, str],
        recordings: Sequence[Recording],
        *,
        run_tags: Mapping[str, str] | None = None,
    ) -> SidePrompt:
        """Write a request, and check that it may be sent.

        `recordings` are all the runs whose text is in `messages`, and `run_tags` are the tags of the run that the call
        is about. The routes' `require` is checked for both.
        """
        request = self._write_request(tuple(messages), json_format)
        input_tokens = sum(map(estimate_tokens, messages))

        obstacle = self._find_crossed_boundary(request, {**(run_tags or {}), **tags}, recordings)
        if not obstacle and input_tokens > self.room_tokens:
            obstacle = (
                f"the run is too long for the {self._role}: it takes about {input_tokens:,} tokens, and "
                f"{self.room_tokens:,} fit. Give the {self._role} a model under [models] that has a larger context"
            )
        return SidePrompt(request, dict(tags), input_tokens, obstacle)

    def estimate(self, prompt: SidePrompt) -> SideEstimate:
        """Estimate the call that `ask` would make."""
        likely = Usage(prompt.input_tokens, min(_LIKELY_OUTPUT_TOKENS, self._output_tokens))
        most = Usage(int(prompt.input_tokens * SAFETY_FACTOR), self._output_tokens)
        return SideEstimate(self._target.model, likely, self._price(likely), self._price(most))

    def _price(self, usage: Usage) -> float | None:
        return estimate_cost(self._config.prices, self._url, now(), self._api, self._target.model, usage)

    async def ask(self, prompt: SidePrompt, budget: ReservingBudget | None = None) -> SideAnswer:
        """Send a prompt, unless it has an obstacle or the most that it can cost does not fit `budget`."""
        if prompt.obstacle:
            return SideAnswer(failure=prompt.obstacle)
        if budget is None:
            return await self._ask(prompt)

        most_usd = 0.0
        if budget.ceiling is not None:
            most_usd = self.estimate(prompt).most_usd or 0.0
        reserved = await budget.reserve(most_usd, most_usd)
        if reserved is None:
            return SideAnswer(failure=BUDGET_SPENT, may_retry=True)
        cost = None
        try:
            answer = await self._ask(prompt)
            cost = answer.cost_usd
        finally:
            budget.settle(reserved, cost)
        return answer

    async def _ask(self, prompt: SidePrompt) -> SideAnswer:
        secrets = [*secrets_in_environment(self._environment), *self._proxy_settings.keys.values()]
        scrubber = Scrubber(secrets, Redactor.from_settings(self._config.redact))
        project = project_of(prompt.tags.get(JUDGED_RUN_TAG, ""))
        session = RunSession(self._proxy_settings, ResponderTransport(), self._journal, scrubber, project=project)
        key = self._environment.get(CHARGE_TO_VARIABLE)
        labels = Labels(run=session.run_id, tags=prompt.tags, project=project, key=key)
        session.record_start(Started([], labels.tags))
        try:
            exchange = await self._send(session, prompt.request, labels)
        finally:
            session.buffer.end_open_calls()
            session.finish(0)
        return await asyncio.to_thread(self._read_answer, exchange, session.run_id)

    def _write_request(self, messages: tuple[Message, ...], json_format: JsonFormat | None) -> Request:
        changes = RequestChanges()
        body = self._translation.write_request(ModelRequest(messages=messages, json_format=json_format), changes)
        self._translation.set_parameter(body, "max_tokens", self._output_tokens, changes)

        provider = get_provider(self._api)
        path = provider.retarget_path(self._translation.request_path("json"), self._target.model, self._url)
        headers = (("content-type", "application/json"), *provider.default_headers)
        encoded = retarget_body(jsontext.dumps(body), self._target.model, None, must_name=provider.has_model_in_body)
        return Request("POST", path, headers, encoded)

    def _find_crossed_boundary(
        self, request: Request, tags: dict[str, str], recordings: Sequence[Recording]
    ) -> str | None:
        key = self._proxy_settings.keys.get(self._target.upstream)
        exchange = self._new_exchange(request, Labels(tags=tags))
        own_call = build_query(exchange, self._api, {}, fingerprint(key) if key else None)
        return find_crossed_boundary(self._config, self._model, recordings, own_call, self._role)

    def _new_exchange(self, request: Request, labels: Labels) -> Exchange:
        url = without_userinfo(self._url)
        return Exchange(new_id(), now(), self._target.upstream, url, request, labels, prices=self._config.prices)

    async def _send(self, session: RunSession, request: Request, labels: Labels) -> Exchange:
        """Send the request, and again if the provider turns it away for now. Return the last call as recorded."""
        if self._upstream is None:
            self._upstream = UpstreamTransport(LocalServer.find(Home.find(self._environment)))
        rewriter = Rewriter(ReplayOptions(), HistoryCache(), edits_swapped_text=False)
        swap = ModelSwap(self._proxy_settings, self._upstream, ResponseObserver(), rewriter)
        outgoing = UpstreamRequest(self._target.upstream, self._url, request)

        backoffs = list(_BACKOFF_SECONDS)
        while True:
            unsent = self._new_exchange(request, labels)
            call = PreparedCall(unsent, outgoing, self._api, self._proxy_settings, session.buffer)
            exchange, _ = await session.send(swap.prepare(call, self._api, self._target), self._timeout_seconds)
            # Only a call that was rejected is repeated. Any other may have been paid for.
            response = exchange.response
            if not (backoffs and response and response.status >= 400 and self._may_succeed_later(exchange)):
                return exchange
            backoff = backoffs.pop(0)
            requested = parse_retry_after(response.headers, response.body)
            await asyncio.sleep(min(requested or backoff, _MAX_WAIT_SECONDS))

    def _may_succeed_later(self, exchange: Exchange) -> bool:
        error = call_error(exchange, read_response(self._api, exchange))
        if error is None or classify_error(error) is ErrorCode.NO_CREDIT:
            return False
        if exchange.response is None or exchange.response.status == 200:
            return exchange.fault is not None
        return is_retryable(exchange.response.status, exchange.response.headers)

    def _read_answer(self, exchange: Exchange, run_id: str) -> SideAnswer:
        response = read_response(self._api, exchange)
        return SideAnswer(
            text=response.message.text,
            failure=self._find_failure(exchange, response),
            run=run_id,
            cost_usd=self._cost(exchange, response),
            may_retry=self._may_succeed_later(exchange),
            tokens=(response.usage.input_tokens or 0) + (response.usage.output_tokens or 0),
        )

    def _find_failure(self, exchange: Exchange, response: ModelResponse) -> str | None:
        if error := call_error(exchange, response):
            return self._describe_failure(exchange, error)
        refusals = [part.text for part in response.message.parts if isinstance(part, RefusalPart)]
        if refusals:
            return f"the {self._role} refused to answer: “{shorten(refusals[0], 200)}”"
        if response.finish is Finish.TRUNCATED:
            return f"the {self._role}'s answer was cut off. Raise its model's max_output under [models]"
        if response.finish is not Finish.WHOLE:
            return f"the {self._role}'s answer ended with “{shorten(response.ending, 100)}”"
        return None

    def _cost(self, exchange: Exchange, response: ModelResponse) -> float | None:
        if has_token_counts(self._api, response.usage):
            return total_call_cost(exchange, self._api, self._target.model, response, {})
        was_rejected = exchange.response is not None and exchange.response.status >= 300
        return 0.0 if was_rejected else None

    def _describe_failure(self, exchange: Exchange, error: Fault) -> str:
        label = self._target.label
        if error.kind == "abandoned":
            return f"{label} had not answered after {self._timeout_seconds:g} s"
        status = exchange.response.status if exchange.response else None
        failure = f"{label} failed: {shorten(format_error(status, error.message), 500)}"
        upstream = self._target.upstream
        if status in (401, 403) and upstream not in self._proxy_settings.keys:
            setting = key_variable(upstream, self._config) or f"api_key_env under [upstreams.{upstream}]"
            failure += f"; Playhead had no key to send, so set {setting}"
        return failure

    async def close(self) -> None:
        if self._upstream:
            await self._upstream.close()
            self._upstream = None


def _find_model(name: str, config: Config) -> Model:
    """Return the model that a label names. Raises PlayheadError if it or its upstream is unknown."""
    # A model that is named as UPSTREAM/MODEL still has the tags and limits of its table, if it has one.
    configured = {f"{model.upstream}/{model.name}": model for model in config.models.values()} | config.models
    upstream, _, model_name = name.partition("/")
    model = configured.get(name) or Model(upstream, model_name)
    if not model.name:
        raise PlayheadError(
            f"model takes UPSTREAM/MODEL, as in openai/gpt-5-mini, or a name under [models], but is '{name}'. "
            + suggest_name(name, config.models, "names under [models]")
        )
    if model.upstream not in config.upstreams:
        suggestion = suggest_name(model.upstream, config.upstreams, "upstreams")
        raise PlayheadError(
            f"the model '{name}' is at '{model.upstream}', which is not an upstream. {suggestion} "
            "Add it under [upstreams], or with --upstream NAME=URL."
        )
    return model
