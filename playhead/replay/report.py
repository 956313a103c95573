"""The report of a replay, as `--report` writes it."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec import Struct, field

from playhead.replay.matching.misses import Miss
from playhead.schemas.outcome import Outcome
from playhead.schemas.routing import RequestChange
from playhead.schemas.steps import Step

Verdict = Literal["same", "different", "inconclusive"]
Basis = Literal["requests", "tool_calls", "text"]
CauseStatus = Literal["reproduced", "gone", "new"]
Origin = Literal["tape", "live", "mock", "simulator"]
FileChange = Literal["added", "modified", "deleted"]

VERDICTS: dict[Outcome, Verdict] = {
    Outcome.PASSED: "same",
    Outcome.FAILED: "different",
    Outcome.INCONCLUSIVE: "inconclusive",
}
"""A replay's word for each outcome. A replay that cannot start raises an error instead."""

EXIT_CODES: dict[Verdict, int] = {"same": 0, "different": 1, "inconclusive": 3}

_OUTCOMES = {word: outcome for outcome, word in VERDICTS.items()}


class PlayedStep(Struct, frozen=True):
    """One call that the replay answered."""

    n: int | None
    """The step's number on the tape, or null if the tape has no such step."""
    kind: str
    """`model`, `tool` or `http`."""
    source: Origin = "tape"
    """What answered the call: the `tape`, a `mock`, the `simulator`, or a `live` upstream."""
    tool: str | None = None
    """The tool's name, or null if the step is not a tool call."""

    @classmethod
    def from_tape(cls, step: Step) -> Self:
        """Describe a recorded step that the tape answered."""
        return cls(step.n, step.kind, "tape", step.tool.name if step.tool else None)


class Divergence(Struct, frozen=True):
    """The first turn in which a live replay differs from its recording."""

    step: int | None
    """The turn's step in the recording, or null if the recording had ended."""
    replayed_step: int | None
    """The turn's step in the replay, or null if the replay had ended."""
    recorded: str
    """The model's tool calls or answer in the recording."""
    received: str
    """The model's tool calls or answer in the replay."""


class ChangedCall(Struct, frozen=True):
    """A tool call that only one of two runs made."""

    change: Literal["added", "removed"]
    """`added` if only the new run made the call, and `removed` if only the original did."""
    tool: str
    """The tool's name."""
    arguments: Any
    """The call's arguments."""
    side_effects: bool
    """Whether the settings mark the tool as having side effects."""


class ChangedAnswer(Struct, frozen=True):
    """An answer to the user that differs from the recorded one."""

    user_turn: int
    """Which of the user's turns it answers, counting from 1."""
    question: str
    """What the user said in that turn."""
    recorded: str
    """All that the agent said to it in the recording."""
    received: str
    """All that the agent said to it in the replay."""


class ChangedFile(Struct, frozen=True):
    """A file that a replay changed in its sandbox, and so would have changed in the real project."""

    path: str
    """The file's path inside the project. `.git/` stands for all changes in that folder."""
    change: FileChange
    """Whether it was `added`, `modified` or `deleted`."""


class SandboxReport(Struct, frozen=True):
    """What a replay did to the throwaway layer over its project."""

    project: str
    """The folder that was protected."""
    changed_files: list[ChangedFile]
    """The files that differed from the real ones when the command ended, sorted by path."""


class RunFigures(Struct, frozen=True):
    """Totals over some model calls. Calls that failed are left out."""

    calls: int = 0
    """The number of calls. Embeddings do not count."""
    input_tokens: int | None = 0
    """The input tokens of all billed calls, or null if any count is unknown."""
    output_tokens: int | None = 0
    """The output tokens of all billed calls, or null if any count is unknown."""
    cost_usd: float | None = 0.0
    """The cost of all billed calls in US dollars, or null if any cost is unknown."""
    latency_ms: float | None = 0.0
    """The sum of the calls' durations in milliseconds, or null if any is unknown."""


class Simulation(Struct, frozen=True, kw_only=True):
    """What a replay's simulator made up, and what that cost."""

    model: str
    """The simulator."""
    tool_results: int = 0
    """How many tool calls got a result that it made up."""
    user_turns: int = 0
    """How many of the user's messages it wrote."""
    ended_chat: bool = False
    """Whether it had the user stop, although the recorded user went on."""
    calls: int = 0
    """How often it was called."""
    cost_usd: float | None = 0.0
    """The cost of those calls in US dollars, or null if any cost is unknown."""
    runs: list[str] = field(default_factory=list)
    """The ids of the runs that hold those calls. It is empty if the replay was not recorded."""
    failure: str | None = None
    """Why it could not answer, which makes the replay inconclusive. Null if it always could."""


class VerdictCounts(Struct, frozen=True):
    """How many replays had each verdict."""

    same: int = 0
    """The replays that did the same as their recording."""
    different: int = 0
    """The replays that did something else."""
    inconclusive: int = 0
    """The replays that could not be judged."""


class Repeats(Struct, frozen=True):
    """How the replays of `--repeat` went."""

    counts: VerdictCounts
    """How many replays had each verdict."""
    distinct_calls: int
    """How many different sets of tool calls the replays made."""
    distinct_answers: int
    """How many different answers they gave. All the answers of one replay count as one."""
    runs: list[str | None]
    """The id of each replay's own run, or null for a replay that was not recorded."""


