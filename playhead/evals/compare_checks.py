"""Judges recordings and their replays, with `--check` and with the evaluators that the user names."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from msgspec import structs

from playhead.analysis.formatting import shorten
from playhead.evals.batch import BatchProcesses
from playhead.evals.compare_replays import PlayedRun
from playhead.evals.comparison import ComparisonTrial
from playhead.evals.evaluators.base import Evaluator
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.scorers import CommandScorer, Sample, ScoreResult
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.replay.answers import has_finished
from playhead.replay.budget import BUDGET_SPENT, ReservingBudget
from playhead.replay.engine.costs import CallEstimate
from playhead.replay.options import ReplayContext
from playhead.replay.recordings import apply_redaction
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored
from playhead.schemas.exchange import now
from playhead.schemas.settings import Config

log = logging.getLogger(__name__)


def read_recorded_sample(recording: Recording, config: Config) -> Sample:
    """Read a recording for a check. It is redacted by today's settings, as its replay is."""
    return Sample.of(apply_redaction(recording, config.redact), config)


def estimate_judging(evaluators: Sequence[Evaluator], sample: Sample) -> list[CallEstimate]:
    """Estimate the judges' calls for one run. A replay is assumed to be as long as its recording."""
    estimates = filter(None, (evaluator.estimate(sample) for evaluator in evaluators))
    return [CallEstimate(estimate.model, estimate.usage, estimate.cost_usd) for estimate in estimates]


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """Add up costs. The sum is None if any of them is unknown."""
    total = 0.0
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return total


class RunChecker:
    """Decides whether runs pass. A run passes if it passes the check command and each of the evaluators."""

    def __init__(
        self,
        command: Sequence[str],
        evaluator_names: Sequence[str],
        context: ReplayContext,
        config: Config,
        journal: Sink,
        budget: ReservingBudget,
    ) -> None:
        self._command = command
        self._environment = context.environment
        self._journal = journal
        self._budget = budget
        self._evaluators = [create_evaluator(name, config, context.environment, journal) for name in evaluator_names]
        self._processes = BatchProcesses()
        self._scrubber = Scrubber(secrets_in_environment(context.environment), Redactor.from_settings(config.redact))

    async def check_trial(self, source: Recording, played: PlayedRun, config: Config) -> ComparisonTrial:
        """Add to a trial whether its replay and its recording pass. A side that did not finish gets no verdict."""
        trial = played.trial
        if trial.unfinished or not (self._command or self._evaluators):
            return trial

        new = ScoreResult.inconclusive("the replay did not finish")
        if played.recording and trial.verdict != "inconclusive":
            sample = await asyncio.to_thread(Sample.of, played.recording, config, source=source)
            new = await self._check_if_finished(sample, source.run, trial.replay) or new
        recorded_sample = await asyncio.to_thread(read_recorded_sample, source, config)
        recorded = await self._check_if_finished(recorded_sample, source.run, None)
        recorded = recorded or ScoreResult.inconclusive("the recorded run did not finish")

        # A failure says the most. Otherwise the note says why the run is left out of `success`.
        explained = new if not new.passed else recorded
        note = "" if new.passed and recorded.passed is not None else shorten(explained.note, 500)
        return structs.replace(
            trial,
            passed=new.passed,
            recorded_passed=recorded.passed,
            check_note=note,
            unfinished=new.may_retry or recorded.may_retry,
        )

    async def _check_if_finished(self, sample: Sample, source_id: str, scored_run: str | None) -> ScoreResult | None:
        if not sample.run or not has_finished(sample.run):
            return None
        return await self.check(sample, source_id, scored_run)

    async def check(self, sample: Sample, source_id: str, scored_run: str | None) -> ScoreResult:
        """Judge one run. The evaluators' scores are added to `scored_run`."""
        results = []
        if self._command:
            results.append(await self._run_command(sample, source_id))
        for evaluator in self._evaluators:
            result = await self._evaluate(evaluator, sample)
            self.record_score(scored_run, result.as_scored(evaluator.name))
            if result.passed is None and not self._budget.has_run_out:
                log.warning("%s gave no verdict: %r", evaluator.name, result.note)
            results.append(replace(result, reasons=(f"{evaluator.name}: {result.note}".removesuffix(": "),)))

        # One failure decides, whatever became of the other checks.
        failures = [result for result in results if result.passed is False]
        undecided = [result for result in results if result.passed is None]
        combined = ScoreResult.combine(failures or undecided)
        may_retry = not failures and any(result.may_retry for result in undecided)
        return replace(combined, may_retry=may_retry, cost_usd=sum_costs(result.cost_usd for result in results))

    def record_score(self, run_id: str | None, scored: Scored | None) -> None:
        """Add a score to a stored run, if there are both."""
        if scored and run_id:
            self._journal.append(EventEntry(self._scrubber.scrub_event(scored.as_event(run_id, now()))))

    async def _run_command(self, sample: Sample, source_id: str) -> ScoreResult:
        environment = {**self._environment, "PLAYHEAD_REPLAY_OF": source_id}
        scorer = CommandScorer(self._command, environment, self._processes, self._scrubber, may_leave_children=True)
        try:
            result = await scorer.score(sample)
        except PlayheadError as error:
            result = ScoreResult.error(str(error))
        if result.passed is None:
            log.warning("the check gave no verdict: %r", result.note)
        return result

    async def _evaluate(self, evaluator: Evaluator, sample: Sample) -> ScoreResult:
        """Apply an evaluator. A judge's call counts against the budget."""
        estimate = await asyncio.to_thread(evaluator.estimate, sample)
        if estimate is None:
            return await evaluator.score(sample)
        most_usd = 0.0
        if self._budget.ceiling:
            most_usd = estimate.most_usd or 0.0
        reserved = await self._budget.reserve(most_usd, most_usd)
        if reserved is None:
            return replace(ScoreResult.inconclusive(BUDGET_SPENT), may_retry=True)
        cost = None
        try:
            result = await evaluator.score(sample)
            cost = result.cost_usd
        finally:
            self._budget.settle(reserved, cost)
        return result

    async def close(self) -> None:
        self._processes.stop()
        for evaluator in self._evaluators:
            await evaluator.close()
