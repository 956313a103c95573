"""Compares two runs: what their models asked for, turn by turn, and what their agents really did.

Both are compared, since a model may ask for the same as before while the agent does something else with it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from playhead.analysis.formatting import format_call, shorten
from playhead.analysis.reading.link_records import ANSWER_TOOLS
from playhead.formats.recording import Recording
from playhead.replay.matching.calls import RecordedCall, RecordedCalls
from playhead.replay.matching.ignores import Ignores, blank_ignored
from playhead.replay.matching.misses import values_match
from playhead.replay.matching.normal_form import normal_form
from playhead.replay.report import Basis, ChangedCall, Divergence, RunFigures
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.marks import REDACTED
from playhead.schemas.settings import Rules
from playhead.schemas.steps import RequestedCall, Step
from playhead.wire import mcp
from playhead.wire.late_results import find_request_handle
from playhead.wire.paths import carries_a_prompt
from playhead.wire.providers.registry import is_conversational, is_embedding
from playhead.wire.values import limit_depth, to_text

Conversation = list[Step]
"""The turns of one conversation. A turn is a model call that got a response."""


class ConversationPair(NamedTuple):
    """A recorded conversation and its counterpart in the other run. Either is empty if there is no counterpart."""

    recorded: Conversation
    received: Conversation


class Agreement(NamedTuple):
    """How far the turns of two runs agree."""

    turns: int
    agreed: int
    divergence: Divergence | None
    changed_calls: list[ChangedCall]


class CallChanges(NamedTuple):
    """The tool calls that only the recorded run made, and the calls that only the other run made."""

    removed: list[RequestedCall]
    added: list[RequestedCall]


class RunComparator:
    """Compares the turns of another run with those of a recorded run, whose `steps` it is given.

    If the recorded run has a tool call, two turns agree when they have the same calls with the same arguments, in any
    order. If the recorded run has no tool call, two turns agree when they have the same text. Text that was redacted
    from the recorded run, or that `ignores` matches, counts as equal to any text.

    The arguments of an answer tool are the model's final answer, and not an action. `answer_tools` names such tools
    for steps that were not read fully enough to show them.
    """

    def __init__(self, steps: Sequence[Step], ignores: Ignores, rules: Rules, answer_tools: Iterable[str] = ()) -> None:
        self._ignores = ignores
        self._rules = rules

        tool_uses = [step.tool for step in steps if step.tool]
        self._answer_tools = {*answer_tools, *(tool.name for tool in tool_uses if tool.state == "answer")}
        self._answer_tools -= {tool.name for tool in tool_uses if tool.state == "returned"}

        calls = _all_calls(filter(is_turn, steps))
        self.basis: Basis = "tool_calls" if calls else "text"
        self._has_only_answers = all(self.is_answer_tool(call.name) for call in calls)

    def measure(self, pairs: Sequence[ConversationPair]) -> Agreement:
        """Compare paired conversations turn by turn. Turns that the tape answered are not counted."""
        live_turns = 0
        divergences = []
        changed_calls = []
        for pair in pairs:
            for recorded, received in zip_longest(pair.recorded, pair.received):
                if not (received and received.replayed):
                    live_turns += 1
                if not self._turns_agree(recorded, received):
                    divergences.append(_describe_divergence(recorded, received))
            changes = self.compare_calls(_all_calls(pair.recorded), _all_calls(pair.received))
            changed_calls += [self.describe_change("removed", call.name, call.arguments) for call in changes.removed]
            changed_calls += [self.describe_change("added", call.name, call.arguments) for call in changes.added]
        return Agreement(
            turns=max(live_turns, len(divergences)),
            agreed=max(0, live_turns - len(divergences)),
            divergence=min(divergences, key=lambda turn: turn.step or turn.replayed_step or 0, default=None),
            changed_calls=side_effects_first(changed_calls),
        )

    def _turns_agree(self, recorded: Step | None, received: Step | None) -> bool:
        """Return whether two turns agree. A missing turn disagrees. A turn past the recording's end is compared with an
        empty turn.
        """
        if received is None:
            return False
        recorded_calls = recorded.tool_calls if recorded else ()
        if not self.calls_match(recorded_calls, received.tool_calls):
            return False
        if self.basis == "tool_calls":
            return True
        recorded_text = self.answer_in(recorded) if recorded else ""
        return self.texts_match(recorded_text, self.answer_in(received))

    def calls_match(self, recorded: Iterable[RequestedCall], received: Iterable[RequestedCall]) -> bool:
        """Return whether both sides have the same tool calls, in any order."""
        changes = self.compare_calls(recorded, received)
        return not changes.removed and not changes.added

    def compare_calls(self, recorded: Iterable[RequestedCall], received: Iterable[RequestedCall]) -> CallChanges:
        """Pair off the tool calls of both sides, and return those that are left."""
        removed = []
        added = list(received)
        for call in recorded:
            counterpart = self._find_counterpart(call, added)
            if counterpart:
                added.remove(counterpart)
            else:
                removed.append(call)
        return CallChanges(removed, added)

    def _find_counterpart(self, call: RequestedCall, candidates: Sequence[RequestedCall]) -> RequestedCall | None:
        """Return the candidate that matches a recorded call. Prefer a candidate with identical arguments."""
        same_tool = [candidate for candidate in candidates if candidate.name == call.name]
        exact = [candidate for candidate in same_tool if candidate.arguments == call.arguments]
        # The words of an answer count only if the run has nothing else to compare.
        ignores_arguments = self.is_answer_tool(call.name) and not self._has_only_answers
        for candidate in exact + same_tool:
            if ignores_arguments or self.arguments_match(call.arguments, candidate.arguments):
                return candidate
        return None

    def arguments_match(self, recorded: Any, received: Any) -> bool:
        """Compare two calls' arguments. An ignored path to one starts with `arguments`, as it does in a miss."""
        return self.values_match({"arguments": recorded}, {"arguments": received})

    def values_match(self, recorded: Any, received: Any) -> bool:
        """Compare two JSON values, apart from ignored and redacted text."""
        return values_match(blank_ignored(recorded, self._ignores), blank_ignored(received, self._ignores))

    def texts_match(self, recorded: str, received: str) -> bool:
        """Compare two texts by value if both are JSON, and otherwise as text, ignoring whitespace."""
        recorded_value = limit_depth(jsontext.loads_or_none(recorded))
        received_value = limit_depth(jsontext.loads_or_none(received))
        if isinstance(recorded_value, dict | list) and isinstance(received_value, dict | list):
            return self.values_match(recorded_value, received_value)
        return self.values_match(self._normalize_text(recorded), self._normalize_text(received))

    def _normalize_text(self, text: str) -> str:
        return " ".join(blank_ignored(text, self._ignores).split())

    def is_answer_tool(self, tool: str) -> bool:
        setting = self._rules.tool(tool).answer
        if setting is not None:
            return setting
        return tool in self._answer_tools or tool.startswith(ANSWER_TOOLS)

    def answer_in(self, step: Step) -> str:
        """Return what a turn says to the user: the arguments of its last answer tool, or else its text."""
        for call in reversed(step.tool_calls):
            if self.is_answer_tool(call.name):
                return to_text(call.arguments)
        return step.text or step.refusal or ""

    def final_answer(self, steps: Iterable[Step]) -> str:
        turn = last_turn(steps)
        return self.answer_in(turn) if turn else ""

    def describe_change(self, change: Literal["added", "removed"], tool: str, arguments: Any) -> ChangedCall:
        return ChangedCall(change, tool, arguments, side_effects=bool(self._rules.tool(tool).side_effects))