class ReplayReport(Struct, frozen=True, kw_only=True):
    """What a replay found. A replay that is recorded also keeps its report as an event of the kind `replay`."""

    verdict: Verdict
    """`same` if the agent did what it did in the recording, `different` if it did not, and `inconclusive` if Playhead
    cannot tell. A faithful replay of a failed run is `same`."""
    basis: Basis = "requests"
    """What was compared. Offline, that is the `requests`. Once live, it is the `tool_calls` of each turn, or the `text`
    of each response if the recorded run has no tool call."""
    reason: str
    """Why the replay got this verdict."""
    cause: CauseStatus | None = None
    """What a fork did to the recording's failure: it was `reproduced`, it is `gone`, or there is a `new` one. Null if
    neither run failed, or if the replay cannot tell."""
    cause_message: str | None = None
    """The failure that `cause` is about."""
    run: str | None
    """The id of the replay's own run, or null if it was not recorded."""
    replay_of: str
    """The id of the run that was replayed."""
    model: str | None = None
    """The value of `--model`."""
    exit_code: int | None = None
    """The command's exit code, or null if there was no command."""
    recorded_exit_code: int | None = None
    """The command's exit code in the recording, or null if it has none."""
    text: str
    """The replay's last answer."""
    recorded_text: str
    """The recording's last answer."""
    answer_changed: bool
    """Whether the last answer differs, or any earlier answer to the user."""
    answers: list[str] = field(default_factory=list)
    """Each text that the replay showed the user, in order."""
    changed_answers: list[ChangedAnswer] = field(default_factory=list)
    """The answers that differ, one for each of the user's turns."""
    recorded: int
    """The number of calls on the tape, without `spared_steps` and without MCP's handshakes and lists."""
    unused: int = 0
    """How many of those calls the agent never made. It is 0 once the replay has gone live."""
    unused_steps: list[int] = field(default_factory=list)
    """The steps of those calls."""
    spared_steps: list[int] = field(default_factory=list)
    """The calls that a tool made while it was recorded. The tape answered for that tool, so they did not come again."""
    redacted_steps: list[int] = field(default_factory=list)
    """The played steps in which a secret had been replaced."""
    uncompared_steps: list[int] = field(default_factory=list)
    """The steps in `unverified_steps` that are hooked calls with an argument that could not be compared."""
    unverified_steps: list[int] = field(default_factory=list)
    """The steps that may have changed without Playhead seeing it."""
    blocked_hosts: list[str] = field(default_factory=list)
    """Each host and port that an offline replay kept the command from reaching."""
    sandbox: SandboxReport | None = None
    """What the command changed in its sandbox. Null without `--sandbox`."""
    misses: list[Miss] = field(default_factory=list)
    """The requests that the tape could not answer, without the client's retries of them."""
    steps: list[PlayedStep]
    """The calls that were answered, in order. Under a command, tools that only the history shows are not listed."""
    turns: int = 0
    """The number of turns that were judged once the replay was live."""
    turns_agreed: int = 0
    """How many of those turns agree with the recording."""
    divergence: Divergence | None = None
    """The first turn that does not agree, or null if all do."""
    changed_calls: list[ChangedCall] = field(default_factory=list)
    """The tool calls that only one side made. Those with side effects come first."""
    before: RunFigures | None = None
    """The totals of the recorded model calls that the tape did not answer. Null if nothing went live."""
    after: RunFigures | None = None
    """The totals of the live model calls. Null if nothing went live."""
    changes: list[RequestChange] = field(default_factory=list)
    """What Playhead changed in the live requests to suit the model."""
    unfired_mocks: list[str] = field(default_factory=list)
    """The mocks and faults that were never used."""
    ignored_by_default: dict[str, list[str]] = field(default_factory=dict)
    """For each coding agent that Playhead recognized on the tape, the volatile values that it did not compare."""
    notes: list[str] = field(default_factory=list)
    """Caveats about the verdict."""
    simulated: bool = False
    """Whether the verdict rests on a tool result or a user's turn that a model made up, now or on the tape."""
    simulation: Simulation | None = None
    """What the simulator did. Its calls are not in `after`. Null without `--simulate`."""
    lacks_tool_result: bool = False
    """Whether the replay stopped at a tool call that has no recorded result and no mock."""
    repeats: Repeats | None = None
    """With `--repeat`, how all replays went. The other fields then describe the first of the worst replays."""

    @property
    def outcome(self) -> Outcome:
        """Whether the replay passed. A failure that is `gone` or `new` overrides the verdict."""
        if self.cause == "gone":
            return Outcome.PASSED
        if self.cause == "new":
            return Outcome.FAILED
        return _OUTCOMES[self.verdict]

    @property
    def cost_usd(self) -> float | None:
        """What the live calls and the simulator's calls cost together in US dollars, or None if that is unknown."""
        costs = [part.cost_usd for part in (self.after, self.simulation) if part]
        return None if None in costs else sum(filter(None, costs), 0.0)

    @property
    def exit_status(self) -> int:
        """The exit code of `playhead replay`."""
        return EXIT_CODES[VERDICTS[self.outcome]]

    def is_worse_than(self, other: Self) -> bool:
        return worst_exit_code([other.exit_status, self.exit_status]) != other.exit_status


def count_verdicts(verdicts: Sequence[Verdict]) -> VerdictCounts:
    return VerdictCounts(
        same=verdicts.count("same"), different=verdicts.count("different"), inconclusive=verdicts.count("inconclusive")
    )


def worst_exit_code(exit_codes: Sequence[int]) -> int:
    """Return the exit code of several replays together. `different` is worse than `inconclusive`."""
    if EXIT_CODES["different"] in exit_codes:
        return EXIT_CODES["different"]
    return max(exit_codes, default=0)
