"""The record of each attempt to evaluate a stored run, and the reports of `playhead evaluate`."""

from datetime import datetime
from typing import ClassVar, Literal, NamedTuple, Self

from msgspec import Struct

from playhead.schemas.events import EventData, Name, NoteText, Scored

EvaluationOutcome = Literal["passed", "failed", "value", "no_verdict"]


class Evaluated(EventData, frozen=True):
    """An evaluator has started on a run, or has ended. Its score, if it gave one, is an event of its own."""

    KIND: ClassVar[str] = "evaluation"

    name: Name
    """The evaluator's name."""
    state: Literal["started", "scored", "no_verdict"]
    """How far the attempt got. Only `serve` records that it has `started`."""
    step_count: int
    """How many steps of the run had ended. A run with more steps is evaluated again."""
    definition: str = ""
    """A digest of the evaluator's question and model, or of its code."""
    instance: str = ""
    """For `started`, a digest that tells this `serve` from the others on a shared store."""
    reason: NoteText = ""
    """Why there is no verdict."""
    retry_at: datetime | None = None
    """When `serve` may try again. Null if it will not."""
    cost_usd: float = 0.0
    """What the attempt counts against a budget: its cost, or its estimate if the cost is not known."""


class ActiveRun(NamedTuple):
    """A run that may need an evaluation, with its size and the time of its latest activity."""

    id: str
    step_count: int
    ended_at: datetime


class EvaluationRow(Struct, frozen=True, kw_only=True):
    """What one evaluator said about one run."""

    run: str
    """The run's id."""
    evaluator: str
    """The evaluator's name."""
    outcome: EvaluationOutcome
    """`value` is for a score that has a number, and neither passes nor fails the run."""
    reason: str = ""
    """The reason for the score, or why there is none."""
    value: float | None = None
    """The score's number, if it has one."""
    step: str | None = None
    """The id of the step that the evaluator points to."""
    quotes: tuple[str, ...] = ()
    """The passages of the run on which a judge based its verdict."""
    cost_usd: float | None = 0.0
    """What this command spent on it, in US dollars. Null if that is not known."""
    is_earlier: bool = False
    """Whether the score was there already, so that the evaluator did not run."""

    @classmethod
    def from_score(cls, run: str, score: Scored) -> Self:
        outcome: EvaluationOutcome = "value"
        if score.ok is not None:
            outcome = "passed" if score.ok else "failed"
        return cls(
            run=run,
            evaluator=score.name,
            outcome=outcome,
            reason=score.note,
            value=score.value,
            step=score.step,
            quotes=score.quotes,
        )


class EvaluationReport(Struct, frozen=True):
    """The result of `playhead evaluate`."""

    results: list[EvaluationRow]
    """A row for each run and evaluator."""

    @property
    def exit_status(self) -> int:
        outcomes = {row.outcome for row in self.results}
        if "failed" in outcomes:
            return 1
        if "no_verdict" in outcomes:
            return 3
        return 0


class EvaluatorEstimate(Struct, kw_only=True):
    """What `playhead evaluate` would do with one evaluator."""

    evaluator: str
    """The evaluator's name."""
    runs: int = 0
    """How many runs it would evaluate."""
    already_scored: int = 0
    """How many more runs have its score already."""
    model: str | None = None
    """The judge's model. Null for an evaluator that is not a judge, or that has no run to evaluate."""
    cost_usd: float | None = 0.0
    """The likely cost in US dollars. Null if the model has no price."""
