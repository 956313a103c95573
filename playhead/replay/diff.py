"""Compares any two runs, A and B: where they first differ, and all that differs after that.

Conversations are paired by their task and prompt, and turns by their calls.
"""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from playhead.analysis.formatting import format_call
from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording
from playhead.replay.comparator import (
    ConversationPair,
    RunComparator,
    call_signatures,
    describe_turn,
    find_executed_calls,
    is_turn,
    pair_conversations,
    pair_executed_calls,
    split_conversations,
    step_number,
    sum_figures,
)
from playhead.replay.matching.calls import RecordedCalls
from playhead.replay.matching.ignores import Ignores, blank_ignored
from playhead.replay.matching.volatile import VolatileValues
from playhead.replay.report import ChangedCall, RunFigures
from playhead.replay.unchecked import skips_failure
from playhead.schemas.events import EventData
from playhead.schemas.jsontext import canonical, dumps, loads_or_none
from playhead.schemas.runs import Finding, Run, Status
from playhead.schemas.settings import Rules
from playhead.schemas.steps import Step
from playhead.wire.neutral import Prompt
from playhead.wire.requests import PromptReader
from playhead.wire.values import limit_depth

DifferenceKind = Literal["prompt", "tools", "input", "calls", "deed", "text", "result", "error"]

_MAX_EXACTLY_ALIGNED_TURNS = 1000


class RunDifference(Struct, frozen=True):
    """One difference between two runs."""

    what: DifferenceKind
    """What differs: the system `prompt`, the `tools` on offer, the user's `input`, the model's `calls`, a call that the
    agent really made (`deed`), the model's `text`, a tool's `result`, or the run's failure (`error`)."""
    a: int | None
    """The step's number in run A, or null if A has no such step."""
    b: int | None
    """The step's number in run B, or null if B has no such step."""
    a_text: str
    """What run A has there."""
    b_text: str
    """What run B has there."""
    subject: str = ""
    """The tool for `tools`, and the tool call for `result`. Otherwise it is empty."""


class Side(Struct, frozen=True):
    """The totals of one of the two runs."""

    run: str
    """The run's id."""
    status: Status
    """The run's status."""
    models: tuple[str, ...]
    """The models that it called."""
    text: str
    """Its last answer."""
    steps: int
    """Its number of steps."""
    duration_ms: float
    """How long it took, in milliseconds."""
    figures: RunFigures
    """The totals of its model calls. A step that a tape answered counts with its originally recorded cost, and with no
    latency.
    """
    simulated_steps: tuple[int, ...] = ()
    """The numbers of the steps whose tool result or user's message a simulator made up."""
    shown_status: str = ""
    """The same as `status`, unless a run without errors is `stopped`, or is a replay that is `unchecked`."""


class Diff(Struct, frozen=True):
    """How two runs differ."""

    same: bool
    """Whether the runs agree."""
    first: RunDifference | None
    """The first difference, or null if there is none."""
    partings: list[RunDifference]
    """All differences, in the order of the steps. A changed prompt or tool is listed only once."""
    changed_calls: list[ChangedCall]
    """The tool calls that only one run's model made. Those with side effects come first."""
    a: Side
    """The totals of run A."""
    b: Side
    """The totals of run B."""


class StepPair(NamedTuple):
    """A step of run A and its counterpart in run B. One of the two may be missing."""

    a: Step | None
    b: Step | None


class TurnRange(EventData, frozen=True):
    """An event that says which recorded turns the engine's next calls stand for.

    The engine records this during the replay, because the pairing cannot be reconstructed once the responses differ.
    """

    KIND: ClassVar[str] = "stretch"

    place: int
    """The range's position among those of the replay."""
    turns: list[str]
    """The ids of the original's steps."""
    after: int
    """How many model calls the replay had made before this range."""


class DiffInput:
    """A run to compare, with the recording that has the text of its requests."""

    def __init__(self, run: Run, recording: Recording) -> None:
        self.run = run
        self.recording = recording
        self._reader = PromptReader(is_bounded=False)
        self._tool_steps: defaultdict[str | None, list[Step]] = defaultdict(list)
        for step in run.steps:
            if step.tool:
                self._tool_steps[step.parent].append(step)

    def tool_steps_of(self, turn: Step) -> list[Step]:
        """Return the last attempt of each tool call that a turn asked for."""
        return _last_attempts(self._tool_steps[turn.id])

    def prompt_of(self, turn: Step, ignores: Ignores = ()) -> Prompt:
        """Read a turn's request, without what `ignores` hides at its paths."""
        call = self.recording.call(turn.id)
        assert call
        assert turn.api
        exchange, body = call
        path_rules = [rule for rule in ignores if rule.path]
        if path_rules and (content := loads_or_none(body.join())):
            body = split_body(dumps(blank_ignored(limit_depth(content), path_rules)))
        return self._reader.read(turn.api, exchange.request, body)


