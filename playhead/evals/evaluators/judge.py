"""The evaluator that asks a model about a run.

The call takes the same path as a replay's call with `--model`: it is adapted to the model, gets its key, and is
scrubbed and recorded. It is recorded as a run of its own, with the tag `JUDGE_TAG`.
"""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from playhead.analysis.formatting import format_error, shorten
from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.analysis.reading.responses import call_error, read_response
from playhead.config.home import Home
from playhead.config.validate import suggest_name
from playhead.evals.evaluators.base import Evaluator, JudgeEstimate
from playhead.evals.evaluators.boundary import find_crossed_boundary
from playhead.evals.evaluators.judge_prompt import ANSWER_FORMAT, Passage, read_judgement, read_passages, write_messages
from playhead.evals.scorers import Sample, ScoreResult
from playhead.journal.entries import Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.policy.routes import build_query, fingerprint
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.base import PreparedCall, ResponderTransport, UpstreamRequest
from playhead.proxy.transports.retries import parse_retry_after
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.budget import SAFETY_FACTOR
from playhead.replay.options import ReplayOptions
from playhead.replay.swap import ModelSwap, ResponseObserver, Rewriter
from playhead.replay.swap_targets import SwapTarget, choose_api, key_variable, settings_with_default_keys
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Started
from playhead.schemas.exchange import Exchange, Fault, Labels, Request, new_id, now
from playhead.schemas.messages import Message, RefusalPart
from playhead.schemas.runs import JUDGE_TAG, JUDGED_RUN_TAG, Usage
from playhead.schemas.settings import Config, Model, without_userinfo
from playhead.session.session import RunSession
from playhead.wire.errors import ErrorCode, classify_error, is_retryable
from playhead.wire.neutral import Finish, ModelRequest, ModelResponse, RequestChanges
from playhead.wire.options import retarget_body
from playhead.wire.providers.registry import DEFAULT_API, get_provider, get_translation
from playhead.wire.requests import estimate_tokens
from playhead.wire.translation.cache import HistoryCache

_DEFAULT_CONTEXT_TOKENS = 100_000
_DEFAULT_OUTPUT_TOKENS = 4096  # a reasoning model spends most of them before it answers
_LIKELY_OUTPUT_TOKENS = 500
_BACKOFF_SECONDS = (0.5, 1.0)  # two retries, as the SDKs make
_MAX_WAIT_SECONDS = 20.0


class _JudgePrompt(NamedTuple):
    """A request about one run, ready to be sent."""

    passages: list[Passage]
    request: Request
    input_tokens: int
    obstacle: str | None
    """Why it must not be sent, if it must not."""


