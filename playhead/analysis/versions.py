"""Identifies prompt versions, relates them to each other, and shows how two of them differ.

A *prompt version* is a system prompt together with a set of tools. Dates, times and UUIDs in the text do not make a new
version, and neither does the order of the tools. The tools that an MCP server lists are a version too.
"""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from playhead.analysis.digests import hash_bytes, hash_strings, mask_timestamps
from playhead.analysis.formatting import format_list, shorten
from playhead.analysis.word_diff import common_prefix_length
from playhead.schemas.messages import Message, TextPart, Tool
from playhead.schemas.stats import VersionText
from playhead.schemas.versions import Version
from playhead.wire.neutral import Prompt

_CACHE_BYTES = 8 * 2**20
_CACHE_ENTRY_OVERHEAD = 2000

_MIN_SIMILARITY = 0.5
_WORD = re.compile(r"[A-Za-z0-9_]+|\S")
_SENTENCE_BREAK = re.compile(r"\n|(?<=[.!?]) +(?=[A-Z])|(?<=[。！？])(?!\n)")
# difflib's time grows with the square of its input.
_MAX_DIFF_LINES = 3000


class PromptVersion(Struct, frozen=True):
    """A system prompt and tools, with their digests and sizes."""

    system: str
    tools: tuple[Tool, ...]
    system_digest: bytes  # ignores timestamps
    tools_digest: bytes  # ignores timestamps and order
    exact_digest: bytes  # ignores nothing, like a prompt cache
    system_bytes: int
    tool_bytes: int  # of the tools that the model is shown
    size: int  # of all of it, in characters

    @property
    def id(self) -> str | None:
        """The id that steps store, or None if there is neither a system prompt nor a tool."""
        if not self.system and not self.tools:
            return None
        return hash_bytes(self.system_digest, self.tools_digest).hex()[:12]


def build_version(system: str, tools: tuple[Tool, ...]) -> PromptVersion:
    tool_texts = [serialize_tool(tool) for tool in tools]
    shown_texts = [text for text, tool in zip(tool_texts, tools, strict=True) if not tool.deferred]
    return PromptVersion(
        system=system,
        tools=tools,
        system_digest=hash_strings(mask_timestamps(system)),
        tools_digest=hash_strings(*sorted(map(mask_timestamps, tool_texts))),
        exact_digest=hash_strings(system, *tool_texts),
        system_bytes=_utf8_size(system),
        tool_bytes=sum(map(_utf8_size, shown_texts)),
        size=len(system) + sum(map(len, tool_texts)),
    )


def serialize_tool(tool: Tool) -> str:
    """Write a tool as canonical JSON. Version ids are hashed from this, so the format must not change."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return json.dumps(fields, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def join_text_parts(message: Message) -> str:
    """Return a message's text, with a blank line between its parts."""
    return "\n\n".join(part.text for part in message.parts if isinstance(part, TextPart) and part.text)


def _utf8_size(text: str) -> int:
    return len(text.encode("utf-8", "surrogatepass"))


class _CachedVersion(NamedTuple):
    version: PromptVersion
    messages: Sequence[Message]  # kept alive, like the version's tools, so that no other object gets their ids
    size: int


class VersionCache:
    """Builds each prompt version once.

    The prompt reader returns the same objects for the same bytes, so their ids serve as the key.
    """

    def __init__(self) -> None:
        self._cache: LRUCache[tuple[int, ...], _CachedVersion] = LRUCache(_CACHE_BYTES, lambda cached: cached.size)

    def get(self, prompt: Prompt) -> PromptVersion:
        system = list(itertools.takewhile(lambda message: message.role == "system", prompt.messages))
        key = (*map(id, system), *map(id, prompt.tools))
        if cached := self._cache.get(key):
            return cached.version
        version = build_version("\n\n".join(map(join_text_parts, system)), prompt.tools)
        size = version.size + _CACHE_ENTRY_OVERHEAD
        if size <= _CACHE_BYTES:
            self._cache[key] = _CachedVersion(version, system, size)
        return version


# Which version came before which


class Predecessor(NamedTuple):
    """The version that another one replaced."""

    version: Version
    is_guess: bool


