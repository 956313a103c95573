"""Searches for the last point of a run from which replays still pass. It does no I/O.

The points are the run's model calls, numbered from 0, and then its end. A probe of a model call is a replay that goes
live there. A probe of the end scores the recorded run again. That is needed only if replays pass even from the last
call, to tell a wrong last answer from an erratic scorer.

It is a Bayesian search for a change point. Each hypothesis names the last point from which replays pass, and allows
many pairs of pass rates before and after it, so a lucky or unlucky replay only shifts the odds. Suspects steer where
it probes first. They have no part in its confidence, which rests on the probes alone.
"""

import bisect
import copy
import enum
import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

REQUIRED_CONFIDENCE = 0.98
MIN_VERDICTS_PER_SIDE = 5
"""The verdicts that are needed from the deciding point itself, and from the next model call."""
MIN_VERDICTS_FROM_START = 12
"""The verdicts that are needed to say that replays from the start fail too."""
_MIN_SCORES_OF_RECORDING = 10

_PASSING_RATES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)
# Each with its prior weight. Most runs that have gone wrong stay wrong.
_FAILING_RATES = {0.003: 0.4, 0.04: 0.25, 0.1: 0.25, 0.2: 0.1}
_MIN_RATE_RATIO = 3

_PRIOR_OF_NO_STEP = 0.2
_SHARE_OF_SUSPECTS = 0.6
_OPENING_SUSPECTS = 2
# A probe counts as its own live calls, plus this share of the longest replay's. Otherwise the search would make very
# many replays of the cheap last steps, which say little.
_OVERHEAD_SHARE = 0.4

_REHEARSALS = 5
_REHEARSED_PASS_RATE = 0.6

# A replay without a verdict may have been on its way to a pass, so too many of them undo a claim that replays fail.
_MAX_UNJUDGED_SHARE = 0.2
_UNJUDGED_TO_GIVE_UP = 10
_UNJUDGED_PER_PASS = 3


class SearchEnding(enum.Enum):
    """Why a search needs no more probes."""

    STEP = enum.auto()
    """Replays pass from one point, and fail from the next."""

    NO_STEP = enum.auto()
    """Replays fail from every point, even the first."""

    ERRATIC_SCORER = enum.auto()
    """Replays pass even from the last call, but the recorded run does not always fail either."""

    TOO_FEW_VERDICTS = enum.auto()
    """Too many replays got no verdict for the others to show anything."""


class Belief(NamedTuple):
    """The likeliest hypothesis."""

    last_passing: int
    """The last point from which probes pass. It is -1 if there is none."""
    confidence: float
    """Its probability, from 0 to 1."""


@dataclass
class _ProbeCounts:
    passed: int = 0
    failed: int = 0
    unjudged: int = 0

    @property
    def judged(self) -> int:
        return self.passed + self.failed


class _RatePair(NamedTuple):
    """The pass rates up to a change point and after it, with their prior weight."""

    before: float
    after: float
    weight: float


class _Fit(NamedTuple):
    """How well one hypothesis explains the probes, and the pass rates that it expects on each side."""

    log_likelihood: float
    before: float
    after: float


_DROPS = [
    _RatePair(before, after, weight)
    for before in _PASSING_RATES
    for after, weight in _FAILING_RATES.items()
    if before >= _MIN_RATE_RATIO * after
]
_ALWAYS_FAILING = [_RatePair(rate, rate, weight) for rate, weight in _FAILING_RATES.items() if rate < _PASSING_RATES[0]]


