"""Suggests the --ignore for a miss that only a time or an id caused.

A miss: a request that the tape cannot answer. Its words go to the terminal, and into the SDK's error.

Where two requests differ. A redaction mark in the recording stands for whatever was removed there.
"""

import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct

from playhead.replay.matching.normal_form import BLANK, blanked
from playhead.schemas.exchange import REDACTED

_ABSENT = "(absent)"

_CONTEXT, _LONGEST = 120, 600


class Difference(Struct, frozen=True):
    path: str
    recorded: Any  # UNSET where one side has nothing
    received: Any

    @property
    def is_appended(self) -> bool:
        """Whether it is a message that comes after all those of the recorded history."""
        return self.recorded is UNSET and bool(re.fullmatch(r"(?:messages|input|contents)\[\d+\]", self.path))

    def excerpts(self) -> tuple[str, str]:
        """Both sides as text. Long ones are cut down to the place where they part."""
        one, other = _shown(self.recorded), _shown(self.received)
        if one == other:  # such as the number 1 and the string "1"
            one, other = (json.dumps(side, ensure_ascii=False) for side in (self.recorded, self.received))
        if max(len(one), len(other)) <= _LONGEST:
            return one, other
        same, same_end = shared_ends(one, other)
        start = max(0, same - _CONTEXT)

        def window(text: str) -> str:
            end = min(len(text) - same_end + _CONTEXT, start + _LONGEST)
            return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))

        return window(one), window(other)


def shared_ends(one: str, other: str) -> tuple[int, int]:
    """How many characters the two share at the start, and of the rest at the end."""
    start = _shared_start(one, other)
    return start, _shared_start(one[start:][::-1], other[start:][::-1])


