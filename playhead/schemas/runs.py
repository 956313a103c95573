"""Runs and their findings, as the JSON API returns them. All are derived from exchanges and events.

A figure that is not known is None, never 0.
"""

from datetime import datetime, timedelta
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from playhead.schemas.events import ScoreSource
from playhead.schemas.projects import DEFAULT_PROJECT
from playhead.schemas.settings import AttentionKind
from playhead.schemas.spans import NO_CONTENT, Span
from playhead.schemas.steps import Step, Usage, numbers_by_id

Status = Literal["running", "clean", "recovered", "degraded", "incomplete", "failed"]
FindingClass = Literal["retryable", "strategy", "fatal", "advice"]
BranchEnd = Literal["finished", "cancelled", "failed", "open"]

JUDGE_TAG = "playhead.judge"
"""Marks a run that holds a judge's or a simulator's own calls. Its value names the one that made them."""
JUDGED_RUN_TAG = "playhead.judged_run"
"""Holds the id of the run that a judge's calls are about. With `.N` added, it names another run that they quote."""
WHY_TAG = "playhead.why"
"""Marks a replay that `playhead why` made. Its value is `proof` or `fix`."""
UNCHECKED_TAG = "playhead.unchecked"
"""Marks a replay whose original failed in a way that the replay did not check again, or a call whose span lacks
its messages."""
TRIAL_TAG = "playhead.trial"  # marks the runs of an experiment, whose failures are expected
TASK_TAG = "task"  # names the task, so that its passing and failed runs can be compared
EXPERIMENT_TAG = "experiment"  # holds the experiment's id


class Finding(Struct, frozen=True, kw_only=True):
    """Something that went wrong in a run."""

    kind: str
    """What happened, such as `tool_error` or `loop`."""
    class_: FindingClass = field(name="class")
    """`retryable` if trying again may work, `strategy` if the agent must try something else, `fatal` if neither
    helps, or `advice`, which never changes the run's status."""
    step: str | None = None
    """The step at which it happened."""
    tool: str | None = None
    """The tool that it is about."""
    gate: str | None = None
    """The gate that it is about."""
    score: str | None = None
    """The name of the score that it is about."""
    target: str | None = None
    """The route's target, for a failed attempt."""
    recovered: bool = False
    """Whether the run recovered from it."""
    recovered_by: str | None = None
    """The step whose success was the recovery."""
    guess: bool = False
    """Whether the finding is inferred and may be wrong."""
    message: str
    """A short description."""
    evidence: str = ""
    """The recorded text that shows it."""
    signature: str = ""
    """A hash that is the same for the same failure in any run."""
    cost_usd: float | None = None
    """The money that it wasted, in US dollars."""


class PathLink(Struct, frozen=True):
    """One link of the error path, which leads from a run's cause to its end."""

    role: Literal["cause", "retry", "fallback", "echo", "end"]
    """The `cause`, a `retry` of the same thing, a `fallback` to another model or tool, an `echo` of the error as it
    was passed on to a model, or the run's `end`."""
    step: str | None
    """The step at which it happened."""
    text: str
    """What happened."""


class Branch(Struct, frozen=True):
    """One branch of a fan-out."""

    step: str
    """The branch's first step."""
    end: BranchEnd
    """Whether the branch `finished`, `failed`, was `cancelled` by its client, or is still `open`."""


class FanOut(Struct, frozen=True):
    """Model calls or sub-agents that ran in parallel."""

    branches: tuple[Branch, ...]
    """The parallel branches."""
    finished: int
    """How many of them finished."""


class Gate(Struct, frozen=True):
    """The result of one check that the agent's own code made."""

    name: str
    """The gate's name."""
    ok: bool
    """Whether the check passed."""
    evidence: str
    """What the check found."""
    step: str | None
    """The step that was checked."""
    time: datetime
    """When the check was made."""


