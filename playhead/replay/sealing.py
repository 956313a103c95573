"""Keeps every tool from running in a sealed replay, such as those of a proof.

Under a command, the proxy refuses each call to a hook, an MCP server or an HTTP service that the tape, a mock and the
simulator cannot answer. It cannot see a tool that has none of those. So it does not let a model be offered such a tool.
"""

import asyncio
import time
from collections.abc import Collection

from playhead.analysis.formatting import format_call, format_list, shorten
from playhead.formats.pieces import split_body
from playhead.formats.recording import Recording
from playhead.journal.scrub import Scrubber
from playhead.proxy.transports.base import PreparedCall
from playhead.replay.comparator import RunComparator
from playhead.replay.mock_responses import ToolIdentity
from playhead.replay.recordings import find_offered_tools
from playhead.replay.unrecorded_tools import (
    HOOK_POLL_SECONDS,
    HOOK_TIMEOUT_SECONDS,
    UnrecordedTools,
    describe_unguarded,
    has_side_effects,
)
from playhead.schemas.errors import PlayheadError
from playhead.schemas.messages import Tool
from playhead.schemas.settings import Rules
from playhead.wire.requests import PromptReader


class ToolSeal:
    """Decides which calls of a command's sealed replay may go on. The tools in `allowed` may really run."""

    def __init__(
        self,
        tools: UnrecordedTools,
        comparator: RunComparator,
        rules: Rules,
        allowed: Collection[str],
        scrubber: Scrubber,
    ) -> None:
        self.scrubber = scrubber
        self.hooks: Collection[str] = ()
        """The names of the hooks that have announced themselves in this replay."""
        self.has_refused_a_tool = False
        self._tools = tools
        self._comparator = comparator
        self._rules = rules
        self._allowed = allowed
        self._safe_tools = set(allowed)
        self._reader = PromptReader()

    async def check_model_call(self, call: PreparedCall) -> str | None:
        """Return why a model call must not be answered, if it offers a tool that would really run."""
        assert call.api
        offered = self._reader.read(call.api, call.request, split_body(call.request.body)).tools
        deadline = time.monotonic() + HOOK_TIMEOUT_SECONDS
        while unguarded := [tool.name for tool in offered if not self._is_safe(tool)]:
            if time.monotonic() > deadline:
                return f"the model was not asked, because {describe_unguarded(unguarded, self._tools.hook)}"
            await asyncio.sleep(HOOK_POLL_SECONDS)
        self._safe_tools.update(tool.name for tool in offered)
        return None

    def _is_safe(self, tool: Tool) -> bool:
        if tool.name in self._safe_tools or self._comparator.is_answer_tool(tool.name):
            return True
        # The provider runs its built-in tools itself, except for those such as a shell.
        if tool.kind == "built_in" and not has_side_effects(tool.name, self._rules):
            return True
        return self._tools.passes_through_proxy(tool.name, self.hooks)

    def check_tool_call(self, call: PreparedCall, tool: ToolIdentity | None) -> str | None:
        """Return why a call to a hook, an MCP server or an HTTP service that nothing can answer must not go live."""
        if tool and not tool.names.isdisjoint(self._allowed):
            return None
        self.has_refused_a_tool = True
        called = format_call(tool.name, tool.arguments) if tool else f"'{shorten(call.exchange.upstream, 100)}'"
        return self.scrubber.scrub_text(f"the agent called {called}, for which there is no recorded result and no mock")


def check_provider_tools(recording: Recording, allowed: Collection[str]) -> list[str]:
    """Refuse a sealed replay in which the provider would call an MCP server, and warn about its other built-in tools.

    A provider runs those during a live call, where Playhead cannot stop them.
    """
    built_in = [name for name, tool in find_offered_tools(recording).items() if tool.kind == "built_in"]
    names = [name for name in built_in if name not in allowed]
    for name in names:
        if name.partition("_")[0] == "mcp":
            raise PlayheadError(
                f"nothing was replayed, because the provider itself calls an MCP server for this run, so its tools "
                f"could really run. If that is safe, add --allow-tool {shorten(name, 100)}."
            )
    hosted = [shorten(name, 100) for name in names if not has_side_effects(name, Rules())]
    if not hosted:
        return []
    return [f"the provider runs its own tools in live calls, and Playhead cannot stop that: {format_list(hosted)}"]
