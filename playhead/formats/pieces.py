"""Splits a request body into pieces at its messages and tools, so that joining them gives back the exact bytes.

An agent resends its whole history with every call, so whole bodies grow with the square of a run's length. The store
and tapes keep each piece once, and the analysis parses each piece once.

`split_body` splits one body. `BodySplitter` gives the same results for a series of bodies, and is faster because it
parses and hashes only what is new in each.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

MAX_PIECES = 100_000
DIGEST_BYTES = 16

# These fields are always pieces, and a list of objects in one of them is split into one piece per element.
_PROMPT_FIELDS = frozenset(
    {"messages", "input", "contents", "tools", "functions"}
    | {"system", "instructions", "systemInstruction", "system_instruction"}
)
_MIN_OTHER_PIECE_BYTES = 256  # Any other field is a piece only if it is this long.

_BEFORE_VALUE = re.compile(
    rb"""
    \s* [{,] \s*
    " (?: [^"\\]++ | \\. )*+ "  # the key
    \s* : \s*
    """,
    re.VERBOSE,
)
_BEFORE_ELEMENT = re.compile(rb"\s*[\[,]\s*")
_OBJECT_END = re.compile(rb"\s*(?:\{\s*)?\}\s*")
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_HISTORY_OPENING = re.compile(rb'"(?:messages|input|contents)"\s*:\s*\[\s*\Z')

_MAX_CACHE_BYTES = 16 * 2**20
_MAX_CACHED_BODIES = 256
_MIN_CACHED_BODY_BYTES = 4096
_MAX_CACHED_BODY_BYTES = _MAX_CACHE_BYTES // 4
_VOLATILE_MESSAGES = 3  # Clients move their cache markers along the last few messages, so those change.

# Decoding to `Raw` finds where each value ends without parsing it.
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode

Span = tuple[int, int]
_Result = TypeVar("_Result")


class SplitBody(msgspec.Struct, frozen=True):
    """A body as `gaps[0] + pieces[0] + gaps[1] + ... + gaps[-1]`. Each piece is a JSON value, or the whole body."""

    gaps: tuple[bytes, ...]
    pieces: tuple[bytes, ...]
    hashes: tuple[bytes, ...]

    def join(self) -> bytes:
        return interleave(self.gaps, self.pieces)


def split_body(body: bytes) -> SplitBody:
    """Split a request body. A body that is not a JSON object, or that repeats a key, becomes a single piece."""
    if not body:
        return _split_at(body, [])
    spans = _piece_spans(body)
    if spans is None:
        spans = [(0, len(body))]
    return _split_at(body, spans)


def content_hash(data: bytes) -> bytes:
    """Return the hash that identifies a piece or a whole body."""
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def interleave(gaps: Sequence[bytes], pieces: Sequence[bytes]) -> bytes:
    """Join gaps and pieces in turn. There must be one more gap than there are pieces."""
    parts = [b""] * (len(gaps) + len(pieces))
    parts[::2] = gaps
    parts[1::2] = pieces
    return b"".join(parts)


def field_spans(body: bytes) -> dict[str, Span] | None:
    """Return where each value of a JSON object is, or None if the body is not an object or repeats a key."""
    return _scan(body, lambda text: {field.name: (field.start, field.end) for field in _iter_fields(text)})


def _piece_spans(body: bytes) -> list[Span] | None:
    """Return where each piece is, or None if the body is not an object or repeats a key."""
    return _scan(body, lambda text: list(_iter_piece_spans(text)))


def _split_at(body: bytes, spans: Iterable[Span]) -> SplitBody:
    gaps = []
    pieces = []
    position = 0
    for start, end in spans:
        gaps.append(body[position:start])
        pieces.append(body[start:end])
        position = end
    gaps.append(body[position:])
    return SplitBody(tuple(gaps), tuple(pieces), tuple(map(content_hash, pieces)))


def _scan(body: bytes, scanner: Callable[[bytes], _Result]) -> _Result | None:
    """Run a function that finds offsets in a JSON object. Return None if the body cannot be scanned."""
    try:
        try:
            return scanner(body)
        except msgspec.DecodeError:
            # msgspec rejects lone surrogates. A masked copy has the same length, and so the same offsets.
            return scanner(_ESCAPED_SURROGATE.sub(rb"\\u00", body))
    except (ValueError, RecursionError):
        return None


class _Field(msgspec.Struct, frozen=True):
    """A top-level field of a JSON object, and where its value lies."""

    name: str
    value: msgspec.Raw
    start: int
    end: int


def _iter_fields(body: bytes) -> Iterator[_Field]:
    """Yield an object's fields in order.

    The decoder keeps only the last value of a repeated key. Its values then do not line up with the bytes, and this
    raises `ValueError`.
    """
    position = 0
    for name, value in _decode_fields(body).items():
        start = _skip(_BEFORE_VALUE, body, position)
        if not body.startswith(memoryview(value), start):
            raise ValueError("a key is repeated")
        position = start + len(value)
        yield _Field(name, value, start, position)
    if not _OBJECT_END.fullmatch(body, position):
        raise ValueError("a key is repeated")


def _iter_piece_spans(body: bytes) -> Iterator[Span]:
    for field in _iter_fields(body):
        if field.name in _PROMPT_FIELDS:
            yield from _prompt_field_spans(body, field)
        elif len(field.value) >= _MIN_OTHER_PIECE_BYTES:
            yield field.start, field.end


def _prompt_field_spans(body: bytes, field: _Field) -> list[Span]:
    """Return one span per element for a list of objects, and one span in all for any other value."""
    whole_field = [(field.start, field.end)]
    if not _is_list_of_objects(body, field.start):
        return whole_field
    elements = _decode_elements(field.value)
    if len(elements) > MAX_PIECES:
        return whole_field
    spans = []
    end = field.start
    for element in elements:
        start = _skip(_BEFORE_ELEMENT, body, end)
        end = start + len(element)
        spans.append((start, end))
    return spans


def _is_list_of_objects(body: bytes, start: int) -> bool:
    """Whether the value at `start` is a list of objects. Only the first element is checked."""
    return body.startswith(b"[", start) and body.startswith(b"{", _skip(_BEFORE_ELEMENT, body, start))


def _skip(punctuation: re.Pattern[bytes], body: bytes, position: int) -> int:
    match = punctuation.match(body, position)
    if not match:
        raise ValueError("a key is repeated")
    return match.end()


class _Segment(NamedTuple):
    """A part of a body that is already split: a prefix that ends with a message, or the rest after the last message."""

    text: memoryview
    skeleton: bytes
    """A short stand-in for the text, with one empty object for each list. It leaves a parser in the same state."""
    split: SplitBody


class _CachedBody(NamedTuple):
    """The parts of an earlier body that the next body in its conversation is likely to repeat."""

    prefix: _Segment
    prefix_hasher: "hashlib._Hash"
    suffix: _Segment


class BodySplitter:
    """Splits a series of request bodies, at a cost that depends on what is new in each.

    A request usually starts with the messages of an earlier one and ends with the same tools. The splitter compares
    those parts byte for byte, reuses their pieces, and resumes hashing the whole body after the common prefix.
    """

    def __init__(self) -> None:
        self._cache: list[_CachedBody] = []  # oldest first
        self._cache_bytes = 0

    def split(self, body: bytes) -> tuple[SplitBody, bytes]:
        """Return `split_body(body)` and `content_hash(body)`."""
        cached = self._pop_longest_prefix(body)
        if cached is None:
            return self._split_from_scratch(body)
        return self._split_after_prefix(body, cached) or self._split_from_scratch(body)

    def _pop_longest_prefix(self, body: bytes) -> _CachedBody | None:
        matching = [index for index, cached in enumerate(self._cache) if body.startswith(cached.prefix.text)]
        if not matching:
            return None
        return self._evict(max(matching, key=lambda index: len(self._cache[index].prefix.text)))

    def _split_from_scratch(self, body: bytes) -> tuple[SplitBody, bytes]:
        whole = split_body(body)
        first_message = _find_first_message(whole)
        if first_message is None or len(body) < _MIN_CACHED_BODY_BYTES:
            return whole, content_hash(body)
        head = _slice(whole, 0, first_message + 1)
        prefix = _Segment(memoryview(body)[: _byte_length(head)], _skeleton(head), head)
        return whole, self._cache_and_hash(body, whole, prefix, hashlib.sha256(prefix.text), suffix=None)

    def _split_after_prefix(self, body: bytes, cached: _CachedBody) -> tuple[SplitBody, bytes] | None:
        """Split only what follows the cached prefix. Return None if the body must be split from scratch."""
        prefix = cached.prefix
        suffix: _Segment | None = cached.suffix
        rest = _split_rest_with_suffix(body, prefix, cached.suffix)
        if rest is None:
            suffix = None
            rest = _split_between(prefix.skeleton, body[len(prefix.text) :], b"")
        if rest is None:
            return None
        whole = _concatenate(prefix.split, rest)
        if len(whole.pieces) > MAX_PIECES:
            return None
        return whole, self._cache_and_hash(body, whole, prefix, cached.prefix_hasher, suffix)

    def _cache_and_hash(
        self, body: bytes, whole: SplitBody, prefix: _Segment, hasher: "hashlib._Hash", suffix: _Segment | None
    ) -> bytes:
        """Extend the prefix over the body's new messages, cache it, and return the hash of the whole body.

        `hasher` has consumed the prefix. `suffix` is the cached suffix, if the body ends with it.
        """
        view = memoryview(body)
        prefix_pieces = len(prefix.split.pieces)
        history_end = _find_list_end(whole, prefix_pieces)
        stable_pieces = max(prefix_pieces, history_end - _VOLATILE_MESSAGES)
        stable_bytes = len(prefix.text) + _byte_length(_slice(whole, prefix_pieces, stable_pieces))
        hasher.update(view[len(prefix.text) : stable_bytes])

        if suffix is None or len(suffix.split.pieces) != len(whole.pieces) - history_end:
            tail = _slice(whole, history_end, len(whole.pieces), last_gap=whole.gaps[-1])
            suffix = _Segment(memoryview(tail.join()), _skeleton(tail), tail)
        if len(body) <= _MAX_CACHED_BODY_BYTES:
            longer_prefix = _Segment(view[:stable_bytes], prefix.skeleton, _slice(whole, 0, stable_pieces))
            self._cache.append(_CachedBody(longer_prefix, hasher, suffix))
            self._cache_bytes += len(body)
        while self._cache_bytes > _MAX_CACHE_BYTES or len(self._cache) > _MAX_CACHED_BODIES:
            self._evict(0)

        whole_hasher = hasher.copy()
        whole_hasher.update(view[stable_bytes:])
        return whole_hasher.digest()[:DIGEST_BYTES]

    def _evict(self, index: int) -> _CachedBody:
        cached = self._cache.pop(index)
        whole_body = memoryview(cached.prefix.text.obj)  # The prefix is a view that keeps all of its body alive.
        self._cache_bytes -= len(whole_body)
        return cached


def _split_rest_with_suffix(body: bytes, prefix: _Segment, suffix: _Segment) -> SplitBody | None:
    """Split what follows the prefix, reusing the suffix's pieces. Return None if the suffix does not fit."""
    middle_start = len(prefix.text)
    middle_end = len(body) - len(suffix.text)
    if middle_end < middle_start or not body.endswith(suffix.text):
        return None
    middle = _split_between(prefix.skeleton, body[middle_start:middle_end], suffix.skeleton)
    if middle is None or middle.gaps[-1]:
        return None
    return _concatenate(middle, suffix.split)