class Score(Struct, frozen=True):
    """A score for a run, or for one of its steps."""

    name: str
    """The score's name."""
    ok: bool | None
    """Whether the run or the step passed. Null for a score that is only a value."""
    note: str
    """The reason for the verdict."""
    value: float | None
    """A number, if the scorer gave one."""
    time: datetime
    """When the score was given."""
    step: str | None = None
    """The step that a person has scored, or the step that an evaluator points to."""
    source: ScoreSource = "person"
    """Whether a `person`, an `evaluator` or an experiment's `check` gave it."""
    quotes: tuple[str, ...] = ()
    """The passages of the run on which a judge based its verdict."""
    unsure: bool = False
    """Whether the evaluator doubts its own verdict."""
    overruled: bool = False
    """Whether a person has given the run a verdict under the same name. An overruled score does not count."""
    by: str | None = None
    """The name of the key or the person that gave a `person`'s score. Null if that was not recorded."""

    @property
    def is_of_one_step(self) -> bool:
        """Whether it judges a single step. An evaluator judges the whole run, even if it points to a step."""
        return self.source == "person" and self.step is not None


class Attention(Struct, frozen=True):
    """Why a run needs a person."""

    kind: AttentionKind
    """The run reached a `limit`, has a `repeated_error` that it has not recovered from, or made a `handoff`."""
    message: str
    """A description of the reason."""
    step: str | None
    """The step at which the need arose."""
    since: datetime
    """When the need arose."""


class Resolution(Struct, frozen=True):
    """A record that a person dealt with a run."""

    note: str
    """What the person did."""
    resumed: bool
    """Whether the resolution let the run continue."""
    time: datetime
    """When the run was resolved."""
    attention: Attention | None
    """The need for a person that this resolution settled, if there was one."""


class Stop(Struct, frozen=True):
    """A person's order to stop a run."""

    note: str
    """Why the run was stopped."""
    time: datetime
    """When it was stopped."""


class KnownTotals(Struct, frozen=True):
    """Sums over the calls whose figures are known. They are lower bounds when the real totals are null."""

    input_tokens: int = 0
    """The known input tokens."""
    output_tokens: int = 0
    """The known output tokens."""
    cost_usd: float = 0.0
    """The known cost, in US dollars."""


