"""What a reader must know before trusting an experiment's figures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from playhead.analysis.wording import clipped, counted, listed
from playhead.replay.experiments.advice import points
from playhead.replay.experiments.progress import TrialRecord
from playhead.replay.experiments.report import Caveat, VariantMetrics, VariantReport
from playhead.replay.experiments.sameness import Sameness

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
