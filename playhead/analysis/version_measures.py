"""Decides whether a prompt version did better or worse than the one that it replaced.

The two versions served different runs, so nothing is paired. As in `statistics`, the unit of every interval is the run.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, get_args

from playhead.analysis.statistics import Differences, Interval, includes_zero, student_quantile, wilson_interval
from playhead.schemas.versions import MeasuredValue, MeasureName, VersionMeasure, VersionVerdict

FAILED_STATUSES = ("failed", "degraded", "incomplete")
ENDED_STATUSES = (*FAILED_STATUSES, "recovered", "clean")
AMOUNTS: tuple[MeasureName, ...] = ("cost_usd", "latency_ms")
"""The measures that are means. The others are rates."""
_RATES_OF_CALLS: tuple[MeasureName, ...] = ("tool_error_rate", "malformed_rate")

MIN_RUNS = 5
"""The runs that each version needs before a difference counts as established."""
_MIN_AMOUNT_CHANGE = 0.2  # with enough runs, even the slightest drift in cost or latency would be established
_RATE_CHANGE_FOR_HINT = 0.1
_AMOUNT_CHANGE_FOR_HINT = 0.5


class RunSums(NamedTuple):
    """Sums over runs, each of which has a total and a count, such as 2 errors in 9 tool results.

    They give a ratio and its interval, so the store need not return each run.
    """

    runs: float = 0  # those whose count is not zero
    totals: float = 0
    counts: float = 0
    squared_totals: float = 0
    products: float = 0
    squared_counts: float = 0
    unknown: float = 0

    @property
    def ratio(self) -> float:
        return self.totals / self.counts

    @property
    def effective_runs(self) -> int:
        """How many runs of equal length these are worth, by Kish's formula. One very long run can outweigh the rest."""
        return max(1, round(self.counts**2 / self.squared_counts))

    @property
    def variance(self) -> float:
        """The ratio's variance between runs, from how far each run's total lies from what its count predicts."""
        squared_residuals = self.squared_totals - 2 * self.ratio * self.products + self.ratio**2 * self.squared_counts
        return max(0.0, squared_residuals) * self.effective_runs / self.counts**2


def compare_measure(name: MeasureName, before: RunSums | None, after: RunSums) -> VersionMeasure:
    """Compare one measure of a version with that of its predecessor, if it has one."""
    new = _estimate(name, after)
    if before is None:
        return VersionMeasure(name=name, before=None, after=new)
    old = _estimate(name, before)
    if not (old.count and new.count):
        return VersionMeasure(name=name, before=old, after=new)
    difference = _difference_interval(old, new)
    verdict = _judge(name, old, new, difference)
    return VersionMeasure(name=name, before=old, after=new, difference=difference, verdict=verdict)


def overall_verdict(measures: Iterable[VersionMeasure]) -> VersionVerdict:
    """Return the gravest verdict, so that a gain in one measure never hides a harm in another."""
    gravest_first = get_args(VersionVerdict)
    return min((measure.verdict for measure in measures), key=gravest_first.index, default="unknown")


def _estimate(name: MeasureName, sums: RunSums) -> MeasuredValue:
    value = interval = None
    if sums.counts:
        value = sums.ratio
        interval = _interval(name, sums)
    return MeasuredValue(
        value=value,
        interval=interval,
        total=sums.totals,
        count=int(sums.counts),
        runs=int(sums.runs),
        unknown=int(sums.unknown),
    )


def _interval(name: MeasureName, sums: RunSums) -> Interval:
    if name in AMOUNTS:
        return _mean_interval(sums)
    if name in _RATES_OF_CALLS:
        return _call_rate_interval(sums)
    return _run_rate_interval(sums)


def _run_rate_interval(sums: RunSums) -> Interval:
    """Return Wilson's interval with a continuity correction. Without it, the interval is too narrow for a few runs."""
    runs = int(sums.runs)
    correction = 0.5 / runs
    low, _ = wilson_interval(max(0.0, sums.ratio - correction), runs)
    _, high = wilson_interval(min(1.0, sums.ratio + correction), runs)
    return min(low, sums.ratio), max(high, sums.ratio)


def _call_rate_interval(sums: RunSums) -> Interval:
    """Return Student's interval for a rate of calls, which may all fail together within a run.

    It adds two imaginary runs of average length, one with only hits and one with only misses.
    """
    length = sums.counts / sums.runs
    padded = RunSums(
        runs=sums.runs + 2,
        totals=sums.totals + length,
        counts=sums.counts + 2 * length,
        squared_totals=sums.squared_totals + length**2,
        products=sums.products + length**2,
        squared_counts=sums.squared_counts + 2 * length**2,
    )
    degrees_of_freedom = max(1, padded.effective_runs - 1)
    margin = student_quantile(degrees_of_freedom) * math.sqrt(padded.variance / degrees_of_freedom)
    low = max(0.0, padded.ratio - margin)
    high = min(1.0, padded.ratio + margin)
    return min(low, sums.ratio), max(high, sums.ratio)


def _mean_interval(sums: RunSums) -> Interval:
    low, high = Differences(sums.effective_runs, sums.ratio, sums.variance).amount_interval(sums.ratio)
    return max(0.0, low), high


def _difference_interval(old: MeasuredValue, new: MeasuredValue) -> Interval:
    """Combine the intervals of two independent values into one for their difference, by Newcombe's method."""
    old_below, old_above = _margins(old)
    new_below, new_above = _margins(new)
    change = _value(new) - _value(old)
    return change - math.hypot(new_below, old_above), change + math.hypot(new_above, old_below)


def _margins(measured: MeasuredValue) -> tuple[float, float]:
    assert measured.interval
    low, high = measured.interval
    return _value(measured) - low, high - _value(measured)


def _value(measured: MeasuredValue) -> float:
    assert measured.value is not None
    return measured.value


def _judge(name: MeasureName, old: MeasuredValue, new: MeasuredValue, difference: Interval) -> VersionVerdict:
    harm = _value(new) - _value(old)
    least_harm, _ = difference
    if name == "pass_rate":
        harm = -harm
        least_harm = -difference[1]

    least_change = 0.0
    harm_for_hint = _RATE_CHANGE_FOR_HINT
    if name in AMOUNTS:
        least_change = _MIN_AMOUNT_CHANGE * _value(old)
        harm_for_hint = _AMOUNT_CHANGE_FOR_HINT * _value(old)

    has_enough_runs = min(old.runs, new.runs) >= MIN_RUNS
    if has_enough_runs and not includes_zero(difference) and abs(harm) >= least_change:
        return "worse" if harm > 0 else "better"
    standard_error = (harm - least_harm) / 2  # roughly
    if harm > max(harm_for_hint, standard_error):
        return "maybe_worse"
    return "unclear"
