"""Cuts a series of requests as `pieces.cut` does, at a cost that follows what is new in each.

A request mostly starts with the messages of an earlier one, and ends with the same tools. What it shares is compared,
and is neither parsed nor hashed again.
"""

import hashlib
import re
from typing import NamedTuple

from playhead.schemas.pieces import DIGEST_BYTES, MOST_PIECES, SplitBody, cut, digest, interleave, spans_in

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
