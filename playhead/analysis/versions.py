"""Which version of a prompt and its tools came before which, and what changed between them.

Two texts as one, with the words that went and those that came.

A request's system prompt and tools. Each distinct pair is a version.
"""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from playhead.analysis.digests import hashed, named, without_the_clock
from playhead.analysis.formatting import clipped, listed
from playhead.schemas.messages import Message, Tool
from playhead.schemas.stats import Version, VersionText
from playhead.wire.providers.base import Prompt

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


_WORDS = re.compile(r"[A-Za-z0-9_\u00c0-\u024f\u0370-\u052f]+\s*|\S\s*|\s+")
_MOST_WORDS = 1500  # difflib's time grows with the square
_LONGEST, _CONTEXT = 4000, 80
_ALIKE = 0.5


class DiffSpan(NamedTuple):
    change: Literal["same", "removed", "added"]
    text: str


def word_diff(old: str, new: str) -> list[DiffSpan]:
    """Long stretches are shortened, and end in an ellipsis."""
    blocks = range(0, min(len(old), len(new)), _LONGEST)
    parting = next((at for at in blocks if old[at : at + _LONGEST] != new[at : at + _LONGEST]), max(blocks, default=0))
    start = max(0, parting - _LONGEST)
    before, after = (_WORDS.findall(text[start : start + 10 * _LONGEST]) for text in (old, new))
    return [
        DiffSpan(change, _shortened(change, "".join(words))) for change, words in _stretches(before, after) if words
    ]


def _stretches(old: list[str], new: list[str]) -> Iterator[tuple[Literal["same", "removed", "added"], list[str]]]:
    head = common_start(old, new)
    tail = common_start(old[head:][::-1], new[head:][::-1])
    before, after = old[head : len(old) - tail], new[head : len(new) - tail]
    yield "same", old[:head]
    if max(len(before), len(after)) > _MOST_WORDS or not _overlap(before, after):
        yield from (("removed", before), ("added", after))
    else:
        for tag, start, end, other_start, other_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
            yield "same" if tag == "equal" else "removed", before[start:end]
            yield "added", [] if tag == "equal" else after[other_start:other_end]
    yield "same", old[len(old) - tail :]


def common_start(old: list[str], new: list[str]) -> int:
    """How many items the two begin with alike."""
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _shortened(change: str, text: str) -> str:
    if change == "same" and len(text) > 3 * _CONTEXT:
        return f"{text[:_CONTEXT]} … {text[-_CONTEXT:]}"
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"


def is_a_revision(old: str, new: str) -> bool:
    return _overlap(*(_WORDS.findall(text[:_LONGEST]) for text in (old, new)))


def _overlap(old: list[str], new: list[str]) -> bool:
    """Texts that share few words are easier to read whole."""
    one, other = ({word.strip() for word in words} for words in (old, new))
    return 2 * len(one & other) >= _ALIKE * (len(one) + len(other))


_MOST_LINES = 3000  # difflib's time grows with the square
_WORDS_ANALYSIS = re.compile(r"[A-Za-z0-9_]+|\S")
_SENTENCE_ENDS = re.compile(r"\n|(?<=[.!?]) +(?=[A-Z])|(?<=[。！？])(?!\n)")


def title_of(text: VersionText) -> str:
    return clipped(text.system, 80) or clipped(f"tools: {', '.join(tool.name for tool in text.tools[:20])}", 80)


class Lineage:
    def __init__(self, texts: Mapping[str, VersionText]) -> None:
        self._texts = texts
        self._words = {
            id: (
                set(_WORDS_ANALYSIS.findall(text.system)),
                set(_WORDS_ANALYSIS.findall(" ".join(map(_gist, text.tools)))),
            )
            for id, text in texts.items()
        }

    def previous(self, version: Version, earlier: Sequence[Version]) -> tuple[Version, bool] | None:
        """The latest earlier one of the same module, or else, as a guess, the latest that is much like it."""
        if same := next((one for one in earlier if not set(one.modules).isdisjoint(version.modules)), None):
            return same, False
        free = [one for one in earlier if not (one.modules and version.modules)]
        mine, text = self._words[version.id], self._texts[version.id]
        alike = (one for one in free if all(map(_is_alike, mine, self._words[one.id])))
        half_the_same = (one for one in free if _shares_a_half(text, self._texts[one.id]))
        found = next(alike, None) or next(half_the_same, None)
        return (found, True) if found else None


def _gist(tool: Tool) -> str:
    return f"{tool.name} {tool.description}"


def _is_alike(one: set[str], other: set[str]) -> bool:
    return len(one & other) >= _ALIKE * len(one | other)


def _shares_a_half(one: VersionText, other: VersionText) -> bool:
    """Whether they have the same prompt, or the same tools."""
    return bool((one.system and one.system == other.system) or (one.tools and one.tools == other.tools))


def changes(old: VersionText, new: VersionText) -> tuple[str, ...]:
    before, after = ({tool.name: without_the_clock(spelling(tool)) for tool in text.tools} for text in (old, new))
    tools = (
        ("added", [name for name in after if name not in before]),
        ("removed", [name for name in before if name not in after]),
        ("changed", [name for name in after if before.get(name, after[name]) != after[name]]),
    )
    said = [f"{verb} {listed(names)}" for verb, names in tools if names]
    return (*["changed the system prompt"] * _is_reworded(old, new), *said)


def diff(old: VersionText, new: VersionText) -> str:
    before, after = ({tool.name: _tool_lines(tool) for tool in text.tools} for text in (old, new))
    parts = [("system prompt", _sentences(old.system), _sentences(new.system))] * _is_reworded(old, new)
    parts += [(f"tool {name}", before.get(name, []), after.get(name, [])) for name in before | after]
    return "\n".join(line for part in parts for line in _hunks(*part))


def _is_reworded(old: VersionText, new: VersionText) -> bool:
    return without_the_clock(old.system) != without_the_clock(new.system)


def _sentences(text: str) -> list[str]:
    """A prompt is often one long line, in which a changed word would be lost."""
    return _SENTENCE_ENDS.split(text) if text else []


def _tool_lines(tool: Tool) -> list[str]:
    parameters = json.dumps(tool.parameters, ensure_ascii=False, indent=1, sort_keys=True).split("\n")
    return [f"{tool.name}:", *_sentences(tool.description), *(parameters if tool.parameters is not None else ())]


def _hunks(name: str, old: list[str], new: list[str]) -> Iterator[str]:
    if old == new:
        return
    start = max(0, common_start(old, new) - 1)
    lines = difflib.unified_diff(old[start : start + _MOST_LINES], new[start : start + _MOST_LINES], n=1, lineterm="")
    for line in list(lines)[2:]:
        yield f"@@ {name}" if line.startswith("@@") else f"{line[0]} {line[1:]}"
    if max(len(old), len(new)) > start + _MOST_LINES:
        yield f"@@ {name}: only {_MOST_LINES:,} lines were compared"
