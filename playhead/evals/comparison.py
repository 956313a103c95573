"""The report of `playhead compare`, and how it is computed from the replays."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct, field

from playhead.analysis.formatting import format_cost, format_list
from playhead.analysis.statistics import (
    Differences,
    Interval,
    clustered_rate_interval,
    ratio_interval,
    wilson_interval,
)
from playhead.replay.budget import TotalCost
from playhead.replay.options import RECORDED, Mode
from playhead.replay.report import ChangedCall, RunFigures, Verdict, VerdictCounts, count_verdicts
from playhead.schemas.events import EventData
from playhead.schemas.routing import RequestChange

MetricName = Literal["cost_usd", "tokens", "latency_ms"]


class ComparisonTrial(Struct, frozen=True, kw_only=True):
    """The replay of one run on one model."""

    verdict: Verdict
    """`same`, `different` or `inconclusive`, as in a replay's report."""
    reason: str
    """Why it got that verdict, in one sentence."""
    replay: str | None = None
    """The id of the replay's own run. Null if the replay did not start."""
    answer_changed: bool = False
    """Whether any answer to the user differs from the recorded one."""
    turns: int = 0
    """How many turns were compared."""
    turns_agreed: int = 0
    """How many of those turns agree with the recording."""
    changed_calls: list[ChangedCall] = field(default_factory=list)
    """The tool calls that only the recording or only the replay has."""
    before: RunFigures | None = None
    """The totals of the recorded model calls that were sent again. Null if no call was sent again."""
    after: RunFigures | None = None
    """The totals of the live model calls. Null if there was none."""
    changes: list[RequestChange] = field(default_factory=list)
    """What Playhead changed in the requests to suit the model."""
    unfired_mocks: list[str] = field(default_factory=list)
    """The mocks and faults that applied to no call."""
    is_a_chain: bool = False
    """Whether the run has stages or sub-agents, each of which was judged on its recorded input."""
    unfinished: bool = False
    """Whether the replay could not start, or a provider's error, the budget or the timeout ended it or its judge."""
    simulated: bool = False
    """Whether the verdict and `passed` rest on a tool result or a user's turn that a model made up."""
    passed: bool | None = None
    """Whether the replay passed `--check` and the evaluators. Null if there are none, if the replay did not finish, or
    if they gave no verdict."""
    recorded_passed: bool | None = None
    """The same for the recorded run."""
    check_note: str = ""
    """Why the replay failed its checks, or else why the run is left out of `success`."""

    @property
    def lacked_tool_result(self) -> bool:
        """Whether the replay seems to have stopped at a new tool call, for which the recording has no result."""
        has_new_call = any(call.change == "added" for call in self.changed_calls)
        return self.verdict == "inconclusive" and not self.unfinished and has_new_call

    def before_and_after(self, name: MetricName) -> tuple[float | None, float | None]:
        """Return a figure of the recording and of the replay. Either is None if it is unknown."""
        metric = _METRICS[name]
        before = metric(self.before) if self.before else None
        after = metric(self.after) if self.after else None
        return before, after


class ComparedRun(Struct, frozen=True):
    """One recorded run and its replays."""

    run: str
    """The id of the recorded run."""
    title: str
    """The run's title."""
    trial: ComparisonTrial
    """Its replay on the new model."""
    control: ComparisonTrial | None = None
    """Its replay on the original model. Null without `--control`."""


class Rate(Struct, frozen=True):
    """A count out of a total, with a confidence interval."""

    hits: int
    """The count."""
    of: int
    """The total."""
    rate: float | None
    """`hits` divided by `of`. Null if the total is 0."""
    interval: Interval
    """The 95% interval of the rate."""


class MetricRatio(Struct, frozen=True):
    """How cost, tokens or latency changed, over the conclusive runs for which both values are known."""

    runs: int
    """How many runs are included."""
    before: float
    """The sum over the recordings."""
    after: float
    """The sum over the replays."""
    ratio: float | None
    """`after` divided by `before`. Null if `before` is 0."""
    interval: Interval | None
    """The 95% interval of the ratio. Null with fewer than two runs."""


