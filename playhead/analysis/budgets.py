"""Works out what a call counts for under a budget, and how much of a budget is spent.

A step's cost may be unknown, but a budget needs a figure. So whatever the provider may bill without saying how much is
estimated, and marked as inexact.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_cost, shorten
from playhead.analysis.pricing import call_cost, estimate_cost, has_token_counts
from playhead.analysis.spending import (
    BilledUsage,
    estimate_usage,
    how_to_get_usage,
    may_be_billed_unseen,
    possible_targets,
    read_billed_usage,
    usage_for,
)
from playhead.schemas.budgets import AccountBudget, BudgetUse, DaySpending, period_end, period_start
from playhead.schemas.exchange import RESUME_ADVICE_PREFIX, Exchange
from playhead.schemas.messages import Api
from playhead.schemas.readings import StepFinding
from playhead.schemas.settings import Config
from playhead.schemas.steps import Step, Usage
from playhead.wire.billed_calls import UNNAMED_MODEL
from playhead.wire.providers.registry import detect_api, is_embedding
from playhead.wire.requests import PromptReader, read_requirements

_BILLED_ATTEMPT_ERRORS = ("timeout", "stream_cut")  # The provider had read the prompt when the attempt failed.

# What a call may cost beyond the estimate from its request
_UNTRIED_CALL_USD = 1.0  # stands for the most expensive call of an account that has had no response yet
_UNSEEN_INPUT_TOKENS = 10_000  # such as the provider's own instructions, or a search's results
_STORED_INPUT_TOKENS = 200_000  # behind the id of a file or of an earlier response
_LONG_OUTPUT_TOKENS = 16_000  # for a request that sets no limit

# The margins on a response without usage. They make its estimate err on the high side.
_TEXT_MARGIN = 1.5  # Code, numbers and many languages take more tokens than English prose does.
_TEMPLATE_TOKENS = 100  # A server wraps the messages in a template, which may have a system prompt of its own.
_REASONING_TOKENS_PER_SECOND = 200  # Hidden reasoning shows only as the wait for the first token.


class HighestCost(NamedTuple):
    """What a call may cost, with the longest response and at its most expensive target."""

    usage: Usage
    usd: float
    ceiling_usd: float
    """What it would cost with input that its request does not show, and with a very long response."""
    unpriced_model: str | None
    """A model without a price that the call may go to."""

    def reservation(self, largest_call_usd: float | None) -> float:
        """Return what the call reserves of an account, given the account's most expensive call so far.

        An estimate can be too low, so the call is assumed to cost as much as that one, unless its model is too cheap.
        """
        if largest_call_usd is None:
            largest_call_usd = _UNTRIED_CALL_USD
        return max(self.usd, min(largest_call_usd, self.ceiling_usd))


class Charge(NamedTuple):
    """What a call counts for under a budget."""

    usd: float = 0.0
    is_inexact: bool = False
    answer_usd: float | None = None
    """The part that is for the response, if one was billed."""


def estimate_call(exchange: Exchange, reader: PromptReader, config: Config) -> HighestCost:
    """Estimate a call that is about to be sent."""
    api = detect_api(exchange.request)
    usage = estimate_usage(exchange.request, api, reader)
    highest, unpriced_model = _price_at_targets(exchange, config, api, usage)
    ceiling = math.inf  # A call that is not parsed, such as one for an image, may be billed by any unit.
    if api:
        ceiling, _ = _price_at_targets(exchange, config, api, _estimate_high_usage(exchange, api, reader))
    return HighestCost(usage, highest, ceiling, unpriced_model)


def _estimate_high_usage(exchange: Exchange, api: Api, reader: PromptReader) -> Usage:
    needs = read_requirements(reader, api, exchange.request)
    usage = usage_for(api, needs, _LONG_OUTPUT_TOKENS)
    hidden_input = _STORED_INPUT_TOKENS if needs.state else _UNSEEN_INPUT_TOKENS
    return replace(usage, input_tokens=_with_margin(usage.input_tokens) + hidden_input)


def _price_at_targets(exchange: Exchange, config: Config, api: Api | None, usage: Usage) -> tuple[float, str | None]:
    """Return the highest cost of a usage among a call's possible targets, and a model among them with no price."""
    highest = 0.0
    unpriced_model = None
    for url, model in possible_targets(exchange, config):
        cost = estimate_cost(config.prices, url, exchange.started_at, api, model, usage)
        if cost is None:
            unpriced_model = model or UNNAMED_MODEL
        else:
            highest = max(highest, cost)
    return highest, unpriced_model


def charge_call(
    exchange: Exchange, reader: PromptReader, config: Config, estimate: HighestCost, unseen_usd: float
) -> Charge:
    """Charge a call that has ended, with its failed attempts. `unseen_usd` is for a response that nobody waited for."""
    charge = Charge()
    if billed := read_billed_usage(exchange, reader):
        charge = _charge_response(exchange, _pad_estimates(exchange, billed, reader), estimate)
    elif may_be_billed_unseen(exchange.fault):
        charge = Charge(unseen_usd, is_inexact=True)

    api = detect_api(exchange.request)
    prompt = Usage(estimate.usage.input_tokens, 0)
    for attempt in exchange.attempts[:-1]:
        if attempt.error and attempt.error.kind in _BILLED_ATTEMPT_ERRORS:
            url = config.upstreams[attempt.upstream].url
            cost = _usual_cost(exchange, url, api, attempt.model, prompt)
            charge = charge._replace(usd=charge.usd + cost, is_inexact=True)
    return charge