class Lineage:
    """Finds the predecessors of versions. `texts` must hold each version that is compared, by its id."""

    def __init__(self, texts: Mapping[str, VersionText]) -> None:
        self._texts = texts
        self._system_words = {version: set(_WORD.findall(text.system)) for version, text in texts.items()}
        self._tool_words = {version: _tool_words(text.tools) for version, text in texts.items()}

    def previous(self, version: Version, earlier: Sequence[Version]) -> Predecessor | None:
        """Return the latest earlier version of the same module. `earlier` must be sorted by last use, latest first.

        Where module labels are missing, guess: take the latest version that shares half its words in both prompt and
        tools, or else the latest with the same prompt or the same tools.
        """
        for other in earlier:
            if not set(other.modules).isdisjoint(version.modules):
                return Predecessor(other, is_guess=False)
        unlabelled = [other for other in earlier if not (other.modules and version.modules)]
        for is_related in (self._is_similar, self._shares_prompt_or_tools):
            for other in unlabelled:
                if is_related(version.id, other.id):
                    return Predecessor(other, is_guess=True)
        return None

    def _is_similar(self, first: str, second: str) -> bool:
        return all(_share_most_words(words[first], words[second]) for words in (self._system_words, self._tool_words))

    def _shares_prompt_or_tools(self, first_id: str, second_id: str) -> bool:
        first = self._texts[first_id]
        second = self._texts[second_id]
        if first.system and first.system == second.system:
            return True
        return bool(first.tools) and first.tools == second.tools


def _tool_words(tools: Sequence[Tool]) -> set[str]:
    return set(_WORD.findall(" ".join(f"{tool.name} {tool.description}" for tool in tools)))


def _share_most_words(first: set[str], second: set[str]) -> bool:
    return len(first & second) >= _MIN_SIMILARITY * len(first | second)


def version_title(text: VersionText) -> str:
    """Name a version by the start of its system prompt, or else by its tools."""
    tool_names = ", ".join(tool.name for tool in text.tools[:20])
    return shorten(text.system, 80) or shorten(f"tools: {tool_names}", 80)


# What changed between two versions


def list_changes(old: VersionText, new: VersionText) -> tuple[str, ...]:
    """Sum up the changes in short phrases, such as "changed the system prompt" and "added search"."""
    old_tools = _comparable_tools(old)
    new_tools = _comparable_tools(new)
    tool_changes = {
        "added": [name for name in new_tools if name not in old_tools],
        "removed": [name for name in old_tools if name not in new_tools],
        "changed": [name for name in new_tools if name in old_tools and old_tools[name] != new_tools[name]],
    }
    phrases = [f"{verb} {format_list(names)}" for verb, names in tool_changes.items() if names]
    if _has_new_system_prompt(old, new):
        phrases.insert(0, "changed the system prompt")
    return tuple(phrases)


def _comparable_tools(text: VersionText) -> dict[str, str]:
    return {tool.name: mask_timestamps(serialize_tool(tool)) for tool in text.tools}


def _has_new_system_prompt(old: VersionText, new: VersionText) -> bool:
    return mask_timestamps(old.system) != mask_timestamps(new.system)


def diff_versions(old: VersionText, new: VersionText) -> str:
    """Return a unified diff, with a heading such as "@@ tool search" over each change."""
    lines: list[str] = []
    if _has_new_system_prompt(old, new):
        lines += _diff_lines("system prompt", _split_sentences(old.system), _split_sentences(new.system))
    old_tools = {tool.name: _tool_lines(tool) for tool in old.tools}
    new_tools = {tool.name: _tool_lines(tool) for tool in new.tools}
    for name in old_tools | new_tools:
        lines += _diff_lines(f"tool {name}", old_tools.get(name, []), new_tools.get(name, []))
    return "\n".join(lines)


def _split_sentences(text: str) -> list[str]:
    """Put each sentence on a line. A prompt is often one long line, in which a changed word would be lost."""
    return _SENTENCE_BREAK.split(text) if text else []


def _tool_lines(tool: Tool) -> list[str]:
    lines = [f"{tool.name}:", *_split_sentences(tool.description)]
    if tool.parameters is not None:
        lines += json.dumps(tool.parameters, ensure_ascii=False, indent=1, sort_keys=True).split("\n")
    return lines


def _diff_lines(heading: str, old: list[str], new: list[str]) -> Iterator[str]:
    if old == new:
        return
    start = max(0, common_prefix_length(old, new) - 1)
    end = start + _MAX_DIFF_LINES
    diff = difflib.unified_diff(old[start:end], new[start:end], n=1, lineterm="")
    for line in itertools.islice(diff, 2, None):  # the first two lines name the files
        if line.startswith("@@"):
            yield f"@@ {heading}"
        else:
            yield f"{line[0]} {line[1:]}"
    if max(len(old), len(new)) > end:
        yield f"@@ {heading}: only {_MAX_DIFF_LINES:,} lines were compared"
