"""Runs one trial as an ordinary recorded run, and scores it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.analysis.runs import read_run
from playhead.evals.batch import BatchProcesses
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.experiments.experiment import Experiment, PlannedTrial, PreparedVariant
from playhead.evals.experiments.file import fill_placeholders
from playhead.evals.experiments.progress import (
    ExperimentBudget,
    ExperimentProgress,
    TrialRecord,
    explain_missing_price,
)
from playhead.evals.experiments.report import ProcessExit, Trial
from playhead.evals.experiments.traffic import find_provider_error, summarize_traffic, total_cost, total_tokens
from playhead.evals.resume import fingerprint_edits
from playhead.evals.scorers import CommandScorer, ExpectedAnswerScorer, Sample, Scorer, ScoreResult
from playhead.formats.recording import Recording
from playhead.formats.tape import parse_tape, serialize_tape
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.scrub import Scrubber
from playhead.proxy.transports.stack import TransportStack
from playhead.replay.agent import turns_file
from playhead.replay.call_budget import BudgetTransport, CostCountingSink
from playhead.replay.transport import ReplayTransport
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import TRIAL_VARIABLES, Scored, Started
from playhead.schemas.exchange import Fault, new_id, now
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG, Run
from playhead.session.aws_variables import without_api_key
from playhead.session.coding_agents import with_proxy_arguments
from playhead.session.environment import key_variable_names
from playhead.session.process import ProcessResult, ProcessStoppedError
from playhead.session.session import RunSession, SessionMode, SharedListener

# The exit codes that `timeout` and shells use.
_TIMED_OUT = 124
_NOT_STARTED = 126

_BUDGET_SPENT = Fault("limit", "the experiment's budget is spent, so this trial does not count.")
_MAX_SAVED_ANSWER_BYTES = 2**20
_MAX_SAVED_TAPE_BYTES = 2**23


@dataclass(frozen=True)
class _UnscoredTrial:
    """A trial whose agent has ended."""

    record: TrialRecord
    answer: bytes
    scrubber: Scrubber  # it knows the credentials that the agent sent
    recording: Recording | None  # None for an answer that an earlier version saved


@dataclass(frozen=True, kw_only=True)
class TrialRunner:
    """Runs the trials of one experiment, any number at once.

    Each trial has its own proxy, under its own path on the shared listener.
    """

    experiment: Experiment
    progress: ExperimentProgress
    budget: ExperimentBudget
    processes: BatchProcesses
    listener: SharedListener
    transports: TransportStack
    journal: Sink
    evaluators: Sequence[Evaluator]

    async def run(self, planned: PlannedTrial) -> TrialRecord | None:
        """Run a trial, score it and save it. Raises PlayheadError if the experiment cannot go on.

        Returns None if the budget or a stop cut the trial short. That is not a failure, and the trial runs again next
        time.
        """
        try:
            unscored = self._saved_trial(planned) or await asyncio.to_thread(self._run_and_record, planned)
            if unscored is None:
                return None
            score = await self._score(planned, unscored)
        except ProcessStoppedError:
            return None
        return self._save(unscored.record, score)

    def _saved_trial(self, planned: PlannedTrial) -> _UnscoredTrial | None:
        """Return the trial from an earlier command, if it only lacks the check's verdict."""
        record = self.progress.done.get(planned.key)
        if record is None or record.stdout is None:
            return None
        recording = None
        if record.tape:
            recording = parse_tape(record.tape.split("\n"), f"the saved run {record.trial.run}")
        return _UnscoredTrial(record, record.stdout, planned.variant.new_scrubber(), recording)

    def _run_and_record(self, planned: PlannedTrial) -> _UnscoredTrial | None:
        variant = planned.variant
        scrubber = variant.new_scrubber()
        replay = variant.new_replay_transport(scrubber, self.transports)
        transport = BudgetTransport(replay or self.transports.wrap(variant.upstream), self.budget, _BUDGET_SPENT)
        # In a replay, the agent's hooks ask before they run a tool, which lets a mock answer.
        mode = SessionMode.LIVE_REPLAY if variant.options.mocks.mock else SessionMode.RECORD
        journal = CostCountingSink(self.journal, self.budget)
        session = RunSession(
            variant.settings, transport, journal, scrubber, mode=mode, on_handoff=self.transports.notify_handoff
        )

        environment = {**variant.environment, **_trial_variables(planned, session.run_id)}
        if self.experiment.file.reset:
            self._run_reset(planned, environment, scrubber)
        with contextlib.ExitStack() as cleanup:
            turns = planned.task.value("turns")
            if isinstance(turns, list):
                environment["PLAYHEAD_TURNS"] = str(cleanup.enter_context(turns_file(turns)))
            process = self._run_agent(planned, session, environment)
        recording = session.finish(process.exit_code, process.stderr).recording
        if transport.has_refused:
            return None

        run = read_run(recording, variant.config, now())
        _check_mocks_held(run, variant)
        traffic = summarize_traffic(run, recording, _applied_edits(replay, variant), _unused_changes(replay, scrubber))
        record = TrialRecord(_describe_trial(planned, run, process, scrubber), traffic)
        if self._should_save_answer(record.trial, process.stdout, scrubber):
            tape = b"".join(serialize_tape(recording, run.numbers))
            if len(tape) <= _MAX_SAVED_TAPE_BYTES:
                record = replace(record, stdout=process.stdout, tape=tape.decode())
                self.progress.save_trial(record)
        return _UnscoredTrial(record, process.stdout, scrubber, recording)

    def _run_reset(self, planned: PlannedTrial, environment: Mapping[str, str], scrubber: Scrubber) -> None:
        file = self.experiment.file
        command = fill_placeholders(file.reset, planned.task)
        # A reset may start a server for the trial to use.
        process = self.processes.run(command, environment, file.timeout_seconds, may_leave_children=True)
        if process.timed_out:
            failure = f"took over {file.timeout_seconds:g} s"
        elif process.exit_code:
            failure = f"exited with {process.exit_code}"
        else:
            return
        if error_line := process.error_line(scrubber):
            failure += f" ({error_line})"
        raise PlayheadError(f"the reset {failure}, so no trial can start clean. Fix it, and run the command again.")

    def _run_agent(self, planned: PlannedTrial, session: RunSession, environment: Mapping[str, str]) -> ProcessResult:
        bindings = planned.variant.bindings
        timeout = self.experiment.file.timeout_seconds
        command = fill_placeholders(planned.variant.options.command, planned.task)
        started = Started(
            command,
            self._tags(planned),
            bindings.variables,
            key_variable_names(environment),
            key_variable_names(bindings.dotenv.values),
            trial=_trial_variables(planned, session.run_id),
        )
        environment = without_api_key(environment, bindings.dotenv.values)
        try:
            with session.serve_command(started, bindings.paths, environment, self.listener) as proxied_environment:
                command = with_proxy_arguments(command, proxied_environment, self.experiment.folder)
                process = self.processes.run(command, proxied_environment, timeout)
        except (ProcessStoppedError, PlayheadError) as error:
            exit_code = _NOT_STARTED
            if isinstance(error, ProcessStoppedError) and error.result:
                exit_code = error.result.exit_code
            session.finish(exit_code, b"the experiment was stopped, so this trial does not count")
            raise
        if not process.timed_out:
            return process
        # Worded like a crash, so that the run's page shows the timeout as its cause.
        message = f"\nTimeoutError: the trial had not ended after {timeout:g} s"
        return process._replace(exit_code=_TIMED_OUT, stderr=process.stderr + message.encode())

    def _tags(self, planned: PlannedTrial) -> dict[str, str]:
        file = self.experiment.file
        tags = file.tags | {EXPERIMENT_TAG: self.progress.id, "variant": planned.variant.name, "task": planned.task.id}
        if planned.task.tier:
            tags["tier"] = planned.task.tier
        if file.repeat > 1:
            tags["repeat"] = str(planned.repeat)
        tags[TRIAL_TAG] = ""
        return tags

    def _should_save_answer(self, trial: Trial, answer: bytes, scrubber: Scrubber) -> bool:
        """Return whether to save an answer, so that it need not be paid for again if the check breaks."""
        can_break = self.experiment.measure == "check" or bool(self.evaluators)
        if not can_break or trial.ending != "finished" or trial.provider_error:
            return False
        if self.experiment.file.reset:  # the next reset removes whatever else the check looks at
            return False
        if len(answer) > _MAX_SAVED_ANSWER_BYTES:
            return False
        text = answer.decode("utf-8", "replace")
        has_secret = scrubber.scrub_text(text) != text
        return not has_secret

    async def _score(self, planned: PlannedTrial, unscored: _UnscoredTrial) -> ScoreResult:
        trial = unscored.record.trial
        if self.experiment.measure is None:
            return ScoreResult.inconclusive(trial.note)
        if trial.ending != "finished":
            failure = ScoreResult.failed(trial.note)
            self._record_score(trial.run, failure.as_scored(self.experiment.measure, "check"))
            return failure

        sample = await asyncio.to_thread(self._to_sample, planned, unscored)
        results = []
        if self.experiment.measure != "evaluators":
            result = await self._scorer(planned, trial.run, unscored.scrubber).score(sample)
            self._record_score(trial.run, result.as_scored(self.experiment.measure, "check"))
            if not self.evaluators:
                return result
            results.append(result)
        results += await self._evaluate(trial.run, sample, needs_verdict=not results)
        return ScoreResult.combine(results)

    def _to_sample(self, planned: PlannedTrial, unscored: _UnscoredTrial) -> Sample:
        sample = Sample(answer=b"")
        needs_run = self.experiment.measure == "check" or bool(self.evaluators)
        if needs_run and unscored.recording is not None:
            sample = Sample.of(unscored.recording, planned.variant.config)
        return dataclasses.replace(sample, answer=unscored.answer, is_stdout=True, task=planned.task.as_json)

    async def _evaluate(self, run_id: str, sample: Sample, needs_verdict: bool) -> list[ScoreResult]:
        """Apply each evaluator and record its score. Return the results that decide the trial.

        A value with no verdict decides nothing, unless the trial `needs_verdict` and gets none from elsewhere.
        """
        deciding = []
        values = []
        for evaluator in self.evaluators:
            result = await self._score_within_budget(evaluator, sample)
            self._record_score(run_id, result.as_scored(evaluator.name))
            if result.passed is not None:
                note = f"{evaluator.name}: {result.note}".removesuffix(": ")
                deciding.append(ScoreResult(result.outcome, (note,)))
            elif result.value is None:
                deciding.append(ScoreResult.inconclusive(result.explain_no_verdict(evaluator.name)))
            else:
                values.append(ScoreResult.inconclusive(result.explain_no_verdict(evaluator.name)))
        if needs_verdict and not deciding:
            return values
        return deciding

    async def _score_within_budget(self, evaluator: Evaluator, sample: Sample) -> ScoreResult:
        if self.budget.ceiling and (estimate := await asyncio.to_thread(evaluator.estimate, sample)):
            if estimate.cost_usd is None:
                raise PlayheadError(explain_missing_price(estimate.model))
            if not self.budget.has_room_for(estimate.cost_usd):
                self.budget.has_run_out = True
                return ScoreResult.inconclusive("the experiment's budget is spent")
        result = await evaluator.score(sample)
        if result.cost_usd != 0:
            self.progress.save_call_cost(result.cost_usd)
        return result

    def _record_score(self, run_id: str, scored: Scored | None) -> None:
        if scored:
            self.journal.append(EventEntry(scored.as_event(run_id, now(), new_id())))

    def _scorer(self, planned: PlannedTrial, run_id: str, scrubber: Scrubber) -> Scorer:
        file = self.experiment.file
        if self.experiment.measure == "expected":
            return ExpectedAnswerScorer(planned.task, file.match, scrubber)
        # The variant's own variables are left out. They could give a judging model another upstream or prompt.
        environment = {**self.experiment.context.environment, **file.variables(), **_trial_variables(planned, run_id)}
        return CommandScorer(fill_placeholders(file.check, planned.task), environment, self.processes, scrubber)

    def _save(self, record: TrialRecord, score: ScoreResult) -> TrialRecord:
        """Add the trial, with its verdict, to the experiment's progress."""
        trial = replace(record.trial, passed=score.passed, note=score.note)
        if score.passed:
            trial = replace(trial, provider_error=None)
        record = replace(record, trial=trial, is_near=score.is_near_miss)
        if score.passed is not None:
            record = replace(record, stdout=None, tape=None)
        self.progress.save_trial(record)
        return record


