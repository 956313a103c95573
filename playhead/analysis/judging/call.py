"""A tool call as the tally follows it, and the finding of one that got no result."""

from dataclasses import dataclass
from datetime import datetime

from playhead.analysis.judging.ledger import Key
from playhead.analysis.signatures import signature
from playhead.schemas.runs import Finding


@dataclass(eq=False, slots=True)
class TrackedCall:
    step: str
    name: str
    digest: str
    shown: str
    values: tuple[str, ...]
    asked_at: datetime  # when the request that led to it began
    waits: bool = True
    may_answer: bool = False  # it may be the model's way to give its answer
    malformed: bool = False
    coercible: bool = False  # malformed only in a way that many frameworks mend
    amends: tuple[Key, ...] = ()  # for a tool that was not offered, the successes that make up for it
    acts: bool = False  # it is known to have side effects
    on_wire: bool = False
    returned: bool = False
    error: str | None = None


def unanswered(call: TrackedCall, message: str, evidence: str, pattern: str = "") -> Finding:
    return Finding(
        kind="unanswered_call",
        class_="strategy",
        step=call.step,
        tool=call.name,
        message=message,
        evidence=evidence or call.shown,
        signature=signature("unanswered_call", call.name, pattern),
    )
