"""Works out what a call counts for under a budget, and how much of a budget is spent.

A step's cost may be unknown, but a budget needs a figure. So whatever the provider may bill without saying how much is
estimated, and marked as inexact.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from playhead.analysis.formatting import format_cost, shorten
from playhead.analysis.pricing import call_cost, estimate_cost, has_token_counts
from playhead.analysis.spending import (
    BilledUsage,
    estimate_usage,
    may_be_billed_unseen,
    possible_targets,
    read_billed_usage,
)
from playhead.schemas.budgets import AccountBudget, BudgetUse, DaySpending, period_end, period_start
from playhead.schemas.exchange import RESUME_ADVICE_PREFIX, Exchange
from playhead.schemas.messages import Api
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Step, Usage
from playhead.schemas.settings import Config
from playhead.wire.billed_calls import UNNAMED_MODEL
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader

_BILLED_ATTEMPT_ERRORS = ("timeout", "stream_cut")  # The provider had read the prompt when the attempt failed.


class CallEstimate(NamedTuple):
    """What a call may cost, with the longest response and at its most expensive target."""

    usage: Usage
    usd: float
    unpriced_model: str | None
    """A model without a price that the call may go to."""


class Charge(NamedTuple):
    """What a call counts for under a budget."""

    usd: float = 0.0
    is_inexact: bool = False
    answer_usd: float | None = None
    """The part that is for the response, if one was billed."""


def estimate_call(exchange: Exchange, reader: PromptReader, config: Config) -> CallEstimate:
    """Estimate a call that is about to be sent."""
    api = detect_api(exchange.request)
    usage = estimate_usage(exchange.request, api, reader)
    highest = 0.0
    unpriced_model = None
    for url, model in possible_targets(exchange, config):
        cost = estimate_cost(config.prices, url, exchange.started_at, api, model, usage)
        if cost is None:
            unpriced_model = model or UNNAMED_MODEL
        else:
            highest = max(highest, cost)
    return CallEstimate(usage, highest, unpriced_model)


def charge_call(
    exchange: Exchange, reader: PromptReader, config: Config, estimate: CallEstimate, unseen_usd: float
) -> Charge:
    """Charge a call that has ended, with its failed attempts. `unseen_usd` is for a response that nobody waited for."""
    charge = Charge()
    if billed := read_billed_usage(exchange, reader):
        charge = _charge_response(exchange, billed, estimate)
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


def _charge_response(exchange: Exchange, billed: BilledUsage, estimate: CallEstimate) -> Charge:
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
    model = shorten(model, 100)
    return (
        f"{use.title} cannot count this call, since no price is known for {model}. {RESUME_ADVICE_PREFIX}"
        f'add its price under [prices."{model}"], or set unpriced = "allow" under [budgets].'
    )


def check_budget_coverage(step: Step) -> Iterator[StepFinding]:
    """Yield advice if the budgets could not count an answered call exactly."""
    if not has_token_counts(step.api, step.usage):
        message = f"{step.model} reported no usage, so the budgets count an estimate"
        advice = "The estimate misses hidden reasoning. For a Chat stream, leave stream_usage on under [budgets]."
        yield StepFinding("limit", "advice", message, advice, pattern=f"budget without usage {step.model}")
    elif step.cost_usd is None:
        message = f"the budgets cannot count the calls to {step.model} in full, since a price is missing"
        advice = f'Add its price under [prices."{step.model}"].'
        yield StepFinding("limit", "advice", message, advice, pattern=f"budget without price {step.model}")