class RateDifference(Struct, frozen=True):
    """The new model's rate beside the original model's, over the runs for which both have a result."""

    candidate: Rate
    """The rate of the new model."""
    other: Rate
    """The rate of the original model. In `control` it covers that model's replays, and in `success` its recorded
    answers.
    """
    difference: float
    """The first rate minus the second."""
    interval: Interval
    """The 95% interval of the difference."""


class SideEffect(Struct, frozen=True):
    """A changed call to a tool that has `side_effects` in the settings."""

    run: str
    """The id of the recorded run."""
    call: ChangedCall
    """The call that was added or removed."""
    simulated: bool = False
    """Whether the replay had a tool result or a user's turn that a model made up."""


class Comparison(EventData, frozen=True, kw_only=True, omit_defaults=False):
    """What `playhead compare --report` writes. It is also stored as an event of the kind `comparison`."""

    KIND: ClassVar[str] = "comparison"

    id: str
    """The comparison's id, which its replays have as the tag `comparison`."""
    model: str
    """The new model, as given to `--model`."""
    edited: list[str] = field(default_factory=list)
    """What the replays had edited, in words: the prompt, tools' descriptions or parameters."""
    mode: Mode
    """The value of `--mode`."""
    side_effects: list[SideEffect]
    """The changed calls to tools that have side effects."""
    runs: int
    """How many runs were compared."""
    counts: VerdictCounts
    """How many runs got each verdict on the new model."""
    answer_changed: int
    """How many of the `same` runs gave the user a different answer."""
    agreement: Rate
    """The share of all runs that are `same`. An inconclusive run counts as not the same."""
    turn_agreement: Rate
    """The share of the compared turns that agree."""
    control: RateDifference | None
    """The new model's agreement beside the original model's agreement with itself, over the runs that both finished.
    Null without `--control`, or if there is no such run."""
    control_counts: VerdictCounts | None
    """How many runs got each verdict on the original model. Null without `--control`."""
    success: RateDifference | None
    """How many replays pass `--check` and the evaluators, beside the recorded runs. Null if they judged no run."""
    unjudged: int | None
    """How many runs `success` leaves out, because either side did not finish or got no verdict. Null without
    `--check` and `--evaluator`."""
    cost_usd: MetricRatio | None
    """The cost in US dollars, before and after. Null if it is known for no run."""
    tokens: MetricRatio | None
    """Input plus output tokens, before and after. Null if they are known for no run."""
    latency_ms: MetricRatio | None
    """The time of the model calls in milliseconds, before and after. Null if it is known for no run."""
    spent_usd: float | None
    """What the comparison cost in US dollars, including before it was resumed. Null if that is unknown."""
    spent_is_a_bound: bool
    """Whether `spent_usd` is only an upper bound, because the cost of some calls is unknown."""
    spent_at_least_usd: float = 0.0
    """The part of the cost that is known."""
    resumed: int
    """How many runs were already done when the comparison was last resumed."""
    changes: list[RequestChange]
    """What Playhead changed in the requests to suit the model."""
    notes: list[str]
    """Caveats about the result."""
    results: list[ComparedRun]
    """The result of each run."""
    simulated: int = 0
    """How many runs have a verdict, on either model, that rests on a tool result or a user's turn that a model made up.
    The other figures include them."""

    @property
    def candidate(self) -> str:
        return describe_candidate(self.model, self.edited)

    @property
    def spent_text(self) -> str:
        return format_spent(self.spent_usd, self.spent_at_least_usd, self.spent_is_a_bound)

    @property
    def exit_status(self) -> int:
        if self.counts.different or any(result.trial.passed is False for result in self.results):
            return 1
        has_unfinished_control = any(result.control and result.control.unfinished for result in self.results)
        if self.counts.inconclusive or self.unjudged or has_unfinished_control:
            return 3
        return 0


def describe_candidate(model: str, edited: Sequence[str]) -> str:
    """Name what a comparison tries: a model, some edits, or both."""
    if not edited:
        return "The recorded model" if model == RECORDED else model
    if model == RECORDED:
        return f"An edit of {format_list(edited)}"
    return f"{model} with an edit of {format_list(edited)}"


