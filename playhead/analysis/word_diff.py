"""Two texts as one, with the words that went and those that came."""

import difflib
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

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
