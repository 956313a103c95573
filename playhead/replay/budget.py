"""A ceiling on what a batch of replays or trials may spend.

`CostBudget` does the accounting that comparisons and experiments share. The two admit calls by different rules.
`ReservingBudget` implements the rules for a comparison: a run starts only if its estimate fits, and each call reserves
the most that it can cost.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import NamedTuple, Protocol

from playhead.analysis.formatting import format_total_cost
from playhead.schemas.runs import KnownTotals

BUDGET_SPENT = "the budget is spent"

SAFETY_FACTOR = 1.5
"""The margin on an estimate, since another model tokenizes the same text differently."""


class TotalCost(NamedTuple):
    """What some calls have cost, in US dollars."""

    usd: float | None
    """The total. Null if the cost of any call is unknown."""
    at_least_usd: float
    """The sum of the costs that are known."""

    @property
    def is_partly_known(self) -> bool:
        """Whether there is a total or a lower bound to show."""
        return self.usd is not None or self.at_least_usd > 0

    @property
    def text(self) -> str:
        """The total, or else its known part as a lower bound."""
        return format_total_cost(self.usd, KnownTotals(cost_usd=self.at_least_usd))


class Ledger(Protocol):
    """Tracks what a batch has spent, even across an interruption."""

    @property
    def spent(self) -> float:
        """The total in US dollars, including what is reserved for calls in flight."""


class CostBudget:
    """A ceiling on what a batch of replays or trials may spend together. With no ceiling, everything fits."""

    def __init__(self, ceiling: float | None, ledger: Ledger) -> None:
        self.ceiling = ceiling
        self.has_run_out = False
        """Whether a run or a call has been refused."""
        self._ledger = ledger

    @property
    def remaining(self) -> float:
        return math.inf if self.ceiling is None else self.ceiling - self._ledger.spent

    def has_room_for(self, amount: float) -> bool:
        # Without rounding, floating-point errors could refuse an amount that fits exactly.
        return self.ceiling is None or round(self._ledger.spent + amount, 12) <= self.ceiling


class ReservationLedger(Ledger, Protocol):
    """A ledger that takes reservations, and corrects them once a call's cost is known."""

    def reserve(self, amount: float, /) -> None:
        """Count an amount for a call that is about to be sent."""

    def settle(self, reserved: float, cost: float | None, /) -> None:
        """Replace a call's reservation by its cost. If the cost is unknown, the reservation stays."""


class ReservingBudget(CostBudget):
    """A budget that reserves the most that each call can cost. It belongs to one event loop."""

    def __init__(self, ceiling: float | None, ledger: ReservationLedger) -> None:
        super().__init__(ceiling, ledger)
        self._reservations = ledger
        self._calls_in_flight = 0
        self._running_estimates: list[float] = []
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def room_for(self, estimate: float) -> AsyncIterator[bool]:
        """Wait until a run's estimate fits the budget or no other run is active. Yield whether the run may start.

        Near the end of the budget, runs go one at a time. If several runs shared the remaining budget, all of them
        would be cut short.
        """
        while self._running_estimates and (sum(self._running_estimates) + estimate) * SAFETY_FACTOR > self.remaining:
            await self._wait_for_change()
        if estimate > self.remaining:
            self.has_run_out = True
        self._running_estimates.append(estimate)
        try:
            yield not self.has_run_out
        finally:
            self._running_estimates.remove(estimate)
            self._changed.set()

    async def reserve(self, least: float, most: float) -> float | None:
        """Reserve `most` for a call, and return the amount. If less is left, wait until no other call is in flight, and
        then reserve what remains.

        Return None if not even `least` is left.
        """
        while self.remaining < most and self._calls_in_flight:
            await self._wait_for_change()
        if self.remaining < least:
            self.has_run_out = True
            return None
        amount = min(self.remaining, most)
        self._calls_in_flight += 1
        self._reservations.reserve(amount)
        return amount

    def settle(self, reserved: float, cost: float | None) -> None:
        """Replace a reservation by the call's cost. If the cost is unknown, the reservation stays."""
        self._reservations.settle(reserved, cost)
        self._calls_in_flight -= 1
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
