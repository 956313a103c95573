"""The sentence with which every estimate names its cost."""

from playhead.analysis.formatting import format_cost, format_list
from playhead.replay.engine.costs import CostEstimate


def format_expected_cost(estimate: CostEstimate, budget: float | None) -> str:
    """Say what the calls are likely to cost, or why that is unknown."""
    if estimate.cost_usd is None:
        return f"The cost is unknown, because no price is known for {format_list(estimate.unpriced)}."
    if budget is not None and estimate.cost_usd > budget:
        return f"It will cost about {format_cost(estimate.cost_usd)}, which is over the budget."
    return f"It will cost about {format_cost(estimate.cost_usd)}."
