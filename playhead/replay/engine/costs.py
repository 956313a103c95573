"""Estimates what the engine's calls will cost, and fits each call into a budget.

- Before a call is sent, the most that it can cost is reserved: 1.5 times its estimated input, and all the output that
  it allows. If a call's cost stays unknown, the whole reservation counts as spent.
- A request with no output limit gets a limit of 4,096 tokens or four times the recorded response.
- A limit is lowered where the budget is short. A response that the budget's limit truncates is inconclusive.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.replay.budget import BUDGET_SPENT, SAFETY_FACTOR, ReservingBudget
from playhead.replay.engine.turns import RecordedTurn, TemporaryError
from playhead.replay.options import ReplayOptions
from playhead.replay.swap_targets import SwapTarget
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request, now
from playhead.schemas.settings import Config
from playhead.schemas.steps import Usage
from playhead.wire.neutral import Finish, ModelResponse, RequestChanges
from playhead.wire.options import OUTPUT_LIMIT_FIELDS, find_output_limit
from playhead.wire.requests import PromptReader, read_requirements
from playhead.wire.values import Json, as_dict, first_count

_ASSUMED_OUTPUT_TOKENS = 500  # for an estimate, where the recording does not say
_DEFAULT_OUTPUT_LIMIT = 4096
_OUTPUT_MARGIN_TOKENS = 64
_LIMIT_PARAMETERS = (*OUTPUT_LIMIT_FIELDS, "maxOutputTokens")
_CHOICE_PARAMETERS = ("n", "best_of", "candidateCount")


class CallEstimate(NamedTuple):
    """What one live call will use, if it is as long as the recorded one."""

    model: str
    usage: Usage
    cost_usd: float | None


class CostEstimate(Struct, frozen=True):
    """What live calls will cost, if the model takes as many turns and tokens as were recorded."""

    calls: int
    """The number of live calls."""
    input_tokens: int
    """Their input tokens."""
    output_tokens: int
    """Their output tokens."""
    cost_usd: float | None
    """Their cost in US dollars, or null if any model has no price."""
    unpriced: list[str]
    """The models that have no price."""


def estimate_call(config: Config, turn: RecordedTurn, target: SwapTarget) -> CallEstimate:
    recorded = turn.step.usage
    input_tokens = recorded.input_tokens or _estimate_input_tokens(turn, turn.body.join())
    output_tokens = _ASSUMED_OUTPUT_TOKENS if recorded.output_tokens is None else recorded.output_tokens
    usage = Usage(input_tokens, output_tokens)
    return CallEstimate(target.model, usage, _price(config, turn, target, usage))


def sum_estimates(calls: Sequence[CallEstimate]) -> CostEstimate:
    unpriced = list(dict.fromkeys(call.model for call in calls if call.cost_usd is None))
    return CostEstimate(
        calls=len(calls),
        input_tokens=sum(call.usage.input_tokens or 0 for call in calls),
        output_tokens=sum(call.usage.output_tokens or 0 for call in calls),
        cost_usd=None if unpriced else sum(call.cost_usd or 0.0 for call in calls),
        unpriced=unpriced,
    )


def _price(config: Config, turn: RecordedTurn, target: SwapTarget, usage: Usage) -> float | None:
    url = config.upstreams[target.upstream].url
    return estimate_cost(config.prices, url, now(), turn.api, target.model, usage)


def _estimate_input_tokens(turn: RecordedTurn, body: bytes) -> int:
    request = Request("POST", turn.exchange.request.path, (), body)
    return read_requirements(PromptReader(), turn.api, request).input_tokens


@dataclass
class Reservation:
    """Permission to send one call."""

    turn: RecordedTurn
    body: Json
    """The body to send."""
    is_capped: bool = False
    """Whether the budget set or lowered the body's limit on output."""
    cost: float | None = None

    def record_response(self, exchange: Exchange, response: ModelResponse) -> None:
        """Work out the call's cost. Raises TemporaryError if the budget's limit cut the response off."""
        was_rejected = exchange.response is not None and exchange.response.status >= 300
        if exchange.mocked or was_rejected:
            self.cost = 0.0
        elif has_token_counts(self.turn.api, response.usage):
            self.cost = total_call_cost(exchange, self.turn.api, None, response, {})
        if self.is_capped and response.finish is Finish.TRUNCATED:
            raise TemporaryError(f"the response at step {self.turn.step.n} hit the output limit that the budget set")


