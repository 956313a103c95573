"""What a call counts for under its run's limits. The proxy adds it up, and a step's findings say where it is unsure."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.reading.prices import cost_of, estimated_cost, has_both_counts
from playhead.analysis.reading.replies import reply_to
from playhead.schemas.apis import Api
from playhead.schemas.config import Config
from playhead.schemas.exchange import Exchange
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Step, Usage
from playhead.wire.apis import api_of
from playhead.wire.billed_calls import billed_call, read_billed_reply
from playhead.wire.dialect import ModelResponse
from playhead.wire.finish_reasons import Finish
from playhead.wire.needs import asked_model, read_needs, tokens_in
from playhead.wire.prompts import PromptReader

_USUAL_OUTPUT_LIMIT = 4096  # tokens, for a request that sets none


class Spend(NamedTuple):
    tokens: int
    cost: float | None  # None if no price is known

    def at_least(self, other: "Spend | None") -> "Spend":
        if other is None:
            return self
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Spend(max(self.tokens, other.tokens), max(costs, default=None))


def likely_spend(exchange: Exchange, reader: PromptReader, config: Config) -> Spend:
    """What a call that is about to be sent uses if its answer is as long as it may be."""
    if not (api := api_of(exchange.request)):
        return Spend(0, 0.0)
    needs = read_needs(reader, api, exchange.request)
    output_tokens = 0 if api == "openai-embeddings" else needs.most_output or _USUAL_OUTPUT_LIMIT
    spend = Spend(needs.input_tokens + output_tokens, None)
    if not config.limits.run_cost_usd:
        return spend
    targets = [(exchange.url, asked_model(exchange.request) or "")]
    if exchange.decision and exchange.decision.order:
        targets = [(config.upstreams[one.upstream].url, one.model) for one in exchange.decision.order]
    for url, model in targets:
        usage = Usage(needs.input_tokens, output_tokens)
        spend = spend.at_least(Spend(0, estimated_cost(config.prices, url, exchange.started_at, api, model, usage)))
    return spend


def spent_by(exchange: Exchange, reader: PromptReader, is_priced: bool) -> Spend:
    """What a call has used. Counts that the provider left out are estimated, or a limit would never be reached."""
    api, request = api_of(exchange.request), exchange.request
    if not (exchange.response and exchange.response.status < 300):
        return Spend(0, 0.0)
    if api:
        model, reply = asked_model(request), _with_estimates(api, exchange, reader)
    elif billed := billed_call(exchange.upstream, request):
        model, reply = billed.model, read_billed_reply(request, exchange.response.body)
    else:
        return Spend(0, 0.0)
    cost = cost_of(exchange, api, model, reply, {}) if is_priced else None
    return Spend((reply.usage.input_tokens or 0) + (reply.usage.output_tokens or 0), cost.known_usd if cost else None)


def _with_estimates(api: Api, exchange: Exchange, reader: PromptReader) -> ModelResponse:
    reply = reply_to(api, exchange)
    usage = reply.usage
    if usage.input_tokens is None:
        usage = replace(usage, input_tokens=read_needs(reader, api, exchange.request).input_tokens)
    if reply.in_background and reply.finish is Finish.PENDING:
        most_output = read_needs(reader, api, exchange.request).most_output
        usage = replace(usage, output_tokens=most_output or _USUAL_OUTPUT_LIMIT)
    elif api != "openai-embeddings" and (usage.output_tokens is None or not reply.complete):
        usage = replace(usage, output_tokens=max(usage.output_tokens or 0, tokens_in(reply.message)))
    if usage == reply.usage:
        return reply
    return replace(reply, usage=usage, billing=replace(reply.billing, extras=()))


def limit_notes(exchange: Exchange, step: Step, reply: ModelResponse) -> Iterator[StepFinding]:
    """Advice for an answered call that its run's limits cannot count exactly."""
    limits, api = exchange.limits, step.api
    if not (limits and limits.counts_usage and api):
        return
    if not has_both_counts(api, step.usage):
        message = f"{step.model} reported no usage, so this run's limit counts an estimate"
        advice = f"For a Chat stream, set stream_usage = true under [upstreams.{step.upstream}]."
        yield StepFinding("limit", "advice", message, advice, f"no usage {step.model}")
    counted = ModelResponse(model=reply.model, usage=Usage(1, 1)) if limits.run_cost_usd else None
    if counted and cost_of(exchange, api, step.requested_model, counted, {}) is None:
        message = f"run_cost_usd cannot count the calls to {step.model}, since no price is known for it"
        advice = f'Add its price under [prices."{step.model}"], or set run_tokens as well.'
        yield StepFinding("limit", "advice", message, advice, f"no price {step.model}")
