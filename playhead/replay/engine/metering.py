"""Holds one replay to a budget. Each call sets aside the most that it can cost before it is sent."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from playhead.analysis.reading.prices import has_both_counts, whole_cost_of
from playhead.replay.engine.budget import CostBudget
from playhead.replay.engine.costs import ROOM_FOR_ERROR, input_tokens, price_of
from playhead.replay.engine.errors import TemporaryError
from playhead.replay.engine.loops import RecordedTurn
from playhead.replay.live.models import SwapTarget
from playhead.replay.plan import ReplayOptions
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange
from playhead.schemas.runs import Usage
from playhead.wire.dialect import ModelResponse
from playhead.wire.finish_reasons import Finish
from playhead.wire.options import LIMITS, most_output
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.parameters import in_camel_case, set_parameter
from playhead.wire.values import Json, count, obj

_LIMITS, _CHOICES = (*LIMITS, "maxOutputTokens"), ("n", "best_of", "candidateCount")
_USUAL_OUTPUT, _LEAST_OUTPUT = 4096, 64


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
        elif has_both_counts(self.turn.api, reply.usage):
            self.cost = whole_cost_of(exchange, self.turn.api, None, reply, {})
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
        most = asked or min(max(_USUAL_OUTPUT, 4 * (recorded.output_tokens or 0)), target.max_output or 2**30)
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
