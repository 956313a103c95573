"""A ceiling on what judges may spend on stored runs."""

import asyncio
import math
from dataclasses import dataclass
from datetime import datetime

from playhead.schemas.exchange import now


def start_of_day() -> datetime:
    """Return the start of the UTC day, from which `day_budget_usd` counts."""
    return now().replace(hour=0, minute=0, second=0, microsecond=0)


@dataclass(frozen=True)
class JudgeReservation:
    """The part of a budget that is held for one evaluation."""

    likely_usd: float
    held_usd: float


class JudgeBudget:
    """Admits an evaluation only if its likely cost fits. It belongs to one event loop.

    Evaluations run at the same time only while the most that they can cost fits too. The first one runs alone, and a
    cost above its estimate raises the later estimates. So only the last evaluation can go over the ceiling.

    `name` is the setting or the flag that gave the ceiling.
    """

    def __init__(self, name: str, ceiling: float, spent: float = 0.0) -> None:
        self.name = name
        self.ceiling = ceiling
        self.spent = spent
        self._reservations: list[JudgeReservation] = []
        self._correction: float | None = None  # the highest ratio of a cost to its estimate, and at least 1
        self._changed = asyncio.Event()

    async def reserve(self, likely_usd: float, most_usd: float) -> JudgeReservation | None:
        """Wait until an evaluation can be decided on. Returns None if it does not fit."""
        while self._reservations and self._amount_to_hold(likely_usd, most_usd) > self._remaining:
            self._changed.clear()
            await self._changed.wait()
        if likely_usd * (self._correction or 1) > self._remaining:
            return None
        reservation = JudgeReservation(likely_usd, min(self._amount_to_hold(likely_usd, most_usd), self._remaining))
        self._reservations.append(reservation)
        return reservation

    def settle(self, reservation: JudgeReservation, cost_usd: float) -> None:
        """Replace a reservation by what the evaluation cost."""
        self._reservations.remove(reservation)
        self.spent += cost_usd
        if reservation.likely_usd and cost_usd:
            self._correction = max(self._correction or 1, cost_usd / reservation.likely_usd)
        self._changed.set()

    def _amount_to_hold(self, likely_usd: float, most_usd: float) -> float:
        if most_usd == 0:
            return 0.0
        if self._correction is None:
            return math.inf
        return max(most_usd, likely_usd * self._correction)

    @property
    def _remaining(self) -> float:
        held = sum(reservation.held_usd for reservation in self._reservations)
        return max(0.0, round(self.ceiling - self.spent - held, 12))
