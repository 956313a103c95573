"""Checks a reply's tool calls against the tools that were offered."""

import difflib
import json
from collections.abc import Iterator, Sequence

from playhead.analysis.reading.validation import Schemas
from playhead.analysis.wording import call_text, clipped
from playhead.schemas.messages import OtherPart, Tool, ToolCallPart
from playhead.schemas.readings import StepFinding
from playhead.wire.dialect import ModelResponse, Prompt

_WAYS_TO_MORE_TOOLS = ("additional_tools", "tool_search", "mcp_list_tools", "tool_addition")


def may_know_more_tools(prompt: Prompt) -> bool:
    """Whether the model may rightly call a tool that the request does not list."""
    if prompt.hidden_tools or any(tool.kind == "built_in" and "search" in tool.name for tool in prompt.tools):
        return True
    kinds = (part.kind for message in prompt.messages for part in message.parts if isinstance(part, OtherPart))
    return any(kind.startswith(_WAYS_TO_MORE_TOOLS) for kind in kinds)


class CallChecker:
    def __init__(self) -> None:
        self._schemas = Schemas()

    def notes(self, reply: ModelResponse, offered: Sequence[Tool], may_be_more: bool) -> Iterator[StepFinding]:
        tools = {tool.name: tool for tool in offered}
        by_namespace = {(tool.namespace, tool.name): tool for tool in offered}
        built_in = [tool.name for tool in offered if tool.kind == "built_in"]
        for index, call in enumerate(reply.message.calls):
            if tool := by_namespace.get((call.namespace, call.name)) or tools.get(call.name):
                yield from self._check(index, call, tool)
            elif not may_be_more and not (call.name and any(name.startswith(call.name) for name in built_in)):
                yield _unknown(index, call, list(tools))

    def _check(self, index: int, call: ToolCallPart, tool: Tool) -> Iterator[StepFinding]:
        if tool.kind != "function":
            return
        if not isinstance(call.arguments, dict):
            is_json = not isinstance(call.arguments, str)
            problem = f"arguments that are not {'a JSON object' if is_json else 'JSON'}"
            sent = json.dumps(call.arguments, ensure_ascii=False) if is_json else call.arguments
            yield StepFinding(
                "bad_arguments", "strategy", f"{call.name} got {problem}", clipped(sent, 1000), problem, index
            )
        elif problems := self._schemas.problems(tool, call.arguments):
            message = (
                f"{call_text(call.name, call.arguments)} breaks the tool's schema: {clipped(problems[0].said, 200)}"
            )
            evidence = "\n".join(clipped(problem.said, 500) for problem in problems)
            yield StepFinding(
                "bad_arguments",
                "strategy",
                message,
                evidence,
                problems[0].rule,
                index,
                coercible=all(problem.coercible for problem in problems),
            )


def _unknown(index: int, call: ToolCallPart, offered: list[str]) -> StepFinding:
    by_case = {name[:100].lower(): name for name in offered}
    nearest = [by_case[name] for name in difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0)]
    is_close = bool(difflib.get_close_matches(call.name[:100].lower(), by_case, 1, 0.6))
    advice = f"the nearest is {nearest[0]}" if nearest else "the request offered none"
    message = f"the model called {clipped(call.name, 100) or 'a tool with no name'}, which was not offered; {advice}"
    evidence = clipped(f"offered: {', '.join(offered) or 'nothing'}", 1000)
    return StepFinding(
        "unknown_tool", "strategy", message, evidence, call=index, meant=nearest[0] if is_close else None
    )
