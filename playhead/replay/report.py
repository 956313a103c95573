"""What a replay found, as `--report` writes it."""

from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct, field

from playhead.formats.recording import Recording
from playhead.replay.matching.misses import Miss
from playhead.schemas.runs import Step
from playhead.wire.providers.base import RequestChange

Verdict = Literal["same", "different", "inconclusive"]
Basis = Literal["requests", "tool_calls", "text"]
Fate = Literal["reproduced", "gone", "new"]
Origin = Literal["tape", "live", "mock"]

EXITS: dict[Verdict, int] = {"same": 0, "different": 1, "inconclusive": 3}


class PlayedStep(Struct, frozen=True):
    n: int | None  # on the tape
    kind: str
    source: Origin = "tape"
    tool: str | None = None

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(step.n, step.kind, "tape", step.tool.name if step.tool else None)


class Divergence(Struct, frozen=True):
    """The first turn that differs. A side that had ended has no step."""

    step: int | None
    replayed_step: int | None
    recorded: str
    received: str


class ChangedCall(Struct, frozen=True):
    change: Literal["added", "removed"]
    tool: str
    arguments: Any
    side_effects: bool


class RunFigures(Struct, frozen=True):
    """Of some model calls."""

    calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost_usd: float | None = 0.0
    latency_ms: float | None = 0.0


class CallCounts(Struct, frozen=True):
    same: int = 0
    different: int = 0
    inconclusive: int = 0


class Repeats(Struct, frozen=True):
    counts: CallCounts
    distinct_calls: int
    distinct_answers: int
    runs: list[str | None]


class ReplayReport(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    basis: Basis = "requests"
    reason: str
    cause: Fate | None = None
    cause_message: str | None = None
    run: str | None  # the replay's own run, if it was recorded
    replay_of: str
    model: str | None = None
    exit_code: int | None = None
    recorded_exit_code: int | None = None
    text: str
    recorded_text: str
    answer_changed: bool
    recorded: int  # calls on the tape
    unused: int = 0
    unused_steps: list[int] = field(default_factory=list)
    spared_steps: list[int] = field(default_factory=list)  # not asked for, since the tool that made them did not run
    redacted_steps: list[int] = field(default_factory=list)  # played, but not wholly compared or as they were said
    uncompared_steps: list[int] = field(default_factory=list)  # with an argument of which only the type was compared
    unverified_steps: list[int] = field(default_factory=list)  # may have changed unseen
    blocked_hosts: list[str] = field(default_factory=list)  # which the command tried to reach
    misses: list[Miss] = field(default_factory=list)
    steps: list[PlayedStep]
    turns: int = 0  # those that were judged once live
    turns_agreed: int = 0
    divergence: Divergence | None = None
    changed_calls: list[ChangedCall] = field(default_factory=list)
    before: RunFigures | None = None  # the recorded calls that were asked anew
    after: RunFigures | None = None  # and the live ones
    changes: list[RequestChange] = field(default_factory=list)
    unfired_mocks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repeats: Repeats | None = None

    @property
    def exit_status(self) -> int:
        return {"gone": 0, "new": 1}.get(self.cause or "", EXITS[self.verdict])


def counts_of(verdicts: list[Verdict]) -> CallCounts:
    return CallCounts(*map(verdicts.count, EXITS))


def worst(statuses: list[int]) -> int:
    """Of some exit statuses: different goes before inconclusive, and that before same."""
    return 1 if 1 in statuses else max(statuses, default=0)


class ReplayResult(NamedTuple):
    report: ReplayReport
    recording: Recording  # the replay's own
    is_unfinished: bool = False  # a provider or the budget ended it, so another try may get further
    was_interrupted: bool = False  # by a signal