class _OutputRange(NamedTuple):
    """The limits on output, in tokens, between which the budget may choose for a call."""

    least: int
    most: int
    requested: int | None
    """The limit that the request has, if it has one."""


@dataclass(frozen=True)
class BudgetGuard:
    """Keeps the calls of one replay within a budget. With no budget, every call is sent unchanged."""

    budget: ReservingBudget | None
    config: Config
    options: ReplayOptions
    changes: RequestChanges

    @contextlib.asynccontextmanager
    async def reserve(self, turn: RecordedTurn, body: Json, target: SwapTarget) -> AsyncIterator[Reservation]:
        """Reserve a call's cost while it is sent. Raises TemporaryError if the budget is spent."""
        reservation = Reservation(turn, body)
        if self.budget is None:
            yield reservation
            return
        if self.budget.ceiling is None:  # the budget only counts
            reserved = await _reserve(self.budget, 0, 0)
        else:
            reserved = await self._reserve_and_cap(self.budget, reservation, target)
        try:
            yield reservation
        finally:
            self.budget.settle(reserved, reservation.cost)

    async def _reserve_and_cap(self, budget: ReservingBudget, reservation: Reservation, target: SwapTarget) -> float:
        """Reserve as much as the call can use, and limit its output to what that pays for. Return the amount."""
        turn = reservation.turn
        input_tokens = _most_input_tokens(turn, reservation.body)
        choices = self._count_choices(turn, reservation.body)
        output = self._output_range(turn, reservation.body, target)
        least_cost = _price(self.config, turn, target, Usage(input_tokens, output.least * choices)) or 0.0
        most_cost = _price(self.config, turn, target, Usage(input_tokens, output.most * choices)) or 0.0

        reserved = await _reserve(budget, least_cost, most_cost)
        limit = output.most
        if reserved < most_cost:
            extra_tokens = (output.most - output.least) * (reserved - least_cost) / (most_cost - least_cost)
            limit = output.least + int(extra_tokens)

        if limit != output.requested:
            self.changes.adapted("a limit on output is set or lowered, so that no call can overrun the budget")
            reservation.body = turn.translation.normalize(reservation.body)
            reservation.is_capped = True
            turn.translation.set_parameter(reservation.body, "max_tokens", limit, self.changes)
        return reserved

    def _count_choices(self, turn: RecordedTurn, body: Json) -> int:
        """Return how many alternative responses the call asks for."""
        parameters = body | as_dict(turn.translation.normalize(body).get("generationConfig"))
        return _largest(self.options.parameters, _CHOICE_PARAMETERS) or _largest(parameters, _CHOICE_PARAMETERS) or 1

    def _output_range(self, turn: RecordedTurn, body: Json, target: SwapTarget) -> _OutputRange:
        fixed = _largest(self.options.parameters, _LIMIT_PARAMETERS)
        if fixed:  # a limit from --set is what the user wants to try, so it is never lowered
            return _OutputRange(least=fixed, most=fixed, requested=fixed)

        recorded_tokens = turn.step.usage.output_tokens or 0
        requested = find_output_limit(body)
        default_limit = max(_DEFAULT_OUTPUT_LIMIT, 4 * recorded_tokens)
        if target.max_output:
            default_limit = min(default_limit, target.max_output)
        most = requested or default_limit
        least = min(most, 2 * recorded_tokens + _OUTPUT_MARGIN_TOKENS)
        return _OutputRange(least, most, requested)


async def _reserve(budget: ReservingBudget, least: float, most: float) -> float:
    reserved = await budget.reserve(least, most)
    if reserved is None:
        raise TemporaryError(BUDGET_SPENT)
    return reserved


def _most_input_tokens(turn: RecordedTurn, body: Json) -> int:
    """Return a generous estimate of a request's input."""
    # The recorded count includes what the provider added to the request, which the body does not show.
    recorded_tokens = turn.step.usage.input_tokens or 0
    hidden_tokens = max(0, recorded_tokens - _estimate_input_tokens(turn, turn.body.join()))
    return int((_estimate_input_tokens(turn, jsontext.dumps(body)) + hidden_tokens) * SAFETY_FACTOR)


def _largest(parameters: Mapping[str, Any], names: Sequence[str]) -> int:
    """Return the largest value among the parameters whose dotted path ends in one of these names, or 0."""
    values = [first_count(value) or 0 for path, value in parameters.items() if path.rpartition(".")[2] in names]
    return max(values, default=0)