def _trial_variables(planned: PlannedTrial, run_id: str) -> dict[str, str]:
    """Return the variables that tell the agent, the check and the reset which trial they are part of."""
    values = (planned.task.as_json, str(planned.seed), planned.variant.name, run_id)
    return dict(zip(TRIAL_VARIABLES, values, strict=True))


def _describe_trial(planned: PlannedTrial, run: Run, process: ProcessResult, scrubber: Scrubber) -> Trial:
    ending: ProcessExit = "finished"
    note = ""
    if process.timed_out:
        ending = "timed_out"
        note = process.error_line(scrubber)
    elif process.exit_code:
        ending = "crashed"
        note = f"exit {process.exit_code}: {process.error_line(scrubber)}".removesuffix(": ")
    return Trial(
        task=planned.task.id,
        tier=planned.task.tier,
        variant=planned.variant.name,
        repeat=planned.repeat,
        seed=planned.seed,
        run=run.id,
        ending=ending,
        passed=None,
        note=note,
        provider_error=find_provider_error(run),
        seconds=round(process.seconds, 4),
        tokens=total_tokens(run),
        cost_usd=total_cost(run),
    )


def _applied_edits(replay: ReplayTransport | None, variant: PreparedVariant) -> str:
    """Fingerprint the edits that changed the trial's requests. The result is empty if no edit changed a request."""
    if replay is None or replay.live is None or not replay.live.rewriter.has_edited:
        return ""
    options = variant.options
    unmatched = replay.live.rewriter.unmatched_replacements()
    replacements = [(old, new) for old, new in options.replacements if old not in unmatched]
    if options.system is None and not replacements and not options.parameters:
        return ""
    return fingerprint_edits(options.system, replacements, options.parameters)


def _unused_changes(replay: ReplayTransport | None, scrubber: Scrubber) -> list[str]:
    """Name the variant's mocks and replacements that applied to nothing in the trial."""
    if replay is None or replay.live is None:
        return []
    mocks = [scrubber.scrub_text(name) for name in replay.mocks.unfired()]
    texts = [shorten(scrubber.scrub_text(old), 60) for old in replay.live.rewriter.unmatched_replacements()]
    return [f"the mock of {name}" for name in mocks] + [f"the replacement of “{text}”" for text in texts]


def _check_mocks_held(run: Run, variant: PreparedVariant) -> None:
    """Raise PlayheadError if a mocked tool really ran, in a way that Playhead cannot intercept."""
    mocked_tools = variant.options.mocks.tools
    for step in run.steps:
        tool = step.tool
        if tool is None or tool.name not in mocked_tools:
            continue
        has_run = tool.state == "returned" and not step.error
        if has_run and tool.seen in ("history", "http"):
            raise PlayheadError(
                f"{shorten(tool.name, 100)} cannot be mocked: in run {run.id} it really ran, inside the agent's "
                f"process. Put the hook playhead.tool on it, or take it out of {variant.definition.mocks}."
            )
