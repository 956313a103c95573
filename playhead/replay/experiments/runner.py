"""Runs an experiment's trials in their order, some at a time, until they are done, the budget ends or it is stopped."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.journal.entries import EventEntry, Sink
from playhead.journal.writer import JournalWriter
from playhead.proxy.steering import TransportStack
from playhead.proxy.switchboard import SharedListener
from playhead.replay.experiments.budget import ExperimentBudget, unpriced
from playhead.replay.experiments.experiment import Experiment, PlannedTrial
from playhead.replay.experiments.processes import Processes
from playhead.replay.experiments.progress import ExperimentProgress, TrialAverage, TrialRecord
from playhead.replay.experiments.report import ExperimentReport
from playhead.replay.experiments.summary import report_of
from playhead.replay.experiments.trials import TrialRunner
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import Usage

_LOOK_SECONDS = 0.1
_LONGEST_OUTAGE = 10  # trials
_INTERIM_REPORTS, _INTERIM_SECONDS = 20, 3.0


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """What may differ from one sitting of an experiment to the next."""

    jobs: int
    budget: float | None = None
    limit: int | None = None  # tasks
    dashboard: str = ""


def rounds_left(
    experiment: Experiment, progress: ExperimentProgress, limit: int | None
) -> Iterator[list[PlannedTrial]]:
    """Among them are the trials that got no verdict, and those that their provider failed."""
    chosen: set[str] = set()
    for slots in experiment.rounds():
        if limit is None or len(chosen) < limit:
            chosen.add(slots[0].task.id)
        left = [slot for slot in slots if not _is_settled(progress.done.get(slot.key), experiment)]
        if left and slots[0].task.id in chosen:
            yield left


def _is_settled(done: TrialRecord | None, experiment: Experiment) -> bool:
    return bool(done and not done.trial.provider_error and (done.trial.passed is not None or not experiment.measure))


class ExperimentRunner:
    def __init__(self, experiment: Experiment, progress: ExperimentProgress, terms: ExperimentOptions) -> None:
        self._experiment, self._progress, self._terms = experiment, progress, terms
        # What a provider failed goes last: it may refuse the same tasks again, and that would look like an outage.
        self._rounds = sorted(
            rounds_left(experiment, progress, terms.limit),
            key=lambda slots: all(
                slot.key in progress.done and progress.done[slot.key].trial.provider_error for slot in slots
            ),
        )
        self.to_do = sum(map(len, self._rounds))
        self.problem: str | None = None  # why it could not go on
        self._resumed = len(progress.done)
        self._budget = ExperimentBudget(terms.budget, progress)
        self._processes = Processes(experiment.folder)
        self._running: dict[Future[TrialRecord | None], PlannedTrial] = {}
        self._costs: defaultdict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))  # by variant: sum and count
        self._ends_at: float | None = None
        self._outage: list[str] = []  # the errors of the latest trials, while the provider fails them all
        self._next_report = 0.0, 0.0  # not before this time, and this many trials
        for done in progress.done.values():
            self._count(done)
        for arm in experiment.arms if terms.budget else ():
            if arm.model and arm.price_of(Usage(1, 1)) is None:
                raise PlayheadError(unpriced(arm.model))

    def stop(self, seconds: float) -> None:
        """From a signal's handler. No trial starts any more, and those under way have this long."""
        self._ends_at = min(self._ends_at or float("inf"), time.monotonic() + seconds)

    def run(self, each: Callable[[TrialRecord], None]) -> ExperimentReport:
        experiment, progress, first = self._experiment, self._progress, self._experiment.arms[0]
        home = experiment.surroundings.home
        progress.begin()
        with contextlib.ExitStack() as stack:
            journal = stack.enter_context(JournalWriter(home, experiment.config.journal.max_bytes))
            steering = stack.enter_context(TransportStack(home, first.wiring.environment, "", experiment.file.tags))
            steering.adopt(first.config)
            board = stack.enter_context(SharedListener(self._close))
            stack.enter_context(self._processes)
            pool = stack.enter_context(ThreadPoolExecutor(self._terms.jobs))
            stack.callback(self._processes.stop)
            trials = TrialRunner(experiment, progress, self._budget, self._processes, board, steering, journal)
            self._store(journal, "its trials have only begun")
            for slot in self._due(lambda: self._collect(journal, each)):
                self._running[pool.submit(trials.run, slot)] = slot
            while self._running:
                self._collect(journal, each)
            report = self._store(journal, self._why_unfinished())
        if report.complete:
            progress.finish(
                {name: TrialAverage(one.mean_seconds, one.mean_cost_usd) for name, one in report.variants.items()}
            )
        return report

    async def _close(self) -> None:
        for arm in self._experiment.arms:
            await arm.live.close()

    def _due(self, wait_a_little: Callable[[], None]) -> Iterator[PlannedTrial]:
        """A round starts only if all of it is likely to fit the budget, since half of a pair is paid in vain."""
        for slots in self._rounds:
            while self._running and (self._is_blind or not self._fits(slots)):
                wait_a_little()
            self._budget.has_run_out |= not self._fits(slots)
            for slot in slots:
                # Under a budget, the first trial runs alone, to show what one costs.
                while len(self._running) >= (1 if self._terms.budget and not self._costs else self._terms.jobs):
                    wait_a_little()
                if self._ends_at or self.problem or self._budget.has_run_out or self._is_down:
                    return
                yield slot

    @property
    def _is_blind(self) -> bool:
        """Whether there is a budget, and a variant whose cost is not known yet."""
        return bool(self._terms.budget) and len(self._costs) < len(self._experiment.arms)

    @property
    def _is_down(self) -> bool:
        return len(self._outage) >= max(_LONGEST_OUTAGE, 2 * len(self._experiment.arms))

    def _fits(self, slots: list[PlannedTrial]) -> bool:
        means = {name: total / count for name, (total, count) in self._costs.items()}
        unpaid = (slot for slot in (*self._running.values(), *slots) if not self._needs_only_its_check(slot))
        need = sum(means.get(slot.arm.name, max(means.values(), default=0.0)) for slot in unpaid)
        return not need or self._budget.has_room_for(need)

    def _needs_only_its_check(self, slot: PlannedTrial) -> bool:
        return (done := self._progress.done.get(slot.key)) is not None and done.stdout is not None

    def _count(self, done: TrialRecord) -> None:
        total, count = self._costs[done.trial.variant]
        self._costs[done.trial.variant] = total + (done.trial.cost_usd or 0.0), count + 1

    def _collect(self, journal: Sink, each: Callable[[TrialRecord], None]) -> None:
        for future in wait(self._running, _LOOK_SECONDS, FIRST_COMPLETED).done:
            del self._running[future]
            try:
                if done := future.result():
                    self._count(done)
                    error = done.trial.provider_error
                    self._outage = [*self._outage, error] if error else self._outage if self._is_down else []
                    each(done)
            except PlayheadError as error:
                self.problem = self.problem or str(error)
                self.stop(0)
        self.problem = self.problem or self._budget.problem
        if self._ends_at and time.monotonic() >= self._ends_at:
            self._processes.stop()
        moment, trials = self._next_report
        if self._running and time.monotonic() >= moment and len(self._progress.done) >= trials:
            self._store(journal, "it was still running")

    def _why_unfinished(self) -> str:
        if self.problem:
            return f"it was stopped: {self.problem.rstrip('.')}"
        if self._budget.has_run_out:
            return "its budget is spent; the same command with a higher --budget goes on from here"
        if self._is_down:
            failed = f"the provider failed {len(self._outage)} trials in a row ({self._outage[-1]})"
            return f"{failed}; once it answers, the same command goes on from here"
        if self._terms.limit and not self._ends_at:
            return "--limit ended it; the same command without that goes on from here"
        return "it was interrupted; the same command goes on from here"

    def _store(self, journal: Sink, why_unfinished: str) -> ExperimentReport:
        """The dashboard shows the latest one. No trial starts meanwhile, so a large one is made less often."""
        began = time.monotonic()
        report = report_of(self._experiment, self._progress, self._resumed, why_unfinished, self._terms.dashboard)
        journal.append(EventEntry(replace(report, results=[]).as_event(None, now(), report.id)))
        pause = max(_INTERIM_SECONDS, _INTERIM_REPORTS * (time.monotonic() - began))
        self._next_report = began + pause, report.trials + report.planned / _INTERIM_REPORTS
        return report
