"""Plays the agent's part in one conversation: it calls the model, and gives each tool call a result.

- A tool call gets its own recorded result, found by name and arguments, and never the result of a merely similar call.
  Identical calls get their recorded results in order, and after that the last result repeats.
- After a call that led to an agent transfer, the model gets the prompt and the tools that followed that call.
- In a chat, it can also get the result of an equal call from another of the user's turns.
- The conversation goes on past a difference, until its chat has had twice the recorded turns, or the
  replay reaches a limit.
- With `--live-from miss`, it goes live after its first mocked or simulated result.
- A simulator answers a call only if neither a mock nor the recording does.
- Once the simulated user has written a message, this driver plays the rest of the chat, on the history that it has.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from playhead.analysis.formatting import format_call
from playhead.analysis.reading.responses import response_message
from playhead.replay.comparator import RunComparator
from playhead.replay.engine.chat import ANSWER_RECEIPT, Chat
from playhead.replay.engine.client import EngineClient, SimulatedInput
from playhead.replay.engine.turns import MissingResultError, RecordedConversation, RecordedTurn
from playhead.replay.engine.user import SimulatedUser
from playhead.replay.mocks import MockOutcome
from playhead.replay.options import ReplayOptions
from playhead.replay.report import PlayedStep
from playhead.replay.simulation.prompts import UserMove
from playhead.replay.simulation.results import ToolRequest
from playhead.schemas.messages import MediaPart, Message, TextPart, ToolCallPart, ToolResultPart
from playhead.schemas.steps import RequestedCall
from playhead.wire.translation.edits import split_system_items
from playhead.wire.values import Json, to_text

_TURNS_FOR_SIMULATED_TOOLS = 10
_TURNS_PER_SIMULATED_MESSAGE = 4


@dataclass(eq=False)
class _AvailableResult:
    """A recorded tool call, whose result the driver can give to an equal call."""

    turn_index: int
    n: int
    call: RequestedCall
    result: ToolResultPart | None
    is_simulated: bool
    """Whether the recording is itself a replay, in which a simulator made up the result."""
    is_used: bool = False


class _GivenResult(NamedTuple):
    """The result that the driver gives to a call."""

    part: ToolResultPart
    is_simulated: bool = False


class ConversationDriver:
    """Drives one recorded conversation, once. With a `user`, the conversation can go on after the model's answer."""

    def __init__(
        self,
        conversation: RecordedConversation,
        chat: Chat,
        options: ReplayOptions,
        comparator: RunComparator,
        client: EngineClient,
        user: SimulatedUser | None = None,
    ) -> None:
        self.conversation = conversation
        self.step_ids: list[str] = []
        """The ids of the conversation's turns in the new run."""
        self.taken_over: list[RecordedConversation] = []
        """The chat's later conversations, if the simulated user has left the recording in this one."""
        self._turns = conversation.turns
        self._user = user
        self._has_left_recording = False
        self._simulated = SimulatedInput.of_turn(self._turns[0])  # what is made up in the next request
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

        spare_turns = 0
        if self._can_extend_recording():
            spare_turns += 1
        if "tools" in self._options.simulate:
            spare_turns += _TURNS_FOR_SIMULATED_TOOLS
        while self._chat.turns_taken < self._chat.max_turns + spare_turns:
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
            step_id, message = await self._client.send(turn, body, self._simulated)
        self.step_ids.append(step_id)
        if not message or self._is_last(message):
            return await self._end_reply(turn, message or Message("assistant", ()), body, is_taped)

        calls = list(message.calls)
        if is_taped:  # while the history is the recorded agent's, the calls that it skipped need no result
            calls = [call for call in calls if not self._was_skipped(call)]
        step_count = len(self._client.steps)
        results = [await self._answer(call, is_taped) for call in calls]
        has_new_result = any(step.source != "tape" for step in self._client.steps[step_count:])
        simulated_calls = [call for call, result in zip(calls, results, strict=True) if result.is_simulated]
        self._simulated = SimulatedInput(tuple(i for i, call in enumerate(message.calls) if call in simulated_calls))

        if is_taped and not has_new_result:
            self._turn_index = start_index + 1
            return True
        new_messages = [_with_only_calls(message, calls), Message("tool", tuple(result.part for result in results))]
        if self._turn_index > start_index:
            new_messages += _added_by_agent(self._turns[self._turn_index])
        self._extend_history(turn, body, new_messages)
        return True

    def _extend_history(self, turn: RecordedTurn, body: Json, messages: list[Message]) -> None:
        _, earlier_items = split_system_items(turn.translation.get_history(body))
        self._history = [*earlier_items, *turn.translation.write_continuation(body, messages)]

    async def _end_reply(self, turn: RecordedTurn, answer: Message, body: Json, is_taped: bool) -> bool:
        """Let the user respond to the model's last message. Return whether this driver goes on."""
        if is_taped or not self._user or not self._needs_simulated_user(answer):
            if not self._has_left_recording:
                self._keep_reply(answer, body, is_taped)
            return False

        self._client.check_max_calls()
        move = await self._user.next_move()
        if move is UserMove.DONE:
            return False
        if move is UserMove.RECORDED and not self._has_left_recording:
            self._keep_reply(answer, body, is_taped)
            return False

        self._leave_recording()
        self._chat.extra_turns += _TURNS_PER_SIMULATED_MESSAGE
        self._simulated = SimulatedInput(user=isinstance(move, str))
        text = move if isinstance(move, str) else self._user.take_recorded_message()
        self._extend_history(turn, body, [*_with_receipts(answer), Message("user", (TextPart(text),))])
        return True

    def _needs_simulated_user(self, message: Message) -> bool:
        """Return whether the model's last message is for the user, and is not the answer that the user had got."""
        answer_calls = [call for call in message.calls if self._comparator.is_answer_tool(call.name)]
        if message.calls and not answer_calls:
            return False
        if self._has_left_recording:
            return True
        text = to_text(answer_calls[-1].arguments) if answer_calls else message.text
        return not self._comparator.texts_match(self._comparator.answer_in(self._turns[-1].step), text)

    def _leave_recording(self) -> None:
        """Take over the recorded turns of the rest of the chat, for their tool results and their prompts."""
        if self._has_left_recording:
            return
        self._has_left_recording = True
        self.taken_over = self._chat.continuations_of(self.conversation)
        self._turns = [*self._turns, *(turn for later in self.taken_over for turn in later.turns)]
        all_results = _list_results(RecordedConversation(is_selected=True, turns=self._turns))
        self._available += all_results[len(self._available) :]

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

    def _can_extend_recording(self) -> bool:
        """Return whether the recording stops at a tool call, and a mock or the simulator lets the model go on."""
        last_turn = self._turns[-1]
        if last_turn.has_unanswered_call and "tools" in self._options.simulate:
            return True
        return any(self._mocks.covers(call.name, call.arguments) for call in last_turn.step.tool_calls)

    def _is_last(self, message: Message) -> bool:
        """Return whether the conversation ends with this message of the model."""
        if not message.calls or self._options.mode == "steps":
            return True
        if any(self._comparator.is_answer_tool(call.name) for call in message.calls):
            return True
        return self._repeats_final_calls(message.calls) and not self._can_extend_recording()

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

    async def _answer(self, call: ToolCallPart, is_taped: bool) -> _GivenResult:
        """Return a tool call's mocked result, or else its recorded one, or else a simulated one."""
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
            return _GivenResult(_to_result(call, outcome))

        if not recorded or not recorded.result:
            return await self._simulate(call)
        self._client.steps.append(PlayedStep(recorded.n, "tool", "tape", call.name))
        return _GivenResult(replace(recorded.result, call_id=call.id, name=call.name), recorded.is_simulated)

    async def _simulate(self, call: ToolCallPart) -> _GivenResult:
        simulator = self._client.simulator
        called = format_call(call.name, call.arguments)
        if not simulator or not simulator.plan.plays_tools:
            raise MissingResultError(f"the model called {called}, for which there is no recorded result and no mock")
        if not simulator.plan.knows_tool(call.name):
            simulator.give_up(f"the model called {called}, but the agent has no such tool, so it was not simulated")
        self._client.check_limits()
        outcome = await simulator.tool_result(ToolRequest.of_call(call.name, call.arguments))
        self._client.steps.append(PlayedStep(None, "tool", "simulator", call.name))
        return _GivenResult(_to_result(call, outcome), is_simulated=True)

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
            results.append(
                _AvailableResult(index, recorded.step.n, recorded.call, recorded.result, recorded.step.simulated)
            )
    return results


def _to_result(call: ToolCallPart, outcome: MockOutcome) -> ToolResultPart:
    return ToolResultPart(call.id, outcome.text, call.name, is_error=outcome.error is not None)


def _with_receipts(answer: Message) -> list[Message]:
    """Return an answer as a history holds it. If the model gave it through a tool, that call needs a result."""
    if not answer.calls:
        return [answer] if answer.parts else []
    return [answer, Message("tool", tuple(ToolResultPart(call.id, ANSWER_RECEIPT, call.name) for call in answer.calls))]


def _with_only_calls(message: Message, calls: Sequence[ToolCallPart]) -> Message:
    """Return the message with every tool call removed that is not in `calls`."""
    parts = tuple(part for part in message.parts if not isinstance(part, ToolCallPart) or part in calls)
    return Message(message.role, parts)


def _added_by_agent(turn: RecordedTurn) -> list[Message]:
    """Return the text and media that the recorded agent sent along with its tool results, as a user's message."""
    parts = tuple(part for part in turn.new_parts() if isinstance(part, TextPart | MediaPart))
    return [Message("user", parts)] if parts else []
