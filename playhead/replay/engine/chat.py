"""Carries a replay's new answers from one of the user's turns to the next.

The request for a user's turn is the recorded one, with the replay's own replies in place of the recorded replies. So
whatever else the agent did to its history still holds: if it dropped old turns, or kept only the text of its replies,
the replay does too.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.replay.engine.turns import RecordedConversation, RecordedTurn
from playhead.schemas.messages import MediaPart, Message, TextPart, ToolResultPart, remove_whitespace
from playhead.wire.translation.base import Translation
from playhead.wire.values import Json, to_text

ANSWER_RECEIPT = "ok"  # the result for a call that delivers an answer, if the recording has none


class _ReplySpan(NamedTuple):
    """The items of a history that lie between two of the user's turns: the model's messages and the tools' results."""

    start: int
    end: int
    messages: list[Message]

    @property
    def has_calls(self) -> bool:
        return any(message.calls for message in self.messages)


class _PlayedReply(NamedTuple):
    """What the replay got for one of the user's turns."""

    conversation: RecordedConversation
    tool_items: list[Any]
    """The tool calls and their results, as items of a history."""
    answer: Message | None
    """The model's last message, or None if the tape gave the whole reply."""


@dataclass
class Chat:
    """The state that the conversations of one chat share. Anything that is no chat has a single conversation."""

    is_answer_tool: Callable[[str], bool]
    conversations: list[RecordedConversation] = field(default_factory=list)
    turns_taken: int = 0
    extra_turns: int = 0
    """The further turns that the model gets because a simulator has led it away from the recording."""
    _replies: dict[RecordedConversation, _PlayedReply] = field(default_factory=dict)

    @property
    def max_turns(self) -> int:
        return 2 * sum(len(conversation.turns) for conversation in self.conversations) + self.extra_turns

    def continuations_of(self, conversation: RecordedConversation) -> list[RecordedConversation]:
        """Return the conversations that answer the user's later turns, in order."""
        chain = [conversation]
        for other in self.conversations:
            if other.follows is chain[-1]:
                chain.append(other)
        return chain[1:]

    def can_start(self, conversation: RecordedConversation) -> bool:
        """Return whether the user's turn before this one has been answered."""
        return conversation.follows is None or conversation.follows in self._replies

    def keep_recorded_reply(self, conversation: RecordedConversation) -> None:
        self._replies[conversation] = _PlayedReply(conversation, [], None)

    def keep_new_reply(self, conversation: RecordedConversation, answer: Message, last_body: Json | None) -> None:
        """Remember a live reply. If the model called tools first, `last_body` is the request with their results."""
        tool_items = []
        if last_body:
            translation = conversation.turns[0].translation
            history = translation.get_history(last_body)
            for span in self._find_replies(translation, history)[-1:]:
                tool_items = history[span.start :]
        self._replies[conversation] = _PlayedReply(conversation, tool_items, answer)

    def has_new_replies(self, conversation: RecordedConversation) -> bool:
        return any(reply.answer for reply in self._replies_before(conversation))

    def history_for(self, conversation: RecordedConversation, body: Json) -> list[Any]:
        """Return the history of a conversation's first recorded request, with the new replies in it."""
        translation = conversation.turns[0].translation
        history = translation.get_history(body)
        # A reply at the very end is a prefill.
        spans = [span for span in self._find_replies(translation, history) if not _is_prefill(span, history)]
        # Going backwards leaves the positions of the earlier spans as they are.
        for span, reply in _pair_replies(spans[::-1], list(self._replies_before(conversation))):
            if reply.answer:
                messages = _closing_messages(span, reply.conversation, reply.answer)
                items = translation.write_continuation(body, messages)
                if _keeps_calls(span, reply.conversation):
                    items = [*reply.tool_items, *items]
                history[span.start : span.end] = items
        return history

    def _replies_before(self, conversation: RecordedConversation) -> Iterator[_PlayedReply]:
        """Yield the replies to the user's earlier turns, the latest first."""
        earlier = conversation.follows
        while earlier:
            yield self._replies[earlier]
            earlier = earlier.follows

    def _find_replies(self, translation: Translation, history: Sequence[Any]) -> list[_ReplySpan]:
        """Find each reply in a history. What an agent adds between a tool's result and the model's answer is in it."""
        spans: list[_ReplySpan] = []
        is_at_work = False  # whether the model has called a tool, and has not yet answered
        for index, item in enumerate(history):
            messages = translation.parse_history([item])
            from_model = [message for message in messages if message.role == "assistant"]
            has_results = any(message.results for message in messages)
            if not (from_model or has_results or is_at_work):
                continue
            if from_model:
                calls = itertools.chain.from_iterable(message.calls for message in from_model)
                tools = [call.name for call in calls]
                is_at_work = bool(tools) and not any(map(self.is_answer_tool, tools))
            if spans and spans[-1].end == index:
                spans[-1] = _ReplySpan(spans[-1].start, index + 1, spans[-1].messages + messages)
            else:
                spans.append(_ReplySpan(index, index + 1, messages))
            if not from_model and not is_at_work and _user_parts(messages):
                spans.append(_ReplySpan(index + 1, index + 1, []))  # the user's next turn shares this item
        return [span for span in spans if span.messages]


