"""Splits a recording into the conversations that the engine can drive.

A conversation is one input and the tool loop that follows it. In a chat, each of the user's turns starts a conversation
that *follows* the one before, and gets its new answer. Any other input, such as a sub-agent's task or an earlier
stage's output, was made by the agent's own code. The engine cannot make it again, so that conversation is judged on
its recorded input.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.conversation import ConversationEntry, read_conversation
from playhead.analysis.runs import completed_calls
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.replay.comparator import is_turn
from playhead.replay.options import ReplayOptions
from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Api, Message, Part, ToolResultPart, remove_whitespace
from playhead.schemas.runs import Run
from playhead.schemas.steps import RequestedCall, Step
from playhead.wire.neutral import RequestChanges
from playhead.wire.providers.registry import get_translation, is_conversational
from playhead.wire.translation.base import Translation
from playhead.wire.translation.cache import HistoryCache
from playhead.wire.values import Json, as_dict

# Plain segments other than `.` and `..`, and a plain query.
_SAFE_PATH = re.compile(
    r"""
    (?: / (?! \.\.? (?: / | $ ) )                          # a segment that is not . or ..
        (?: [\w.:@~+-] | %3[Aa] | (?<=\w) %2[Ff] (?=\w) )*  # a model's ARN is sent with its : and / encoded
    )+
    (?: \? [\w.=&$%+:\[\]-]* )?
    """,
    re.ASCII | re.VERBOSE,
)


class InconclusiveError(Exception):
    """The engine cannot finish a conversation. The message becomes the verdict's reason."""


class MissingResultError(InconclusiveError):
    """The model made a call that has no recorded result and no mock."""


class TemporaryError(InconclusiveError):
    """A provider or the budget stopped the engine. That says nothing about the model, so another try may succeed."""


@dataclass(frozen=True)
class RecordedTurn:
    """One recorded model call, with what the engine needs to send it again."""

    step: Step
    exchange: Exchange
    """The exchange without its request's body, which is in `body`."""
    body: SplitBody
    api: Api
    tool_steps: tuple[Step, ...]
    """One step for each tool call that the model made."""
    history_cache: HistoryCache
    """What the provider had stored of the conversation at this point."""

    @property
    def translation(self) -> Translation:
        """How to write requests in this turn's API."""
        return get_translation(self.api, self._parse_body())

    @property
    def has_safe_path(self) -> bool:
        """Whether the path may be added to a live URL. A tape may come from anyone."""
        return bool(_SAFE_PATH.fullmatch(self.exchange.request.path))

    @property
    def has_unanswered_call(self) -> bool:
        """Whether the model made a tool call that needed a result, and never got one."""
        return any(step.tool and step.tool.state == "unanswered" for step in self.tool_steps)

    def full_body(self, changes: RequestChanges) -> Json:
        """Return the request's body with its whole history, even if the agent relied on the provider to store the
        history.

        Raises UnknownHistoryError if the recording does not have that history.
        """
        body = self._parse_body()
        if body.pop("background", None):
            changes.adapted("the request is sent without `background`, since there is no agent to fetch the result")
        return self.history_cache.rebuild(self.api, body, changes)

    def new_parts(self) -> list[Part]:
        """Return what the request has after the model's last turn, apart from system messages."""
        history = self._parse_body().get(self.translation.history_field)
        parts: list[Part] = []
        for message in self.translation.parse_history(history):
            if message.role == "assistant":
                parts.clear()
            elif message.role != "system":
                parts += message.parts
        return parts

    def earlier_replies(self) -> list[Message]:
        """Return the model's messages that the request itself has."""
        history = self._parse_body().get(self.translation.history_field)
        return [message for message in self.translation.parse_history(history) if message.role == "assistant"]

    def _parse_body(self) -> Json:
        return as_dict(jsontext.loads_or_none(self.body.join()))


class RecordedToolCall(NamedTuple):
    """A tool call that the recorded model made."""

    call: RequestedCall
    step: Step
    result: ToolResultPart | None
    """The result without its call's id and name, or None if the recording has no result."""


@dataclass(eq=False)
class RecordedConversation:
    """Consecutive turns, each of which follows from the tool results of the one before."""

    is_selected: bool
    """Whether `--only` selects it. If not, it is played from the tape."""
    turns: list[RecordedTurn] = field(default_factory=list)
    follows: "RecordedConversation | None" = None
    """In a chat, the conversation that answered the user's turn before."""

    def tool_calls_at(self, index: int) -> list[RecordedToolCall]:
        """Return a turn's tool calls. A result is as the model was given it, or else as the tool returned it."""
        turn = self.turns[index]
        sent_results = []
        if index + 1 < len(self.turns):
            sent_results = [part for part in self.turns[index + 1].new_parts() if isinstance(part, ToolResultPart)]

        tool_calls = []
        for call, step in zip(turn.step.tool_calls, turn.tool_steps, strict=False):
            result = _pop_result(call, sent_results) or _returned_result(step)
            tool_calls.append(RecordedToolCall(call, step, result))
        return tool_calls


