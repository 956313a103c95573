"""Takes tools out of their namespaces, for an API that has none, and puts their calls back in."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from playhead.schemas.messages import Message, Part, Tool, ToolCallPart
from playhead.wire.translation.ask import ModelRequest


class Namespaces:
    """A tool keeps its own name unless another has the same."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._uses = Counter(tool.name for tool in tools)
        self._by_flat_name = {self._flat_name(tool): tool for tool in tools if tool.namespace}

    def _flat_name(self, named: Tool | ToolCallPart) -> str:
        if named.namespace and self._uses[named.name] > 1:
            return f"{named.namespace}__{named.name}"
        return named.name

    def flattened(self, ask: ModelRequest) -> ModelRequest:
        if not self._by_flat_name:
            return ask
        return replace(
            ask,
            forced=ask.forced and self._flat_name(Tool(ask.forced, namespace=ask.forced_namespace)),
            tools=tuple(replace(tool, name=self._flat_name(tool)) for tool in ask.tools),
            messages=tuple(Message(one.role, tuple(map(self._flat_call, one.parts))) for one in ask.messages),
        )

    def _flat_call(self, part: Part) -> Part:
        return replace(part, name=self._flat_name(part), namespace=None) if isinstance(part, ToolCallPart) else part

    def restored(self, part: Part) -> Part:
        if isinstance(part, ToolCallPart) and (tool := self._by_flat_name.get(part.name)):
            return replace(part, name=tool.name, namespace=tool.namespace)
        return part
