"""Interprets an experiment's figures: a recommendation for each variant, and warnings about the figures' reliability.

A variant usually switches off a part of the agent. So `keep` and `remove` are about that part, not about the variant.
`VariantMetrics.verdict` and `VariantMetrics.doubt` state the rules, and `Caveat.kind` lists the warnings.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_count, format_list, shorten
from playhead.analysis.statistics import MAX_TASKS, Differences, Interval, includes_zero
from playhead.evals.experiments.metrics import PairedTasks, TrialPair, count_passed, filter_pairs, success_differences
from playhead.evals.experiments.progress import TrialRecord
from playhead.evals.experiments.report import Caveat, Doubt, Recommendation, Trial, VariantMetrics, VariantReport
from playhead.evals.experiments.traffic import RequestSimilarity

_FEW_TASKS = 50
_NOTICEABLE_COST_CHANGE = 0.01  # as a share of the baseline's cost

_DOUBT_EXPLANATIONS: dict[Doubt, str] = {
    "unjudged": "the trials that the check could not judge could change the result. Fix the check.",
    "provider": "the provider failed trials that could change the result. Run the same command again to retry them.",
    "no_success": "neither {variant} nor {baseline} solves the tasks. Look at a failed trial, and at the check.",
    "same_requests": (
        "{variant} sent the same requests as {baseline}, so its switch may do nothing. "
        "Check its spelling, and that the agent reads it."
    ),
    "no_calls": "no model call came through Playhead, so nothing shows that the switch of {variant} works.",
}


class _CostChange(NamedTuple):
    """A statistically clear change in a variant's cost."""

    text: str = ""  # such as "costs 20% less", or empty if there is no clear change
    costs_more: bool = False  # by a noticeable amount

    @property
    def clause(self) -> str:
        return f", and {self.text}" if self.text else ""