class Judge(Evaluator):
    """Asks `model` the question in `judge`, once for each run."""

    def __init__(self, name: str, config: Config, environment: Mapping[str, str], journal: Sink | None) -> None:
        super().__init__(name, config.evaluators[name])
        self._config = config
        self._environment = environment
        self._journal = journal
        label = self.settings.model or ""
        self._model = _find_model(label, config)
        self._target = SwapTarget(label, self._model.upstream, self._model.name, self._model.max_output)
        self._url = config.upstreams[self._target.upstream].url
        self._api = choose_api(self._target, DEFAULT_API, "", config)
        self._translation = get_translation(self._api)
        self._proxy_settings = settings_with_default_keys(config, environment)
        self._upstream: UpstreamTransport | None = None

        self._context_tokens = self._model.context or _DEFAULT_CONTEXT_TOKENS
        self._output_tokens = min(self._model.max_output or _DEFAULT_OUTPUT_TOKENS, self._context_tokens // 4)

    def estimate(self, sample: Sample) -> JudgeEstimate | None:
        prompt = self._write_prompt(sample)
        if prompt.obstacle:
            return None
        likely = Usage(prompt.input_tokens, min(_LIKELY_OUTPUT_TOKENS, self._output_tokens))
        most = Usage(int(prompt.input_tokens * SAFETY_FACTOR), self._output_tokens)
        return JudgeEstimate(self._target.model, likely, self._price(likely), self._price(most))

    def _price(self, usage: Usage) -> float | None:
        return estimate_cost(self._config.prices, self._url, now(), self._api, self._target.model, usage)

    async def score(self, sample: Sample) -> ScoreResult:
        assert sample.run
        prompt = await asyncio.to_thread(self._write_prompt, sample)
        if prompt.obstacle:
            return ScoreResult.error(prompt.obstacle)

        secrets = [*secrets_in_environment(self._environment), *self._proxy_settings.keys.values()]
        scrubber = Scrubber(secrets, Redactor.from_settings(self._config.redact))
        session = RunSession(self._proxy_settings, ResponderTransport(), self._journal, scrubber)
        labels = Labels(run=session.run_id, tags={JUDGE_TAG: self.name, JUDGED_RUN_TAG: sample.run.id})
        session.record_start(Started([], labels.tags))
        try:
            exchange = await self._send(session, prompt.request, labels)
        finally:
            session.buffer.end_open_calls()
            session.finish(0)
        return await asyncio.to_thread(self._read_result, exchange, prompt, sample)

    def _write_prompt(self, sample: Sample) -> _JudgePrompt:
        passages = read_passages(sample)
        messages = write_messages(self.settings.judge or "", passages)
        input_tokens = sum(map(estimate_tokens, messages))
        request = self._write_request(messages)

        room = self._context_tokens - self._output_tokens
        obstacle = self._find_crossed_boundary(request, sample)
        if not obstacle and input_tokens > room:
            obstacle = (
                f"the run is too long for the judge: it takes about {input_tokens:,} tokens, and {room:,} fit. "
                "Give the judge a model under [models] that has a larger context"
            )
        if not obstacle and not passages:
            obstacle = "the run has nothing to judge"
        return _JudgePrompt(passages, request, input_tokens, obstacle)

    def _write_request(self, messages: tuple[Message, ...]) -> Request:
        changes = RequestChanges()
        body = self._translation.write_request(ModelRequest(messages=messages, json_format=ANSWER_FORMAT), changes)
        self._translation.set_parameter(body, "max_tokens", self._output_tokens, changes)

        provider = get_provider(self._api)
        path = provider.retarget_path(self._translation.request_path("json"), self._target.model, self._url)
        headers = (("content-type", "application/json"), *provider.default_headers)
        encoded = retarget_body(jsontext.dumps(body), self._target.model, None, must_name=provider.has_model_in_body)
        return Request("POST", path, headers, encoded)

    def _find_crossed_boundary(self, request: Request, sample: Sample) -> str | None:
        assert sample.run
        key = self._proxy_settings.keys.get(self._target.upstream)
        exchange = self._new_exchange(request, Labels(tags=sample.run.tags | {JUDGE_TAG: self.name}))
        own_call = build_query(exchange, self._api, {}, fingerprint(key) if key else None)
        recordings = [recording for recording in (sample.recording, sample.source) if recording is not None]
        return find_crossed_boundary(self._config, self._model, recordings, own_call)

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
            exchange, _ = await session.send(swap.prepare(call, self._api, self._target), self.settings.timeout_seconds)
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

    def _read_result(self, exchange: Exchange, prompt: _JudgePrompt, sample: Sample) -> ScoreResult:
        response = read_response(self._api, exchange)
        error = call_error(exchange, response)
        refusals = [part.text for part in response.message.parts if isinstance(part, RefusalPart)]
        if error:
            result = ScoreResult.error(self._describe_failure(exchange, error))
        elif refusals:
            result = ScoreResult.error(f"the judge refused to answer: “{shorten(refusals[0], 200)}”")
        elif response.finish is Finish.TRUNCATED:
            result = ScoreResult.error("the judge's answer was cut off. Raise its model's max_output under [models]")
        elif response.finish is not Finish.WHOLE:
            result = ScoreResult.error(f"the judge's answer ended with “{shorten(response.ending, 100)}”")
        else:
            result = read_judgement(response.message.text, prompt.passages, sample)
        cost = self._cost(exchange, response)
        return dataclasses.replace(result, cost_usd=cost, may_retry=self._may_succeed_later(exchange))

    def _cost(self, exchange: Exchange, response: ModelResponse) -> float | None:
        if has_token_counts(self._api, response.usage):
            return total_call_cost(exchange, self._api, self._target.model, response, {})
        was_rejected = exchange.response is not None and exchange.response.status >= 300
        return 0.0 if was_rejected else None

    def _describe_failure(self, exchange: Exchange, error: Fault) -> str:
        label = self._target.label
        if error.kind == "abandoned":
            return f"{label} had not answered after {self.settings.timeout_seconds:g} s"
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
    """Return the model that a judge's `model` names. Raises PlayheadError if it or its upstream is unknown."""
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
