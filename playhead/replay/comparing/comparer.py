"""Runs a comparison: each recording on the new model and, as a control, on its own again."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import asdict, replace

from playhead.analysis.digests import label
from playhead.analysis.wording import counted
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.writer import JournalWriter
from playhead.proxy.live import UpstreamTransport
from playhead.proxy.neighbour import LocalServer
from playhead.replay.checker import judged
from playhead.replay.comparing.progress import CompareProgress
from playhead.replay.comparing.report import Compared, Comparison, ComparisonTrial, summed
from playhead.replay.engine.budget import SPENT, CostBudget
from playhead.replay.engine.costs import LikelyCost, cost_of_all
from playhead.replay.engine.engine import EngineReplay, live_config
from playhead.replay.plan import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.programs import passable
from playhead.replay.recordings import check_playable, first_message
from playhead.replay.replaying import store_report
from playhead.replay.report import ReplayReport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.jsontext import canonical
from playhead.schemas.recording import Recording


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
        asked = msgspec.to_builtins([plan, chosen, list(terms.check), config.upstreams, config.models])
        self._progress = CompareProgress(
            surroundings.home.comparisons / f"{label(canonical(asked))}.jsonl", terms.fresh
        )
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