class RunDiffer:
    """Compares two runs when it is created. A coding agent's volatile values are ignored, as they are in a replay."""

    def __init__(self, a: DiffInput, b: DiffInput, ignores: Ignores, rules: Rules) -> None:
        self._a = a
        self._b = b
        self._volatile_values = VolatileValues(a.recording, b.recording)
        self._ignores = [*self._volatile_values.build_ignores(), *ignores]
        self._comparator = RunComparator(a.run.steps, self._ignores, rules)
        self.step_pairs: list[StepPair] = []
        """The steps that were compared with each other."""
        self.diff = self._compare()

    def _compare(self) -> Diff:
        conversations = self._pair_conversations()
        found: list[RunDifference] = []
        for conversation in conversations:
            aligned = list(_align_turns(conversation))
            parted = _join_first_difference(aligned)
            for turns in aligned:
                found += self._compare_turns(turns)
            if parted:  # the two turns made the same calls, so their results can still be compared
                found += self._compare_tool_results(self._a.tool_steps_of(parted[0]), self._b.tool_steps_of(parted[1]))
        found = _without_repeated_setup(found)

        changed_calls = self._comparator.measure([_only_turns(pair) for pair in conversations]).changed_calls
        # In a replay with no agent, no tool call is on the wire.
        if not _is_engine_replay(self._a.run) and not _is_engine_replay(self._b.run):
            found += self._compare_executed_calls({call.tool for call in changed_calls})

        found.sort(key=lambda difference: difference.a or difference.b or 0)
        found += _compare_failures(self._a.run, self._b.run)
        return Diff(
            same=not found,
            first=next(iter(found), None),
            partings=found,
            changed_calls=changed_calls,
            a=self._summarize(self._a.run),
            b=self._summarize(self._b.run),
        )

    def _pair_conversations(self) -> list[ConversationPair]:
        pairs = _pair_by_turn_ranges(self._a.run, self._b) or pair_conversations(self._a.run.steps, self._b.run.steps)
        if not self._b.run.replay_of:
            return pairs
        # If the tape answered for a tool, the conversations from inside that tool are missing from the replay.
        inner_ids = {call.exchange.id for call in RecordedCalls(self._a.recording, ()).all if call.outer_call}
        return [pair for pair in pairs if pair.received or (pair.recorded and pair.recorded[0].id not in inner_ids)]

    def _compare_turns(self, turns: StepPair) -> Iterator[RunDifference]:
        self.step_pairs.append(turns)
        a, b = turns
        if a is None or b is None:
            yield RunDifference("calls", step_number(a), step_number(b), describe_turn(a), describe_turn(b))
            return

        yield from self._compare_requests(a, b)
        a_text = self._comparator.answer_in(a)
        b_text = self._comparator.answer_in(b)
        if not self._comparator.calls_match(a.tool_calls, b.tool_calls):
            yield RunDifference("calls", a.n, b.n, describe_turn(a), describe_turn(b))
        elif not self._comparator.texts_match(a_text, b_text):
            yield RunDifference("text", a.n, b.n, a_text, b_text)
        yield from self._compare_tool_results(self._a.tool_steps_of(a), self._b.tool_steps_of(b))

    def _compare_requests(self, a: Step, b: Step) -> list[RunDifference]:
        a_prompt = self._a.prompt_of(a, self._ignores)
        b_prompt = self._b.prompt_of(b, self._ignores)
        candidates = []
        if _shows_setup(a_prompt) and _shows_setup(b_prompt):
            candidates.append(RunDifference("prompt", a.n, b.n, _system_text(a_prompt), _system_text(b_prompt)))
            a_tools = _tool_texts(a_prompt)
            b_tools = _tool_texts(b_prompt)
            for name in a_tools | b_tools:
                candidates.append(RunDifference("tools", a.n, b.n, a_tools.get(name, ""), b_tools.get(name, ""), name))
        candidates.append(RunDifference("input", a.n, b.n, _new_user_text(a_prompt), _new_user_text(b_prompt)))
        return [each for each in candidates if not self._comparator.values_match(each.a_text, each.b_text)]

    def _compare_tool_results(self, a_steps: list[Step], b_steps: list[Step]) -> Iterator[RunDifference]:
        """Pair the tool calls of two turns by name and arguments, and compare their results."""
        for a in a_steps:
            assert a.tool
            b = next((step for step in b_steps if self._is_same_tool_call(a, step)), None)
            if b is None:
                continue
            b_steps.remove(b)
            self.step_pairs.append(StepPair(a, b))
            a_text = self._volatile_values.blank_result(_result_text(a))
            b_text = self._volatile_values.blank_result(_result_text(b))
            if not self._comparator.texts_match(a_text, b_text):
                subject = format_call(a.tool.name, a.tool.arguments)
                yield RunDifference("result", a.n, b.n, a_text, b_text, subject)

    def _is_same_tool_call(self, a: Step, b: Step) -> bool:
        assert a.tool
        assert b.tool
        return a.tool.name == b.tool.name and self._comparator.arguments_match(a.tool.arguments, b.tool.arguments)

    def _compare_executed_calls(self, reported_tools: set[str]) -> Iterator[RunDifference]:
        """Yield the differences between the calls that the two agents really made. Added or removed calls of
        `reported_tools` are skipped, since comparing the models' turns has reported them already.
        """
        a_calls = find_executed_calls(self._a.recording, self._ignores)
        b_calls = find_executed_calls(self._b.recording, self._ignores)
        pairs = pair_executed_calls(a_calls, b_calls, self._comparator)

        # The steps of the executed calls were read only in outline, while those of the runs have their results.
        full_steps = {step.id: step for step in (*self._a.run.steps, *self._b.run.steps)}
        for a, b in pairs.shared:
            if not a.step.tool or a.step.parent:  # a result that a model asked for was compared with its turn
                continue
            a_text = _result_text(full_steps[a.step.id])
            b_text = _result_text(full_steps[b.step.id])
            if a_text != b_text:
                yield RunDifference("result", a.step.n, b.step.n, a_text, b_text, str(a))
        for call in pairs.removed:
            if call.name not in reported_tools:
                yield RunDifference("deed", call.step.n, None, str(call), "nothing")
        for call in pairs.added:
            if call.name not in reported_tools:
                yield RunDifference("deed", None, call.step.n, "nothing", str(call))

    def _summarize(self, run: Run) -> Side:
        text = self._comparator.final_answer(run.steps)
        simulated = tuple(step.n for step in run.steps if step.simulated)
        figures = sum_figures(run.steps)
        return Side(
            run.id, run.status, run.models, text, run.step_count, run.duration_ms, figures, simulated, run.shown_status
        )


