"""Gives tools a form that every API accepts, and gives a model's calls the form that the caller knows."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from playhead.schemas.messages import Message, Part, Tool, ToolCallPart
from playhead.wire.neutral import ModelRequest
from playhead.wire.translation.base import hash_name
from playhead.wire.values import as_dict, to_text

_PORTABLE_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{8,40}")


def portable_name(name: str) -> str:
    """Return a tool name that every API accepts. A hash keeps it apart from similar names."""
    if _PORTABLE_TOOL_NAME.fullmatch(name):
        return name
    cleaned = re.sub(r"[^A-Za-z0-9_-]|^[0-9-]", "_", name)
    return f"{cleaned[:57]}_{hash_name(name)[:6]}"


def text_tool_names(tools: Sequence[Tool]) -> frozenset[str]:
    return frozenset(tool.name for tool in tools if tool.kind == "text")


class Namespaces:
    """Flattens tool namespaces for an API that has none. A tool keeps its own name unless another tool has the same."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._name_counts = Counter(tool.name for tool in tools)
        self._has_namespaces = any(tool.namespace for tool in tools)

    def flatten(self, request: ModelRequest) -> ModelRequest:
        if not self._has_namespaces:
            return request
        if request.forced_tool:
            request = replace(request, forced_tool=self.flat_name(request.forced_tool, request.forced_namespace))
        return replace(
            request,
            tools=tuple(replace(tool, name=self.flat_name(tool.name, tool.namespace)) for tool in request.tools),
            messages=tuple(
                Message(message.role, tuple(map(self._flatten_call, message.parts))) for message in request.messages
            ),
        )

    def flat_name(self, name: str, namespace: str | None) -> str:
        if namespace and self._name_counts[name] > 1:
            return f"{namespace}__{name}"
        return name

    def _flatten_call(self, part: Part) -> Part:
        if not isinstance(part, ToolCallPart):
            return part
        return replace(part, name=self.flat_name(part.name, part.namespace), namespace=None)


class CallRestorer:
    """Turns the calls of one response into calls of the caller's own tools."""

    def __init__(self, tools: Sequence[Tool], response_id: str) -> None:
        namespaces = Namespaces(tools)
        self._tools = {portable_name(namespaces.flat_name(tool.name, tool.namespace)): tool for tool in tools}
        self._response_id = response_id
        self._used_ids: set[str] = set()

    def takes_text(self, offered_name: str) -> bool:
        """Whether the tool that the model knows by this name takes plain text."""
        tool = self._tools.get(offered_name)
        return tool is not None and tool.kind == "text"

    def restore(self, call: ToolCallPart) -> ToolCallPart:
        """Restore the next call. It loses its signature, and gets an id that is unique and that every API accepts."""
        call_id = call.id or ""
        if not _PORTABLE_CALL_ID.fullmatch(call_id) or call_id in self._used_ids:
            call_id = f"call_{self._response_id}_{len(self._used_ids)}"
        self._used_ids.add(call_id)
        arguments = call.arguments
        if self.takes_text(call.name):
            arguments = to_text(as_dict(arguments).get("input"))
        tool = self._tools.get(call.name, Tool(call.name))
        return ToolCallPart(call_id, tool.name, arguments, namespace=tool.namespace)