def side_effects_first(calls: Iterable[ChangedCall]) -> list[ChangedCall]:
    return sorted(calls, key=lambda call: not call.side_effects)


def is_turn(step: Step) -> bool:
    """Return whether a step is a model call of a conversation, and got its response."""
    return is_conversational(step.api) and not step.error and not step.in_flight


def last_turn(steps: Iterable[Step]) -> Step | None:
    """Return the turn that ended last."""
    return max(filter(is_turn, steps), key=lambda step: step.ended_at, default=None)


def _all_calls(turns: Iterable[Step]) -> list[RequestedCall]:
    calls: list[RequestedCall] = []
    for turn in turns:
        calls += turn.tool_calls
    return calls


def _describe_divergence(recorded: Step | None, received: Step | None) -> Divergence:
    return Divergence(step_number(recorded), step_number(received), describe_turn(recorded), describe_turn(received))


def step_number(step: Step | None) -> int | None:
    return step.n if step else None


def describe_turn(turn: Step | None) -> str:
    """Describe what the model did in a turn: its tool calls, or else its answer."""
    if turn is None:
        return "nothing"
    if turn.tool_calls:
        return shorten(", ".join(format_call(call.name, call.arguments) for call in turn.tool_calls), 600)
    return f'the answer "{shorten(turn.text or turn.refusal or "", 300)}"'