def _is_prefill(span: _ReplySpan, history: Sequence[Any]) -> bool:
    return span.end == len(history) and span.messages[-1].role == "assistant"


def _pair_replies(
    spans: Sequence[_ReplySpan], replies: Sequence[_PlayedReply]
) -> Iterator[tuple[_ReplySpan, _PlayedReply]]:
    """Find where a recorded history has each earlier reply. Both lists have the latest first.

    A history may also have replies that no model wrote, such as examples, so they are paired by their words. If the
    agent rewords the replies, only their order is left to go by.
    """
    if not any(_holds_answer(span, replies[0].conversation.turns[-1]) for span in spans):
        yield from zip(spans, replies, strict=False)
        return
    position = 0
    for reply in replies:
        for index in range(position, len(spans)):
            if _holds_answer(spans[index], reply.conversation.turns[-1]):
                yield spans[index], reply
                position = index + 1
                break


def _holds_answer(span: _ReplySpan, turn: RecordedTurn) -> bool:
    """Return whether a span has a turn's response, perhaps with text added to it or cut from it."""
    from_model = [message for message in span.messages if message.role == "assistant"]
    if not from_model:
        return False
    if turn.step.tool_calls:
        return turn.step.tool_calls[-1].arguments in [call.arguments for call in from_model[-1].calls]
    recorded = remove_whitespace(turn.step.text)
    kept = remove_whitespace(from_model[-1].text)
    if not recorded or not kept:
        return recorded == kept
    return recorded in kept or kept in recorded


def _keeps_calls(span: _ReplySpan, conversation: RecordedConversation) -> bool:
    """Return whether the agent leaves tool calls in its history. If the recorded reply had none, assume so."""
    return span.has_calls or not any(turn.step.tool_calls for turn in conversation.turns)


def _closing_messages(span: _ReplySpan, conversation: RecordedConversation, answer: Message) -> list[Message]:
    """Return the new answer as the agent would have kept it, and what must follow it in place of the span."""
    messages = []
    if not _keeps_calls(span, conversation):
        text = to_text(answer.calls[-1].arguments) if answer.calls else answer.text
        if text:
            messages.append(Message("assistant", (TextPart(text),)))
    elif answer.parts:
        messages.append(answer)
        if answer.calls:
            receipt = _find_receipt(span)
            messages.append(
                Message("tool", tuple(ToolResultPart(call.id, receipt, call.name) for call in answer.calls))
            )

    user_parts = _user_parts(_after_answer(span))
    if user_parts:
        messages.append(Message("user", user_parts))
    return messages


def _after_answer(span: _ReplySpan) -> list[Message]:
    """Return the messages that follow the model's last one in a span."""
    latest_first = itertools.takewhile(lambda message: message.role != "assistant", reversed(span.messages))
    return list(latest_first)[::-1]


def _find_receipt(span: _ReplySpan) -> str:
    """Return the result that the agent gives to a call that delivers an answer."""
    for message in _after_answer(span):
        if message.results:
            return message.results[-1].text
    return ANSWER_RECEIPT


def _user_parts(messages: Sequence[Message]) -> tuple[TextPart | MediaPart, ...]:
    parts = itertools.chain.from_iterable(message.parts for message in messages if message.role in ("user", "tool"))
    return tuple(part for part in parts if isinstance(part, TextPart | MediaPart))


def group_chats(
    conversations: Sequence[RecordedConversation], is_answer_tool: Callable[[str], bool]
) -> dict[RecordedConversation, Chat]:
    """Give each conversation its chat, with nothing played yet."""
    chats: dict[RecordedConversation, Chat] = {}
    for conversation in conversations:
        chat = chats[conversation.follows] if conversation.follows else Chat(is_answer_tool)
        chat.conversations.append(conversation)
        chats[conversation] = chat
    return chats
