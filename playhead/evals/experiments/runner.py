"""Runs an experiment's trials in their order, some at a time, until they are done, the budget ends or it is stopped.

Runs one trial as an ordinary recorded run, and scores it.
"""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.analysis.runs import read_run
from playhead.evals import scorers as grading
from playhead.evals.experiments.experiment import Experiment, PlannedTrial, filled
from playhead.evals.experiments.metrics import provider_error_of, spending_of, traffic_of
from playhead.evals.experiments.progress import (
    BudgetTransport,
    ExperimentBudget,
    ExperimentProgress,
    TrialAverage,
    TrialRecord,
    unpriced,
)
from playhead.evals.experiments.report import Ending, ExperimentReport, Trial
from playhead.evals.experiments.summary import report_of
from playhead.evals.scorers import PATIENCE_SECONDS, ScoreResult
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.transport import ReplayTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import TRIAL_VARIABLES, Scored, Started
from playhead.schemas.exchange import new_id, now
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG, Run, Usage
from playhead.session.environment import key_variable_names
from playhead.session.listener import SharedListener
from playhead.session.process import ProcessResult, ProcessStoppedError, run_process
from playhead.session.reaper import Reaper
from playhead.session.session import RunSession, SessionMode

_TIMED_OUT, _NOT_STARTED = 124, 126  # exit codes, as `timeout` and shells have them
_LONGEST_KEPT_ANSWER = 2**20


@dataclass(frozen=True)
class TrialRunner:
    """Its methods may run in many threads at once. They raise PlayheadError if the experiment cannot go on."""

    experiment: Experiment
    progress: ExperimentProgress
    budget: ExperimentBudget
    stopping: threading.Event
    reaper: Reaper
    board: SharedListener
    steering: TransportStack
    journal: Sink

    def run(self, slot: PlannedTrial) -> TrialRecord | None:
        """None if it was cut short through no fault of its agent."""
        try:
            if (earlier := self.progress.done.get(slot.key)) and earlier.stdout is not None:
                return self._judged(slot, earlier, earlier.stdout, slot.arm.scrubber())
            return self._from_the_start(slot)
        except ProcessStoppedError:
            return None

    def _from_the_start(self, slot: PlannedTrial) -> TrialRecord | None:
        arm, scrubber = slot.arm, slot.arm.scrubber()
        stage = arm.stage(scrubber, self.steering)
        meter = BudgetTransport(stage or self.steering.wrap(arm.live), self.budget)
        mode = SessionMode.LIVE_REPLAY if arm.plan.mocks.mock else SessionMode.RECORD
        proxy = RunSession(
            arm.settings, meter, self.journal, scrubber, mode=mode, on_handoff=self.steering.notify_handoff
        )
        environment = {**arm.environment, **_variables(slot, proxy.run_id)}
        self._reset(slot, environment, scrubber)
        ended = self._agent(slot, proxy, environment)
        recording = proxy.finish(ended.code, ended.stderr).recording
        if meter.has_refused:
            return None
        run = read_run(recording, arm.config, now())
        _check_mocks(run, slot)
        ending: Ending = "timed_out" if ended.is_overdue else "crashed" if ended.code else "finished"
        said = ended.last_words(scrubber)
        notes = {"finished": "", "timed_out": said, "crashed": f"exit {ended.code}: {said}".removesuffix(": ")}
        tokens, cost = spending_of(run)
        trial = Trial(
            task=slot.task.id,
            tier=slot.task.tier,
            variant=arm.name,
            repeat=slot.repeat,
            seed=slot.seed,
            run=run.id,
            ending=ending,
            passed=None,
            note=notes[ending],
            provider_error=provider_error_of(run),
            seconds=round(ended.seconds, 4),
            tokens=tokens,
            cost_usd=cost,
        )
        done = TrialRecord(trial, traffic_of(run, recording, *_effects_of(stage, slot, scrubber)))
        is_answered = ending == "finished" and not trial.provider_error
        if is_answered and self.experiment.measure == "check" and self._may_keep(ended.stdout, scrubber):
            self.progress.note_trial(done := replace(done, stdout=ended.stdout))
        return self._judged(slot, done, ended.stdout, scrubber)

    def _run_process(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        seconds: float,
        stdin: bytes = b"",
        may_leave_children: bool = False,
    ) -> ProcessResult:
        return run_process(
            command,
            environment,
            timeout_seconds=seconds,
            folder=self.experiment.folder,
            stdin=stdin,
            stop=self.stopping,
            reaper=self.reaper,
            may_leave_children=may_leave_children,
        )

    def _reset(self, slot: PlannedTrial, environment: Mapping[str, str], scrubber: Scrubber) -> None:
        file = self.experiment.file
        if file.reset:
            ended = self._run_process(
                filled(file.reset, slot.task.text), environment, file.timeout_seconds, may_leave_children=True
            )
            if ended.code or ended.is_overdue:
                how = f"took over {file.timeout_seconds:g} s" if ended.is_overdue else f"exited with {ended.code}"
                said = f" ({words})" if (words := ended.last_words(scrubber)) else ""
                raise PlayheadError(f"the reset {how}{said}, so no trial could start clean. Mend it, and run again.")

    def _agent(self, slot: PlannedTrial, proxy: RunSession, environment: Mapping[str, str]) -> ProcessResult:
        wiring, seconds = slot.arm.wiring, self.experiment.file.timeout_seconds
        command = filled(slot.arm.plan.command, slot.task.text)
        started = Started(
            command,
            self._tags(slot),
            wiring.variables,
            key_variable_names(environment),
            key_variable_names(wiring.dotenv.values),
            trial=_variables(slot, proxy.run_id),
        )
        try:
            with proxy.serve_command(started, wiring.paths, environment, self.board) as pointed:
                ended = self._run_process(command, pointed, seconds)
        except (ProcessStoppedError, PlayheadError) as error:
            code = error.result.exit_code if isinstance(error, ProcessStoppedError) and error.result else _NOT_STARTED
            proxy.finish(code, b"the experiment was stopped, so this trial does not count")
            raise
        if ended.is_overdue:
            said = f"\nTimeoutError: the trial had not ended after {seconds:g} s".encode()
            return ended._replace(exit_code=_TIMED_OUT, stderr=ended.stderr + said)
        return ended

    def _tags(self, slot: PlannedTrial) -> dict[str, str]:
        own = {EXPERIMENT_TAG: self.progress.id, "variant": slot.arm.name, "task": slot.task.id}
        own |= {"tier": slot.task.tier} if slot.task.tier else {}
        own |= {"repeat": str(slot.repeat)} if self.experiment.file.repeat > 1 else {}
        return self.experiment.file.tags | own | {TRIAL_TAG: ""}

    def _may_keep(self, stdout: bytes, scrubber: Scrubber) -> bool:
        """After a reset, what the check looks at is gone. And no answer is written down with a secret in it."""
        text = stdout[: _LONGEST_KEPT_ANSWER + 1].decode("utf-8", "replace")
        return (
            not self.experiment.file.reset and len(stdout) <= _LONGEST_KEPT_ANSWER and scrubber.scrub_text(text) == text
        )

    def _judged(self, slot: PlannedTrial, done: TrialRecord, stdout: bytes, scrubber: Scrubber) -> TrialRecord:
        passed, note, is_near = self._grade(slot, done.trial, stdout, scrubber)
        trial = replace(
            done.trial, passed=passed, note=note, provider_error=None if passed else done.trial.provider_error
        )
        if passed is not None:
            score = Scored(passed, self.experiment.measure or "", trial.note)
            self.journal.append(EventEntry(score.as_event(trial.run, now(), new_id())))
        self.progress.note_trial(
            done := TrialRecord(trial, done.traffic, is_near, done.stdout if passed is None else None)
        )
        return done

    def _grade(self, slot: PlannedTrial, trial: Trial, stdout: bytes, scrubber: Scrubber) -> ScoreResult:
        file, measure = self.experiment.file, self.experiment.measure
        if trial.ending != "finished" or not measure:
            return ScoreResult(False if measure else None, trial.note)
        if measure == "expected":
            return grading.by_expected(slot.task, stdout, file.match, scrubber)
        # Without the variant's own variables, which would give a judging model another upstream or prompt.
        environment = {
            **self.experiment.surroundings.environment,
            **file.shared_variables,
            **_variables(slot, trial.run),
        }
        ended = self._run_process(filled(file.check, slot.task.text), environment, PATIENCE_SECONDS, stdout)
        return grading.by_check(ended, scrubber)


