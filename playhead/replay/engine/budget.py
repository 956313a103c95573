"""A ceiling on what many replays by the engine spend together."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Protocol

from playhead.replay.engine.costs import ROOM_FOR_ERROR
from playhead.replay.engine.errors import TemporaryError
from playhead.schemas.config import Config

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
