"""Cuts a recording into loops: the stretches of turns that the engine can drive.

Only a tool's result can be given to another model in good faith. Whatever else an agent puts into a history, such as a
user's next message or an earlier stage's answer, followed from what the recorded model had said. So it starts a new
loop, which is judged on its recorded input.

Why the engine stops short of a verdict.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from playhead.analysis.runs import completed_calls
from playhead.formats.pieces import SplitBody
from playhead.formats.recording import Recording
from playhead.replay.comparator import is_turn
from playhead.replay.options import ReplayOptions
from playhead.schemas import jsontext
from playhead.schemas.apis import Api, converses
from playhead.schemas.exchange import Exchange
from playhead.schemas.messages import Message, Part, ToolResultPart
from playhead.schemas.runs import RequestedCall, Step
from playhead.wire.providers.base import RequestChanges
from playhead.wire.providers.registry import DIALECTS
from playhead.wire.requests import read_each
from playhead.wire.translation.cache import HistoryCache
from playhead.wire.translation.writers import WRITERS
from playhead.wire.values import Json, obj


class InconclusiveError(Exception):
    """Its text says why."""


class TemporaryError(InconclusiveError):
    """It says nothing of the model's choices, so another try may get further."""


_SAFE_PATH = re.compile(r"(?:/(?!\.\.?(?:/|$))[\w.:@~+-]*)+(?:\?[\w.=&$%+:\[\]-]*)?", re.ASCII)


@dataclass(frozen=True)
class RecordedTurn:
    step: Step
    exchange: Exchange  # without its request's body
    cut: SplitBody
    api: Api
    tools: tuple[Step, ...]  # one for each call that it made
    kept: HistoryCache

    @property
    def has_a_safe_path(self) -> bool:
        """A tape may come from anyone, and its path is added to a live URL."""
        return bool(_SAFE_PATH.fullmatch(self.exchange.request.path))

    def body(self, changes: RequestChanges) -> Json:
        """With its whole history. Raises NotKeptError."""
        body = obj(jsontext.loads_or_none(self.cut.join()))
        if body.pop("background", None):
            changes.adapted("the request is sent without `background`, since there is no agent to fetch the result")
        return self.kept.rebuilt(self.api, body, changes)

    def news(self) -> list[Part]:
        """What its request has after the model's last turn."""
        name, body = WRITERS[self.api].history_field, obj(jsontext.loads_or_none(self.cut.join()))
        messages = [
            one for one in read_each(DIALECTS[self.api].fields[name], body.get(name)) if isinstance(one, Message)
        ]
        last = max((place for place, one in enumerate(messages) if one.role == "assistant"), default=-1)
        return [part for message in messages[last + 1 :] if message.role != "system" for part in message.parts]


@dataclass
class RecordedConversation:
    is_selected: bool
    turns: list[RecordedTurn] = field(default_factory=list)

    def results_of(self, index: int) -> list[tuple[RequestedCall, ToolResultPart | None]]:
        """Each call of a turn, with its result as the model was told it, or else as the tool gave it."""
        turn, following = self.turns[index], self.turns[index + 1 : index + 2]
        told = [part for one in following for part in one.news() if isinstance(part, ToolResultPart)]
        found: list[tuple[RequestedCall, ToolResultPart | None]] = []
        for call, step in zip(turn.step.tool_calls, turn.tools, strict=False):
            by_id = (one for one in told if call.id and one.call_id == call.id)
            result = next(by_id, None) or next((one for one in told if one.name == call.name), None)
            if result:
                told.remove(result)
            elif step.tool and step.tool.state == "returned" and step.tool.result is not None:
                result = ToolResultPart(None, step.tool.result, is_error=bool(step.error and not step.tool.guess))
            found.append((call, result and replace(result, call_id=None, name=None)))
        return found


def loops_of(recording: Recording, steps: tuple[Step, ...], plan: ReplayOptions) -> list[RecordedConversation]:
    """A call that failed is left out, unless it was the last try: another model may be able to answer it."""
    retried, tools = {step.retry_of for step in steps}, defaultdict[str | None, list[Step]](list)
    for step in steps:
        if step.tool and not step.retry_of:
            tools[step.parent].append(step)
    kept, loops = HistoryCache(), list[RecordedConversation]()
    by_end: dict[str | None, RecordedConversation] = {}
    completed = completed_calls(recording)
    for step in steps:
        is_last_try = plan.mode == "loop" and step.id not in retried and not step.cancelled
        if not converses(step.api) or not (is_turn(step) or is_last_try):
            continue
        if not (call := recording.call(step.id)) or call[0].request.encoded:
            continue
        call = completed.get(step.id, call[0]), call[1]
        is_selected, loop = plan.selects(step.requested_model, step.model, step.module), by_end.pop(step.parent, None)
        if not loop or loop.is_selected != is_selected or loop.turns[-1].api != step.api or plan.mode == "steps":
            loops.append(loop := RecordedConversation(is_selected))
        loop.turns.append(
            RecordedTurn(step, *call, step.api, tuple(tools[step.id]), kept.as_it_stands(step.api, call[1]))
        )
        if call[0].response:
            kept.learn(step.api, call[1].join(), call[0].response.body)
        if step.tool_calls and not step.error:
            by_end[step.id] = loop
    return loops
