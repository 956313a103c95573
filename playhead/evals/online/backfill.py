"""Applies evaluators to a list of stored runs, for `playhead evaluate`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from playhead.evals.batch import run_batch
from playhead.evals.online.budget import JudgeBudget
from playhead.evals.online.runner import EvaluationJob, EvaluationRunner, JudgeBudgetError
from playhead.evals.online.selection import AttemptHistory
from playhead.evals.scorers import Sample
from playhead.formats.recording import Recording
from playhead.schemas.evaluations import EvaluationRow, EvaluatorEstimate
from playhead.schemas.settings import Config

_RUNS_PER_LOAD = 100


@dataclass(frozen=True)
class PlannedEvaluation:
    """One evaluator and one run for it to score."""

    runner: EvaluationRunner
    run: str
    history: AttemptHistory


@dataclass(frozen=True)
class Backfill:
    """The evaluations that a command has to make.

    `load_recordings` is called for a few runs at a time, so that memory stays small and the store is not held open.
    """

    runners: Sequence[EvaluationRunner]
    planned: Sequence[PlannedEvaluation]
    load_recordings: Callable[[Sequence[str]], Mapping[str, Recording]]

    def estimate(self, config: Config) -> dict[str, EvaluatorEstimate]:
        """Count each evaluator's runs and estimate their cost, without sending or starting anything."""
        estimates = {runner.name: EvaluatorEstimate(evaluator=runner.name) for runner in self.runners}
        for runner, job in self._load_jobs():
            total = estimates[runner.name]
            total.runs += 1
            if not runner.settings.judge:
                continue
            estimate = runner.evaluator.estimate(Sample.of(job.recording, config))
            if estimate is None:
                continue
            total.model = estimate.model
            if estimate.cost_usd is None or total.cost_usd is None:
                total.cost_usd = None
            else:
                total.cost_usd += estimate.cost_usd
        return estimates

    def run(
        self, budgets: Mapping[str, JudgeBudget], concurrency: int, on_result: Callable[[], None]
    ) -> list[EvaluationRow]:
        """Make the evaluations. `budgets` has the budget of each evaluator that has one."""

        async def evaluate(item: tuple[EvaluationRunner, EvaluationJob]) -> EvaluationRow:
            runner, job = item
            try:
                return await runner.evaluate(job, budgets.get(runner.name))
            except JudgeBudgetError as error:
                run = job.recording.run
                return EvaluationRow(run=run, evaluator=runner.name, outcome="no_verdict", reason=str(error))

        async def close_evaluators() -> None:
            for runner in self.runners:
                await runner.evaluator.close()

        return run_batch(
            self._load_jobs(),
            evaluate,
            concurrency=concurrency,
            on_result=lambda row: on_result(),
            cleanup=close_evaluators,
        )

    def _load_jobs(self) -> Iterator[tuple[EvaluationRunner, EvaluationJob]]:
        by_run: dict[str, list[PlannedEvaluation]] = {}
        for planned in self.planned:
            by_run.setdefault(planned.run, []).append(planned)

        remaining_runs = iter(by_run)
        while runs := list(itertools.islice(remaining_runs, _RUNS_PER_LOAD)):
            for run, recording in self.load_recordings(runs).items():
                if not recording and not recording.events:  # it was deleted in the meantime
                    continue
                for planned in by_run[run]:
                    yield planned.runner, EvaluationJob(recording, planned.history)
