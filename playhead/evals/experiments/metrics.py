"""Whether a variant's switch changed anything that the models were asked.

What one trial's calls show beside its outcome: its modules, its models, and what it asked them.

A variant's figures, and its differences from the baseline. A task counts once, however often it was repeated.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.analysis.digests import label, without_the_clock
from playhead.analysis.formatting import clipped, error_text
from playhead.analysis.statistics import Differences
from playhead.evals.experiments.report import MetricDelta, Trial, VariantMetrics
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.schemas import jsontext
from playhead.schemas.apis import converses
from playhead.schemas.exchange import HALTS, LEFT, Exchange
from playhead.schemas.runs import Run, Step
from playhead.wire.requests import PromptReader

_LEAST_KNOWN = 0.9  # of the trials; with fewer, those that are known may be the cheap ones
_LEAST_SUCCESSES = 5  # tasks; below that, a ratio's interval means nothing

_Figure = Callable[[Trial], float | None]


class Pair(NamedTuple):
    baseline: Trial
    variant: Trial


def pairs_of(baseline: Iterable[Trial], variant: Iterable[Trial]) -> list[list[Pair]]:
    """By task."""
    partners, tasks = {(one.task, one.repeat): one for one in baseline}, defaultdict[str, list[Pair]](list)
    for trial in variant:
        if partner := partners.get((trial.task, trial.repeat)):
            tasks[trial.task].append(Pair(partner, trial))
    return list(tasks.values())


def figures_of(trials: Sequence[Trial], is_measured: bool) -> VariantMetrics:
    judged = [trial for trial in trials if trial.passed is not None]
    success, cost = _mean(judged, lambda one: one.passed), _mean(judged, lambda one: one.cost_usd)
    return VariantMetrics(
        tasks=len({trial.task for trial in trials}),
        trials=len(trials),
        successes=sum(bool(trial.passed) for trial in trials) if is_measured else None,
        crashed=sum(trial.ending == "crashed" for trial in trials),
        timed_out=sum(trial.ending == "timed_out" for trial in trials),
        unjudged=(len(trials) - len(judged)) * is_measured,
        success_rate=success,
        mean_seconds=_mean(trials, lambda one: one.seconds),
        mean_tokens=_mean(trials, lambda one: one.tokens),
        mean_cost_usd=_mean(trials, lambda one: one.cost_usd),
        cost_per_success=tidy(cost / success) if success and cost is not None else None,
    )


def with_differences(figures: VariantMetrics, tasks: Sequence[Sequence[Pair]]) -> VariantMetrics:
    success = success_differences(tasks)
    return replace(
        figures,
        paired_tasks=success.tasks if success else len(tasks) * (figures.successes is None),
        delta_success=tidy(success.mean) if success else None,
        interval=success.in_success() if success else None,
        delta_seconds=_change(tasks, lambda one: one.seconds),
        delta_tokens=_change(tasks, lambda one: one.tokens),
        delta_cost_usd=_change(tasks, lambda one: one.cost_usd),
        delta_cost_per_success=_change_per_success(tasks),
    )


def success_differences(tasks: Sequence[Sequence[Pair]], unjudged_win: bool | None = None) -> Differences | None:
    """With `unjudged_win`, each missing verdict is taken to go the variant's way, or the baseline's."""
    if unjudged_win is not None:
        tasks = [[Pair(_as(one, not unjudged_win), _as(other, unjudged_win)) for one, other in task] for task in tasks]
    means = _task_means(tasks, lambda one: one.passed)
    return Differences.of([variant - baseline for baseline, variant in means]) if means else None


def tidy(number: float) -> float:
    """Without the noise of adding floats."""
    return round(number, 12) + 0.0


def _as(trial: Trial, passed: bool) -> Trial:
    return trial if trial.passed is not None else replace(trial, passed=passed)


def _mean(trials: Sequence[Trial], figure: _Figure) -> float | None:
    tasks = defaultdict[str, list[float]](list)
    for trial in trials:
        if (value := figure(trial)) is not None:
            tasks[trial.task].append(value)
    is_known = tasks and sum(map(len, tasks.values())) >= _LEAST_KNOWN * len(trials)
    return tidy(fmean(map(fmean, tasks.values()))) if is_known else None


def _task_means(tasks: Sequence[Sequence[Pair]], figure: _Figure) -> list[tuple[float, float]]:
    """The baseline's and the variant's, over the pairs of which both are known."""
    means = []
    for task in tasks:
        values = ((figure(pair.baseline), figure(pair.variant)) for pair in task)
        if known := [(one, other) for one, other in values if one is not None and other is not None]:
            means.append((fmean(one for one, _ in known), fmean(other for _, other in known)))
    return means


def _change(tasks: Sequence[Sequence[Pair]], figure: _Figure) -> MetricDelta | None:
    means = _task_means(tasks, figure)
    if not means or len(means) < _LEAST_KNOWN**2 * len(tasks):
        return None
    before, after = fmean(one for one, _ in means), fmean(other for _, other in means)
    differences = Differences.of([other - one for one, other in means])
    return MetricDelta(tidy(differences.mean), differences.in_amount(max(before, after)), tidy(before))


def _change_per_success(tasks: Sequence[Sequence[Pair]]) -> MetricDelta | None:
    """A ratio of two means. Its interval comes from how far each task moves it, which is the delta method."""
    judged = [pairs for task in tasks if (pairs := [pair for pair in task if None not in (one.passed for one in pair)])]
    priced = [[pair for pair in task if None not in (one.cost_usd for one in pair)] for task in judged]
    costs, successes = _task_means(priced, lambda one: one.cost_usd), _task_means(priced, lambda one: one.passed)
    if not costs or len(costs) < _LEAST_KNOWN**2 * len(judged):
        return None
    ratios, pulls, fewest = [], [], len(costs)
    for side in (0, 1):
        if not (rate := fmean(one[side] for one in successes)):
            return None
        ratios.append(ratio := fmean(one[side] for one in costs) / rate)
        pulls.append([(cost[side] - ratio * won[side]) / rate for cost, won in zip(costs, successes, strict=True)])
        fewest = min(fewest, sum(bool(one[side]) for one in successes))
    differences = Differences.of([ratios[1] - ratios[0] + other - one for one, other in zip(*pulls, strict=True)])
    interval = differences.in_amount(max(ratios)) if fewest >= _LEAST_SUCCESSES else None
    return MetricDelta(tidy(differences.mean), interval, tidy(ratios[0]))


_UNLABELLED = "(no system prompt)"

# What a provider, a client or an agent makes up anew for each call or run.
_MADE_UP = re.compile(
    r'"(?:id|\w{1,30}_id|user|conversation|signature|thought_?[sS]ignature|encrypted_content|prompt_cache_key)"'
    r': ?"[^"]*"'
    r"|(?<![0-9a-f])[0-9a-f]{16,64}(?![0-9a-f])|/tmp/[\w.-]+|\btmp\w{8}\b"
)
_TOO_LONG = re.compile(r"(?i)context.{0,20}(?:length|window|size)|(?:prompt|input) is too long|input token count")


class TrialUsage(Struct, frozen=True, omit_defaults=True, kw_only=True):
    modules: dict[str, int] = field(default_factory=dict)  # model calls
    models: list[tuple[str, str]] = field(default_factory=list)  # as asked for, and as the reply named it
    setups: list[str] = field(default_factory=list)  # hashes of each module's prompt, tools and model
    calls: list[tuple[str, str]] = field(default_factory=list)  # hashes of each answered request, and of its reply
    cut_calls: int = 0  # whose tokens are not known, since they did not end
    size: int = 0  # of those requests, in bytes
    attempts: int = 0  # model calls, answered or not
    unused: list[str] = field(default_factory=list)  # the variant's mocks and replacements that found nothing


def traffic_of(run: Run, recording: Recording, edits: str, unused: list[str]) -> TrialUsage:
    """`edits` stands for what Playhead changed in the requests, which are recorded as the agent sent them."""
    steps = [step for step in run.steps if step.kind == "model"]
    reader, steady, titles = PromptReader(is_bounded=False), functools.cache(_steady), dict[str | None, str]()
    modules, models, setups, calls = Counter[str](), set[tuple[str, str]](), set[str](), list[tuple[str, str]]()
    size = 0
    for step in steps:
        if not (step.api and (call := recording.call(step.id))) or (step.error and not step.mocked):
            continue
        (exchange, body), asked = call, _asked_model(step, call[0])
        if not step.module and step.version not in titles:
            titles[step.version] = _title(reader, step, exchange, body)
        modules[step.module or titles[step.version]] += 1
        models |= {(asked, step.model)} if step.model and not step.mocked else set()
        way = label(exchange.sent_to or exchange.url, exchange.request.path, asked, edits)
        setups.add(label(step.module, step.version, way))
        size += sum(map(len, (*body.gaps, *body.pieces)))
        request = label(way, *map(steady, (*body.gaps, *body.pieces)))
        calls.append(
            (request, label(step.text, jsontext.canonical([[one.name, one.arguments] for one in step.tool_calls])))
        )
    return TrialUsage(
        modules=dict(modules),
        models=sorted(models),
        setups=sorted(setups),
        calls=sorted(calls),
        cut_calls=sum(map(_is_cut, steps)),
        size=size,
        attempts=len(steps),
        unused=unused,
    )


def provider_error_of(run: Run) -> str | None:
    """Of its last model call. A context that is too long is the agent's own doing."""
    last = next((step for step in reversed(run.steps) if step.kind == "model"), None)
    if not (last and last.error) or last.mocked or last.error.kind in (*LEFT, *HALTS):
        return None
    return None if _TOO_LONG.search(last.error.message) else error_text(last.status, last.error.message)