class StepSearch:
    """Chooses probes, and weighs their results.

    `costs` has the live calls of a replay from each model call. `suspects` are points, the likeliest first.
    """

    def __init__(self, costs: Sequence[float], suspects: Sequence[int] = (), seed: int = 0) -> None:
        self.end = len(costs)
        """The point that stands for the recorded run."""
        overhead = _OVERHEAD_SHARE * max(costs)
        self._costs = [cost + overhead for cost in costs]
        self._suspects = list(dict.fromkeys(suspects))
        self._counts = [_ProbeCounts() for _ in range(self.end + 1)]
        self._random = random.Random(seed)

    def observe(self, point: int, passed: bool | None) -> None:
        """Take a probe's verdict, or None if it got none."""
        counts = self._counts[point]
        if passed is None:
            counts.unjudged += 1
        elif passed:
            counts.passed += 1
        else:
            counts.failed += 1

    def rank(self) -> list[Belief]:
        """Return all hypotheses, the likeliest first."""
        return self._rank(self._fit_all())

    def _rank(self, fits: Sequence[_Fit]) -> list[Belief]:
        probabilities = _posterior(fits, self._prior(suspects=()))
        beliefs = [Belief(index - 1, probability) for index, probability in enumerate(probabilities)]
        return sorted(beliefs, key=lambda belief: belief.confidence, reverse=True)

    def ending(self) -> SearchEnding | None:
        """Return how the search ends, or None if it needs more probes."""
        belief = self.rank()[0]
        if belief.confidence >= REQUIRED_CONFIDENCE and self._find_unconfirmed(belief.last_passing) is None:
            if self._is_scorer_erratic():
                return SearchEnding.ERRATIC_SCORER
            return SearchEnding.NO_STEP if belief.last_passing < 0 else SearchEnding.STEP

        unjudged = sum(counts.unjudged for counts in self._counts)
        passed = sum(counts.passed for counts in self._counts)
        if unjudged >= max(_UNJUDGED_TO_GIVE_UP, _UNJUDGED_PER_PASS * passed):
            return SearchEnding.TOO_FEW_VERDICTS
        after = self._counts[belief.last_passing + 1]
        if after.unjudged >= _UNJUDGED_TO_GIVE_UP and _has_many_unjudged(after):
            return SearchEnding.TOO_FEW_VERDICTS
        return None

    def _is_scorer_erratic(self) -> bool:
        """Return whether the recorded run passes too often for the replays from the last call to stand out."""
        last_call, recorded = self._counts[-2:]
        if not recorded.passed:
            return False
        return _MIN_RATE_RATIO * recorded.passed * last_call.judged >= last_call.passed * recorded.judged

    def choose_probes(self, most: int) -> list[int]:
        """Return up to `most` points to probe at the same time. There is at least one, unless the search has ended.

        After each choice it imagines a likely result, so that the probes of one round do not all ask the same thing.
        """
        imagined = self._copy()
        points: list[int] = []
        while len(points) < most and imagined.ending() is None:
            point, pass_chance = imagined._choose_probe()
            points.append(point)
            imagined.observe(point, self._random.random() < pass_chance)
        return points

    def rehearse(self, most_replays: int, round_size: int) -> dict[int, float]:
        """Return how many more replays to expect from each point, by finishing the search on made-up verdicts.

        The rehearsals put the deciding point at evenly spaced quantiles of what is believed now.
        """
        cumulative = list(itertools.accumulate(_posterior(self._fit_all(), self._prior(self._suspects))))
        replays: Counter[int] = Counter()
        for rehearsal in range(_REHEARSALS):
            last_passing = bisect.bisect(cumulative, (rehearsal + 0.5) / _REHEARSALS) - 1
            search = self._copy()
            left = most_replays
            while left and (points := search.choose_probes(min(round_size, left))):
                left -= len(points)
                replays.update(points)
                for point in points:
                    search.observe(point, point <= last_passing and self._random.random() < _REHEARSED_PASS_RATE)
        return {point: count / _REHEARSALS for point, count in replays.items() if point != self.end}

    def _copy(self) -> Self:
        search = copy.copy(self)
        search._counts = [_ProbeCounts(each.passed, each.failed, each.unjudged) for each in self._counts]
        return search

    def _choose_probe(self) -> tuple[int, float]:
        """Return the next point to probe, and the chance that it passes."""
        fits = self._fit_all()
        probabilities = _posterior(fits, self._prior(self._suspects))
        if max(probabilities) >= REQUIRED_CONFIDENCE:  # from here on, the probes must show it without the suspects
            probabilities = _posterior(fits, self._prior(suspects=()))
        forecasts = _forecast(fits, probabilities)

        point = self._find_untried_suspect()
        belief = self._rank(fits)[0]
        if belief.confidence >= REQUIRED_CONFIDENCE:
            point = self._find_unconfirmed(belief.last_passing)
        if point is None:
            point = max(range(self.end), key=lambda each: forecasts[each].information * self._yield_of(each))
        if point == self.end:
            return point, 0.0
        return point, forecasts[point].pass_chance

    def _yield_of(self, point: int) -> float:
        """Return how many verdicts a probe is likely to give for each live call."""
        counts = self._counts[point]
        verdict_chance = (counts.judged + 2) / (counts.judged + counts.unjudged + 2)
        return verdict_chance / self._costs[point]

    def _find_untried_suspect(self) -> int | None:
        """Return a point on either side of a leading suspect that has not been probed yet."""
        for suspect in self._suspects[:_OPENING_SUSPECTS]:
            for point in (suspect, suspect + 1):
                if point < self.end and self._counts[point] == _ProbeCounts():
                    return point
        return None

    def _find_unconfirmed(self, last_passing: int) -> int | None:
        """Return a point that needs more verdicts before its counts bear a hypothesis out, or None if none does."""
        if last_passing >= 0 and self._counts[last_passing].judged < MIN_VERDICTS_PER_SIDE:
            return last_passing
        first_failing = last_passing + 1
        needed = MIN_VERDICTS_PER_SIDE
        if first_failing == 0:
            needed = MIN_VERDICTS_FROM_START
        elif first_failing == self.end:
            needed = _MIN_SCORES_OF_RECORDING
        counts = self._counts[first_failing]
        if counts.judged < needed or _has_many_unjudged(counts):
            return first_failing
        return None

    def _prior(self, suspects: Sequence[int]) -> list[float]:
        """Return the prior of each hypothesis, in the order of `_fit_all`."""
        shares = [1 / self.end] * self.end
        if suspects:
            shares = [share * (1 - _SHARE_OF_SUSPECTS) for share in shares]
            weights = [1 / rank for rank in range(1, len(suspects) + 1)]
            for suspect, weight in zip(suspects, weights, strict=True):
                shares[suspect] += _SHARE_OF_SUSPECTS * weight / sum(weights)
        return [_PRIOR_OF_NO_STEP, *((1 - _PRIOR_OF_NO_STEP) * share for share in shares)]

    def _fit_all(self) -> list[_Fit]:
        """Fit each hypothesis: that replays pass from no point, and that they pass up to each model call."""
        replayed = self._counts[: self.end]
        before = _ProbeCounts()
        after = _ProbeCounts(sum(each.passed for each in replayed), sum(each.failed for each in replayed))
        fits = [_fit(_ALWAYS_FAILING, before, after)]
        for point, counts in enumerate(replayed):
            before = _ProbeCounts(before.passed + counts.passed, before.failed + counts.failed)
            after = _ProbeCounts(after.passed - counts.passed, after.failed - counts.failed)
            if point == 0 or counts.judged:
                fits.append(_fit(_DROPS, before, after))
            else:  # no verdict tells this point from the one before
                fits.append(fits[-1])
        return fits


