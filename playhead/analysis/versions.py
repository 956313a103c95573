"""Which version of a prompt and its tools came before which, and what changed between them."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from playhead.analysis.setups import spelling
from playhead.analysis.signatures import without_the_clock
from playhead.analysis.word_diff import common_start
from playhead.analysis.wording import clipped, listed
from playhead.schemas.messages import Tool
from playhead.schemas.stats import Version, VersionText

_ALIKE = 0.5
_MOST_LINES = 3000  # difflib's time grows with the square
_WORDS = re.compile(r"[A-Za-z0-9_]+|\S")
_SENTENCE_ENDS = re.compile(r"\n|(?<=[.!?]) +(?=[A-Z])|(?<=[。！？])(?!\n)")


def title_of(text: VersionText) -> str:
    return clipped(text.system, 80) or clipped(f"tools: {', '.join(tool.name for tool in text.tools[:20])}", 80)


class Lineage:
    def __init__(self, texts: Mapping[str, VersionText]) -> None:
        self._texts = texts
        self._words = {
            id: (set(_WORDS.findall(text.system)), set(_WORDS.findall(" ".join(map(_gist, text.tools)))))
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
