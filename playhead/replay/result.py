"""The facts that a replay collects. The `verdict` module judges them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from playhead.analysis.conversation import Conversation
from playhead.formats.recording import Recording
from playhead.replay.answers import Dialogues
from playhead.replay.comparator import ConversationPair, ExecutedCall, RunComparator
from playhead.replay.matching.misses import Miss
from playhead.replay.options import ReplayOptions
from playhead.replay.report import PlayedStep, SandboxReport, Simulation
from playhead.replay.usage import TapeUsage
from playhead.schemas.exchange import Exchange
from playhead.schemas.routing import RequestChange
from playhead.schemas.runs import Run
from playhead.schemas.steps import Step


@dataclass(frozen=True, kw_only=True)
class _BaseReplayResult:
    """What every replay collects, whatever its agent."""

    options: ReplayOptions
    replay_of: str
    """The id of the run that was replayed."""
    recording: Recording
    """The replay's own recording."""
    comparator: RunComparator
    """The rules for comparing a turn with those of the original."""
    steps: list[PlayedStep]
    """The calls that the tape, a mock or a live upstream answered, in order."""
    dialogues: Dialogues = field(default_factory=Dialogues)
    is_stored: bool = False
    """Whether the replay went to the journal as a run of its own."""
    was_interrupted: bool = False
    """Whether a signal ended the replay."""
    changes: list[RequestChange] = field(default_factory=list)
    unfired_mocks: list[str] = field(default_factory=list)
    unmatched_paths: list[str] = field(default_factory=list)
    """The paths of `--ignore-path` that hid nothing."""
    ignored_by_default: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lacks_tool_result: bool = False
    """Whether the engine or a seal stopped the replay at a call with no recorded result and no mock."""
    simulation: Simulation | None = None
    is_simulated: bool = False
    """Whether the replay or its original has anything that a simulator made up."""

    @property
    def went_live(self) -> bool:
        """Whether an upstream or the simulator answered any call."""
        return any(step.source in ("live", "simulator") for step in self.steps)


class OriginalRun(NamedTuple):
    """The run that a fork is compared with. It is redacted by today's settings, as the fork's own recording is."""

    run: Run
    comparator: RunComparator
    executed_calls: list[ExecutedCall]
    dialogue: Conversation = Conversation()


@dataclass(frozen=True, kw_only=True)
class ForkFacts:
    """What a command's replay also collects if it was allowed to go live."""

    original: OriginalRun | None
    """None if there was no tape, and the command was only being recorded."""
    replayed: Run
    executed_calls: list[ExecutedCall] = field(default_factory=list)
    upstreams_without_url: Collection[str] = ()
    """The services that only the tape knows, which a live call therefore cannot reach."""
    has_edited: bool = False
    """Whether `--system`, `--replace` or `--set` reached any live call."""
    unfound_texts: list[str] = field(default_factory=list)
    """The texts of `--replace` that no live request had."""
    unswapped_call: Exchange | None = None
    """The first live call that carried a prompt to an endpoint whose model cannot be swapped."""


@dataclass(frozen=True, kw_only=True)
class CommandReplayResult(_BaseReplayResult):
    """The facts of a replay under the user's command."""

    usage: TapeUsage
    exit_code: int
    recorded_exit_code: int | None
    """None if the recording has none, as when it came through `serve`."""
    misses: list[Miss] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    """Why Playhead held back a response, or why a hook could not use what the tape had."""
    refused_calls: int = 0
    """How many calls the proxy refused before they reached the tape, such as those to an unknown upstream."""
    blocked_hosts: list[str] = field(default_factory=list)
    sandbox: SandboxReport | None = None
    fork: ForkFacts | None = None
    """None for an offline replay, and if the command made no call at all."""


@dataclass(frozen=True, kw_only=True)
class EngineReplayResult(_BaseReplayResult):
    """The facts of a replay in which the engine played the agent's part."""

    conversations: list[ConversationPair]
    """The turns of each recorded conversation, paired with its turns in the replay."""
    final_conversation: ConversationPair
    """Of those that the replay reached, the one that ended last in the recording."""
    recorded_steps: tuple[Step, ...]
    replayed_steps: tuple[Step, ...]
    recorded_turns: int
    """How many recorded model calls the engine had to play or send."""
    separate_conversations: int = 1
    """How many parts of the run were replayed apart, as the stages of a chain are."""
    stop_reason: str | None = None
    """Why the engine could not finish a conversation."""
    is_unfinished: bool = False
    """Whether a provider or the budget stopped the engine, so that another try may get further."""


ReplayResult = CommandReplayResult | EngineReplayResult


def rests_on_simulation(summary: Simulation | None, *recordings: Recording) -> bool:
    """Return whether a simulator has shaped a replay, or the recording that the replay is compared with."""
    if summary and (summary.tool_results or summary.user_turns or summary.ended_chat):
        return True
    return any(call.has_simulated_text for recording in recordings for call, _ in recording.calls())