def sum_figures(steps: Iterable[Step]) -> RunFigures:
    """Total the steps that succeeded. The call count and latency cover only conversational calls. Tokens and cost cover
    every billed call.
    """
    succeeded = [step for step in steps if not step.error]
    calls = [step for step in succeeded if is_conversational(step.api)]
    billed = [step for step in succeeded if step.is_billed]
    with_output = [step for step in billed if not is_embedding(step.api)]
    return RunFigures(
        calls=len(calls),
        input_tokens=_sum_if_known([step.usage.input_tokens for step in billed]),
        output_tokens=_sum_if_known([step.usage.output_tokens for step in with_output]),
        cost_usd=_sum_if_known([step.cost_usd for step in billed]),
        latency_ms=_sum_if_known([step.latency_ms for step in calls]),
    )


def _sum_if_known(values: list[Any]) -> Any:
    return None if None in values else sum(values)


def split_conversations(steps: Iterable[Step]) -> list[Conversation]:
    """Group a run's turns into conversations. If two turns continue the same earlier turn, the second starts a new
    conversation.
    """
    conversations: list[Conversation] = []
    by_last_turn: dict[str | None, Conversation] = {}
    for turn in filter(is_turn, steps):
        conversation = by_last_turn.pop(turn.parent, None)
        if conversation is None:
            conversation = []
            conversations.append(conversation)
        conversation.append(turn)
        by_last_turn[turn.id] = conversation
    return conversations


def call_signatures(conversation: Conversation) -> tuple[tuple[str, ...], ...]:
    """Return each turn's tool calls in a hashable form, which does not depend on their order within the turn."""
    return tuple(_call_signature(turn) for turn in conversation)


def _call_signature(turn: Step) -> tuple[str, ...]:
    return tuple(sorted(jsontext.canonical([call.name, call.arguments]) for call in turn.tool_calls))


# What two conversations may have in common, from the strongest evidence to none at all.
_PAIRING_KEYS: tuple[Callable[[Conversation], Hashable], ...] = (
    lambda turns: (turns[0].task, turns[0].version, call_signatures(turns), turns[-1].text),
    lambda turns: (turns[0].task, turns[0].version, call_signatures(turns)),
    lambda turns: (turns[0].task, turns[0].version),
    lambda turns: (turns[0].version, call_signatures(turns)),
    lambda turns: (turns[0].task, turns[0].module),
    lambda turns: turns[0].version,
    lambda turns: (turns[0].module, bool(turns[0].spawned_by)),
    lambda turns: None,
)


