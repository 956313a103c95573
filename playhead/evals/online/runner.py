"""Evaluates one stored run within a budget, and writes the score and the attempt to the journal."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from playhead.analysis.formatting import format_cost
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.online.budget import JudgeBudget, JudgeReservation
from playhead.evals.online.selection import AttemptHistory, hash_definition
from playhead.evals.scorers import Sample, ScoreResult
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry
from playhead.journal.environment import secrets_in_environment
from playhead.journal.redaction import Redactor
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.replay.side_model import SideEstimate
from playhead.schemas.errors import PlayheadError
from playhead.schemas.evaluations import Evaluated, EvaluationRow
from playhead.schemas.events import MAX_NOTE_LENGTH, EventData, Scored, ScoreRemoved, ScoreSource
from playhead.schemas.exchange import Event, new_id, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.settings import Config
from playhead.schemas.spans import NO_CONTENT_HINT


class JudgeBudgetError(PlayheadError):
    """A budget does not allow an evaluation, so nothing was sent or recorded."""


@dataclass(frozen=True)
class EvaluationJob:
    """A run to evaluate, with the evaluator's earlier attempts at it."""

    recording: Recording
    history: AttemptHistory


class EvaluationRunner:
    """Applies one evaluator. The constructor sends nothing, and raises PlayheadError if the evaluator cannot work.

    With no journal, it can only estimate.
    """

    def __init__(
        self, name: str, config: Config, environment: Mapping[str, str], journal: JournalWriter | None
    ) -> None:
        self.name = name
        self.evaluator = create_evaluator(name, config, environment, journal)
        self.settings = config.evaluators[name]
        self.definition = hash_definition(self.settings)
        self._config = config
        self._journal = journal
        self._scrubber = Scrubber(secrets_in_environment(environment), Redactor.from_settings(config.redact))

    async def evaluate(
        self, job: EvaluationJob, budget: JudgeBudget | None, on_start: Callable[[], Awaitable[None]] | None = None
    ) -> EvaluationRow:
        """Evaluate a run, and record the result. Raises JudgeBudgetError if the budget does not allow that.

        `on_start` is awaited once the budget has allowed it, and may raise to call the evaluation off.
        """
        sample = await asyncio.to_thread(Sample.of, job.recording, self._config)
        if sample.run and sample.run.lacks_messages:
            return self._record_result(job, ScoreResult.inconclusive(NO_CONTENT_HINT), cost_usd=0.0)
        estimate = await asyncio.to_thread(self.evaluator.estimate, sample)
        reservation = None
        if budget and estimate:
            reservation = await _reserve(budget, estimate)

        cost_usd = 0.0
        try:
            if on_start:
                await on_start()
            if estimate:  # a call that is cut off, or that reports no usage, may still be billed
                cost_usd = estimate.cost_usd or 0.0
            result = await self.evaluator.score(sample)
            if result.cost_usd is not None:
                cost_usd = result.cost_usd
        except asyncio.CancelledError:
            with contextlib.suppress(PlayheadError):
                self.record_no_verdict(job, "Playhead was stopped", retry_at=now(), cost_usd=cost_usd)
            raise
        finally:
            if budget and reservation:
                budget.settle(reservation, cost_usd)
        return self._record_result(job, result, cost_usd)

    def record_start(self, job: EvaluationJob, instance: str, expires_at: datetime) -> None:
        """Tell other instances, and this one after a crash, that an attempt has begun."""
        attempt = Evaluated(self.name, "started", job.history.step_count, instance=instance, retry_at=expires_at)
        self._append(job, attempt)

    def record_no_verdict(
        self, job: EvaluationJob, reason: str, retry_at: datetime | None = None, cost_usd: float = 0.0
    ) -> None:
        """Record why an attempt gave no verdict, and remove a pass that covered only the start of the run."""
        if self._has_outdated_pass(job):
            self._append(job, ScoreRemoved(self.name, source="evaluator"))
        attempt = Evaluated(
            name=self.name,
            state="no_verdict",
            step_count=job.history.step_count,
            definition=self.definition,
            reason=self._clean(reason),
            retry_at=retry_at,
            cost_usd=cost_usd,
        )
        self._append(job, attempt)

    def _record_result(self, job: EvaluationJob, result: ScoreResult, cost_usd: float) -> EvaluationRow:
        run = job.recording.run
        score = result.as_scored(self.name)
        if score is None:
            retry_at = job.history.plan_retry(now()) if result.may_retry else None
            self.record_no_verdict(job, result.note, retry_at, cost_usd)
            reason = self._clean(result.note)
            return EvaluationRow(
                run=run, evaluator=self.name, outcome="no_verdict", reason=reason, cost_usd=result.cost_usd
            )

        score = replace(score, note=self._clean(score.note), quotes=tuple(map(self._clean, score.quotes)))
        # The score goes first. After a crash between the two, the run is evaluated again rather than left unscored.
        self._append(job, score)
        self._append(job, Evaluated(self.name, "scored", job.history.step_count, self.definition, cost_usd=cost_usd))
        return replace(EvaluationRow.from_score(run, score), cost_usd=result.cost_usd)

    def _has_outdated_pass(self, job: EvaluationJob) -> bool:
        score = find_run_score(job.recording.events, self.name, "evaluator")
        return bool(score and score.ok and not job.history.has_score)

    def _append(self, job: EvaluationJob, content: EventData) -> None:
        assert self._journal
        dropped_before = self._journal.dropped
        self._journal.append(EventEntry(content.as_event(job.recording.run, now(), new_id())))
        if self._journal.dropped > dropped_before:
            raise PlayheadError("an evaluator's result could not be written to the journal. Free some space.")

    def _clean(self, text: str) -> str:
        """A check may print a credential, or a customer's data."""
        return replace_surrogates(self._scrubber.scrub_text(text))[:MAX_NOTE_LENGTH]


async def _reserve(budget: JudgeBudget, estimate: SideEstimate) -> JudgeReservation:
    if estimate.cost_usd is None or estimate.most_usd is None:
        raise JudgeBudgetError(
            f"{budget.name} cannot be kept, because {estimate.model} has no price. Add one under [prices]."
        )
    reservation = await budget.reserve(estimate.cost_usd, estimate.most_usd)
    if not reservation:
        raise JudgeBudgetError(f"too little is left of the {format_cost(budget.ceiling)} that {budget.name} allows.")
    return reservation


def find_run_score(events: Iterable[Event], name: str, source: ScoreSource) -> Scored | None:
    """Return the latest score of a whole run that has this name and source, unless it has been removed."""
    latest = None
    for event in sorted(events, key=lambda event: event.time):
        change = Scored.from_event(event) or ScoreRemoved.from_event(event)
        if not change or (change.name, change.source) != (name, source):
            continue
        is_for_one_step = source == "person" and change.step
        if not is_for_one_step:
            latest = change
    return latest if isinstance(latest, Scored) else None