def _has_many_unjudged(counts: _ProbeCounts) -> bool:
    return counts.unjudged > _MAX_UNJUDGED_SHARE * (counts.judged + counts.unjudged)


def _fit(pairs: Sequence[_RatePair], before: _ProbeCounts, after: _ProbeCounts) -> _Fit:
    """Average the likelihood of the counts over the pairs of rates that a hypothesis allows."""
    logs = [_log_likelihood(pair.before, before) + _log_likelihood(pair.after, after) for pair in pairs]
    largest = max(logs)
    weights = [pair.weight * math.exp(log - largest) for pair, log in zip(pairs, logs, strict=True)]
    total = sum(weights)
    return _Fit(
        log_likelihood=largest + math.log(total / sum(pair.weight for pair in pairs)),
        before=sum(pair.before * weight for pair, weight in zip(pairs, weights, strict=True)) / total,
        after=sum(pair.after * weight for pair, weight in zip(pairs, weights, strict=True)) / total,
    )


def _log_likelihood(rate: float, counts: _ProbeCounts) -> float:
    return counts.passed * math.log(rate) + counts.failed * math.log(1 - rate)


def _posterior(fits: Sequence[_Fit], prior: Sequence[float]) -> list[float]:
    largest = max(fit.log_likelihood for fit in fits)
    weights = [share * math.exp(fit.log_likelihood - largest) for fit, share in zip(fits, prior, strict=True)]
    total = sum(weights)
    return [weight / total for weight in weights]


class _Forecast(NamedTuple):
    """What to expect from a probe of one point."""

    pass_chance: float
    information: float
    """The mutual information between its verdict and the hypothesis."""


def _forecast(fits: Sequence[_Fit], probabilities: Sequence[float]) -> list[_Forecast]:
    """Forecast a replay from each model call. Moving on by one point moves one hypothesis to its `after` side."""
    weighted = list(zip(fits, probabilities, strict=True))
    pass_chance = sum(probability * fit.before for fit, probability in weighted)
    noise = sum(probability * _entropy(fit.before) for fit, probability in weighted)
    forecasts = []
    for fit, probability in weighted[:-1]:
        pass_chance += probability * (fit.after - fit.before)
        noise += probability * (_entropy(fit.after) - _entropy(fit.before))
        forecasts.append(_Forecast(pass_chance, _entropy(pass_chance) - noise))
    return forecasts


def _entropy(chance: float) -> float:
    return -chance * math.log(chance) - (1 - chance) * math.log(1 - chance)
