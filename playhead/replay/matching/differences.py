"""Where two requests differ. A redaction mark in the recording stands for whatever was removed there."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct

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
