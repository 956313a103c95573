"""Runs a comparison: each recording on the new model and, as a control, on its own again.

Which of a comparison's runs each of its numbers counts.

What an unfinished comparison has done and spent, so that the same command goes on where it was interrupted.

What a comparison found, and how that is worked out from its runs.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from playhead.analysis.formatting import counted
from playhead.analysis.statistics import Interval, clustered_share, paired_difference, resampled_ratio, wilson
from playhead.evals.batch import append_line, lines_in
from playhead.evals.resume import find_comparison_progress
from playhead.evals.scorers import judged
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.writer import JournalWriter
from playhead.proxy.local_server import LocalServer
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.engine.budget import SPENT, CostBudget, LikelyCost, cost_of_all
from playhead.replay.engine.engine import EngineReplay, live_config
from playhead.replay.options import RECORDED, Mode, ReplayContext, ReplayOptions
from playhead.replay.recordings import check_playable, first_message
from playhead.replay.report import EXITS, CallCounts, ChangedCall, ReplayReport, RunFigures, Verdict, counts_of, worst
from playhead.replay.run import store_report
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import EventData
from playhead.schemas.exchange import new_id, now
from playhead.session.process import passable
from playhead.wire.providers.base import RequestChange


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


class _CompareProgressLine(Struct, omit_defaults=True):
    id: str = ""
    spent: float = 0.0
    unknown: int = 0
    run: str = ""
    is_control: bool = False
    trial: ComparisonTrial | None = None


class CompareProgress:
    def __init__(self, path: Path, is_fresh: bool) -> None:
        self._path = path
        lines = [] if is_fresh else list(lines_in(path, _CompareProgressLine))
        self.id = next((line.id for line in lines if line.id), None) or new_id()
        self.spent = sum(line.spent for line in lines)
        self.unknown = sum(line.unknown for line in lines)  # calls
        self.done = {(line.run, line.is_control): line.trial for line in lines if line.trial}

    def begin(self) -> None:
        if not (self.done or self.spent or self.unknown):
            self.remove()
        append_line(self._path, _CompareProgressLine(id=self.id))

    def note_spending(self, amount: float, unknown: int) -> None:
        self.spent, self.unknown = self.spent + amount, self.unknown + unknown
        append_line(self._path, _CompareProgressLine(spent=amount, unknown=unknown))

    def note_trial(self, run: str, is_control: bool, trial: ComparisonTrial) -> None:
        append_line(self._path, _CompareProgressLine(run=run, is_control=is_control, trial=trial))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class Selection(NamedTuple):
    title: str
    has: Callable[[Compared], object]


def _measured(title: str, name: str) -> Selection:
    return Selection(f"Runs whose {title} is known on both sides", lambda one: shift_in(one.trial, FIGURES[name]))


SELECTIONS = {
    "all": Selection("All runs", lambda one: True),
    "same": Selection("Runs with the same calls", lambda one: one.trial.verdict == "same"),
    "answer_changed": Selection(
        "Runs with the same calls and another answer",
        lambda one: one.trial.verdict == "same" and one.trial.answer_changed,
    ),
    "different": Selection("Runs that differ", lambda one: one.trial.verdict == "different"),
    "inconclusive": Selection("Inconclusive runs", lambda one: one.trial.verdict == "inconclusive"),
    "turns": Selection("Runs with a turn that was judged", lambda one: one.trial.turns),
    "side_effects": Selection(
        "Runs with a changed call that has side effects",
        lambda one: any(call.side_effects for call in one.trial.changed_calls),
    ),
    "controlled": Selection("Runs that both models finished", is_controlled),
    "control_same": Selection(
        "Runs in which the recorded model agrees with itself",
        lambda one: is_controlled(one) and one.control and one.control.verdict == "same",
    ),
    "judged": Selection("Runs that the check judged", lambda one: is_judged(one.trial)),
    "passed": Selection("Runs in which the candidate passed", lambda one: is_judged(one.trial) and one.trial.passed),
    "recorded_passed": Selection(
        "Runs that passed as recorded", lambda one: is_judged(one.trial) and one.trial.recorded_passed
    ),
    "unjudged": Selection("Runs that the check did not judge", lambda one: not is_judged(one.trial)),
    "cost_usd": _measured("cost", "cost_usd"),
    "tokens": _measured("count of tokens", "tokens"),
    "latency_ms": _measured("latency", "latency_ms"),
}


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    control: bool = False
    check: Sequence[str] = ()
    budget: float | None = None
    jobs: int = 4
    fresh: bool = False
    selection: Sequence[object] = ()  # how the runs were chosen, if not one by one


class Estimate(LikelyCost, frozen=True, kw_only=True):
    """If each model takes as many turns and tokens as the recorded one did."""

    runs: int
    resumed: int


@dataclass(frozen=True)
class _CompareJob:
    run: str
    is_control: bool
    replay: EngineReplay
    task: str


class CompareRunner:
    """Raises PlayheadError if no run can be compared."""

    def __init__(
        self, recordings: Sequence[Recording], plan: ReplayOptions, terms: CompareOptions, surroundings: ReplayContext
    ) -> None:
        plan.check()
        self._plan, self._terms, self._surroundings = plan, terms, surroundings
        self._config = config = live_config(surroundings)
        chosen = list(terms.selection) or sorted(recording.run for recording in recordings)
        path = find_comparison_progress(surroundings.home.comparisons, plan, chosen, terms.check, config)
        self._progress = CompareProgress(path, terms.fresh)
        self._titles: dict[str, str] = {}
        self._trials: dict[tuple[str, bool], ComparisonTrial] = {}
        self._jobs: list[_CompareJob] = []
        self._resumed = 0
        control = ReplayOptions(model=RECORDED, only=plan.only, mode=plan.mode, mocks=plan.mocks, ignore=plan.ignore)
        plans = {False: plan, True: control} if terms.control else {False: plan}  # by whether it is the control's
        for recording in recordings:
            for is_control, own in plans.items():
                self._prepare(recording, is_control, own)
        for is_control in plans:
            refused = [trial for (_, kind), trial in self._trials.items() if kind == is_control and not trial.replay]
            if len(refused) == len(self._titles):
                raise PlayheadError("--control: " * is_control + refused[0].reason)

    def _prepare(self, recording: Recording, is_control: bool, plan: ReplayOptions) -> None:
        key = recording.run, is_control
        tags = {"comparison": self._progress.id, "arm": "control" if is_control else "candidate"}
        self._titles.setdefault(recording.run, "")
        try:
            check_playable(recording)
            replay = EngineReplay(recording, plan, self._surroundings, self._config, tags)
        except PlayheadError as error:
            self._trials[key] = ComparisonTrial(verdict="inconclusive", reason=str(error), unfinished=True)
            return
        self._titles[recording.run] = replay.judged.title[:200]
        if done := self._progress.done.get(key):
            self._trials[key] = done
            self._resumed += not is_control
        else:
            self._jobs.append(_CompareJob(*key, replay, passable(first_message(recording))))

    @property
    def to_do(self) -> int:
        return len(self._jobs)

    def estimate(self) -> Estimate:
        cost = cost_of_all([call for job in self._jobs for call in job.replay.likely_calls()])
        return Estimate(**asdict(cost), runs=len(self._titles), resumed=self._resumed)

    def check_budget(self, estimate: Estimate) -> None:
        if self._terms.budget is not None and estimate.unpriced:
            model = estimate.unpriced[0]
            raise PlayheadError(
                f'--budget cannot hold, since no price is known for {model}. Add it under [prices."{model}"].'
            )

    def run(self, each: Callable[[], None]) -> Comparison:
        """`each` is called when a replay has ended."""
        progress = self._progress
        progress.begin()
        budget = CostBudget(self._terms.budget, self._config, progress)
        with JournalWriter(self._surroundings.home, self._config.journal.max_bytes) as journal:
            asyncio.run(self._run_all(journal, budget, each))
            results = [
                Compared(run, title, self._trials[run, False], self._trials.get((run, True)))
                for run, title in self._titles.items()
            ]
            comparison = summed(
                results,
                id=progress.id,
                model=self._plan.model or "",
                mode=self._plan.mode,
                is_checked=bool(self._terms.check),
                spent_usd=None if progress.unknown and budget.ceiling is None else round(progress.spent, 10),
                spent_is_a_bound=bool(progress.unknown and budget.ceiling),
                resumed=self._resumed,
            )
            if left := sum(self._trials[job.run, job.is_control].unfinished for job in self._jobs):
                higher = " with a higher --budget" * budget.has_run_out
                note = f"{counted(left, 'replay')} could not finish; the same command{higher} does only those"
                comparison = replace(comparison, notes=[note, *comparison.notes])
            journal.append(EventEntry(comparison.as_event(None, now(), comparison.id)))
        if not left:
            progress.remove()
        return comparison

    async def _run_all(self, journal: Sink, budget: CostBudget, each: Callable[[], None]) -> None:
        live, jobs = UpstreamTransport(LocalServer.find(self._surroundings.home)), iter(self._jobs)

        async def work() -> None:
            for job in jobs:
                self._trials[job.run, job.is_control] = await self._trial(job, live, journal, budget)
                each()

        try:
            await asyncio.gather(*(work() for _ in range(self._terms.jobs)))
        finally:
            await live.close()

    async def _trial(
        self, job: _CompareJob, live: UpstreamTransport, journal: Sink, budget: CostBudget
    ) -> ComparisonTrial:
        estimate = sum(call.cost_usd or 0.0 for call in job.replay.likely_calls()) if budget.ceiling else 0.0
        async with budget.room_for(estimate) as may_start:
            if not may_start:
                return ComparisonTrial(verdict="inconclusive", reason=SPENT, unfinished=True)
            replayed = await job.replay.play_on(live, journal, budget)
        report, is_unfinished = replayed.report, replayed.is_unfinished
        store_report(journal, report, self._config)
        trial = _trial_of(report, job.replay.is_a_chain, is_unfinished)
        if self._terms.check and not job.is_control:
            passed = None if report.verdict == "inconclusive" else await self._judged(job, report.text)
            trial = replace(trial, passed=passed, recorded_passed=await self._judged(job, report.recorded_text))
        if not is_unfinished:
            self._progress.note_trial(job.run, job.is_control, trial)
        return trial

    async def _judged(self, job: _CompareJob, answer: str) -> bool | None:
        environment = {**self._surroundings.environment, "PLAYHEAD_TASK": job.task, "PLAYHEAD_REPLAY_OF": job.run}
        return await asyncio.to_thread(judged, self._terms.check, answer, environment)


def _trial_of(report: ReplayReport, is_a_chain: bool, unfinished: bool) -> ComparisonTrial:
    shared = {
        name: getattr(report, name)
        for name in ComparisonTrial.__struct_fields__
        if name in ReplayReport.__struct_fields__
    }
    return ComparisonTrial(**shared, replay=report.run, is_a_chain=is_a_chain, unfinished=unfinished)
