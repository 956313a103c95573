"""The record of each attempt to evaluate a stored run."""

from datetime import datetime
from typing import ClassVar, Literal

from playhead.schemas.events import EventData, Name, NoteText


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
