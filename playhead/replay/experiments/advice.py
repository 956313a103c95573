"""What to do about a variant. The advice is about what the baseline has, and the variant goes without."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.intervals import Interval
from playhead.analysis.paired import MOST_TASKS
from playhead.analysis.wording import counted
from playhead.replay.experiments.figures import Pair, success_differences
from playhead.replay.experiments.report import Change, Figures, Verdict

_NOTICEABLE = 0.05  # of the baseline's cost


@dataclass(frozen=True)
class Advisor:
    baseline: str
    variant: str
    min_gain: float
    same_requests: bool

    def advised(self, figures: Figures, tasks: Sequence[Sequence[Pair]]) -> Figures:
        verdict, words, more = self._advice(figures, tasks)
        return replace(figures, verdict=verdict, advice=f"{verdict.replace('_', ' ')}: {words}", more_tasks=more)

    def _advice(self, figures: Figures, tasks: Sequence[Sequence[Pair]]) -> tuple[Verdict, str, int | None]:
        spending, is_dearer = _spending(figures)
        if figures.successes is None:
            also = f" {self.variant} {spending}." * bool(spending)
            return "not_measured", f"success needs a check, or a column named expected.{also}", None
        if not (differences := success_differences(tasks)):
            return "not_established", "no task has a verdict on both sides.", None
        verdict = self._verdict(interval := differences.in_success(), is_dearer)
        extremes = (success_differences(tasks, wins) for wins in (True, False))
        if verdict != "not_established" and any(
            one and self._verdict(one.in_success(), is_dearer) != verdict for one in extremes
        ):
            return "not_established", "the trials that the check could not judge may turn the result. Mend it.", None
        if self.same_requests and interval[0] <= 0 <= interval[1]:
            doubt = f"{self.variant} sent the same requests as {self.baseline}, so its switch may do nothing"
            return "not_established", f"{doubt}. Check its spelling, and that the agent reads it.", None
        if verdict != "not_established":
            return verdict, self._reason(verdict, differences.mean, interval, spending), None
        enough = differences.tasks_until(lambda one: self._verdict(one, is_dearer) != "not_established")
        more = _rounded_up(enough - differences.tasks) if enough else None
        settling = f"About {counted(more, 'more task')} would" if more else f"Not even {MOST_TASKS:,} tasks would"
        span = f"anywhere from {points(-interval[0])} worse to {points(interval[1])} better than {self.baseline}"
        return verdict, f"{self.variant} is {span}{_and(spending)}. {settling} settle it.", more

    def _verdict(self, interval: Interval, is_dearer: bool) -> Verdict:
        """`interval` is of the variant less the baseline. What gains no success may yet earn its place by saving."""
        low, high = interval
        if low > 0:
            return "harmful"
        if low <= -self.min_gain:
            return "keep" if high < 0 else "not_established"
        if is_dearer:
            return "keep" if high < self.min_gain else "not_established"
        return "remove"

    def _reason(self, verdict: Verdict, mean: float, interval: Interval, spending: str) -> str:
        (low, high), variant, baseline, least = interval, self.variant, self.baseline, points(self.min_gain)
        if verdict == "harmful":
            return (
                f"what sets {baseline} apart does harm, since {variant} beats it by {points(mean)}"
                f"{_span(low, high)}{_and(spending)}. Use {variant}."
            )
        if verdict == "remove":
            return f"{variant} loses at most {points(-low)} (min_gain is {least}){_and(spending)}. Use {variant}."
        if low > -self.min_gain:
            return f"{variant} is within {least} of {baseline}, but {spending}. Stay with {baseline}."
        perhaps = f" The loss may yet be under min_gain, {least}." * (high > -self.min_gain)
        return f"{variant} loses {points(-mean)}{_span(-high, -low)}{_and(spending)}. Stay with {baseline}.{perhaps}"


def points(fraction: float) -> str:
    return f"{(number := in_points(fraction))} point{'s' * (number != '1')}"


def in_points(fraction: float) -> str:
    return f"{abs(100 * fraction):.1f}".removesuffix(".0")


def _span(low: float, high: float) -> str:
    return f" (95%: {in_points(low)} to {in_points(high)})"


def _and(spending: str) -> str:
    return f", and {spending}" * bool(spending)


def _spending(figures: Figures) -> tuple[str, bool]:
    """What it surely saves or adds, in words, and whether it is clearly dearer. Tokens stand in for an unknown cost."""
    is_priced = bool(figures.delta_cost_usd and figures.delta_cost_usd.baseline)
    change: Change | None = figures.delta_cost_usd if is_priced else figures.delta_tokens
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
