"""Runs one trial as an ordinary recorded run, and scores it."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.runs import read_run
from playhead.analysis.wording import clipped
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy.private import ProxySession
from playhead.proxy.steering import TransportStack
from playhead.proxy.switchboard import SharedListener
from playhead.proxy.variables import keys_in
from playhead.replay.checker import PATIENCE_SECONDS
from playhead.replay.experiments import grading
from playhead.replay.experiments.budget import BudgetTransport, ExperimentBudget
from playhead.replay.experiments.experiment import Experiment, PlannedTrial
from playhead.replay.experiments.grading import ScoreResult
from playhead.replay.experiments.placeholders import filled
from playhead.replay.experiments.processes import Processes, ProcessResult, StoppedError
from playhead.replay.experiments.progress import ExperimentProgress, TrialRecord
from playhead.replay.experiments.report import Ending, Trial
from playhead.replay.experiments.traffic import provider_error_of, spending_of, traffic_of
from playhead.replay.playing.stage import ReplayTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored
from playhead.schemas.exchange import new_id, now
from playhead.schemas.process import TRIAL_VARIABLES, Started
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG, Run

_TIMED_OUT, _NOT_STARTED = 124, 126  # exit codes, as `timeout` and shells have them
_LONGEST_KEPT_ANSWER = 2**20


@dataclass(frozen=True)
class TrialRunner:
    """Its methods may run in many threads at once. They raise PlayheadError if the experiment cannot go on."""

    experiment: Experiment
    progress: ExperimentProgress
    budget: ExperimentBudget
    processes: Processes
    board: SharedListener
    steering: TransportStack
    journal: Sink

    def run(self, slot: PlannedTrial) -> TrialRecord | None:
        """None if it was cut short through no fault of its agent."""
        try:
            if (earlier := self.progress.done.get(slot.key)) and earlier.stdout is not None:
                return self._judged(slot, earlier, earlier.stdout, slot.arm.scrubber())
            return self._from_the_start(slot)
        except StoppedError:
            return None

    def _from_the_start(self, slot: PlannedTrial) -> TrialRecord | None:
        arm, scrubber = slot.arm, slot.arm.scrubber()
        stage = arm.stage(scrubber)
        meter = BudgetTransport(self.budget, stage or arm.live, self.journal, is_replay=bool(arm.plan.mocks.mock))
        proxy = ProxySession(arm.config, meter, meter, scrubber, self.steering, arm.settings)
        environment = {**arm.environment, **_variables(slot, proxy.run)}
        self._reset(slot, environment, scrubber)
        ended = self._agent(slot, proxy, environment)
        recording = proxy.outcome(ended.code, ended.stderr).recording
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

    def _reset(self, slot: PlannedTrial, environment: Mapping[str, str], scrubber: Scrubber) -> None:
        file = self.experiment.file
        if file.reset:
            ended = self.processes.run(
                filled(file.reset, slot.task.text), environment, file.timeout_seconds, may_leave_some=True
            )
            if ended.code or ended.is_overdue:
                how = f"took over {file.timeout_seconds:g} s" if ended.is_overdue else f"exited with {ended.code}"
                said = f" ({words})" if (words := ended.last_words(scrubber)) else ""
                raise PlayheadError(f"the reset {how}{said}, so no trial could start clean. Mend it, and run again.")

    def _agent(self, slot: PlannedTrial, proxy: ProxySession, environment: Mapping[str, str]) -> ProcessResult:
        wiring, seconds = slot.arm.wiring, self.experiment.file.timeout_seconds
        command = filled(slot.arm.plan.command, slot.task.text)
        started = Started(
            command,
            self._tags(slot),
            wiring.variables,
            keys_in(environment),
            keys_in(wiring.dotenv.values),
            trial=_variables(slot, proxy.run),
        )
        try:
            with proxy.serving_on(self.board, started, wiring.paths, environment) as pointed:
                ended = self.processes.run(command, pointed, seconds)
        except (StoppedError, PlayheadError) as error:
            code = error.ended.code if isinstance(error, StoppedError) and error.ended else _NOT_STARTED
            proxy.outcome(code, b"the experiment was stopped, so this trial does not count")
            raise
        if ended.is_overdue:
            said = f"\nTimeoutError: the trial had not ended after {seconds:g} s".encode()
            return ended._replace(code=_TIMED_OUT, stderr=ended.stderr + said)
        return ended

    def _tags(self, slot: PlannedTrial) -> dict[str, str]:
        own = {EXPERIMENT_TAG: self.progress.id, "variant": slot.arm.name, "task": slot.task.id}
        own |= {"tier": slot.task.tier} if slot.task.tier else {}
        own |= {"repeat": str(slot.repeat)} if self.experiment.file.repeat > 1 else {}
        return self.experiment.file.tags | own | {TRIAL_TAG: ""}

    def _may_keep(self, stdout: bytes, scrubber: Scrubber) -> bool:
        """After a reset, what the check looks at is gone. And no answer is written down with a secret in it."""
        text = stdout[: _LONGEST_KEPT_ANSWER + 1].decode("utf-8", "replace")
        return not self.experiment.file.reset and len(stdout) <= _LONGEST_KEPT_ANSWER and scrubber.text(text) == text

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
        ended = self.processes.run(filled(file.check, slot.task.text), environment, PATIENCE_SECONDS, stdout)
        return grading.by_check(ended, scrubber)


def _variables(slot: PlannedTrial, run: str) -> dict[str, str]:
    return dict(zip(TRIAL_VARIABLES, (slot.task.as_json, str(slot.seed), slot.arm.name, run), strict=True))


def _effects_of(stage: ReplayTransport | None, slot: PlannedTrial, scrubber: Scrubber) -> tuple[str, list[str]]:
    """What was edited in the trial's requests, and which of its variant's changes found nothing."""
    if not (stage and stage.outlet):
        return "", []
    plan, rewriter = slot.arm.plan, stage.outlet.rewriter
    found = [pair for pair in plan.replacements if pair[0] not in rewriter.unfound()]
    is_edited = rewriter.has_edited and (plan.system is not None or found or plan.parameters)
    unused = [f"the mock of {scrubber.text(name)}" for name in stage.mocks.unfired()]
    unused += [f"the replacement of “{clipped(scrubber.text(old), 60)}”" for old in rewriter.unfound()]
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
                f"{clipped(tool.name, 100)} cannot be mocked: in run {run.id} it really ran, inside the agent's "
                f"process. Put the hook @playhead.tool on it, or take it out of {slot.arm.variant.mocks}."
            )