def _pair_by_turn_ranges(original: Run, replay: DiffInput) -> list[ConversationPair]:
    """Pair conversations as the engine noted them. Return no pairs unless the engine made `replay` from `original`."""
    ranges = sorted(
        filter(None, map(TurnRange.from_event, replay.recording.events)), key=lambda turn_range: turn_range.place
    )
    if replay.run.replay_of != original.id or not ranges:
        return []

    original_calls = {step.id: step for step in original.steps if step.api}
    replayed_calls = [step for step in replay.run.steps if step.api]
    ends = [turn_range.after for turn_range in ranges[1:]] + [len(replayed_calls)]
    pairs = []
    covered_ids: set[str] = set()
    for turn_range, end in zip(ranges, ends, strict=True):
        recorded = [original_calls[step_id] for step_id in turn_range.turns if step_id in original_calls]
        pairs.append(ConversationPair(recorded, _last_attempts(replayed_calls[turn_range.after : end], replayed_calls)))
        covered_ids.update(step.id for step in recorded)

    never_reached = split_conversations(step for step in original.steps if step.id not in covered_ids)
    return pairs + [ConversationPair(turns, []) for turns in never_reached]


def _last_attempts(steps: Sequence[Step], possible_retries: Iterable[Step] | None = None) -> list[Step]:
    """Leave out the steps that were retried, by one of `possible_retries` or else by one of `steps`."""
    retried_ids = {step.retry_of for step in possible_retries or steps}
    return [step for step in steps if step.id not in retried_ids]


def _only_turns(pair: ConversationPair) -> ConversationPair:
    return ConversationPair(list(filter(is_turn, pair.recorded)), list(filter(is_turn, pair.received)))


