"""Cuts a series of requests as `pieces.cut` does, at a cost that follows what is new in each.

A request mostly starts with the messages of an earlier one, and ends with the same tools. What it shares is compared,
and is neither parsed nor hashed again.

Cuts a request body into byte-exact pieces at its messages and tools.

An agent resends its whole history with every call, so whole bodies grow with the square of a run's length. Pieces are
what the store and tapes keep once, and what the readers parse once.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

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


_MOST_BYTES, _MOST_KNOWN = 16 * 2**20, 256
_SHORTEST_KEPT = 4096
_UNSETTLED = 3  # clients move their cache marks along the last few messages
_OPENS_THE_HISTORY = re.compile(rb'"(?:messages|input|contents)"\s*:\s*\[\s*\Z')


class _ByteRange(NamedTuple):
    """The start of a body up to the end of a message, or all that follows its last message."""

    text: memoryview
    short: bytes  # without any but the first element of each list, which leaves a parser in the same state
    cut: SplitBody


class _KnownBody(NamedTuple):
    start: _ByteRange
    end: _ByteRange
    hashed: "hashlib._Hash"  # the start


class BodySplitter:
    def __init__(self) -> None:
        self._known: list[_KnownBody] = []  # oldest first
        self._size = 0

    def cut(self, body: bytes) -> tuple[SplitBody, bytes]:
        """With the digest of the whole."""
        matching = [at for at, known in enumerate(self._known) if body.startswith(known.start.text)]
        if matching:
            known = self._forget(max(matching, key=lambda at: len(self._known[at].start.text)))
            if found := self._go_on(body, known):
                return found
        whole = cut(body)
        opens = [at for at, gap in enumerate(whole.gaps[:-1]) if _OPENS_THE_HISTORY.search(gap[-100:])]
        if opens and len(body) >= _SHORTEST_KEPT:
            head = _part(whole, 0, opens[0] + 1, b"")
            start = _ByteRange(memoryview(body)[: _length(head)], _shortened(head), head)
            return whole, self._remember(body, whole, start, hashlib.sha256(start.text), None)
        return whole, digest(body)

    def _go_on(self, body: bytes, known: _KnownBody) -> tuple[SplitBody, bytes] | None:
        start, end = known.start, known.end
        if len(body) >= len(start.text) + len(end.text) and body.endswith(end.text):
            middle = _cut_between(start.short, body[len(start.text) : len(body) - len(end.text)], end.short)
            if middle and not middle.gaps[-1]:
                return self._joined(body, known, middle, end)
        middle = _cut_between(start.short, body[len(start.text) :], b"")
        return self._joined(body, known, middle, None) if middle else None

    def _joined(
        self, body: bytes, known: _KnownBody, middle: SplitBody, end: _ByteRange | None
    ) -> tuple[SplitBody, bytes] | None:
        whole = _followed(known.start.cut, _followed(middle, end.cut) if end else middle)
        if len(whole.pieces) > MOST_PIECES:
            return None
        return whole, self._remember(body, whole, known.start, known.hashed, end)

    def _remember(
        self, body: bytes, whole: SplitBody, start: _ByteRange, hashed: "hashlib._Hash", end: _ByteRange | None
    ) -> bytes:
        """Moves the start on along the history, and returns the body's digest."""
        view, begun = memoryview(body), len(start.cut.pieces)
        last = next(at for at in range(begun, len(whole.gaps)) if not _is_between_elements(whole.gaps[at]))
        settled = max(begun, last - _UNSETTLED)
        length = len(start.text) + _length(_part(whole, begun, settled, b""))
        hashed.update(view[len(start.text) : length])
        if not end or len(end.cut.pieces) != len(whole.pieces) - last:
            rest = _part(whole, last, len(whole.pieces), whole.gaps[-1])
            end = _ByteRange(memoryview(rest.join()), _shortened(rest), rest)
        if len(body) <= _MOST_BYTES // 4:
            self._known.append(
                _KnownBody(_ByteRange(view[:length], start.short, _part(whole, 0, settled, b"")), end, hashed)
            )
            self._size += len(body)
        while self._size > _MOST_BYTES or len(self._known) > _MOST_KNOWN:
            self._forget(0)
        (hashed := hashed.copy()).update(view[length:])
        return hashed.digest()[:DIGEST_BYTES]

    def _forget(self, at: int) -> _KnownBody:
        known = self._known.pop(at)
        self._size -= len(memoryview(known.start.text.obj))
        return known


def _cut_between(before: bytes, middle: bytes, after: bytes) -> SplitBody | None:
    """None unless the three make a JSON object, of which no piece reaches out of the middle."""
    if (spans := spans_in(before + middle + after)) is None:
        return None
    gaps, pieces, at = [], [], 0
    for start, end in ((start - len(before), end - len(before)) for start, end in spans):
        if end > 0 and start < len(middle):
            if start < 0 or end > len(middle):
                return None
            gaps.append(middle[at:start])
            pieces.append(middle[start:end])
            at = end
    return SplitBody((*gaps, middle[at:]), tuple(pieces), tuple(map(digest, pieces)))


def _part(whole: SplitBody, first: int, end: int, last_gap: bytes) -> SplitBody:
    return SplitBody((*whole.gaps[first:end], last_gap), whole.pieces[first:end], whole.hashes[first:end])


def _followed(first: SplitBody, second: SplitBody) -> SplitBody:
    """The first ends with a piece."""
    return SplitBody(first.gaps[:-1] + second.gaps, first.pieces + second.pieces, first.hashes + second.hashes)


def _length(part: SplitBody) -> int:
    return sum(map(len, part.gaps)) + sum(map(len, part.pieces))


def _is_between_elements(gap: bytes) -> bool:
    return gap.strip() == b","


def _shortened(part: SplitBody) -> bytes:
    firsts = [gap for gap in part.gaps[:-1] if not _is_between_elements(gap)]
    return interleave([*firsts, part.gaps[-1]], [b"{}"] * len(firsts))
