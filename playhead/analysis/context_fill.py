"""What fills a request's context. It is measured in characters, since providers give only the total of tokens."""

from typing import NamedTuple

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.schemas.messages import (
    Message,
    OtherPart,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.attachments import media_in
from playhead.wire.dialect import Prompt


class ContextUsage(Struct, frozen=True):
    system: int
    tools: int
    history: int  # all that the user and the model said
    results: int
    attachments: int  # how many; they have no characters
    is_partial: bool  # the provider keeps earlier turns, which the request only names


class _Sizes(NamedTuple):
    system: int = 0
    tools: int = 0
    history: int = 0
    results: int = 0
    attachments: int = 0


class ContextMeter:
    """It measures each message once, however many requests repeat it."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Message | Tool, _Sizes]] = {}  # holding the item keeps its id unique

    def measure(self, prompt: Prompt) -> ContextUsage | None:
        shown: list[Message | Tool] = [*prompt.messages, *(tool for tool in prompt.tools if not tool.deferred)]
        if not shown:
            return None
        before, self._known = self._known, {}
        for item in shown:
            self._known[id(item)] = before.get(id(item)) or (item, _sizes(item))
        sums = _Sizes(*map(sum, zip(*(self._known[id(one)][1] for one in shown), strict=True)))
        return ContextUsage(**sums._asdict(), is_partial=bool(prompt.continues or prompt.conversation))


def _sizes(item: Message | Tool) -> _Sizes:
    if isinstance(item, Tool):
        return _Sizes(tools=len(item.name) + len(item.description) + _length(item.parameters))
    said = results = 0
    for part in item.parts:
        if isinstance(part, ToolResultPart):
            results += len(part.text)
        elif isinstance(part, ToolCallPart):
            said += len(part.name) + _length(part.arguments)
        elif isinstance(part, TextPart | ThinkingPart | RefusalPart):
            said += len(part.text)
        elif isinstance(part, OtherPart):
            said += _length(part.value)
    system, history = (said, 0) if item.role == "system" else (0, said)
    return _Sizes(system=system, history=history, results=results, attachments=len(media_in([item])))


def _length(value: object) -> int:
    return 0 if value is None else len(value if isinstance(value, str) else jsontext.dumps(value).decode())
