"""A request's system prompt and tools. Each distinct pair is a version."""

import itertools
import json
from collections.abc import Sequence

from cachetools import LRUCache
from msgspec import Struct

from playhead.analysis.digests import hashed, named
from playhead.analysis.signatures import without_the_clock
from playhead.schemas.messages import Message, Tool
from playhead.wire.dialect import Prompt

_CACHE_BYTES = 8 * 2**20
_ENTRY_OVERHEAD = 2000


class PromptVersion(Struct, frozen=True):
    system: str
    tools: tuple[Tool, ...]
    system_digest: bytes  # a date in the prompt does not make a new version each day
    tools_digest: bytes  # nor does their order
    exact: bytes  # but a prompt cache minds both
    system_bytes: int
    tool_bytes: int  # of those that the model is shown
    size: int  # all of it, in characters

    @property
    def version(self) -> str | None:
        return hashed(self.system_digest, self.tools_digest).hex()[:12] if self.system or self.tools else None


def spelling(tool: Tool) -> str:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return json.dumps(described, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def setup_of(system: str, tools: tuple[Tool, ...]) -> PromptVersion:
    spelled = [spelling(tool) for tool in tools]
    return PromptVersion(
        system=system,
        tools=tools,
        system_digest=named(without_the_clock(system)),
        tools_digest=named(*sorted(map(without_the_clock, spelled))),
        exact=named(system, *spelled),
        system_bytes=_size(system),
        tool_bytes=sum(_size(said) for said, tool in zip(spelled, tools, strict=True) if not tool.deferred),
        size=len(system) + sum(map(len, spelled)),
    )


class VersionCache:
    """The prompt reader hands out the same objects for the same pieces, so each setup is worked out once."""

    def __init__(self) -> None:
        # An entry holds its messages and tools, which keeps their ids from being given to other objects.
        self._known: LRUCache[tuple[int, ...], tuple[PromptVersion, Sequence[Message], int]] = LRUCache(
            _CACHE_BYTES, lambda entry: entry[2]
        )

    def of(self, prompt: Prompt) -> PromptVersion:
        system = list(itertools.takewhile(lambda message: message.role == "system", prompt.messages))
        key = (*map(id, system), *map(id, prompt.tools))
        if known := self._known.get(key):
            return known[0]
        setup = setup_of("\n\n".join(map(paragraphs_of, system)), prompt.tools)
        if (size := setup.size + _ENTRY_OVERHEAD) <= _CACHE_BYTES:
            self._known[key] = setup, system, size
        return setup


def paragraphs_of(message: Message) -> str:
    return "\n\n".join(filter(None, (Message("system", (part,)).text for part in message.parts)))


def _size(text: str) -> int:
    return len(text.encode("utf-8", "surrogatepass"))