def _pad_estimates(exchange: Exchange, billed: BilledUsage, reader: PromptReader) -> BilledUsage:
    """Raise the counts that were estimated from text, so that a caller gains nothing by asking for no usage."""
    if not billed.api or not billed.is_estimate:
        return billed
    usage = billed.response.usage
    if billed.reported.input_tokens is None:
        usage = replace(usage, input_tokens=_with_margin(usage.input_tokens) + _TEMPLATE_TOKENS)
    if usage.output_tokens != billed.reported.output_tokens and not is_embedding(billed.api):
        silent_seconds = (exchange.first_token_ms or exchange.latency_ms or 0) / 1000
        output_tokens = _with_margin(usage.output_tokens) + round(silent_seconds * _REASONING_TOKENS_PER_SECOND)
        if limit := read_requirements(reader, billed.api, exchange.request).max_output_tokens:
            output_tokens = min(output_tokens, limit)
        usage = replace(usage, output_tokens=max(output_tokens, usage.output_tokens or 0))
    return billed._replace(response=replace(billed.response, usage=usage))


def _with_margin(tokens: int | None) -> int:
    return math.ceil((tokens or 0) * _TEXT_MARGIN)


def _charge_response(exchange: Exchange, billed: BilledUsage, estimate: HighestCost) -> Charge:
    cost = call_cost(exchange, billed.api, billed.requested_model, billed.response, {})
    if cost and not cost.unpriced:
        return Charge(cost.known_usd, billed.is_estimate, answer_usd=cost.known_usd)

    # The response has no usage, or names a model or a tier with no price. So use the rates of what was requested.
    usage = billed.response.usage
    if not has_token_counts(billed.api, usage):
        usage = estimate.usage
    model = exchange.attempts[-1].model if exchange.attempts else billed.requested_model
    usd = _usual_cost(exchange, exchange.sent_to or exchange.url, billed.api, model, usage)
    if cost:
        usd = max(usd, cost.known_usd)
    return Charge(usd, is_inexact=True, answer_usd=usd)


def _usual_cost(exchange: Exchange, url: str, api: Api | None, model: str | None, usage: Usage) -> float:
    return estimate_cost(exchange.prices, url, exchange.started_at, api, model or "", usage) or 0.0


def measure_budget(budget: AccountBudget, days: Sequence[DaySpending], today: date) -> Iterator[BudgetUse]:
    """Yield the use of each period that a budget limits, given its account's spending."""
    for period, limit in budget.amounts.limits():
        start = period_start(period, today)
        counted = [spending for spending in days if spending.day >= start]
        spent = round(sum(spending.usd for spending in counted), 12)
        yield BudgetUse(
            project=budget.account.project,
            scope=budget.account.scope,
            name=budget.name,
            period=period,
            limit_usd=limit,
            spent_usd=spent,
            share=spent / limit if limit else 1.0,
            inexact_calls=sum(spending.inexact_calls for spending in counted),
            resets_at=period_end(period, today),
        )


def describe_spent_budget(use: BudgetUse) -> str:
    """Write the message for a call that is refused because a budget is spent."""
    return (
        f"{use.title} is spent: {format_cost(use.spent_usd)} of {format_cost(use.limit_usd)}. "
        f"It resets at {use.resets_at:%Y-%m-%d %H:%M} UTC. {RESUME_ADVICE_PREFIX}wait until then, or raise the budget."
    )


def describe_unpriced_call(use: BudgetUse, model: str) -> str:
    """Write the message for a call that is refused because a budget could not count it."""
    if model == UNNAMED_MODEL:
        return (
            f"{use.title} cannot count this call, since it names no model. {RESUME_ADVICE_PREFIX}"
            'name one, or set unpriced = "allow" under [budgets].'
        )
    model = shorten(model, 100)
    return (
        f"{use.title} cannot count this call, since no price is known for {model}. {RESUME_ADVICE_PREFIX}"
        f'add its price under [prices."{model}"], or set unpriced = "allow" under [budgets].'
    )


def check_budget_coverage(step: Step) -> Iterator[StepFinding]:
    """Yield advice if the budgets could not count an answered call exactly."""
    if not has_token_counts(step.api, step.usage):
        message = f"{step.model} reported no usage, so the budgets count a high estimate"
        yield StepFinding(
            "limit", "advice", message, how_to_get_usage(step), pattern=f"budget without usage {step.model}"
        )
    elif step.cost_usd is None:
        message = f"the budgets cannot count the calls to {step.model} in full, since a price is missing"
        advice = f'Add its price under [prices."{step.model}"].'
        yield StepFinding("limit", "advice", message, advice, pattern=f"budget without price {step.model}")