def pair_conversations(recorded_steps: Iterable[Step], received_steps: Iterable[Step]) -> list[ConversationPair]:
    """Pair the conversations of two runs by their task, prompt and calls.

    Parallel conversations may start in any order, so the order decides only between those that are equally alike.
    """
    recorded = split_conversations(recorded_steps)
    unpaired = dict(enumerate(split_conversations(received_steps)))
    counterparts: dict[int, Conversation] = {}
    for key_of in _PAIRING_KEYS:
        candidates: defaultdict[Hashable, deque[int]] = defaultdict(deque)
        for index, conversation in unpaired.items():
            candidates[key_of(conversation)].append(index)
        for index, conversation in enumerate(recorded):
            if index in counterparts:
                continue
            alike = candidates[key_of(conversation)]
            if alike:
                counterparts[index] = unpaired.pop(alike.popleft())

    pairs = [ConversationPair(turns, counterparts.get(index, [])) for index, turns in enumerate(recorded)]
    return pairs + [ConversationPair([], turns) for turns in unpaired.values()]


class ExecutedCall(NamedTuple):
    """A call that the agent really made: to a hooked function, an MCP server or another service."""

    step: Step
    name: str
    arguments: Any
    form: list[Any]
    """The endpoint and the content of its normal form."""

    def __str__(self) -> str:
        return format_call(self.name, self.arguments)


class ExecutedCallPairs(NamedTuple):
    """The executed calls that two runs share, and those that only one of them has."""

    shared: list[tuple[ExecutedCall, ExecutedCall]]
    removed: list[ExecutedCall]
    added: list[ExecutedCall]


def find_executed_calls(recording: Recording, ignores: Ignores) -> list[ExecutedCall]:
    """Return the calls that the agent made. Calls made from inside a tool are left out, since the tape may answer for
    that tool.
    """
    executed = []
    for call in RecordedCalls(recording, ignores).all:
        if not call.step or call.api or call.outer_call or not call.is_work:
            continue
        request = call.request
        if not carries_a_prompt(request) and not _continues_earlier_call(call, request):
            executed.append(_describe_executed_call(call, call.step, request, ignores))
    return executed


def _continues_earlier_call(call: RecordedCall, request: Request) -> bool:
    """Return whether the call only resumes another, answers a server's question, or polls for a result."""
    tool_call = mcp.parse_tool_call(request, call.rpc)
    if tool_call and tool_call.resumes:
        return True
    if call.rpc and call.rpc.method == mcp.ANSWER:
        return True
    return bool(find_request_handle(call.exchange.upstream, request, call.rpc))


def _describe_executed_call(call: RecordedCall, step: Step, request: Request, ignores: Ignores) -> ExecutedCall:
    form = normal_form(request, ignores)
    tool_call = mcp.parse_tool_call(request, call.rpc)
    if tool_call:
        name = tool_call.name
        arguments = tool_call.arguments
    else:
        name = call.exchange.upstream
        arguments = {"request": form.endpoint}
        if form.content:
            arguments["body"] = form.content
    if step.tool:  # the model's name for the tool is the one that the user knows
        name = step.tool.name
    return ExecutedCall(step, name, arguments, [form.endpoint, form.content])


def pair_executed_calls(
    recorded: Sequence[ExecutedCall], received: Sequence[ExecutedCall], comparator: RunComparator
) -> ExecutedCallPairs:
    """Pair off the executed calls of two runs, in any order. A retry that only one run needed is no difference."""
    shared = []
    removed = []
    added = list(received)
    for call in recorded:
        index = _index_of_counterpart(call, added, comparator)
        if index is None:
            removed.append(call)
        else:
            shared.append((call, added.pop(index)))
    return ExecutedCallPairs(shared, _without_retries(removed), _without_retries(added))


def _index_of_counterpart(
    call: ExecutedCall, candidates: Sequence[ExecutedCall], comparator: RunComparator
) -> int | None:
    forms = [candidate.form for candidate in candidates]
    if call.form in forms:
        return forms.index(call.form)
    if REDACTED not in to_text(call.form):
        return None
    return next((index for index, form in enumerate(forms) if comparator.values_match(call.form, form)), None)


def _without_retries(calls: Iterable[ExecutedCall]) -> list[ExecutedCall]:
    return [call for call in calls if not call.step.retry_of]
