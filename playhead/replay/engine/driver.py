"""Plays the agent's part in one conversation: it calls the model, and gives each tool call a result.

- A tool call gets its own recorded result, found by name and arguments, and never the result of a merely similar call.
  Identical calls get their recorded results in order, and after that the last result repeats.
- After a call that led to an agent transfer, the model gets the prompt and the tools that followed that call.
- In a chat, it can also get the result of an equal call from another of the user's turns.
- The conversation goes on past a difference, until its chat has had twice the recorded turns.
- With `--live-from miss`, it goes live after its first mocked result.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from playhead.analysis.formatting import format_call
from playhead.analysis.reading.responses import response_message
from playhead.replay.comparator import RunComparator
from playhead.replay.engine.chat import Chat
from playhead.replay.engine.client import EngineClient
from playhead.replay.engine.turns import MissingResultError, RecordedConversation, RecordedTurn
from playhead.replay.options import ReplayOptions
from playhead.replay.report import PlayedStep
from playhead.schemas.messages import MediaPart, Message, TextPart, ToolCallPart, ToolResultPart
from playhead.schemas.runs import RequestedCall
from playhead.wire.translation.edits import split_system_items
from playhead.wire.values import Json


@dataclass(eq=False)
class _AvailableResult:
    """A recorded tool call, whose result the driver can give to an equal call."""

    turn_index: int
    n: int
    call: RequestedCall
    result: ToolResultPart | None
    is_used: bool = False


class ConversationDriver:
    """Drives one recorded conversation, once."""

    def __init__(
        self,
        conversation: RecordedConversation,
        chat: Chat,
        options: ReplayOptions,
        comparator: RunComparator,
        client: EngineClient,
    ) -> None:
        self.conversation = conversation
        self.step_ids: list[str] = []
        """The ids of the conversation's turns in the new run."""
        self._turns = conversation.turns
        self._chat = chat
        self._options = options
        self._comparator = comparator
        self._mocks = client.mocks
        self._client = client
        self._turn_index = 0  # the recorded turn whose prompt, tools and parameters the next request gets
        self._history: list[Any] | None = None  # None while the history is still the recorded one
        self._available = _list_results(conversation)

    async def drive(self) -> None:
        """Take turns until the conversation ends. Raises InconclusiveError if it cannot go on."""
        if not self.conversation.is_selected:
            self.step_ids += [self._client.play_from_tape(turn) for turn in self._turns]
            return
        if not self._chat.can_start(self.conversation):
            return
        if self._chat.has_new_replies(self.conversation):
            history = self._chat.history_for(self.conversation, self._client.recorded_body(self._turns[0]))
            _, self._history = split_system_items(history)

        max_turns = self._chat.max_turns
        if self._mock_extends_recording():
            max_turns += 1
        while self._chat.turns_taken < max_turns:
            self._chat.turns_taken += 1
            if not await self._take_turn():
                return

    async def _take_turn(self) -> bool:
        """Get the model's next message, and answer its tool calls. Return whether the conversation goes on."""
        start_index = self._turn_index
        turn = self._turns[start_index]
        body = self._build_body(turn)
        is_taped = self._history is None and not self._is_past_live_start(turn)
        if is_taped:
            step_id = self._client.play_from_tape(turn)
            message = response_message(turn.exchange)
        else:
            step_id, message = await self._client.send(turn, body)
        self.step_ids.append(step_id)
        if not message or self._is_last(message):
            self._keep_reply(message or Message("assistant", ()), body, is_taped)
            return False

        calls = list(message.calls)
        if is_taped:  # while the history is the recorded agent's, the calls that it skipped need no result
            calls = [call for call in calls if not self._was_skipped(call)]
        step_count = len(self._client.steps)
        results = [await self._answer(call, is_taped) for call in calls]
        used_a_mock = any(step.source == "mock" for step in self._client.steps[step_count:])

        if is_taped and not used_a_mock:
            self._turn_index = start_index + 1
            return True
        new_messages = [_with_only_calls(message, calls), Message("tool", tuple(results))]
        if self._turn_index > start_index:
            new_messages += _added_by_agent(self._turns[self._turn_index])
        _, earlier_items = split_system_items(turn.translation.get_history(body))
        self._history = [*earlier_items, *turn.translation.write_continuation(body, new_messages)]
        return True

    def _keep_reply(self, answer: Message, body: Json, is_taped: bool) -> None:
        """Hand the reply to the chat, for the history of the user's next turn."""
        if is_taped:
            self._chat.keep_recorded_reply(self.conversation)
            return
        has_used_tools = len(self.step_ids) > 1
        self._chat.keep_new_reply(self.conversation, answer, body if has_used_tools else None)

    def _build_body(self, turn: RecordedTurn) -> Json:
        """Return the turn's recorded request, with the replay's own history once it has one."""
        body = self._client.recorded_body(turn)
        if self._history is None:
            return body
        system_items, _ = split_system_items(turn.translation.get_history(body))
        return turn.translation.with_history(body, [*system_items, *self._history])

    def _is_past_live_start(self, turn: RecordedTurn) -> bool:
        live_start = self._options.live_start
        return live_start != "miss" and turn.step.n >= (live_start or 1)

    def _mock_extends_recording(self) -> bool:
        """Return whether the recording stops at a tool call, and a mock lets the model go on from there."""
        return any(self._mocks.covers(call.name, call.arguments) for call in self._turns[-1].step.tool_calls)

    def _is_last(self, message: Message) -> bool:
        """Return whether the conversation ends with this message of the model."""
        if not message.calls or self._options.mode == "steps":
            return True
        if any(self._comparator.is_answer_tool(call.name) for call in message.calls):
            return True
        return self._repeats_final_calls(message.calls) and not self._mock_extends_recording()

    def _repeats_final_calls(self, calls: Sequence[ToolCallPart]) -> bool:
        """Return whether these are the recording's final tool calls, and not identical calls from an earlier turn."""
        final_step = self._turns[-1].step
        requested = [RequestedCall(call.id, call.name, call.arguments) for call in calls]
        if final_step.error or not self._comparator.calls_match(final_step.tool_calls, requested):
            return False
        final_index = len(self._turns) - 1
        return all(equal.is_used or equal.turn_index == final_index for equal in self._equal_calls(calls[0]))

    def _was_skipped(self, call: ToolCallPart) -> bool:
        """Return whether the recorded agent went on without answering this call, and no mock answers it now."""
        is_mocked = not self._options.is_sealed and self._mocks.covers(call.name, call.arguments)
        if self._turn_index == len(self._turns) - 1 or is_mocked:
            return False
        return not any(equal.result for equal in self._equal_calls(call) if equal.turn_index == self._turn_index)

    def _equal_calls(self, call: ToolCallPart) -> list[_AvailableResult]:
        return [recorded for recorded in self._available if self._is_equal(recorded, call)]

    def _is_equal(self, recorded: _AvailableResult, call: ToolCallPart) -> bool:
        return recorded.call.name == call.name and self._comparator.values_match(
            recorded.call.arguments, call.arguments
        )

    async def _answer(self, call: ToolCallPart, is_taped: bool) -> ToolResultPart:
        """Return a tool call's mocked result, or else its recorded one."""
        recorded = self._claim_recorded(call)
        self._advance_past(recorded or self._next_call_of(call.name))
        recorded = recorded or self._find_elsewhere_in_chat(call)

        outcome = self._mocks.for_tool([call.name], call.arguments)
        if self._options.is_sealed and is_taped and recorded and recorded.result:
            outcome = None
        await asyncio.sleep(outcome.delay_ms / 1000 if outcome else 0)
        if outcome and outcome.answers:
            outcome = await self._mocks.resolve(outcome, call.arguments)
            self._client.steps.append(PlayedStep(recorded.n if recorded else None, "tool", "mock", call.name))
            return ToolResultPart(call.id, outcome.text, call.name, is_error=outcome.error is not None)

        if not recorded or not recorded.result:
            called = format_call(call.name, call.arguments)
            raise MissingResultError(f"the model called {called}, for which there is no recorded result and no mock")
        self._client.steps.append(PlayedStep(recorded.n, "tool", "tape", call.name))
        return replace(recorded.result, call_id=call.id, name=call.name)

    def _claim_recorded(self, call: ToolCallPart) -> _AvailableResult | None:
        """Use up the first unused equal call. If all are used, return the last one again."""
        equal_calls = self._equal_calls(call)
        if not equal_calls:
            return None
        recorded = next((equal for equal in equal_calls if not equal.is_used), equal_calls[-1])
        recorded.is_used = True
        return recorded

    def _find_elsewhere_in_chat(self, call: ToolCallPart) -> _AvailableResult | None:
        """Find the latest equal call before this turn of the user, or else the first one after it."""
        found = None
        for other in self._chat.conversations:
            if found and other.turns[0].step.n >= self._turns[0].step.n:
                break
            if any(recorded.name == call.name for turn in other.turns for recorded in turn.step.tool_calls):
                equal_calls = [each for each in _list_results(other) if each.result and self._is_equal(each, call)]
                found = equal_calls[-1] if equal_calls else found
        return found

    def _next_call_of(self, tool: str) -> _AvailableResult | None:
        upcoming = (recorded for recorded in self._available if recorded.turn_index >= self._turn_index)
        return next((recorded for recorded in upcoming if recorded.call.name == tool), None)

    def _advance_past(self, recorded: _AvailableResult | None) -> None:
        """Move on to the turn after a recorded call, since the agent may have changed its prompt and tools there."""
        if recorded:
            following_index = min(recorded.turn_index + 1, len(self._turns) - 1)
            self._turn_index = max(self._turn_index, following_index)


def _list_results(conversation: RecordedConversation) -> list[_AvailableResult]:
    results = []
    for index in range(len(conversation.turns)):
        for recorded in conversation.tool_calls_at(index):
            results.append(_AvailableResult(index, recorded.step.n, recorded.call, recorded.result))
    return results


def _with_only_calls(message: Message, calls: Sequence[ToolCallPart]) -> Message:
    """Return the message with every tool call removed that is not in `calls`."""
    parts = tuple(part for part in message.parts if not isinstance(part, ToolCallPart) or part in calls)
    return Message(message.role, parts)


def _added_by_agent(turn: RecordedTurn) -> list[Message]:
    """Return the text and media that the recorded agent sent along with its tool results, as a user's message."""
    parts = tuple(part for part in turn.new_parts() if isinstance(part, TextPart | MediaPart))
    return [Message("user", parts)] if parts else []