class RunSummary(Struct, frozen=True, kw_only=True):
    """A run as it is listed, without its steps and findings."""

    id: str
    """The run's id."""
    project: str = DEFAULT_PROJECT
    """The project that the run belongs to. The id names it too, as in `@shop:ticket-1`, unless it is `default`."""
    title: str
    """The first user message that is more than a greeting, up to 500 characters."""
    status: Status
    """`running`, or how the run ended: `clean` without errors, `recovered` from every error, `degraded` by an error
    that it never recovered from, `incomplete` with a call unanswered or its command cut off, or `failed`. A run
    that has `passed` ends as `clean` or `recovered`."""
    started_at: datetime
    """When the run began."""
    duration_ms: float
    """How long it lasted, in milliseconds."""
    tags: dict[str, str] = field(default_factory=dict)
    """The run's tags."""
    user: str | None = None
    """The end user, from a label or from a field of the request such as `user`."""
    session: str | None = None
    """The session that the run is part of, from a label or from the request's `metadata.session_id`."""
    labelled: bool = False
    """Whether a label or `playhead run` named the run."""
    command: list[str] | None = None
    """The command, for a run under `playhead run` or `playhead replay`."""
    replay_of: str | None = None
    """The id of the run that this one replays."""
    exit_code: int | None = None
    """The command's exit code."""
    cause: Finding | None = None
    """The first finding that the run never recovered from. A step that a person scored as failed comes before all
    others, and then a limit. A stop is the cause only if nothing went wrong before it. A run that has `passed` has
    none. For a stored run that a score has failed, it follows the answer of `playhead why`."""
    passed: bool | None = None
    """Whether all the scores that count are passes. Null if no score has a verdict on the run."""
    attention: Attention | None = None
    """Why the run needs a person, if it does."""
    stopped: bool = False
    """Whether its calls are refused, because a person stopped it or it reached a limit."""
    resolved_at: datetime | None = None
    """When a person last resolved it."""
    step_count: int = 0
    """The number of steps."""
    model_calls: int = 0
    """The number of model calls."""
    tool_calls: int = 0
    """The number of tool calls."""
    models: tuple[str, ...] = ()
    """The models that responded."""
    usage: Usage = Usage()
    """The total token counts. A total is null if any call's count is not known."""
    cost_usd: float | None = None
    """The total cost in US dollars. Null if any call's cost is not known."""
    at_least: KnownTotals = KnownTotals()
    """The sums of the figures that are known."""
    quiet_at: datetime | None = None
    """When the run stops waiting for its open tool calls."""
    hints: tuple[str, ...] = ()
    """How to get a figure that is missing."""

    @property
    def ended_at(self) -> datetime:
        return self.started_at + timedelta(milliseconds=self.duration_ms)

    @property
    def experiment(self) -> str | None:
        """The id of the experiment, if this run is one of its trials."""
        if TRIAL_TAG not in self.tags:
            return None
        return self.tags.get(EXPERIMENT_TAG)

    @property
    def lacks_messages(self) -> bool:
        """Whether a model call came as a span that does not say what was asked or answered."""
        return self.tags.get(UNCHECKED_TAG) == NO_CONTENT

    @property
    def shown_status(self) -> str:
        """The status to show to a person. A run that is stopped, or was not checked, must not look like a success."""
        if self.status not in ("clean", "recovered"):
            return self.status
        if self.stopped:
            return "stopped"
        if UNCHECKED_TAG in self.tags and self.passed is None:
            return "unchecked"
        return self.status

    def is_waiting(self, now: datetime) -> bool:
        """Return whether the run is still waiting for open tool calls."""
        return self.quiet_at is not None and now < self.quiet_at

    def as_of(self, now: datetime) -> Self:
        """Return the summary as it stands at a given time.

        A summary is stored as it will be once the run has gone quiet, because nothing wakes the recorder at that time.
        Until then the run is `running`, and an open tool call is not yet its cause.
        """
        if not self.is_waiting(now):
            return self
        if self.status == "incomplete" and self.cause and self.cause.kind == "unanswered_call":
            return replace(self, status="running", cause=None)
        return replace(self, status="running")


class Run(RunSummary, frozen=True, kw_only=True):
    """A run with its steps and findings."""

    findings: tuple[Finding, ...] = ()
    """Everything that went wrong, whether or not the run recovered."""
    error_path: tuple[PathLink, ...] = ()
    """The links that lead from the cause to the run's end."""
    fan_outs: tuple[FanOut, ...] = ()
    """The groups of calls that ran in parallel."""
    gates: tuple[Gate, ...] = ()
    """Each check that the agent's own code made."""
    scores: tuple[Score, ...] = ()
    """The latest score of each name and source, and a person's latest for each step."""
    resolutions: tuple[Resolution, ...] = ()
    """Each time that a person resolved the run."""
    stop: Stop | None = None
    """A person's order to stop the run, while it is in force."""
    steps: tuple[Step, ...] = ()
    """The steps, in order of arrival."""
    spans: tuple[Span, ...] = ()
    """The OpenTelemetry spans that were received for the run, in the order in which they began."""

    def summary(self) -> RunSummary:
        return RunSummary(**{name: getattr(self, name) for name in RunSummary.__struct_fields__})

    @property
    def numbers(self) -> dict[str, int]:
        """Each step's number, by step id."""
        return numbers_by_id(self.steps)

    @property
    def failing_scores(self) -> list[Score]:
        """The failing scores that count."""
        return [score for score in self.scores if score.ok is False and not score.overruled]

    @property
    def overruled_by_pass(self) -> list[str]:
        """The names of the evaluators and checks that a person has to overrule for the run to pass."""
        return list(dict.fromkeys(score.name for score in self.failing_scores if score.source != "person"))


class RunPage(Struct, frozen=True):
    """One page of the list of runs."""

    runs: list[RunSummary]
    """The runs, newest first."""
    next: str | None
    """The `cursor` of the next page. Null on the last page."""
