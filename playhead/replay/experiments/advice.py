"""What to do about a variant.

A variant usually switches a part off. So a verdict such as `keep` or `remove` is about that part, not the variant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from playhead.analysis.intervals import Interval
from playhead.analysis.paired import MOST_TASKS, Differences
from playhead.analysis.wording import counted
from playhead.replay.experiments.figures import Pair, success_differences
from playhead.replay.experiments.report import Doubt, MetricDelta, VariantMetrics, Verdict

_NOTICEABLE = 0.01  # of the baseline's cost
_DOUBTS: dict[Doubt, str] = {
    "unjudged": "the trials that the check could not judge may turn the result. Mend it.",
    "provider": "the provider failed trials that may turn the result. The same command runs those again.",
    "no_success": "neither {variant} nor {baseline} solves the tasks. Look at a failed trial, and at the check.",
    "same_requests": (
        "{variant} sent the same requests as {baseline}, so its switch may do nothing. "
        "Check its spelling, and that the agent reads it."
    ),
    "no_calls": "no model call came through Playhead, so nothing shows that the switch of {variant} works.",
}

_Tasks = Sequence[Sequence[Pair]]


@dataclass(frozen=True)
class Advisor:
    baseline: str
    variant: str
    min_gain: float
    switch: Literal["same_requests", "no_calls"] | None = None  # why it may have done nothing

    def advised(self, figures: VariantMetrics, tasks: _Tasks) -> VariantMetrics:
        spending, is_dearer = _spending(figures)
        if figures.successes is None:
            also = f" {self.variant} {spending}." if spending else ""
            return _with(figures, "not_measured", f"success needs a check, or a column named expected.{also}")
        if not (differences := success_differences(tasks)):
            return _with(figures, "not_established", "no task has a verdict on both sides.")
        verdict = self._verdict(interval := differences.in_success(), is_dearer)
        if doubt := self._doubt(tasks, interval, is_dearer):
            words = _DOUBTS[doubt].format(variant=self.variant, baseline=self.baseline)
            return _with(replace(figures, doubt=doubt), "not_established", words)
        if verdict != "not_established":
            return _with(figures, verdict, self._reason(verdict, differences.mean, interval, spending, is_dearer))
        enough = differences.tasks_until(lambda one: self._verdict(one, is_dearer) != "not_established")
        more = _rounded_up(enough - differences.tasks) if enough else None
        settling = f"About {counted(more, 'more task')}" if more else f"Not even {MOST_TASKS:,} tasks"
        span = f"from {signed(interval[0])} to {signed(interval[1])} points against {self.baseline}"
        words = f"{self.variant} is anywhere {span}{_and(spending)}. {settling} would settle it, if they go like these."
        return _with(replace(figures, more_tasks=more), verdict, words)

    def _verdict(self, interval: Interval, is_dearer: bool) -> Verdict:
        """`interval` is of the variant less the baseline. What gains no success may yet earn its place by saving."""
        low, high = interval
        is_as_good = low > -self.min_gain
        if is_dearer and is_as_good and high < self.min_gain:
            return "keep"
        if low > 0:
            return "harmful"
        if is_as_good and not is_dearer:
            return "remove"
        return "keep" if high < 0 else "not_established"

    def _doubt(self, tasks: _Tasks, interval: Interval, is_dearer: bool) -> Doubt | None:
        """Pairs that fail for a reason outside the agent tie, and ties make an interval narrow."""

        def verdict_on(differences: Differences | None) -> Verdict | None:
            return differences and self._verdict(differences.in_success(), is_dearer)

        verdict, pairs = self._verdict(interval, is_dearer), [pair for task in tasks for pair in task]
        answered = [[pair for pair in task if not any(one.provider_error for one in pair)] for task in tasks]
        if verdict_on(success_differences(answered)) != verdict:
            return "provider"
        extremes = {verdict_on(success_differences(tasks, wins)) for wins in (True, False)}
        if verdict != "not_established" and extremes != {verdict}:
            return "unjudged"
        if not interval[0] <= 0 <= interval[1]:
            return None
        most_solved = max(sum(bool(pair[side].passed) for pair in pairs) for side in (0, 1))
        is_futile = not most_solved or (verdict != "not_established" and most_solved <= self.min_gain * len(pairs))
        return self.switch or ("no_success" if is_futile else None)

    def _reason(self, verdict: Verdict, mean: float, interval: Interval, spending: str, is_dearer: bool) -> str:
        (low, high), variant, baseline, least = interval, self.variant, self.baseline, points(self.min_gain)
        if verdict == "harmful":
            beats = f"{variant} beats {baseline} by {points(mean)}{_span(low, high)}{_and(spending)}"
            proviso = ", if that is worth its cost" if is_dearer else ""
            return f"{beats}, so what sets {baseline} apart does harm. Use {variant}{proviso}."
        if verdict == "remove":
            return f"{variant} loses at most {points(-low)} (min_gain is {least}){_and(spending)}. Use {variant}."
        if low > -self.min_gain:
            return f"{variant} is within {least} of {baseline}, but {spending}. Stay with {baseline}."
        perhaps = f" The loss may yet be under min_gain, {least}." if high > -self.min_gain else ""
        return f"{variant} loses {points(-mean)}{_span(-high, -low)}{_and(spending)}. Stay with {baseline}.{perhaps}"


def _with(figures: VariantMetrics, verdict: Verdict, words: str) -> VariantMetrics:
    return replace(figures, verdict=verdict, advice=f"{verdict.replace('_', ' ')}: {words}")


def signed(fraction: float) -> str:
    """In points."""
    return "0" if (number := in_points(fraction)) == "0" else "+-"[fraction < 0] + number


def points(fraction: float) -> str:
    return f"{(number := in_points(fraction))} point{'s' * (number != '1')}"


def in_points(fraction: float) -> str:
    return f"{abs(100 * fraction):.1f}".removesuffix(".0")


def _span(low: float, high: float) -> str:
    return f" (95%: {in_points(low)} to {in_points(high)})"


def _and(spending: str) -> str:
    return f", and {spending}" if spending else ""


def _spending(figures: VariantMetrics) -> tuple[str, bool]:
    """What it surely saves or adds, in words, and whether it is clearly dearer. Tokens stand in for an unknown cost."""
    is_priced = bool(figures.delta_cost_usd and figures.delta_cost_usd.baseline)
    change: MetricDelta | None = figures.delta_cost_usd if is_priced else figures.delta_tokens
    if not (change and change.interval and change.baseline) or change.interval[0] <= 0 <= change.interval[1]:
        return "", False
    share, is_more = abs(change.difference / change.baseline), change.difference > 0
    words = (
        f"costs {share:.0%} {'more' if is_more else 'less'}"
        if is_priced
        else f"uses {share:.0%} {'more' if is_more else 'fewer'} tokens"
    )
    return words, change.interval[0] > _NOTICEABLE * change.baseline


def _rounded_up(tasks: int) -> int:
    """To two digits."""
    step = 10 ** max(0, len(str(tasks)) - 2)
    return int(math.ceil(tasks / step) * step)