def _split_between(before: bytes, middle: bytes, after: bytes) -> SplitBody | None:
    """Split the middle of a JSON object. Return None if the three parts do not form an object, or a piece crosses a
    boundary.
    """
    spans = _piece_spans(before + middle + after)
    if spans is None:
        return None
    middle_spans = []
    for outer_start, outer_end in spans:
        start = outer_start - len(before)
        end = outer_end - len(before)
        if end <= 0 or start >= len(middle):
            continue
        if start < 0 or end > len(middle):
            return None
        middle_spans.append((start, end))
    return _split_at(middle, middle_spans)


def _find_first_message(body: SplitBody) -> int | None:
    """Return the index of the piece that starts the conversation's history."""
    for index, gap in enumerate(body.gaps[:-1]):
        if _HISTORY_OPENING.search(gap[-100:]):
            return index
    return None


def _find_list_end(body: SplitBody, start: int) -> int:
    """Return the index of the first gap from `start` on that closes a list."""
    index = start
    while _separates_elements(body.gaps[index]):
        index += 1
    return index


def _slice(body: SplitBody, start: int, end: int, last_gap: bytes = b"") -> SplitBody:
    """Return these pieces, each with the gap before it."""
    return SplitBody((*body.gaps[start:end], last_gap), body.pieces[start:end], body.hashes[start:end])


def _concatenate(first: SplitBody, second: SplitBody) -> SplitBody:
    """Join two parts of a body. The last gap of the first must be empty."""
    return SplitBody(first.gaps[:-1] + second.gaps, first.pieces + second.pieces, first.hashes + second.hashes)


def _byte_length(body: SplitBody) -> int:
    return sum(map(len, body.gaps)) + sum(map(len, body.pieces))


def _separates_elements(gap: bytes) -> bool:
    return gap.strip() == b","


def _skeleton(part: SplitBody) -> bytes:
    """Replace each piece with `{}`, and drop all but the first element of each list."""
    gaps = [gap for gap in part.gaps[:-1] if not _separates_elements(gap)]
    return interleave([*gaps, part.gaps[-1]], [b"{}"] * len(gaps))