def spending_of(run: Run) -> tuple[int | None, float | None]:
    """Tokens and dollars. A call that was cut adds what is known of it; leaving out its trial would hide a dear one."""
    paid = [step for step in run.steps if step.is_billed and not step.mocked]
    whole = [step for step in paid if not _is_cut(step)]
    is_counted = all(step.usage.input_tokens is not None for step in whole)
    tokens = sum((step.usage.input_tokens or 0) + (step.usage.output_tokens or 0) for step in paid)
    cost = tidy(sum(step.cost_usd or 0.0 for step in paid))
    return tokens if is_counted else None, cost if all(step.cost_usd is not None for step in whole) else None


def _is_cut(step: Step) -> bool:
    return bool(step.error and (step.status or 0) < 300 and not step.mocked and step.usage.output_tokens is None)


def _asked_model(step: Step, exchange: Exchange) -> str:
    return (exchange.attempts[-1].model if exchange.attempts else None) or step.requested_model or ""


def _title(reader: PromptReader, step: Step, exchange: Exchange, body: SplitBody) -> str:
    if not converses(step.api):
        return "(embeddings)"
    first = reader.read(step.api, exchange.request, body).messages[:1]
    return (
        f"“{clipped(without_the_clock(first[0].text[:200]), 40)}”"
        if first and first[0].role == "system"
        else _UNLABELLED
    )


