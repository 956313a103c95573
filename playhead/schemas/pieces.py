"""Cuts a request body into byte-exact pieces at its messages and tools.

An agent resends its whole history with every call, so whole bodies grow with the square of a run's length. Pieces are
what the store and tapes keep once, and what the readers parse once.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec

# Fields that hold a prompt are always pieces, and their lists are cut by element. Any other field is one if it is long.
_PROMPT_FIELDS = frozenset(
    {"messages", "input", "contents", "tools", "functions"}
    | {"system", "instructions", "systemInstruction", "system_instruction"}
)
_LONG_VALUE = 256
MOST_PIECES = 100_000
DIGEST_BYTES = 16

_BEFORE_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]++|\\.)*+"\s*:\s*')
_BEFORE_ELEMENT = re.compile(rb"\s*[\[,]\s*")
_END = re.compile(rb"\s*(?:\{\s*)?\}\s*")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode
_Found = TypeVar("_Found")


class SplitBody(msgspec.Struct, frozen=True):
    """A body as gaps[0] + pieces[0] + gaps[1] + ... + gaps[-1]. Each piece is a JSON value, or the whole body."""

    gaps: tuple[bytes, ...]
    pieces: tuple[bytes, ...]
    hashes: tuple[bytes, ...]

    def join(self) -> bytes:
        return interleave(self.gaps, self.pieces)


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def interleave(gaps: Sequence[bytes], pieces: Sequence[bytes]) -> bytes:
    parts = [b""] * (len(gaps) + len(pieces))
    parts[::2], parts[1::2] = gaps, pieces
    return b"".join(parts)


def cut(body: bytes) -> SplitBody:
    gaps, pieces, at = [], [], 0
    spans = spans_in(body) if body else []
    for start, end in [(0, len(body))] if spans is None else spans:
        gaps.append(body[at:start])
        pieces.append(body[start:end])
        at = end
    gaps.append(body[at:])
    return SplitBody(tuple(gaps), tuple(pieces), tuple(map(digest, pieces)))


def field_spans(body: bytes) -> dict[str, tuple[int, int]] | None:
    """Where each value of a JSON object is. None if the body is no object, or repeats a key."""
    return _walked(body, lambda body: {name: (at, at + len(value)) for name, at, value in _values(body)})


def spans_in(body: bytes) -> list[tuple[int, int]] | None:
    """Where each piece is. None if the body is no object, or repeats a key."""
    return _walked(body, lambda body: list(_value_spans(body)))


def _walked(body: bytes, walk: Callable[[bytes], _Found]) -> _Found | None:
    try:
        try:
            return walk(body)
        except msgspec.DecodeError:
            # msgspec refuses lone surrogates. A masked copy of the same length has the same offsets.
            return walk(_SURROGATE.sub(rb"\\u00", body))
    except (ValueError, RecursionError):
        return None


def _values(body: bytes) -> Iterator[tuple[str, int, msgspec.Raw]]:
    at = 0
    for name, value in _fields(body).items():
        start = _after(_BEFORE_VALUE, body, at)
        if not body.startswith(memoryview(value), start):
            raise ValueError("a key is repeated")
        at = start + len(value)
        yield name, start, value
    if not _END.fullmatch(body, at):
        raise ValueError("a key is repeated")


def _value_spans(body: bytes) -> Iterator[tuple[int, int]]:
    for name, start, value in _values(body):
        at = start + len(value)
        if name not in _PROMPT_FIELDS:
            if len(value) >= _LONG_VALUE:
                yield start, at
        elif _lists_objects(body, start) and len(elements := _elements(value)) <= MOST_PIECES:
            end = start
            for element in elements:
                start = _after(_BEFORE_ELEMENT, body, end)
                end = start + len(element)
                yield start, end
        else:
            yield start, at


def _lists_objects(body: bytes, start: int) -> bool:
    return body.startswith(b"[", start) and body.startswith(b"{", _after(_BEFORE_ELEMENT, body, start))


def _after(punctuation: re.Pattern[bytes], body: bytes, at: int) -> int:
    if not (found := punctuation.match(body, at)):
        raise ValueError("a key is repeated")
    return found.end()