@dataclass(frozen=True)
class Advisor:
    """Advises on one variant, for all tasks or for a tier."""

    baseline: str
    variant: str
    min_gain: float
    switch_doubt: Doubt | None = None
    """Why the variant's switch may have done nothing. It matters only if no effect shows."""

    def advise(self, metrics: VariantMetrics, tasks: PairedTasks) -> VariantMetrics:
        """Return the figures with their verdict and advice filled in."""
        cost = _cost_change(metrics)
        if metrics.successes is None:
            explanation = "measuring success needs a check, or a column named expected."
            if cost.text:
                explanation += f" {self.variant} {cost.text}."
            return _with_advice(metrics, "not_measured", explanation)

        differences = success_differences(tasks)
        if differences is None:
            return _with_advice(metrics, "not_established", "no task was judged on both sides.")

        interval = differences.rate_interval()
        if doubt := self._find_doubt(tasks, interval, cost):
            explanation = _DOUBT_EXPLANATIONS[doubt].format(variant=self.variant, baseline=self.baseline)
            return _with_advice(replace(metrics, doubt=doubt), "not_established", explanation)

        verdict = self._decide(interval, cost)
        if verdict == "not_established":
            return self._ask_for_more_tasks(metrics, differences, cost)
        return _with_advice(metrics, verdict, self._explain(verdict, differences, cost))

    def _decide(self, interval: Interval, cost: _CostChange) -> Recommendation:
        """Choose a verdict from the interval of the variant's success minus the baseline's."""
        low, high = interval
        is_as_good = low > -self.min_gain
        if is_as_good and high < self.min_gain and cost.costs_more:
            return "keep"  # the part adds no success, but it saves money
        if low > 0:
            return "harmful"
        if is_as_good and not cost.costs_more:
            return "remove"
        if high < 0:
            return "keep"
        return "not_established"

    def _decide_on(self, tasks: PairedTasks, cost: _CostChange) -> Recommendation | None:
        differences = success_differences(tasks)
        if differences is None:
            return None
        return self._decide(differences.rate_interval(), cost)

    def _find_doubt(self, tasks: PairedTasks, interval: Interval, cost: _CostChange) -> Doubt | None:
        """Look for a reason not to trust the interval.

        Pairs that fail for a reason outside the agent are ties, and ties make an interval narrow.
        """
        verdict = self._decide(interval, cost)
        is_established = verdict != "not_established"
        if self._decide_on(filter_pairs(tasks, _has_no_provider_error), cost) != verdict:
            return "provider"

        best_case = self._decide_on(_assume_unjudged(tasks, variant_wins=True), cost)
        worst_case = self._decide_on(_assume_unjudged(tasks, variant_wins=False), cost)
        if is_established and not best_case == worst_case == verdict:
            return "unjudged"

        if not includes_zero(interval):
            return None
        if self.switch_doubt:
            return self.switch_doubt
        pairs = list(itertools.chain.from_iterable(tasks))
        solved = max(count_passed(pair.baseline for pair in pairs), count_passed(pair.variant for pair in pairs))
        if solved == 0 or (is_established and solved <= self.min_gain * len(pairs)):
            return "no_success"
        return None

    def _ask_for_more_tasks(
        self, metrics: VariantMetrics, differences: Differences, cost: _CostChange
    ) -> VariantMetrics:
        low, high = differences.rate_interval()
        explanation = (
            f"{self.variant} is anywhere from {format_signed_percentage(low)} to {format_signed_percentage(high)} "
            f"points compared with {self.baseline}{cost.clause}."
        )
        needed = differences.tasks_needed(lambda interval: self._decide(interval, cost) != "not_established")
        if needed is None:
            explanation += f" Not even {MAX_TASKS:,} tasks would settle it, if they turn out like these."
            return _with_advice(metrics, "not_established", explanation)
        more_tasks = _round_up_to_two_digits(needed - differences.tasks)
        explanation += f" About {format_count(more_tasks, 'more task')} would settle it, if they turn out like these."
        return _with_advice(replace(metrics, more_tasks=more_tasks), "not_established", explanation)

    def _explain(self, verdict: Recommendation, differences: Differences, cost: _CostChange) -> str:
        variant = self.variant
        baseline = self.baseline
        min_gain = format_points(self.min_gain)
        size = format_points(differences.mean)
        low, high = differences.rate_interval()

        if verdict == "harmful":
            finding = f"{variant} beats {baseline} by {size} {_format_interval(low, high)}{cost.clause}"
            condition = ", if that is worth its cost" if cost.costs_more else ""
            return f"{finding}, so what sets {baseline} apart does harm. Use {variant}{condition}."
        if verdict == "remove":
            return f"{variant} loses at most {format_points(low)} (min_gain is {min_gain}){cost.clause}. Use {variant}."
        if low > -self.min_gain:
            return f"{variant} is within {min_gain} of {baseline}, but {cost.text}. Stay with {baseline}."

        explanation = f"{variant} loses {size} {_format_interval(high, low)}{cost.clause}. Stay with {baseline}."
        if high > -self.min_gain:
            explanation += f" The loss may still be under min_gain, which is {min_gain}."
        return explanation


def _with_advice(metrics: VariantMetrics, verdict: Recommendation, explanation: str) -> VariantMetrics:
    return replace(metrics, verdict=verdict, advice=f"{verdict.replace('_', ' ')}: {explanation}")


def _has_no_provider_error(pair: TrialPair) -> bool:
    return not pair.baseline.provider_error and not pair.variant.provider_error


def _assume_unjudged(tasks: PairedTasks, variant_wins: bool) -> PairedTasks:
    """Give every unjudged trial the result that favors the variant, or, without `variant_wins`, the baseline."""

    def assume(trial: Trial, passed: bool) -> Trial:
        return replace(trial, passed=passed) if trial.passed is None else trial

    def assume_pair(pair: TrialPair) -> TrialPair:
        return TrialPair(assume(pair.baseline, not variant_wins), assume(pair.variant, variant_wins))

    return [list(map(assume_pair, pairs)) for pairs in tasks]


def _cost_change(metrics: VariantMetrics) -> _CostChange:
    """Compare the variant's cost with the baseline's. If the cost is unknown, compare tokens."""
    if metrics.delta_cost_usd and metrics.delta_cost_usd.baseline:
        delta = metrics.delta_cost_usd
        increase, decrease = "costs {:.0%} more", "costs {:.0%} less"
    elif metrics.delta_tokens and metrics.delta_tokens.baseline:
        delta = metrics.delta_tokens
        increase, decrease = "uses {:.0%} more tokens", "uses {:.0%} fewer tokens"
    else:
        return _CostChange()
    if delta.interval is None or includes_zero(delta.interval):
        return _CostChange()

    share = delta.difference / delta.baseline
    if share <= 0:
        return _CostChange(decrease.format(abs(share)))
    low, _ = delta.interval
    return _CostChange(increase.format(share), costs_more=low > _NOTICEABLE_COST_CHANGE * delta.baseline)