def _steady(part: bytes) -> str:
    return label(_MADE_UP.sub("", without_the_clock(part.decode("utf-8", "replace"))))


Sameness = Literal["equal", "equal_until_chance", "alike"]

_NOTICEABLE = 0.01  # of the requests' size


def sameness_of(pairs: Sequence[tuple[TrialUsage, TrialUsage]]) -> Sameness | None:
    """None if the variant shows in its requests.

    A model that answers one request in two ways makes all later requests differ, with no switch at all, and so does a
    prompt with something new in it each time. What then shows a switch is another module, prompt, tool or model, or
    requests of another size.
    """
    if not any(one.calls for pair in pairs for one in pair):
        return None
    unequal = [(one, other) for one, other in pairs if _requests(one) != _requests(other)]
    if not unequal:
        return "equal"
    ours, theirs = ({setup for pair in pairs for setup in pair[side].setups} for side in (0, 1))
    low, high = Differences.of([other.size - one.size for one, other in pairs]).in_amount(0)
    if ours != theirs or max(low, -high) > _NOTICEABLE * fmean(one.size for one, _ in pairs):
        return None
    return "equal_until_chance" if all(_parted_by_chance(*pair) for pair in unequal) else "alike"


def _requests(traffic: TrialUsage) -> list[str]:
    return [request for request, _ in traffic.calls]


def _parted_by_chance(one: TrialUsage, other: TrialUsage) -> bool:
    shared = {*_requests(one)} & {*_requests(other)}
    return any(request in shared for request, _ in {*one.calls} ^ {*other.calls})