def _variables(slot: PlannedTrial, run: str) -> dict[str, str]:
    return dict(zip(TRIAL_VARIABLES, (slot.task.as_json, str(slot.seed), slot.arm.name, run), strict=True))


def _effects_of(stage: ReplayTransport | None, slot: PlannedTrial, scrubber: Scrubber) -> tuple[str, list[str]]:
    """What was edited in the trial's requests, and which of its variant's changes found nothing."""
    if not (stage and stage.live):
        return "", []
    plan, rewriter = slot.arm.plan, stage.live.rewriter
    found = [pair for pair in plan.replacements if pair[0] not in rewriter.unfound()]
    is_edited = rewriter.has_edited and (plan.system is not None or found or plan.parameters)
    unused = [f"the mock of {scrubber.scrub_text(name)}" for name in stage.mocks.unfired()]
    unused += [f"the replacement of “{shorten(scrubber.scrub_text(old), 60)}”" for old in rewriter.unfound()]
    return repr((plan.system, found, plan.parameters)) if is_edited else "", unused


def _check_mocks(run: Run, slot: PlannedTrial) -> None:
    mocked = {mock.tool for mock in slot.arm.plan.mocks.mock}
    for step in run.steps:
        tool = step.tool
        if (
            tool
            and tool.name in mocked
            and tool.seen in ("history", "http")
            and tool.state == "returned"
            and not step.error
        ):
            raise PlayheadError(
                f"{shorten(tool.name, 100)} cannot be mocked: in run {run.id} it really ran, inside the agent's "
                f"process. Put the hook @playhead.tool on it, or take it out of {slot.arm.variant.mocks}."
            )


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
        self._stopping = threading.Event()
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
            steering = stack.enter_context(TransportStack(home, first.wiring.environment, tags=experiment.file.tags))
            steering.configure(first.config)
            board = stack.enter_context(SharedListener(self._close))
            reaper = stack.enter_context(Reaper())
            pool = stack.enter_context(ThreadPoolExecutor(self._terms.jobs))
            stack.callback(self._stopping.set)
            trials = TrialRunner(experiment, progress, self._budget, self._stopping, reaper, board, steering, journal)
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
            self._stopping.set()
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
