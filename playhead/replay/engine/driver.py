"""Drives one loop of a recording: it asks the model, and gives each call its own recorded or mocked result."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from playhead.analysis.formatting import format_call
from playhead.analysis.reading.replies import response_message
from playhead.replay.comparator import RunComparator
from playhead.replay.engine.client import EngineClient
from playhead.replay.engine.turns import InconclusiveError, RecordedConversation, RecordedTurn
from playhead.replay.mocks import MockRegistry
from playhead.replay.options import ReplayOptions
from playhead.replay.report import PlayedStep
from playhead.schemas.messages import MediaPart, Message, TextPart, ToolCallPart, ToolResultPart
from playhead.schemas.runs import RequestedCall
from playhead.wire.translation.edits import history_in, items_of, split_head, with_history
from playhead.wire.values import Json


@dataclass(eq=False)
class _Recorded:
    turn: int
    n: int
    call: RequestedCall
    result: ToolResultPart | None
    is_used: bool = False


@dataclass(kw_only=True)
class Driver:
    """`body_of` gives a turn's whole request, and `ask` the id and the message of a live reply to one."""

    loop: RecordedConversation
    plan: ReplayOptions
    yardstick: RunComparator
    mocks: MockRegistry
    caller: EngineClient
    body_of: Callable[[RecordedTurn], Json]
    ask: Callable[[RecordedTurn, Json], Awaitable[tuple[str, Message]]]

    def __post_init__(self) -> None:
        self.made: list[str] = []  # the ids of its turns in the new run
        self._at = 0  # the recorded turn whose prompt, tools and options hold
        self._history: list[Any] | None = None  # None while it is the recorded one
        self._recorded = [
            _Recorded(index, step.n, call, result)
            for index, turn in enumerate(self.loop.turns)
            for (call, result), step in zip(self.loop.results_of(index), turn.tools, strict=False)
        ]

    async def drive(self) -> None:
        turns = self.loop.turns
        if not self.loop.is_selected:
            self.made += map(self.caller.play, turns)
            return
        for _ in range(2 * len(turns) + self._is_open_ended()):
            turn = turns[self._at]
            is_taped = self._history is None and (
                self.plan.playhead == "miss" or turn.step.n < int(self.plan.playhead or 1)
            )
            body = self.body_of(turn)
            if self._history is not None:
                body = with_history(turn.api, body, [*split_head(history_in(turn.api, body))[0], *self._history])
            id, said = (
                (self.caller.play(turn), response_message(turn.exchange)) if is_taped else await self.ask(turn, body)
            )
            self.made.append(id)
            if not said or self._ends_with(said):
                return
            before, steps = self._at, len(self.caller.steps)
            # A call that the recorded agent passed over needs no result, as long as the history is that agent's.
            wanted = [call for call in said.calls if not (is_taped and self._was_passed_over(call))]
            results = [await self._result_of(call) for call in wanted]
            is_mocked = any(step.source == "mock" for step in self.caller.steps[steps:])
            if is_taped and not is_mocked:
                self._at = before + 1
                continue
            news = turns[self._at].news() if self._at > before else []
            kept = tuple(part for part in said.parts if not isinstance(part, ToolCallPart) or part in wanted)
            added = [Message(said.role, kept), Message("tool", tuple(results))]
            if more := tuple(one for one in news if isinstance(one, TextPart | MediaPart)):
                added.append(Message("user", more))
            self._history = [*split_head(history_in(turn.api, body))[1], *items_of(turn.api, body, added)]

    def _is_open_ended(self) -> bool:
        """The recording stops at a call, and a mock lets the model go on from it."""
        return any(self.mocks.covers(call.name, call.arguments) for call in self.loop.turns[-1].step.tool_calls)

    def _ends_with(self, said: Message) -> bool:
        calls = [RequestedCall(call.id, call.name, call.arguments) for call in said.calls]
        if not calls or self.plan.mode == "steps" or any(self.yardstick.is_answer_tool(call.name) for call in calls):
            return True
        last = self.loop.turns[-1].step
        is_the_last = not last.error and self.yardstick.calls_match(last.tool_calls, calls)
        is_early = any(not one.is_used and one.turn < len(self.loop.turns) - 1 for one in self._fitting(said.calls[0]))
        return is_the_last and not is_early and not self._is_open_ended()

    def _was_passed_over(self, call: ToolCallPart) -> bool:
        has_no_result = not any(one.result for one in self._fitting(call) if one.turn == self._at)
        return (
            has_no_result and self._at + 1 < len(self.loop.turns) and not self.mocks.covers(call.name, call.arguments)
        )

    def _fitting(self, call: ToolCallPart) -> list[_Recorded]:
        named = (one for one in self._recorded if one.call.name == call.name)
        return [one for one in named if self.yardstick.values_match(one.call.arguments, call.arguments)]

    async def _result_of(self, call: ToolCallPart) -> ToolResultPart:
        """By name and arguments. Equal calls get their results in turn, and then the last one again."""
        fitting, outcome = self._fitting(call), self.mocks.for_tool([call.name], call.arguments)
        found = next((one for one in fitting if not one.is_used), fitting[-1] if fitting else None)
        near = found or next(
            (one for one in self._recorded if one.call.name == call.name and one.turn >= self._at), None
        )
        if near:  # the agent may have changed its prompt and tools after this call
            self._at = min(max(self._at, near.turn + 1), len(self.loop.turns) - 1)
        if found:
            found.is_used = True
        await asyncio.sleep(outcome.delay_ms / 1000 if outcome else 0)
        if outcome and outcome.answers:
            outcome = await self.mocks.settled(outcome, call.arguments)
            self.caller.steps.append(PlayedStep(found.n if found else None, "tool", "mock", call.name))
            return ToolResultPart(call.id, outcome.text, call.name, outcome.error is not None)
        if not (found and found.result):
            called = format_call(call.name, call.arguments)
            raise InconclusiveError(f"the model called {called}, for which there is no recorded result and no mock")
        self.caller.steps.append(PlayedStep(found.n, "tool", "tape", call.name))
        return replace(found.result, call_id=call.id, name=call.name)
