"""Tells, without parsing a body, that it has nothing to redact. That is so for most, and this runs on every call."""

import functools
import re
import threading
from collections import defaultdict

from cachetools import LRUCache

from playhead.journal.redaction.presets import Rule
from playhead.schemas.patterns import compiled

_SHORTEST_MATCH = 12
_ESCAPED_LETTER = r"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|2[dD]|5[fF])"  # no pattern could find a key with one
_BLOCK, _OVERLAP, _SAMPLE = 8192, 512, 48  # the overlap is longer than any pattern needs to match
_REMEMBERED_BLOCKS = 1024
_DELTA = re.compile(
    rb'"(content|text|delta|arguments|partial_json|thinking|reasoning(?:_content)?|refusal|token|transcript|summary'
    rb'|stringValue)"'
    rb'\s*:\s*"((?:[^"\\]++|\\.)++)"'
)
_INDEX = re.compile(rb'index"\s*:\s*(\d+)')
_LATER_INDEX = re.compile(rb'index"\s*:\s*[1-9]')


class Prefilter:
    """It may say yes to a text that has no match, and never says no to one that has."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self._rules = [(rule, compiled(_without_boundaries(rule))) for rule in rules]
        self._any = compiled("|".join([*map(_without_boundaries, rules), _ESCAPED_LETTER]))
        self._escaped_letter = compiled(_ESCAPED_LETTER)
        self._clean_blocks: LRUCache[bytes, bytes] = LRUCache(_REMEMBERED_BLOCKS)
        self._mutex = threading.Lock()

    def may_match(self, text: bytes) -> bool:
        if len(text) < _SHORTEST_MATCH:
            return False
        rest = text[self._clean_start(text) :]
        if self._search(rest):
            return True
        self._remember(rest)
        return False

    def may_match_in_stream(self, stream: bytes) -> bool:
        """A stream's text comes in fragments, and those of two tool calls or two choices may alternate."""
        texts: defaultdict[tuple[bytes, ...], list[bytes]] = defaultdict(list)
        has_several_texts = _LATER_INDEX.search(stream) is not None
        for part in stream.splitlines() if has_several_texts else [stream]:
            indexes = _INDEX.findall(part) if has_several_texts else []
            for field, fragment in _DELTA.findall(part):
                texts[field, *indexes].append(fragment)
        return self._search(b"\n".join([stream, *map(b"".join, texts.values())]))

    def _search(self, text: bytes) -> bool:
        if not (first := self._any.search(text)):
            return False
        if self._escaped_letter.search(text):
            return True
        for rule, pattern in self._rules:
            for match in pattern.finditer(text, first.start()):
                if rule.holds(match[match.lastindex or 0].replace(b"\\", b"")):
                    return True
        return False

    def _clean_start(self, text: bytes) -> int:
        """How much of the text's start is known to be clean. An agent sends its history again with every call."""
        at = 0
        with self._mutex:
            while at + _BLOCK + _OVERLAP <= len(text):
                block = self._clean_blocks.get(_sample(text, at))
                if not block or not text.startswith(block, at):
                    break
                at += _BLOCK
        return at

    def _remember(self, text: bytes) -> None:
        end = min(len(text) - _BLOCK - _OVERLAP, _BLOCK * _REMEMBERED_BLOCKS // 4)
        with self._mutex:
            for at in range(0, end + 1, _BLOCK):
                self._clean_blocks[_sample(text, at)] = text[at : at + _BLOCK + _OVERLAP]


@functools.lru_cache(8)
def prefilter_for(rules: tuple[Rule, ...]) -> Prefilter | None:
    """None if one of the rules can be tried only on decoded text."""
    return Prefilter(rules) if all(rule.shows_in_json for rule in rules) else None


def _without_boundaries(rule: Rule) -> str:
    """In JSON, a key at the start of a line follows the `n` of an escape."""
    return rule.pattern.replace(r"\b", "")


def _sample(text: bytes, at: int) -> bytes:
    return text[at : at + _SAMPLE] + text[at + _BLOCK : at + _BLOCK + _SAMPLE]