def _round_up_to_two_digits(number: int) -> int:
    step = 10 ** max(0, len(str(number)) - 2)
    return int(math.ceil(number / step) * step)


def format_percentage(fraction: float) -> str:
    """Format a fraction as a percentage, with no sign or unit: -0.125 becomes "12.5"."""
    return f"{abs(100 * fraction):.1f}".removesuffix(".0")


def format_signed_percentage(fraction: float) -> str:
    """Format a fraction as a signed percentage, as in "+12.5", "-3" or "0"."""
    size = format_percentage(fraction)
    if size == "0":
        return size
    return f"-{size}" if fraction < 0 else f"+{size}"


def format_points(fraction: float) -> str:
    """Format the size of a difference between rates, as in "12.5 points"."""
    size = format_percentage(fraction)
    return "1 point" if size == "1" else f"{size} points"


def _format_interval(nearer: float, farther: float) -> str:
    """Format the size of an effect, from the ends of an interval that lies on one side of zero."""
    return f"(95% interval: {format_percentage(nearer)} to {format_percentage(farther)})"


def similarity_caveats(
    name: str, baseline: str, report: VariantReport, similarity: RequestSimilarity
) -> Iterator[Caveat]:
    """Warn if a variant's switch does not show in its requests."""
    if similarity is RequestSimilarity.SIMILAR and report.verdict == "remove":
        message = (
            f"{name} has the same modules, prompts, tools and request sizes as {baseline}. "
            "If a prompt has new text in each run, that would hide a mistyped switch"
        )
        yield Caveat("similar_requests", message, name)
    if similarity.is_equal:
        message = f"{name} sent the same requests as {baseline}"
        if similarity is RequestSimilarity.EQUAL_UNTIL_RESPONSES_DIFFER:
            message += ", until a model answered the same request differently"
        if report.verdict in ("keep", "harmful"):
            message += ": its effect comes from outside the model calls"
        else:
            message += ": its switch may be mistyped"
        yield Caveat("same_requests", message, name)


def tier_caveats(name: str, report: VariantReport) -> Iterator[Caveat]:
    """Warn of each tier whose result goes against the variant's overall result."""
    overall = report.delta_success
    if overall is None:
        return
    for tier, metrics in report.tiers.items():
        if not metrics.delta_success or not metrics.interval:
            continue
        is_clear = not includes_zero(metrics.interval)
        effect = f"{format_points(metrics.delta_success)} on the tier {tier}"
        if not is_clear:
            effect += ", which may be chance"

        if metrics.delta_success < 0:
            if overall > 0:
                yield Caveat("tier_loses", f"{name} wins overall, but loses {effect}", name, tier)
            elif is_clear and report.verdict != "keep":
                yield Caveat("tier_loses", f"{name} holds up overall, but loses {effect}", name, tier)
        elif is_clear and overall <= 0:
            result = "loses" if overall < 0 else "ties"
            yield Caveat("tier_wins", f"{name} {result} overall, but wins {effect}", name, tier)


def trial_caveats(name: str, report: VariantReport, records: Sequence[TrialRecord]) -> Iterator[Caveat]:
    """Warn of a variant's trials that went wrong, and of its mocks and replacements that never applied."""
    trials = [record.trial for record in records]
    all_trials = f"{format_count(len(trials), 'trial')} of {name}"

    if report.unjudged:
        reason = _most_common(trial.note for trial in trials if trial.passed is None)
        message = (
            f"{report.unjudged:,} of {all_trials} got no verdict, and count for neither side: {reason}. "
            "Fix the check and run the same command again to judge them"
        )
        yield Caveat("unjudged", message, name)

    failures = []
    if report.crashed:
        failures.append(f"{report.crashed} crashed")
    if report.timed_out:
        failures.append(f"{report.timed_out} timed out")
    if failures:
        reason = _most_common(trial.note for trial in trials if trial.ending != "finished")
        yield Caveat("crashes", f"of {all_trials}, {' and '.join(failures)}: {reason}", name)

    errors = [trial.provider_error for trial in trials if trial.provider_error]
    if errors:
        message = f"{len(errors):,} of {all_trials} ended on a provider's error, which may not be the variant's fault"
        yield Caveat("provider", f"{message}: {_most_common(errors)}", name)

    if records:
        never_applied = set.intersection(*(set(record.traffic.unused) for record in records))
        for change in sorted(never_applied):
            yield Caveat("unused_change", f"{change} applied in no trial of {name}", name)