def format_spent(spent_usd: float | None, at_least_usd: float, is_a_bound: bool) -> str:
    """Format what a comparison cost, or else the bounds that are known."""
    if not is_a_bound:
        return TotalCost(spent_usd, at_least_usd).text
    if at_least_usd:
        return f"at least {format_cost(at_least_usd)} and at most {format_cost(spent_usd)}"
    return f"at most {format_cost(spent_usd)}"


def build_comparison(
    results: list[ComparedRun],
    *,
    id: str,
    model: str,
    mode: Mode,
    has_check: bool,
    spent_usd: float | None,
    spent_is_a_bound: bool,
    resumed: int,
    spent_at_least_usd: float = 0.0,
    edited: Sequence[str] = (),
) -> Comparison:
    """Compute a comparison's figures from the result of each run."""
    trials = [result.trial for result in results]
    controls = [result.control for result in results if result.control]
    control_pairs = [(_is_same(result), _is_control_same(result)) for result in results if _both_finished(result)]
    check_pairs = [(_passed(result), _recording_passed(result)) for result in results if _was_checked(result)]

    side_effects = []
    changes = []
    for result in results:
        trial = result.trial
        side_effects += [
            SideEffect(result.run, call, trial.simulated) for call in trial.changed_calls if call.side_effects
        ]
        changes += trial.changes

    return Comparison(
        id=id,
        model=model,
        edited=list(edited),
        mode=mode,
        side_effects=side_effects,
        runs=len(results),
        counts=count_verdicts([trial.verdict for trial in trials]),
        answer_changed=sum(map(_only_answer_changed, results)),
        agreement=_run_rate([_is_same(result) for result in results]),
        turn_agreement=_turn_rate(trials),
        control=_rate_difference(control_pairs),
        control_counts=count_verdicts([control.verdict for control in controls]) if controls else None,
        success=_rate_difference(check_pairs),
        unjudged=len(results) - len(check_pairs) if has_check else None,
        cost_usd=_metric_ratio(trials, _cost),
        tokens=_metric_ratio(trials, _tokens),
        latency_ms=_metric_ratio(trials, _latency),
        spent_usd=spent_usd,
        spent_is_a_bound=spent_is_a_bound,
        spent_at_least_usd=spent_at_least_usd,
        resumed=resumed,
        changes=list(dict.fromkeys(changes)),
        notes=_build_notes(trials, controls),
        results=results,
        simulated=sum(map(_is_simulated, results)),
    )


def _build_notes(trials: Sequence[ComparisonTrial], controls: Sequence[ComparisonTrial]) -> list[str]:
    notes = []
    unfired = [set(trial.unfired_mocks) for trial in trials if trial.replay]
    if unfired:
        notes += [f"the mock of {name} never fired" for name in sorted(set.intersection(*unfired))]
    unfinished = [control for control in controls if control.unfinished]
    if unfinished:
        notes.append(
            f"the control could not finish {len(unfinished)} of the runs, so it leaves them out: {unfinished[0].reason}"
        )
    chains = sum(trial.is_a_chain for trial in trials)
    if chains:
        notes.append(f"{chains} of the runs had several conversations, and each was judged on its recorded input")
    return notes


def _run_rate(hits: Sequence[bool]) -> Rate:
    rate = sum(hits) / len(hits)
    return Rate(sum(hits), len(hits), rate, wilson_interval(rate, len(hits)))


def _turn_rate(trials: Sequence[ComparisonTrial]) -> Rate:
    agreed = sum(trial.turns_agreed for trial in trials)
    turns = sum(trial.turns for trial in trials)
    interval = clustered_rate_interval([(trial.turns_agreed, trial.turns) for trial in trials if trial.turns])
    return Rate(agreed, turns, agreed / turns if turns else None, interval)


def _rate_difference(pairs: Sequence[tuple[bool, bool]]) -> RateDifference | None:
    """Compare two rates. Each pair is one run's result on the new model and on the original one."""
    if not pairs:
        return None
    candidate = _run_rate([new for new, _ in pairs])
    other = _run_rate([original for _, original in pairs])
    differences = Differences.from_values([int(new) - int(original) for new, original in pairs])
    return RateDifference(candidate, other, differences.mean, differences.rate_interval())


_Metric = Callable[[RunFigures], float | None]


def _cost(figures: RunFigures) -> float | None:
    return figures.cost_usd


