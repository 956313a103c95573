"""95% confidence intervals for comparisons and experiments, and how many tasks an experiment needs.

The unit of every interval is a whole run or task. The steps of one run, like the repeats of one task, are correlated,
so counting them separately would make an interval too narrow.
"""

import bisect
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

Interval = tuple[float, float]

MAX_TASKS = 100_000

_TAIL = 0.025  # the probability on each side of a 95% interval
_Z = statistics.NormalDist().inv_cdf(1 - _TAIL)
_Z_FOR_POWER = statistics.NormalDist().inv_cdf(0.8)
_STUDENT_QUANTILES = (12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119)
_RESAMPLES = 2000


def includes_zero(interval: Interval) -> bool:
    """Return whether a difference with this interval may be due to chance alone."""
    low, high = interval
    return low <= 0 <= high


def wilson_interval(rate: float, count: int) -> Interval:
    """Return Wilson's interval for a rate observed on `count` runs. Its width is not zero even at a rate of 0 or 1."""
    if not count:
        return 0.0, 1.0
    weight = _Z**2 / count
    center = (rate + weight / 2) / (1 + weight)
    margin = _Z * math.sqrt(rate * (1 - rate) / count + weight / count / 4) / (1 + weight)
    return max(0.0, center - margin), min(1.0, center + margin)


def ratio_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Return a seeded bootstrap interval for the sum of the first numbers divided by the sum of the second.

    It is None for fewer than two pairs, and too narrow for only a few.
    """
    if len(pairs) < 2:
        return None
    generator = random.Random(0)
    ratios = []
    for _ in range(_RESAMPLES):
        numerators, denominators = zip(*generator.choices(pairs, k=len(pairs)), strict=True)
        denominator = sum(denominators)
        if denominator:
            ratios.append(sum(numerators) / denominator)
    if not ratios:
        return None
    ratios.sort()
    tail = int(len(ratios) * _TAIL)
    return ratios[tail], ratios[-1 - tail]


def clustered_rate_interval(runs: Sequence[tuple[int, int]]) -> Interval:
    """Return an interval for a rate over the steps of many runs. Each run is given as its hits and its attempts.

    A bootstrap of few or similar runs is too narrow. So the interval is widened to cover what one more run, with only
    hits or only misses, would do to the rate.
    """
    hits = sum(run_hits for run_hits, _ in runs)
    attempts = sum(run_attempts for _, run_attempts in runs)
    if not attempts:
        return wilson_interval(0, len(runs))
    bootstrap = ratio_interval(runs)
    if bootstrap is None or bootstrap[0] == bootstrap[1]:
        return wilson_interval(hits / attempts, len(runs))

    extra = attempts / len(runs)
    with_misses = hits / (attempts + extra)
    with_hits = (hits + extra) / (attempts + extra)
    return min(bootstrap[0], with_misses), max(bootstrap[1], with_hits)


class Differences(NamedTuple):
    """A summary of paired differences, one for each task or run. It can also predict what more of them would show.

    Student's interval has no width when all pairs tie, and is too narrow when few differ. So the intervals here add
    two imaginary tasks to the real ones, one on each side. That is Bonett and Price's adjustment for paired
    proportions, extended to a task's mean over its repeats.
    """

    tasks: int
    mean: float
    variance: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        mean = statistics.fmean(values)
        return cls(len(values), mean, statistics.fmean((value - mean) ** 2 for value in values))

    def rate_interval(self) -> Interval:
        """Return the interval for a difference between rates. One imaginary task is won, and the other is lost."""
        count = self.tasks + 2
        center = self.mean * self.tasks / count
        sum_of_squares = self.tasks * (self.variance + self.mean**2) + 2 - count * center**2
        margin = _student_margin(sum_of_squares, count)

        # A kind of task can be this common and still be missing from the sample, with a probability of 2.5%.
        # The interval must allow for all of those tasks being lost, or won.
        unseen_share = 1 - _TAIL ** (1 / self.tasks)
        low = min(center - margin, self.mean - unseen_share * (1 + self.mean))
        high = max(center + margin, self.mean + unseen_share * (1 - self.mean))
        return max(-1.0, low), min(1.0, high)

    def amount_interval(self, typical_amount: float) -> Interval:
        """Return the interval for a difference in time, tokens or cost.

        The imaginary tasks lie `typical_amount` above and below the mean.
        """
        margin = _student_margin(self.tasks * self.variance + 2 * typical_amount**2, self.tasks + 2)
        return self.mean - margin, self.mean + margin

    def tasks_needed(self, is_conclusive: Callable[[Interval], bool]) -> int | None:
        """Return how many tasks in all make `rate_interval` conclusive, if the new tasks turn out like these.

        It is None if that takes more than `MAX_TASKS`.
        """

        def is_enough(tasks: int) -> bool:
            return is_conclusive(self._replace(tasks=tasks).rate_interval())

        counts = range(self.tasks, MAX_TASKS + 1)
        index = bisect.bisect_left(counts, True, key=is_enough)
        if index == len(counts):
            return None
        return counts[index]


def _student_margin(sum_of_squares: float, count: int) -> float:
    standard_error = math.sqrt(max(0.0, sum_of_squares) / (count - 1) / count)
    return student_quantile(count - 1) * standard_error


def student_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t. Beyond a short table, Fisher's expansion gives four decimals."""
    if degrees_of_freedom <= len(_STUDENT_QUANTILES):
        return _STUDENT_QUANTILES[degrees_of_freedom - 1]
    square = _Z**2
    terms = (
        1,
        (square + 1) / 4,
        ((5 * square + 16) * square + 3) / 96,
        (((3 * square + 19) * square + 17) * square - 15) / 384,
        ((((79 * square + 776) * square + 1482) * square - 1920) * square - 945) / 92160,
    )
    return _Z * sum(term / degrees_of_freedom**power for power, term in enumerate(terms))


def smallest_effect(tasks: int) -> float | None:
    """Return the smallest difference in success that this many tasks can show, or None if they can show none.

    That is the best case, in which some tasks go one way and all the others tie.
    """
    for changed_tasks in range(1, tasks + 1):
        effect = changed_tasks / tasks
        low, _ = Differences(tasks, effect, effect * (1 - effect)).rate_interval()
        if low > 0:
            return effect
    return None


def likely_effect(tasks: int, repeat: int, noise: float) -> float | None:
    """Return the smallest difference in success that an experiment detects with 80% power, or None if no difference
    reaches that power.

    `noise` is the share of the unaffected pairs that disagree by chance.
    """
    for thousandths in range(1, 1001):
        effect = thousandths / 1000
        variance = (1 - effect) * (effect + noise / repeat)
        unlucky_mean = effect - _Z_FOR_POWER * math.sqrt(variance / tasks)
        low, _ = Differences(tasks, max(0.0, unlucky_mean), variance).rate_interval()
        if low > 0:
            return effect
    return None