def model_version_caveats(records_by_variant: Mapping[str, Sequence[TrialRecord]]) -> list[Caveat]:
    """Warn if, within one variant, requests for the same model were answered by different versions of it."""
    messages = []
    for records in records_by_variant.values():
        for requested, versions in _model_versions(records).items():
            if len(versions) > 1:
                names = format_list([shorten(version, 100) for version in sorted(versions)])
                messages.append(f"the model version changed midway: {shorten(requested, 100)} was answered by {names}")
    return [Caveat("changed", message) for message in dict.fromkeys(messages)]


def _model_versions(records: Iterable[TrialRecord]) -> dict[str, set[str]]:
    """Map each requested model to the names that its responses gave."""
    versions = defaultdict[str, set[str]](set)
    for record in records:
        for requested, version in record.traffic.models:
            versions[requested].add(version)
    return versions


def responding_models(records: Iterable[TrialRecord]) -> set[str]:
    """Return the model versions that responded in these trials."""
    return set[str]().union(*_model_versions(records).values())


def measurement_caveats(records_by_variant: Mapping[str, Sequence[TrialRecord]]) -> Iterator[Caveat]:
    """Warn of what Playhead could not see, or may have judged too strictly."""
    unseen = [name for name, records in records_by_variant.items() if records and not has_model_calls(records)]
    if unseen:
        message = (
            f"no model call of {format_list(unseen)} came through Playhead. "
            "If the agent sets base_url= itself, its calls bypass Playhead and the budget"
        )
        yield Caveat("no_calls", message)

    records = list(itertools.chain.from_iterable(records_by_variant.values()))
    near_misses = sum(record.is_near for record in records)
    if near_misses:
        message = (
            f"{format_count(near_misses, 'failed answer')} had the expected text among other words; "
            'match = "last_line" or "contains" is more lenient'
        )
        yield Caveat("near_misses", message)
    yield from _usage_caveats(records)


def has_model_calls(records: Iterable[TrialRecord]) -> bool:
    """Return whether any model call of these trials came through Playhead, successful or not."""
    return any(record.traffic.attempts for record in records)


def _usage_caveats(records: Sequence[TrialRecord]) -> Iterator[Caveat]:
    with_calls = [record for record in records if record.traffic.modules]
    with_tokens = [record for record in with_calls if record.trial.tokens is not None]
    if len(with_tokens) < len(with_calls):
        message = (
            f"the provider reported no tokens in {format_count(len(with_calls) - len(with_tokens), 'trial')}; "
            "for a Chat stream, set stream_usage = true under its upstream"
        )
        yield Caveat("unknown_usage", message)

    unpriced = [record for record in with_tokens if record.trial.cost_usd is None]
    if unpriced:
        priced = [record for record in with_calls if record.trial.cost_usd is not None]
        models = sorted({shorten(model, 100) for model in responding_models(unpriced) - responding_models(priced)})
        names = format_list(models or ["a model"])
        yield Caveat("unknown_usage", f"the cost is unknown without a price for {names}; add one under [prices]")

    cut_calls = sum(record.traffic.cut_calls for record in records)
    if cut_calls:
        yield Caveat("unknown_usage", f"tokens and cost leave out {format_count(cut_calls, 'call')} that never ended")


def sample_size_caveats(baseline: VariantReport) -> Iterator[Caveat]:
    """Warn if the experiment, or a tier, has too few tasks to show a small effect."""
    if 0 < baseline.tasks < _FEW_TASKS:
        tasks = format_count(baseline.tasks, "task")
        yield Caveat("few_tasks", f"with {tasks}, fewer than {_FEW_TASKS}, only a large effect can show")
    for tier, metrics in baseline.tiers.items():
        if metrics.tasks < _FEW_TASKS:
            tasks = format_count(metrics.tasks, "task")
            yield Caveat("few_tasks", f"the tier {tier} has {tasks}, fewer than {_FEW_TASKS}", tier=tier)


def _most_common(notes: Iterable[str]) -> str:
    [(note, _)] = Counter(notes).most_common(1)
    return shorten(note, 200)
