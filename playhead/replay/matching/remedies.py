"""Proposes the `--ignore` and `--ignore-path` options that would make a request match its nearest recording.

Only what plausibly varies by itself gets a proposal: times, ids, numbers, and fields that are no part of the
conversation. Changed words get none, since hiding them would make a real change pass.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET

from playhead.replay.matching.ignores import BLANK, IgnoreRule
from playhead.replay.matching.misses import Difference

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
_VOLATILE_PATTERNS = (
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",  # a UUID
    r"\d{4}-\d\d-\d\d[T ][\d:.]+",
    r"\d{4}-\d\d-\d\d",
    r"\d+[/.]\d\d?[/.]\d+",
    r"\d+年\d+月\d+日",
    rf"(?:{_WEEKDAY},? )?(?:{_MONTH} +\d\d?|\d\d? {_MONTH})(?: {_CLOCK})?,? \d{{4}}",
    rf"{_CLOCK}(?: ?[AP]M)?",
    r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day",
    r"\d{10,}(?:\.\d+)?",  # a Unix time
    r"[0-9a-f]{8,}",
    r"tmp\w{8}",  # a name from `tempfile`
)
_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
_WORD = r"[A-Za-z0-9]+"
# A word of letters and digits, unless it is a duration.
_MIXED_ID = r"(?<![A-Za-z0-9.])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])(?![0-9]+m?s\b)[A-Za-z0-9]{6,}"
_VOLATILE_VALUE = re.compile("|".join((*_VOLATILE_PATTERNS, _MIXED_ID, _NUMBER)))
_CANDIDATES = (*_VOLATILE_PATTERNS, _NUMBER, _WORD)
_LAST_TWO_WORDS = re.compile(r"[^\s'\d\[\]]+(?: [^\s'\d\[\]]+)? ?['\"]?\Z")
_FIRST_WORD = re.compile(r" ?[^\s'\d\[\]]{1,24}")
_MAX_ANCHOR_LENGTH = 24
_MAX_SEARCHED_LENGTH = 2**20
_MAX_PATTERNS = 12
_MAX_PATHS = 12

# What a request says, to whom, and with which settings. These fields are never proposed as a whole.
_ESSENTIAL_FIELD = re.compile(
    r"""(?:^|\.)(?:model|messages|input|contents?|parts|text|prompt|system\w*|instructions|output|role|body)
        (?:\[\d+\])*\Z
    | ^(?:history|tools|tool_choice|temperature|top_[pk]|max_\w*tokens|stream\w*|stop\w*|reasoning\w*|thinking
        |response_format|output_config|generationConfig|inferenceConfig|options)\b""",
    re.VERBOSE,
)
_SMALL_COUNT = re.compile(r"\d\d?")
_END_OF_WORD = re.compile(r"(?:^|[^\W\d] )\Z")
_TIME_UNIT = re.compile(r" ?(?:m?s|sec|seconds?|milliseconds?)\b")
_INNER_INDEX = re.compile(r'\["(?:[^"\\]|\\.)*"\]|(\[\d+\])(?!\Z)')


class Remedy(NamedTuple):
    """The values for `--ignore` and `--ignore-path`."""

    pattern: str | None = None
    paths: tuple[str, ...] = ()


def propose_remedy(found: Sequence[Difference]) -> Remedy | None:
    """Return the narrowest options that hide all these differences, or None if one of them looks like a real change."""
    patterns: dict[str, None] = {}
    paths: dict[str, None] = {}
    for difference in found:
        # An anchor, which is the words beside a value, keeps a pattern from hiding other dates, such as a booking's.
        if anchored := _find_patterns(difference, anchored=True):
            patterns |= dict.fromkeys(anchored)
        elif _is_incidental(difference):
            paths[_for_every_item(difference.path)] = None
        elif unanchored := _find_patterns(difference, anchored=False):
            patterns |= dict.fromkeys(unanchored)
        else:
            return None
        if len(patterns) > _MAX_PATTERNS or len(paths) > _MAX_PATHS:
            return None
    return Remedy("|".join(patterns) or None, tuple(paths))


def _is_incidental(difference: Difference) -> bool:
    """Return whether the difference is in a field that may vary by itself, and not in what the request says."""
    if _ESSENTIAL_FIELD.search(difference.path):
        return False
    if "\\" in difference.path:  # each language reads a backslash in its own way
        return False
    values = (difference.recorded, difference.received)
    if any(value is UNSET for value in values):
        return not difference.path.endswith("]")  # an item more or less is a real change
    texts = [value for value in values if isinstance(value, str)]
    return not texts or _looks_like_ids(texts)


def _looks_like_ids(texts: Sequence[str]) -> bool:
    has_digits = any(re.search(r"\d", text) for text in texts)
    return has_digits and not any(re.search(r"\s", text) for text in texts)


def _for_every_item(path: str) -> str:
    """Replace each index on the way with `*`, since the next request will have the same field in a new message."""
    return _INNER_INDEX.sub(lambda part: "[*]" if part[1] else part[0], path)


def _find_patterns(difference: Difference, anchored: bool) -> list[str]:
    """Return patterns that hide the difference between two texts. If there are none, the list is empty."""
    recorded, received = difference.recorded, difference.received
    if not _is_short_text(recorded) or not _is_short_text(received):
        return []

    patterns: dict[str, None] = {}
    for changed in _find_changed_values(recorded, received):
        pattern = _build_pattern(changed, anchored)
        if not pattern or len(patterns) > _MAX_PATTERNS:
            return []
        patterns[pattern] = None

    rule = IgnoreRule(re.compile("|".join(patterns)))
    if rule.blank_text(recorded) != rule.blank_text(received):
        return []
    return list(patterns)


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) < _MAX_SEARCHED_LENGTH


class _ChangedValue(NamedTuple):
    """A time, an id or a number that is another in the received text, with the text on both sides of it."""

    before: str
    recorded: str
    received: str
    after: str


def _find_changed_values(recorded: str, received: str) -> Iterator[_ChangedValue]:
    previous_end = 0
    for old, new in zip(_VOLATILE_VALUE.finditer(recorded), _VOLATILE_VALUE.finditer(received), strict=False):
        if old[0] != new[0]:
            before = recorded[max(previous_end, old.start() - _MAX_ANCHOR_LENGTH) : old.start()]
            yield _ChangedValue(before, old[0], new[0], recorded[old.end() : old.end() + _MAX_ANCHOR_LENGTH])
        previous_end = old.end()


def _build_pattern(changed: _ChangedValue, anchored: bool) -> str | None:
    fitting = (each for each in _CANDIDATES if re.fullmatch(each, changed.recorded))
    pattern = next((each for each in fitting if re.fullmatch(each, changed.received)), None)
    if not pattern or _is_count_in_a_sentence(changed):
        return None
    if not anchored:  # on its own, a pattern for any number or word would hide far too much
        return pattern if pattern in _VOLATILE_PATTERNS else None

    words_before = _LAST_TWO_WORDS.search(changed.before.rpartition(BLANK)[2])
    if words_before:
        return _escape(words_before[0]).lstrip("-") + pattern  # a leading dash would be read as a flag
    word_after = _FIRST_WORD.match(changed.after)
    if word_after:
        return f"{pattern}(?={_escape(word_after[0])})"
    return None


def _is_count_in_a_sentence(changed: _ChangedValue) -> bool:
    """Return whether the change is like that from "book 2 nights" to "book 3 nights", which somebody meant."""
    are_small = all(_SMALL_COUNT.fullmatch(number) for number in (changed.recorded, changed.received))
    return are_small and bool(_END_OF_WORD.search(changed.before)) and not _TIME_UNIT.match(changed.after)


def _escape(text: str) -> str:
    """Return a pattern for a text, which is safe to paste between quotes in a shell, TOML, Python or JavaScript."""
    pattern = re.escape(text).replace("\\ ", " ").replace("\\-", "-")
    return "".join(letter if letter.isprintable() and letter not in "'`" else "." for letter in pattern)
