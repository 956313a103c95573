"""The scale of an interval plot. The tiers of an experiment share one, so that their bars can be compared by eye."""

import math
from typing import NamedTuple

from playhead.replay.experiments.report import ExperimentReport

_STEPS = (0.05, 0.1, 0.2, 0.25, 0.5)
_MOST_STEPS = 7


class Scale(NamedTuple):
    low: float
    high: float
    ticks: list[float]

    def at(self, difference: float) -> str:
        return f"{100 * (difference - self.low) / (self.high - self.low):.2f}%"

    def span(self, width: float) -> str:
        return self.at(self.low + width)


def scale_of(report: ExperimentReport, of_tiers: bool = False) -> Scale:
    figures = [
        one for variant in report.variants.values() for one in (variant.tiers.values() if of_tiers else [variant])
    ]
    ends = [-report.min_gain, report.min_gain, *(end for one in figures for end in one.interval or ())]
    step = next((step for step in _STEPS if (max(ends) - min(ends)) / step <= _MOST_STEPS - 1), _STEPS[-1])
    first, last = math.floor(min(ends) / step), math.ceil(max(ends) / step)
    return Scale(first * step, last * step, [place * step for place in range(first, last + 1)])
