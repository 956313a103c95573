"""Holds one replay to a budget. Each call sets aside the most that it can cost before it is sent.

A ceiling on what many replays by the engine spend together.

What the engine's calls are likely to cost, worked out before any is sent.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from playhead.analysis.pricing import estimate_cost, has_token_counts, total_call_cost
from playhead.replay.engine.turns import RecordedTurn, TemporaryError
from playhead.replay.options import ReplayOptions
from playhead.replay.swap import SwapTarget
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange, Request, now
from playhead.schemas.runs import Usage
from playhead.schemas.settings import Config
from playhead.wire.finish_reasons import Finish
from playhead.wire.providers.base import ModelResponse, RequestChanges
from playhead.wire.requests import LIMITS, PromptReader, most_output, read_needs
from playhead.wire.translation.edits import in_camel_case, set_parameter
from playhead.wire.values import Json, count, obj

ROOM_FOR_ERROR = 1.5  # another model counts the same text in other tokens

_USUAL_OUTPUT = 500  # tokens, where the recording does not say


class LikelyCall(NamedTuple):
    model: str
    usage: Usage
    cost_usd: float | None


class LikelyCost(Struct, frozen=True):
    """If the model takes as many turns and tokens as were recorded."""

    calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # None if any model is unpriced
    unpriced: list[str]


def likely_call(config: Config, turn: RecordedTurn, target: SwapTarget) -> LikelyCall:
    used = turn.step.usage
    made = _USUAL_OUTPUT if used.output_tokens is None else used.output_tokens
    usage = Usage(used.input_tokens or input_tokens(turn, turn.cut.join()), made)
    return LikelyCall(target.model, usage, price_of(config, turn, target, usage))


def cost_of_all(calls: list[LikelyCall]) -> LikelyCost:
    unpriced = list(dict.fromkeys(call.model for call in calls if call.cost_usd is None))
    return LikelyCost(
        calls=len(calls),
        input_tokens=sum(call.usage.input_tokens or 0 for call in calls),
        output_tokens=sum(call.usage.output_tokens or 0 for call in calls),
        cost_usd=None if unpriced else sum(call.cost_usd or 0.0 for call in calls),
        unpriced=unpriced,
    )


def price_of(config: Config, turn: RecordedTurn, target: SwapTarget, usage: Usage) -> float | None:
    url = config.upstreams[target.upstream].url
    return estimate_cost(config.prices, url, now(), turn.api, target.model, usage)


def input_tokens(turn: RecordedTurn, body: bytes) -> int:
    return read_needs(PromptReader(), turn.api, Request("POST", turn.exchange.request.path, (), body)).input_tokens


SPENT = "the budget is spent"


class Spending(Protocol):
    spent: float  # with what is set aside

    def note_spending(self, amount: float, unknown: int) -> None:
        """`unknown` is the change in the number of calls whose cost is not known."""


class CostBudget:
    """With no ceiling, it only counts."""

    def __init__(self, ceiling: float | None, config: Config, spending: Spending) -> None:
        self.ceiling = ceiling
        self.has_run_out = False
        self.config = config
        self._spending = spending
        self._in_flight = 0
        self._planned: list[float] = []
        self._changed = asyncio.Event()

    @property
    def _left(self) -> float:
        return math.inf if self.ceiling is None else self.ceiling - self._spending.spent

    @contextlib.asynccontextmanager
    async def room_for(self, estimate: float) -> AsyncIterator[bool]:
        """Whether a run may start. Runs that shared the last of the budget would all be cut short, and paid in vain."""
        while self._planned and (sum(self._planned) + estimate) * ROOM_FOR_ERROR > self._left:
            await self._change()
        self.has_run_out |= estimate > self._left
        self._planned.append(estimate)
        try:
            yield not self.has_run_out
        finally:
            self._planned.remove(estimate)
            self._changed.set()

    async def set_aside(self, least: float, most: float) -> float:
        """Waits for calls in flight rather than take less. Raises TemporaryError if even the least is too much."""
        while self._left < most and self._in_flight:
            await self._change()
        if self._left < least:
            self.has_run_out = True
            raise TemporaryError(SPENT)
        self._in_flight += 1
        self._spending.note_spending(amount := min(self._left, most), 1)
        return amount

    def settle(self, held: float, cost: float | None) -> None:
        """What is unknown counts as all that was set aside."""
        if cost is not None:
            self._spending.note_spending(cost - held, -1)
        self._in_flight -= 1
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


_LIMITS, _CHOICES = (*LIMITS, "maxOutputTokens"), ("n", "best_of", "candidateCount")
_USUAL_OUTPUT_METERING, _LEAST_OUTPUT = 4096, 64


@dataclass
class Reservation:
    """Leave to send one call."""

    turn: RecordedTurn
    body: Json  # as it may be sent
    is_capped: bool = False
    cost: float | None = None

    def settle(self, exchange: Exchange, reply: ModelResponse) -> None:
        if exchange.mocked or (exchange.response and exchange.response.status >= 400 and reply.error):
            self.cost = 0.0
        elif has_token_counts(self.turn.api, reply.usage):
            self.cost = total_call_cost(exchange, self.turn.api, None, reply, {})
        if self.is_capped and reply.finish is Finish.TRUNCATED:
            raise TemporaryError(f"the reply at step {self.turn.step.n} was cut off at the limit that the budget set")


@dataclass(frozen=True)
class BudgetGuard:
    """With no budget, every call may go as it is."""

    budget: CostBudget | None
    plan: ReplayOptions
    changes: RequestChanges

    @contextlib.asynccontextmanager
    async def ticket(self, turn: RecordedTurn, body: Json, target: SwapTarget) -> AsyncIterator[Reservation]:
        ticket, budget = Reservation(turn, body), self.budget
        if budget is None:
            yield ticket
            return
        held = await (budget.set_aside(0, 0) if budget.ceiling is None else self._within(budget, ticket, target))
        try:
            yield ticket
        finally:
            budget.settle(held, ticket.cost)

    async def _within(self, budget: CostBudget, ticket: Reservation, target: SwapTarget) -> float:
        """Returns what it has set aside, and caps the ticket's output to fit that."""
        turn, recorded = ticket.turn, ticket.turn.step.usage
        estimate = input_tokens(turn, jsontext.dumps(ticket.body))
        unseen = max(0, (recorded.input_tokens or 0) - input_tokens(turn, turn.cut.join()))  # what a provider adds
        sent, fixed = int((estimate + unseen) * ROOM_FOR_ERROR), _largest(self.plan.parameters, _LIMITS)
        options = ticket.body | obj(in_camel_case(ticket.body).get("generationConfig"))
        answers = _largest(self.plan.parameters, _CHOICES) or _largest(options, _CHOICES) or 1
        asked = fixed or most_output(ticket.body)
        most = asked or min(max(_USUAL_OUTPUT_METERING, 4 * (recorded.output_tokens or 0)), target.max_output or 2**30)
        least = most if fixed else min(most, 2 * (recorded.output_tokens or 0) + _LEAST_OUTPUT)
        lowest, highest = (
            price_of(budget.config, turn, target, Usage(sent, one * answers)) or 0.0 for one in (least, most)
        )
        held = await budget.set_aside(lowest, highest)
        limit = most if held >= highest else least + int((most - least) * (held - lowest) / (highest - lowest))
        if limit != asked:
            self.changes.adapted("a limit on output is set or lowered, so that no call can overrun the budget")
            ticket.body = in_camel_case(ticket.body) if turn.api == "gemini" else dict(ticket.body)
            ticket.is_capped = True
            set_parameter(turn.api, ticket.body, "max_tokens", limit, self.changes)
        return held


def _largest(options: dict[str, Any], names: tuple[str, ...]) -> int:
    return max((count(value) or 0 for path, value in options.items() if path.rpartition(".")[2] in names), default=0)
