"""What a reader must know before trusting an experiment's figures.

What to do about a variant.

A variant usually switches a part off. So a verdict such as `keep` or `remove` is about that part, not the variant.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from playhead.analysis.formatting import clipped, counted, listed
from playhead.analysis.statistics import MOST_TASKS, Differences, Interval
from playhead.evals.experiments.metrics import Pair, Sameness, success_differences
from playhead.evals.experiments.progress import TrialRecord
from playhead.evals.experiments.report import Caveat, Doubt, MetricDelta, VariantMetrics, VariantReport, Verdict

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


_FEW_TASKS = 50


def of_a_variant(
    name: str, baseline: str, found: VariantReport, done: Sequence[TrialRecord], sameness: Sameness | None
) -> Iterator[Caveat]:
    if sameness == "alike" and found.verdict == "remove":
        cause = "If a prompt has new text in each run, that would hide a mistyped switch"
        yield Caveat(
            "similar_requests", f"{name} differs from {baseline} in no module, prompt, tool or size. {cause}", name
        )
    elif sameness and sameness != "alike":
        until = ", until a model answered the same request in another way" * (sameness != "equal")
        is_felt = found.verdict in ("keep", "harmful")
        meaning = "its effect comes from outside the model calls" if is_felt else "its switch may be mistyped"
        yield Caveat("same_requests", f"{name} sent the same requests as {baseline}{until}: {meaning}", name)
    yield from _of_tiers(name, found)
    if found.unjudged:
        said = _commonest(one.trial.note for one in done if one.trial.passed is None)
        said += ". Mend it, and the same command judges those again"
        yield Caveat(
            "unjudged", f"{_some(found.unjudged, name, done)} got no verdict, and count for neither side: {said}", name
        )
    if failed := [one for one in done if one.trial.ending != "finished"]:
        how = " and ".join(
            f"{n} {what}" for n, what in ((found.crashed, "crashed"), (found.timed_out, "timed out")) if n
        )
        said = _commonest(one.trial.note for one in failed)
        yield Caveat("crashes", f"of {counted(len(done), 'trial')} of {name}, {how}: {said}", name)
    if errors := [one.trial.provider_error for one in done if one.trial.provider_error]:
        fault = "ended on a provider's error, which may be no fault of the variant"
        yield Caveat("provider", f"{_some(len(errors), name, done)} {fault}: {_commonest(errors)}", name)
    for unused in sorted(set.intersection(*({*one.traffic.unused} for one in done)) if done else ()):
        yield Caveat("unused_change", f"{unused} applied in no trial of {name}", name)


def _of_tiers(name: str, found: VariantReport) -> Iterator[Caveat]:
    if (overall := found.delta_success) is None:
        return
    for tier, figures in found.tiers.items():
        if figures.delta_success is None:
            continue
        size, is_sure = points(figures.delta_success), _is_established(figures)
        chance = ", which may be chance" * (not is_sure)
        if figures.delta_success < 0 and (overall > 0 or (is_sure and found.verdict != "keep")):
            lead = "wins" if overall > 0 else "holds up"
            yield Caveat(
                "tier_loses", f"{name} {lead} overall, but loses {size} on the tier {tier}{chance}", name, tier
            )
        elif figures.delta_success > 0 and overall <= 0 and is_sure:
            lead = "loses" if overall < 0 else "ties"
            yield Caveat("tier_wins", f"{name} {lead} overall, but wins {size} on the tier {tier}", name, tier)


def _is_established(figures: VariantMetrics) -> bool:
    """Whether its difference in success is more than chance."""
    return bool(figures.interval and not figures.interval[0] <= 0 <= figures.interval[1])


def of_the_models(done: Mapping[str, Sequence[TrialRecord]]) -> Iterator[Caveat]:
    said: dict[str, None] = {}
    for trials in done.values():
        served = defaultdict[str, Counter[str]](Counter)
        for asked, model in (pair for one in trials for pair in one.traffic.models):
            served[asked][model] += 1
        for asked, models in served.items():
            if len(models) > 1:
                versions = listed([clipped(model, 100) for model in sorted(models)])
                said[f"the model version changed midway: {clipped(asked, 100)} was answered by {versions}"] = None
    yield from (Caveat("changed", message) for message in said)


def of_the_traffic(done: Mapping[str, Sequence[TrialRecord]]) -> Iterator[Caveat]:
    trials = [one for some in done.values() for one in some]
    if silent := [name for name, some in done.items() if some and not any(one.traffic.attempts for one in some)]:
        cause = "If the agent sets base_url= itself, its calls go around Playhead, and around the budget"
        yield Caveat("no_calls", f"no model call of {listed(silent)} came through Playhead. {cause}")
    if near := sum(one.is_near for one in trials):
        advice = 'match = "last_line" or "contains" is more lenient'
        yield Caveat(
            "near_misses", f"{counted(near, 'failed answer')} had the expected text among other words; {advice}"
        )
    called = [one for one in trials if one.traffic.modules]
    if uncounted := sum(one.trial.tokens is None for one in called):
        advice = "for a Chat stream, set stream_usage = true under its upstream"
        yield Caveat("unknown_usage", f"the provider reported no tokens in {counted(uncounted, 'trial')}; {advice}")
    if unpriced := [one for one in called if one.trial.cost_usd is None and one.trial.tokens is not None]:
        priced = {model for one in called if one.trial.cost_usd is not None for _, model in one.traffic.models}
        models = sorted(
            {clipped(model, 100) for one in unpriced for _, model in one.traffic.models if model not in priced}
        )
        yield Caveat(
            "unknown_usage", f"cost is unknown without a price for {listed(models or ['a model'])} under [prices]"
        )
    if cut := sum(one.traffic.cut_calls for one in trials):
        yield Caveat("unknown_usage", f"tokens and cost leave out {counted(cut, 'call')} that never ended")


def of_the_sizes(baseline: VariantReport) -> Iterator[Caveat]:
    if 0 < baseline.tasks < _FEW_TASKS:
        yield Caveat(
            "few_tasks",
            f"with {counted(baseline.tasks, 'task')}, fewer than {_FEW_TASKS}, only a large effect can show",
        )
    for tier, figures in baseline.tiers.items():
        if figures.tasks < _FEW_TASKS:
            yield Caveat(
                "few_tasks",
                f"the tier {tier} has {counted(figures.tasks, 'task')}, fewer than {_FEW_TASKS}",
                None,
                tier,
            )


def _some(count: int, name: str, done: Sequence[TrialRecord]) -> str:
    return f"{count:,} of {counted(len(done), 'trial')} of {name}"


def _commonest(notes: Iterable[str]) -> str:
    return clipped(Counter(notes).most_common(1)[0][0], 200)