def _tokens(figures: RunFigures) -> float | None:
    if figures.input_tokens is None or figures.output_tokens is None:
        return None
    return figures.input_tokens + figures.output_tokens


def _latency(figures: RunFigures) -> float | None:
    return figures.latency_ms


_METRICS: dict[MetricName, _Metric] = {"cost_usd": _cost, "tokens": _tokens, "latency_ms": _latency}


def _after_and_before(trial: ComparisonTrial, metric: _Metric) -> tuple[float, float] | None:
    """Return a metric of the replay and of the recording, if the trial is conclusive and both are known."""
    if trial.verdict == "inconclusive" or trial.after is None or trial.before is None:
        return None
    after = metric(trial.after)
    before = metric(trial.before)
    if after is None or before is None:
        return None
    return after, before


def _metric_ratio(trials: Sequence[ComparisonTrial], metric: _Metric) -> MetricRatio | None:
    pairs = list(filter(None, (_after_and_before(trial, metric) for trial in trials)))
    if not pairs:
        return None
    after = sum(after for after, _ in pairs)
    before = sum(before for _, before in pairs)
    return MetricRatio(len(pairs), before, after, after / before if before else None, ratio_interval(pairs))


def _is_same(result: ComparedRun) -> bool:
    return result.trial.verdict == "same"


def _only_answer_changed(result: ComparedRun) -> bool:
    return _is_same(result) and result.trial.answer_changed


def _is_simulated(result: ComparedRun) -> bool:
    return result.trial.simulated or bool(result.control and result.control.simulated)


def _has_side_effects(result: ComparedRun) -> bool:
    return any(call.side_effects for call in result.trial.changed_calls)


def _both_finished(result: ComparedRun) -> bool:
    return result.control is not None and not result.control.unfinished and not result.trial.unfinished


def _is_control_same(result: ComparedRun) -> bool:
    return result.control is not None and result.control.verdict == "same" and _both_finished(result)


def _was_checked(result: ComparedRun) -> bool:
    """Return whether the run counts in `success`. A side that did not finish has no verdict."""
    return result.trial.passed is not None and result.trial.recorded_passed is not None


def _passed(result: ComparedRun) -> bool:
    return _was_checked(result) and bool(result.trial.passed)


def _recording_passed(result: ComparedRun) -> bool:
    return _was_checked(result) and bool(result.trial.recorded_passed)


class Selection(NamedTuple):
    """The runs behind one of a comparison's figures, which its page in the dashboard can list."""

    title: str
    includes: Callable[[ComparedRun], bool]


def _select_measured(noun: str, metric: _Metric) -> Selection:
    title = f"Runs whose {noun} is known on both sides"
    return Selection(title, lambda result: _after_and_before(result.trial, metric) is not None)


SELECTIONS = {
    "all": Selection("All runs", lambda result: True),
    "same": Selection("Runs with the same calls", _is_same),
    "answer_changed": Selection("Runs with the same calls and another answer", _only_answer_changed),
    "different": Selection("Runs that differ", lambda result: result.trial.verdict == "different"),
    "inconclusive": Selection("Inconclusive runs", lambda result: result.trial.verdict == "inconclusive"),
    "turns": Selection("Runs with a turn that was judged", lambda result: result.trial.turns > 0),
    "turns_agreed": Selection("Runs with a turn that agrees", lambda result: result.trial.turns_agreed > 0),
    "side_effects": Selection("Runs with a changed call that has side effects", _has_side_effects),
    "simulated": Selection("Runs with a verdict that rests on simulation", _is_simulated),
    "controlled": Selection("Runs that both models finished", _both_finished),
    "control_same": Selection("Runs in which the recorded model agrees with itself", _is_control_same),
    "judged": Selection("Runs that the check judged", _was_checked),
    "passed": Selection("Runs in which the candidate passed", _passed),
    "recorded_passed": Selection("Runs that passed as recorded", _recording_passed),
    "unjudged": Selection("Runs that the check did not judge", lambda result: not _was_checked(result)),
    "cost_usd": _select_measured("cost", _cost),
    "tokens": _select_measured("count of tokens", _tokens),
    "latency_ms": _select_measured("latency", _latency),
}