def _pop_result(call: RequestedCall, results: list[ToolResultPart]) -> ToolResultPart | None:
    """Take a call's result out of a list, by the call's id or else by the tool's name."""
    matches = [result for result in results if call.id and result.call_id == call.id]
    matches += [result for result in results if result.name == call.name]
    if not matches:
        return None
    results.remove(matches[0])
    return replace(matches[0], call_id=None, name=None)


def _returned_result(step: Step) -> ToolResultPart | None:
    tool = step.tool
    if not tool or tool.state != "returned" or tool.result is None:
        return None
    return ToolResultPart(None, tool.result, is_error=bool(step.error) and not tool.guess)


def find_conversations(
    recording: Recording, run: Run, options: ReplayOptions, is_answer_tool: Callable[[str], bool]
) -> list[RecordedConversation]:
    """Group the recording's model calls into conversations. With `--mode steps`, each call is its own conversation."""
    entries = read_conversation(run, recording).entries
    user_steps = {entry.step for entry in entries if entry.role == "user"}
    said_before = {entry.step: before for before, entry in pairwise(entries) if entry.role == "user"}

    conversations: list[RecordedConversation] = []
    by_last_turn: dict[str | None, RecordedConversation] = {}
    for turn in read_turns(recording, run.steps, options):
        step = turn.step
        is_selected = options.selects(step.requested_model, step.model, step.module)
        conversation = RecordedConversation(is_selected)
        parent = step.parent or _find_quoted_step(turn, said_before.get(step.id))
        earlier = by_last_turn.get(parent)
        if earlier and earlier.is_selected == is_selected and earlier.turns[-1].api == turn.api:
            # A turn that failed for good is missing from the dialogue if the user went on without it.
            is_from_user = step.id in user_steps or bool(step.error and earlier.turns[0].step.id in user_steps)
            if is_from_user and _has_answered(earlier.turns[-1], is_answer_tool) and _has_history(turn):
                conversation.follows = earlier
            elif step.parent and earlier.turns[-1].step.tool_calls:
                conversation = by_last_turn.pop(step.parent)

        if not conversation.turns:
            conversations.append(conversation)
        conversation.turns.append(turn)
        if options.mode == "loop" and not step.error:
            by_last_turn[step.id] = conversation
    return conversations


def _find_quoted_step(turn: RecordedTurn, said_before: ConversationEntry | None) -> str | None:
    """Return the step of the answer before a user's turn, if the turn's history has that answer.

    Such a turn has no parent if the agent keeps only the text of its chat, without the tool calls.
    """
    if not said_before or said_before.role != "assistant":
        return None
    answer = remove_whitespace(said_before.text)
    if any(answer in remove_whitespace(message.text) for message in turn.earlier_replies()):
        return said_before.step
    return None


def _has_history(turn: RecordedTurn) -> bool:
    """Return whether the earlier answers are messages that can be replaced, and not quoted in one long prompt."""
    return turn.step.linked_by == "state" or bool(turn.earlier_replies())


def _has_answered(turn: RecordedTurn, is_answer_tool: Callable[[str], bool]) -> bool:
    """Return whether a turn's response is for the user, and so waits for no tool."""
    return not turn.tool_steps or any(is_answer_tool(call.name) for call in turn.step.tool_calls)


def read_turns(recording: Recording, steps: Sequence[Step], options: ReplayOptions) -> list[RecordedTurn]:
    """Return the model calls to send again. They include a failed last attempt, which another model may answer."""
    retried_ids = {step.retry_of for step in steps}
    tool_steps: defaultdict[str | None, list[Step]] = defaultdict(list)
    for step in steps:
        if step.tool and not step.retry_of:
            tool_steps[step.parent].append(step)

    completed = completed_calls(recording)
    cache = HistoryCache()
    turns = []
    for step in steps:
        is_last_try = options.mode == "loop" and step.id not in retried_ids and not step.cancelled
        if not is_conversational(step.api) or not (is_turn(step) or is_last_try):
            continue
        call = recording.call(step.id)
        if not call or call[0].request.encoded:
            continue
        exchange, body = call
        exchange = completed.get(step.id, exchange)
        cache_so_far = cache.snapshot(step.api, body)
        turns.append(RecordedTurn(step, exchange, body, step.api, tuple(tool_steps[step.id]), cache_so_far))
        if exchange.response:
            cache.learn(step.api, body.join(), exchange.response.body)
    return turns