def _align_turns(pair: ConversationPair) -> Iterator[StepPair]:
    """Pair the turns of two conversations by their calls, so that an extra turn does not shift all that follow."""
    is_long = len(pair.recorded) > _MAX_EXACTLY_ALIGNED_TURNS
    aligner = difflib.SequenceMatcher(None, call_signatures(pair.recorded), call_signatures(pair.received), is_long)
    for _, a_start, a_end, b_start, b_end in aligner.get_opcodes():
        for a, b in itertools.zip_longest(pair.recorded[a_start:a_end], pair.received[b_start:b_end]):
            yield StepPair(a, b)


def _join_first_difference(aligned: list[StepPair]) -> tuple[Step, Step] | None:
    """If two conversations first differ by an extra turn, pair that turn with what the other run did in its place.

    Both models were in the same situation there, so these are the turns to compare. The other run's turn is taken from
    its later counterpart. Returns the two turns that were parted in this way.
    """
    first = next((index for index, pair in enumerate(aligned) if not _have_same_calls(pair)), len(aligned))
    if first == len(aligned) or all(aligned[first]):
        return None
    extra = aligned[first]
    for index in range(first + 1, len(aligned)):
        a, b = aligned[index]
        if a and b:
            aligned[first] = StepPair(extra.a or a, extra.b or b)
            aligned[index] = StepPair(a, None) if extra.a else StepPair(None, b)
            return a, b
    return None


def _have_same_calls(turns: StepPair) -> bool:
    if not turns.a or not turns.b:
        return False
    return call_signatures([turns.a]) == call_signatures([turns.b])


def _without_repeated_setup(found: Iterable[RunDifference]) -> list[RunDifference]:
    """Keep only the first mention of a changed prompt or tool, which would otherwise come in every turn."""
    kept = []
    seen = set()
    for difference in found:
        if difference.what in ("prompt", "tools"):
            key = (difference.what, difference.a_text, difference.b_text)
            if key in seen:
                continue
            seen.add(key)
        kept.append(difference)
    return kept


def _shows_setup(prompt: Prompt) -> bool:
    """Return whether a request includes its system prompt and tools, instead of relying on the provider's copy."""
    return not (prompt.hidden_tools and prompt.continues)


def _system_text(prompt: Prompt) -> str:
    return "\n".join(message.text for message in prompt.messages if message.role == "system")


def _tool_texts(prompt: Prompt) -> dict[str, str]:
    return {tool.name: f"{tool.description}\n{canonical(tool.parameters)}" for tool in prompt.tools}


def _new_user_text(prompt: Prompt) -> str:
    """Return what the user has written since the model's last turn."""
    texts = []
    for message in reversed(prompt.messages):
        if message.role == "assistant":
            break
        if message.role == "user" and message.text:
            texts.append(message.text)
    return "\n".join(reversed(texts))


def _result_text(step: Step) -> str:
    if step.tool and step.tool.result is not None:
        return step.tool.result
    return "(no result)"


def _is_engine_replay(run: Run) -> bool:
    return bool(run.replay_of) and not run.command


class _RunFailure(NamedTuple):
    """What a diff compares and shows of a run's failure."""

    identity: str | None
    step: int | None
    message: str


_NO_FAILURE = _RunFailure(None, None, "no failure")


def _compare_failures(a: Run, b: Run) -> list[RunDifference]:
    a_failure = _failure_of(a)
    b_failure = _failure_of(b)
    if a_failure.identity == b_failure.identity:
        return []
    b_text = b_failure.message
    if b_failure is _NO_FAILURE and is_not_checked_again(a, b):
        b_text = "not checked, since no agent ran"
    return [RunDifference("error", a_failure.step, b_failure.step, a_failure.message, b_text)]


def _failure_of(run: Run) -> _RunFailure:
    cause = run.cause
    if not cause or cause.kind == "failed_score":
        return _NO_FAILURE
    return _RunFailure(_identity_of(cause), run.numbers.get(cause.step or ""), cause.message)


def _identity_of(cause: Finding) -> str:
    # Why a call got no result depends on what became of the agent, and a replay may have had no agent.
    if cause.kind == "unanswered_call" and cause.tool:
        return cause.tool
    return cause.signature


def is_not_checked_again(original: Run, replay: Run) -> bool:
    """Return whether the replay could not have had the original's failure, whatever its model did."""
    if not replay.replay_of or replay.passed is not None:
        return False
    return skips_failure(original, has_agent=bool(replay.command))
