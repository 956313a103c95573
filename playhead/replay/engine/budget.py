"""TEMP-OLD: see playhead/replay/budget.py and playhead/replay/engine/costs.py."""

from playhead.replay.budget import BUDGET_SPENT, ReservationLedger, ReservingBudget
from playhead.replay.engine.costs import CostEstimate, sum_estimates

SPENT = BUDGET_SPENT  # TEMP-ALIAS
LikelyCost = CostEstimate  # TEMP-ALIAS
cost_of_all = sum_estimates  # TEMP-ALIAS


class CostBudget(ReservingBudget):  # TEMP-OLD
    def __init__(self, ceiling: float | None, config: object, ledger: ReservationLedger) -> None:
        super().__init__(ceiling, ledger)
