"""Counts the tokens and the cost that a call adds towards its run's limits and towards budgets.

The proxy adds these figures up. A step's own figures may be unknown, but these are estimated wherever possible, because
otherwise a limit might never be reached.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.pricing import call_cost, estimate_cost, has_token_counts
from playhead.analysis.reading.responses import read_response
from playhead.schemas.exchange import Exchange, Fault, Request
from playhead.schemas.messages import Api
from playhead.schemas.readings import StepFinding
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step, Usage
from playhead.wire.billed_calls import detect_billed_call, parse_billed_response
from playhead.wire.neutral import Finish, ModelResponse
from playhead.wire.providers.registry import detect_api, is_embedding
from playhead.wire.requests import PromptReader, Requirements, estimate_tokens, read_requested_model, read_requirements

_ASSUMED_OUTPUT_LIMIT = 4096  # tokens, for a request that sets none
_ASSUMED_UNREAD_INPUT = 1000  # tokens, for a request that Playhead does not parse, such as one for an image


class Spend(NamedTuple):
    """The tokens and the cost that a call adds towards a limit."""

    tokens: int
    cost: float | None  # in US dollars; None if no price is known

    def at_least(self, other: "Spend | None") -> "Spend":
        """Return the larger of each figure."""
        if other is None:
            return self
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Spend(max(self.tokens, other.tokens), max(costs, default=None))


_NOTHING = Spend(0, 0.0)


def estimate_spend(exchange: Exchange, reader: PromptReader, config: Config) -> Spend:
    """Estimate a call that is about to be sent, assuming the longest response and the most expensive target."""
    api = detect_api(exchange.request)
    if not api:
        return _NOTHING
    usage = estimate_usage(exchange.request, api, reader)
    spend = Spend((usage.input_tokens or 0) + (usage.output_tokens or 0), None)
    if not config.limits.run_cost_usd:
        return spend
    for url, model in possible_targets(exchange, config):
        cost = estimate_cost(config.prices, url, exchange.started_at, api, model, usage)
        spend = spend.at_least(Spend(0, cost))
    return spend


def estimate_usage(request: Request, api: Api | None, reader: PromptReader) -> Usage:
    """Estimate the tokens of a call, assuming the longest response."""
    if not api:
        return Usage(_ASSUMED_UNREAD_INPUT, _ASSUMED_OUTPUT_LIMIT)
    return usage_for(api, read_requirements(reader, api, request))


def usage_for(api: Api, needs: Requirements, assumed_output_limit: int = _ASSUMED_OUTPUT_LIMIT) -> Usage:
    """Estimate the tokens of a request that has been read, assuming the longest response."""
    if is_embedding(api) and needs.prompt:  # Its requirements count only its longest input, but all are billed.
        return Usage(sum(map(estimate_tokens, needs.prompt.messages)), 0)
    return Usage(needs.input_tokens, needs.max_output_tokens or assumed_output_limit)


def possible_targets(exchange: Exchange, config: Config) -> list[tuple[str, str]]:
    """List the base URL and the model of each place that a call may be sent to."""
    candidates = exchange.decision.ranked_candidates if exchange.decision else ()
    if candidates:
        return [(config.upstreams[candidate.upstream].url, candidate.model) for candidate in candidates]
    request = exchange.request
    if not detect_api(request) and (billed := detect_billed_call(exchange.upstream, request)):
        return [(exchange.url, billed.model)]
    return [(exchange.url, read_requested_model(request) or "")]


class BilledUsage(NamedTuple):
    """What a provider bills for one response."""

    api: Api | None
    requested_model: str | None
    response: ModelResponse
    reported: Usage
    """The counts that the response gave. `response` has an estimate for each that it lacked."""

    @property
    def is_estimate(self) -> bool:
        return self.response.usage != self.reported


def read_billed_usage(exchange: Exchange, reader: PromptReader) -> BilledUsage | None:
    """Read the usage of a call that has ended. Returns None if the provider does not bill its response."""
    if not exchange.response or exchange.response.status >= 300:
        return None
    request = exchange.request
    if api := detect_api(request):
        reported = read_response(api, exchange)
        response = _with_estimated_usage(api, exchange, reported, reader)
        return BilledUsage(api, read_requested_model(request), response, reported.usage)
    if billed := detect_billed_call(exchange.upstream, request):
        response = parse_billed_response(request, exchange.response.body)
        return BilledUsage(None, billed.model, response, response.usage)
    return None


def actual_spend(exchange: Exchange, reader: PromptReader, is_priced: bool) -> Spend:
    """Count a call that has ended. Its cost is worked out only if `is_priced`."""
    billed = read_billed_usage(exchange, reader)
    if not billed:
        return _NOTHING
    response = billed.response
    tokens = (response.usage.input_tokens or 0) + (response.usage.output_tokens or 0)
    cost = call_cost(exchange, billed.api, billed.requested_model, response, {}) if is_priced else None
    return Spend(tokens, cost.known_usd if cost else None)


def may_be_billed_unseen(fault: Fault | None) -> bool:
    """Whether the provider has the request, and may answer it although nobody waits."""
    return fault is not None and fault.kind in ("abandoned", "timeout", "interrupted")


def _with_estimated_usage(api: Api, exchange: Exchange, response: ModelResponse, reader: PromptReader) -> ModelResponse:
    """Estimate the counts that a response lacks."""
    usage = response.usage
    if usage.input_tokens is None:
        usage = replace(usage, input_tokens=estimate_usage(exchange.request, api, reader).input_tokens)
    if response.in_background and response.finish is Finish.PENDING:
        output_limit = read_requirements(reader, api, exchange.request).max_output_tokens
        usage = replace(usage, output_tokens=output_limit or _ASSUMED_OUTPUT_LIMIT)
    elif not is_embedding(api) and (usage.output_tokens is None or not response.complete):
        usage = replace(usage, output_tokens=max(usage.output_tokens or 0, estimate_tokens(response.message)))
    if usage == response.usage:
        return response
    # An estimate does not include the separately billed tokens, so those must not be subtracted from it.
    return replace(response, usage=usage, billing=replace(response.billing, extras=()))


def how_to_get_usage(step: Step) -> str:
    """Return the advice for a step whose response had no usage."""
    return f"For a Chat stream, set stream_usage = true under [upstreams.{step.upstream}]."


def check_limit_coverage(exchange: Exchange, step: Step, response: ModelResponse) -> Iterator[StepFinding]:
    """Yield advice if the run's limits cannot count an answered call exactly."""
    limits = exchange.limits
    if not limits or not limits.counts_usage or not step.api:
        return
    if not has_token_counts(step.api, step.usage):
        message = f"{step.model} reported no usage, so this run's limit counts an estimate"
        yield StepFinding("limit", "advice", message, how_to_get_usage(step), pattern=f"no usage {step.model}")
    if not limits.run_cost_usd:
        return
    sample = ModelResponse(model=response.model, usage=Usage(1, 1))
    if call_cost(exchange, step.api, step.requested_model, sample, {}) is None:
        message = f"run_cost_usd cannot count the calls to {step.model}, since no price is known for it"
        advice = f'Add its price under [prices."{step.model}"], or set run_tokens as well.'
        yield StepFinding("limit", "advice", message, advice, pattern=f"no price {step.model}")
