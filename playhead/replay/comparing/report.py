"""What a comparison found, and how that is worked out from its runs."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from msgspec import Struct, field

from playhead.analysis.intervals import Interval, clustered_share, paired_difference, resampled_ratio, wilson
from playhead.replay.plan import Mode
from playhead.replay.report import EXITS, CallCounts, ChangedCall, RunFigures, Verdict, counts_of, worst
from playhead.schemas.events import EventData
from playhead.wire.translation.ask import RequestChange


class ComparisonTrial(Struct, frozen=True, kw_only=True):
    """One run on one model."""

    verdict: Verdict
    reason: str
    replay: str | None = None  # its own run
    answer_changed: bool = False
    turns: int = 0
    turns_agreed: int = 0
    changed_calls: list[ChangedCall] = field(default_factory=list)
    before: RunFigures | None = None
    after: RunFigures | None = None
    changes: list[RequestChange] = field(default_factory=list)
    unfired_mocks: list[str] = field(default_factory=list)
    is_a_chain: bool = False
    unfinished: bool = False  # it could not start, or a provider or the budget ended it
    passed: bool | None = None  # by --check; None if it did not judge
    recorded_passed: bool | None = None


class Compared(Struct, frozen=True):
    run: str
    title: str
    trial: ComparisonTrial
    control: ComparisonTrial | None = None


class Rate(Struct, frozen=True):
    hits: int
    of: int
    rate: float | None
    interval: Interval


class MetricRatio(Struct, frozen=True):
    """Over the runs that were conclusive, and of which both figures are known."""

    runs: int
    before: float
    after: float
    ratio: float | None
    interval: Interval | None


class RateDifference(Struct, frozen=True):
    """The candidate's rate beside another, on the runs that both had their say on."""

    candidate: Rate
    other: Rate
    difference: float
    interval: Interval


class SideEffect(Struct, frozen=True):
    run: str
    call: ChangedCall


class Comparison(EventData, frozen=True, kw_only=True, omit_defaults=False):
    KIND: ClassVar[str] = "comparison"

    id: str
    model: str
    mode: Mode
    side_effects: list[SideEffect]
    runs: int
    counts: CallCounts
    answer_changed: int  # of the runs that are the same
    agreement: Rate
    turn_agreement: Rate
    control: RateDifference | None
    control_counts: CallCounts | None
    success: RateDifference | None
    unjudged: int | None  # runs that `success` leaves out
    cost_usd: MetricRatio | None
    tokens: MetricRatio | None
    latency_ms: MetricRatio | None
    spent_usd: float | None
    spent_is_a_bound: bool
    resumed: int
    changes: list[RequestChange]
    notes: list[str]
    results: list[Compared]

    @property
    def exit_status(self) -> int:
        trials = [one.trial for one in self.results]
        is_wanting = self.unjudged or any(one.control and one.control.unfinished for one in self.results)
        failed = [1 for one in trials if one.passed is False]
        return worst([*(EXITS[one.verdict] for one in trials), *failed, 3 * bool(is_wanting)])


def summed(
    results: list[Compared],
    *,
    id: str,
    model: str,
    mode: Mode,
    is_checked: bool,
    spent_usd: float | None,
    spent_is_a_bound: bool,
    resumed: int,
) -> Comparison:
    trials, controls = [one.trial for one in results], [one.control for one in results if one.control]
    same = [trial.verdict == "same" for trial in trials]
    turns = [(trial.turns_agreed, trial.turns) for trial in trials if trial.turns]
    agreed, judged = sum(hits for hits, _ in turns), sum(count for _, count in turns)
    both = [(one.trial, one.control) for one in results if one.control and is_controlled(one)]
    passes = [(bool(one.passed), bool(one.recorded_passed)) for one in trials if is_judged(one)]
    asked = [set(trial.unfired_mocks) for trial in trials if trial.replay]
    notes = [f"the mock of {name} fired in no run" for name in sorted(set.intersection(*asked) if asked else ())]
    if failed := [one for one in controls if one.unfinished]:
        notes.append(f"the control could not finish {len(failed)} of the runs, which it leaves out: {failed[0].reason}")
    if chains := sum(trial.is_a_chain for trial in trials):
        notes.append(f"in {chains} of the runs, separate conversations were each judged on their recorded input")
    return Comparison(
        id=id,
        model=model,
        mode=mode,
        side_effects=[
            SideEffect(one.run, call) for one in results for call in one.trial.changed_calls if call.side_effects
        ],
        runs=len(results),
        counts=counts_of([trial.verdict for trial in trials]),
        answer_changed=sum(trial.verdict == "same" and trial.answer_changed for trial in trials),
        agreement=_rate(same),
        turn_agreement=Rate(agreed, judged, agreed / judged if judged else None, clustered_share(turns)),
        control=_against([(one.verdict == "same", other.verdict == "same") for one, other in both]),
        control_counts=counts_of([one.verdict for one in controls]) if controls else None,
        success=_against(passes),
        unjudged=len(trials) - len(passes) if is_checked else None,
        cost_usd=_shift(trials, FIGURES["cost_usd"]),
        tokens=_shift(trials, FIGURES["tokens"]),
        latency_ms=_shift(trials, FIGURES["latency_ms"]),
        spent_usd=spent_usd,
        spent_is_a_bound=spent_is_a_bound,
        resumed=resumed,
        changes=list(dict.fromkeys(change for trial in trials for change in trial.changes)),
        notes=notes,
        results=results,
    )


def is_controlled(one: Compared) -> bool:
    return bool(one.control and not (one.control.unfinished or one.trial.unfinished))


def is_judged(trial: ComparisonTrial) -> bool:
    """A model that went astray has no answer, which is a failure. One whose provider was down has none either way."""
    has_had_its_say = trial.passed is not None or (trial.verdict == "inconclusive" and not trial.unfinished)
    return has_had_its_say and trial.recorded_passed is not None


def _rate(hits: Sequence[bool]) -> Rate:
    return Rate(sum(hits), len(hits), share := sum(hits) / len(hits), wilson(share, len(hits)))


def _against(pairs: Sequence[tuple[bool, bool]]) -> RateDifference | None:
    if not pairs:
        return None
    candidate, other = _rate([one for one, _ in pairs]), _rate([one for _, one in pairs])
    return RateDifference(candidate, other, (candidate.hits - other.hits) / len(pairs), paired_difference(pairs))


def _tokens(figures: RunFigures) -> float | None:
    sent, made = figures.input_tokens, figures.output_tokens
    return None if sent is None or made is None else sent + made


_Figure = Callable[[RunFigures], float | None]
FIGURES: dict[str, _Figure] = {
    "cost_usd": lambda figures: figures.cost_usd,
    "tokens": _tokens,
    "latency_ms": lambda figures: figures.latency_ms,
}


def shift_in(trial: ComparisonTrial, figure: _Figure) -> tuple[float, float] | None:
    """After and before, if both are known."""
    if not (trial.after and trial.before) or trial.verdict == "inconclusive":
        return None
    after, before = figure(trial.after), figure(trial.before)
    return None if after is None or before is None else (after, before)


def _shift(trials: Sequence[ComparisonTrial], figure: _Figure) -> MetricRatio | None:
    if not (pairs := [pair for trial in trials if (pair := shift_in(trial, figure))]):
        return None
    after, before = sum(one for one, _ in pairs), sum(one for _, one in pairs)
    return MetricRatio(len(pairs), before, after, after / before if before else None, resampled_ratio(pairs))