def _shared_start(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:  # by halves, since a text may be megabytes of base64
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _shown(value: Any) -> str:
    return _ABSENT if value is UNSET else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def differences(recorded: Any, received: Any, path: str = "") -> Iterator[Difference]:
    if isinstance(recorded, dict) and isinstance(received, dict):
        for key in recorded | received:
            step = (f".{key}" if path else key) if re.fullmatch(r"[\w$-]+", key) else f"[{json.dumps(key)}]"
            yield from differences(recorded.get(key, UNSET), received.get(key, UNSET), path + step)
    elif isinstance(recorded, list) and isinstance(received, list):
        if len(recorded) != len(received):  # an inserted message is one difference, and does not shift all that follow
            pairs = zip(reversed(recorded), reversed(received), strict=False)
            shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            recorded, received = recorded[: len(recorded) - shared], received[: len(received) - shared]
        for index in range(max(len(recorded), len(received))):
            one, other = (side[index] if index < len(side) else UNSET for side in (recorded, received))
            yield from differences(one, other, f"{path}[{index}]")
    elif not _same(recorded, received):
        yield Difference(path or "body", recorded, received)


def _same(recorded: Any, received: Any) -> bool:
    if recorded == REDACTED and isinstance(received, int | float):  # a number, once redacted, is a string
        return True
    if isinstance(recorded, str) and isinstance(received, str) and REDACTED in recorded:
        return _fits_the_marks(recorded, received)
    return type(recorded) is type(received) and bool(recorded == received)


def _fits_the_marks(recorded: str, received: str) -> bool:
    first, *middle, last = recorded.split(REDACTED)
    at, end = len(first), len(received) - len(last)
    if not (received.startswith(first) and received.endswith(last) and at <= end):
        return False
    for literal in middle:
        found = received.find(literal, at, end)
        if found < 0 or _adds_words_to_a_mark(received[at:found]):
            return recorded == received
        at = found + len(literal)
    return recorded == received or not _adds_words_to_a_mark(received[at:end])


def _adds_words_to_a_mark(text: str) -> bool:
    """Whether the secret was removed here too, so that the words beside its mark are a real change."""
    return REDACTED in text and re.search(r"\s", text) is not None


_MOST_LINES = 12


class Miss(Struct, frozen=True, kw_only=True):
    kind: Literal["differs", "already_used", "nothing_like_it"]
    step: int | None = None  # the `n` of the nearest recording
    tool: str | None = None
    path: str
    recorded: str
    received: str
    other_paths: tuple[str, ...] = ()  # where else the two differ
    ignore: str | None = None  # an --ignore that would make them match
    past_the_end: bool = False  # it only adds to the history of the tape's last call


class MissHints(NamedTuple):
    """How to get past a miss, where the user stands."""

    ignore: str
    on: str
    anew: str


_BY_FLAGS = MissHints(
    "--ignore '%s'",
    "to go on live, add --live-from miss",
    "record the tape again, or add --live-from miss to go on live",
)
IN_A_SUITE = MissHints("ignore = ['%s']", "to record it again, add --update", "add --update to record it again")
IN_A_MARK = MissHints(
    "ignore=[r'%s']", "to record it again, add --playhead-record", "add --playhead-record to record it again"
)


def headline(miss: Miss) -> str:
    step = f"step {miss.step}" + (f" ({miss.tool})" if miss.tool else "")
    if miss.kind == "already_used":
        return f"{step} was played already: the tape has this request {miss.recorded}, and it came again"
    if miss.kind == "nothing_like_it":
        return f"the tape has nothing like this call to {miss.received}; it has calls to {miss.recorded}"
    if miss.past_the_end:
        return f"the tape ends with the call of {step}, and the agent went on: {miss.path} is new"
    return f"{step} is not on the tape as it was sent: {miss.path} differs"


def explain_miss(miss: Miss, ways: MissHints = _BY_FLAGS) -> str:
    lines = [headline(miss)]
    if miss.kind == "differs":
        changed = changed_lines(miss.recorded, miss.received)
        lines += [f"  {line}" for line in changed if line.startswith("+") or not miss.past_the_end]
    if miss.other_paths:
        others = ", ".join(miss.other_paths[:3]) + ", …" * (len(miss.other_paths) > 3)
        lines.append(f"  also {'new' if miss.past_the_end else 'different'}: {others}")
    if miss.tool and miss.path.startswith("objects."):
        attribute = re.sub(r"\[\d+\]", "", miss.path.removeprefix("objects."))
        advice = f'If this does not matter to the tool, add ignore=["{attribute}"] to its @playhead.tool; {ways.on}.'
    elif miss.ignore:
        advice = f"If this is expected, add {ways.ignore % miss.ignore}; {ways.on}."
    elif miss.kind == "differs" and not miss.past_the_end:
        advice = f"If this text varies, blank it with {ways.ignore % 'REGEX'}; {ways.on}."
    else:
        advice = f"If the change is intended, {ways.anew}."
    outcome = "The tool was not run" if miss.tool else "Nothing was sent upstream"
    return "\n".join([*lines, f"{outcome}. {advice}"])


def changed_lines(recorded: str, received: str) -> list[str]:
    if recorded.split() == received.split():  # only quotes show whitespace
        return [f"- {recorded!r}", f"+ {received!r}"]
    diff = difflib.unified_diff(recorded.split("\n"), received.split("\n"), n=0, lineterm="")
    changed = [f"{line[0]} {line[1:]}" for line in list(diff)[2:] if not line.startswith("@@")]
    return changed[:_MOST_LINES] + ["…"] * (len(changed) > _MOST_LINES)


_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*"
_SHAPES = (
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    r"\d{4}-\d\d-\d\d[T ][\d:.]+",
    r"\d{4}-\d\d-\d\d",
    r"\d+[/.]\d\d?[/.]\d+",
    r"\d+年\d+月\d+日",
    rf"(?:{_WEEKDAY},? )?(?:{_MONTH} +\d\d?|\d\d? {_MONTH})(?: {_CLOCK})?,? \d{{4}}",
    rf"{_CLOCK}(?: ?[AP]M)?",
    r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day",
    r"\d{10,}(?:\.\d+)?",
    r"[0-9a-f]{8,}",
    r"tmp\w{8}",
)
_ANY_SHAPE = re.compile("|".join(f"({shape})" for shape in _SHAPES))
_LEAD_IN = re.compile(r"[^\s'\d\[\]]+(?: [^\s'\d\[\]]+)? ?['\"]?\Z")
_LONGEST_TEXT = 2**20
_MOST_PATTERNS = 6


def suggest_ignore(differences: Sequence[Difference]) -> str | None:
    """One pattern that makes both sides equal, or None if more than volatile text differs."""
    sides = [(difference.recorded, difference.received) for difference in differences]
    if not all(isinstance(side, str) and len(side) < _LONGEST_TEXT for pair in sides for side in pair):
        return None
    # The words before a value keep the pattern from hiding other dates, such as the one that a hotel is booked for.
    for anchored in (True, False):
        patterns = dict.fromkeys(pattern for one, other in sides for pattern in _patterns(one, other, anchored))
        if 0 < len(patterns) <= _MOST_PATTERNS:
            suggestion = "|".join(patterns)
            ignores = [re.compile(suggestion)]
            if all(blanked(one, ignores) == blanked(other, ignores) for one, other in sides):
                return suggestion
    return None


def _patterns(one: str, other: str, anchored: bool) -> list[str]:
    patterns, after = [], 0
    for old, new in zip(_ANY_SHAPE.finditer(one), _ANY_SHAPE.finditer(other), strict=False):
        if old[0] != new[0]:
            before = one[max(after, old.start() - 24) : old.start()].rpartition(BLANK)[2]
            lead_in = _LEAD_IN.search(before) if anchored else None
            literal = re.escape(lead_in[0]).replace("\\ ", " ").replace("\\-", "-") if lead_in else ""
            # Neither a quote, which would end the shell's string, nor a leading dash, which would read as a flag.
            literal = literal.replace("'", ".").lstrip("-")
            patterns.append(literal + _SHAPES[max(old.lastindex or 1, new.lastindex or 1) - 1])
        after = old.end()
    return patterns
