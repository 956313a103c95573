"""95% intervals for the mean of paired differences, and how many tasks they need. Their unit is the task.

Student's interval has no width when all pairs tie, and is too sure when few differ. So two made-up tasks join the real
ones, one each way, as in Bonett and Price's interval for paired proportions. Unlike theirs, this takes a task's mean
over repeats.

95% intervals. Their unit is the run: the steps of one run rise and fall together.
"""

import bisect
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

Interval = tuple[float, float]

_Z = 1.959964
_RESAMPLES = 2000


def wilson(share: float, units: int) -> Interval:
    """It keeps a width when all units agree."""
    if not units:
        return 0.0, 1.0
    pull = _Z**2 / units
    middle, reach = (share + pull / 2) / (1 + pull), _Z * math.sqrt(share * (1 - share) / units + pull / units / 4)
    return max(0.0, middle - reach / (1 + pull)), min(1.0, middle + reach / (1 + pull))


def resampled_ratio(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Of the sum of the first numbers to that of the second, by a seeded bootstrap. None for fewer than two pairs."""
    draw, ratios = random.Random(0), []
    for _ in range(_RESAMPLES * (len(pairs) > 1)):
        top, bottom = map(sum, zip(*draw.choices(pairs, k=len(pairs)), strict=True))
        ratios += [top / bottom] if bottom else []
    ratios.sort()
    return (ratios[len(ratios) // 40], ratios[-1 - len(ratios) // 40]) if ratios else None


def clustered_share(pairs: Sequence[tuple[int, int]]) -> Interval:
    """Each pair is one run's hits and tries. A bootstrap of few or equal runs is too sure, so it is widened to what
    one more run, all hits or all misses, could do to it.
    """
    hits, tries = sum(hit for hit, _ in pairs), sum(count for _, count in pairs)
    if not tries or not (found := resampled_ratio(pairs)) or found[0] == found[1]:
        return wilson(hits / tries if tries else 0, len(pairs))
    usual = tries / len(pairs)
    return min(found[0], hits / (tries + usual)), max(found[1], (hits + usual) / (tries + usual))


def paired_difference(pairs: Sequence[tuple[bool, bool]]) -> Interval:
    """Of the first share less the second, by Agresti and Min, which keeps a width when every pair ties."""
    units = len(pairs) + 2
    gained, lost = (sum(one > other for one, other in sides) + 0.5 for sides in (pairs, [pair[::-1] for pair in pairs]))
    middle, reach = (gained - lost) / units, _Z * math.sqrt(gained + lost - (gained - lost) ** 2 / units) / units
    return max(-1.0, middle - reach), min(1.0, middle + reach)


MOST_TASKS = 100_000

_TAIL = 0.025
_Z_PAIRED = statistics.NormalDist().inv_cdf(1 - _TAIL)
_Z_OF_POWER = statistics.NormalDist().inv_cdf(0.8)
_FIRST_QUANTILES = (12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119)


def student(freedom: int) -> float:
    """The 97.5% quantile of Student's t. Past the table, Fisher's expansion is right to four decimals."""
    if freedom <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[freedom - 1]
    square = _Z_PAIRED**2
    terms = (
        1,
        (square + 1) / 4,
        ((5 * square + 16) * square + 3) / 96,
        (((3 * square + 19) * square + 17) * square - 15) / 384,
        ((((79 * square + 776) * square + 1482) * square - 1920) * square - 945) / 92160,
    )
    return _Z_PAIRED * sum(term / freedom**power for power, term in enumerate(terms))


class Differences(NamedTuple):
    """All that an interval needs to know of them, so that it can be asked what more such tasks would give."""

    tasks: int
    mean: float
    variance: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        mean = statistics.fmean(values)
        return cls(len(values), mean, statistics.fmean((value - mean) ** 2 for value in values))

    def in_success(self) -> Interval:
        """For differences of rates. The made-up tasks are one that is won and one that is lost."""
        tasks, mean, all_tasks = self.tasks, self.mean, self.tasks + 2
        middle = mean * tasks / all_tasks
        reach = _reach(tasks * (self.variance + mean**2) + 2 - all_tasks * middle**2, all_tasks)
        unseen = 1 - _TAIL ** (1 / tasks)  # a kind of task may be this common, and yet not be among these
        low, high = min(middle - reach, mean - unseen * (1 + mean)), max(middle + reach, mean + unseen * (1 - mean))
        return max(-1.0, low), min(1.0, high)

    def in_amount(self, usual: float) -> Interval:
        """For time, tokens and cost. The made-up tasks lie a `usual` task's amount to each side of the mean."""
        reach = _reach(self.tasks * self.variance + 2 * usual**2, self.tasks + 2)
        return self.mean - reach, self.mean + reach

    def tasks_until(self, is_settled: Callable[[Interval], bool]) -> int | None:
        """How many in all, if the further ones are like these. None if that is over MOST_TASKS."""
        counts = range(self.tasks, MOST_TASKS + 1)
        place = bisect.bisect_left(counts, True, key=lambda tasks: is_settled(self._replace(tasks=tasks).in_success()))
        return counts[place] if place < len(counts) else None


def _reach(squares: float, tasks: int) -> float:
    return student(tasks - 1) * math.sqrt(max(0.0, squares) / (tasks - 1) / tasks)


def smallest_effect(tasks: int) -> float | None:
    """The least difference whose interval can leave out zero: some tasks flip one way, and all the others tie."""
    for flipped in range(1, tasks + 1):
        share = flipped / tasks
        if Differences(tasks, share, share * (1 - share)).in_success()[0] > 0:
            return share
    return None


def likely_effect(tasks: int, repeat: int, noise: float) -> float | None:
    """The least that four experiments in five would show, if a share `noise` of the other pairs disagree by chance."""
    for thousandths in range(1, 1001):
        effect = thousandths / 1000
        variance = (1 - effect) * (effect + noise / repeat)
        unlucky = effect - _Z_OF_POWER * math.sqrt(variance / tasks)
        if Differences(tasks, max(0.0, unlucky), variance).in_success()[0] > 0:
            return effect
    return None
