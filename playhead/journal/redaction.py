"""Replaces what the patterns find in a text, or in the decoded strings of a body.

Finds the strings and numbers of JSON in place, so that every other byte can stay. It reads a stream's events too.
"""

import bisect
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import quote_from_bytes, unquote_to_bytes

from playhead.journal.redaction_presets import PRESETS, Rule, prefilter_for
from playhead.schemas.marks import REDACTED
from playhead.schemas.patterns import compile_pattern as compiled
from playhead.schemas.settings import RedactSettings
from playhead.wire.responses import is_stream

_TOKEN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+(?:(")(\s*:)?)?|-?\d[\d.eE+-]*+|[{}\[\]]|\n(?=[\r\n])')
_FIELD = re.compile(rb'"[\w$]*"')
_INDEXES = (b'"index"', b'"output_index"', b'"content_index"', b'"summary_index"')
_USERS_OWN = (
    b'"arguments"',
    b'"args"',
    b'"input"',
    b'"structuredContent"',
    b'"functionResponse"',
    b'"metadata"',
    b'"variables"',
)


@dataclass(slots=True)
class _Holder:
    """An object or a list."""

    outer: "_Holder | None"
    is_data: bool
    is_list: bool = False
    key: bytes = b""
    index: bytes = b""


class Value(NamedTuple):
    start: int
    raw: bytes
    key: bytes  # with its quotes; empty for a key itself
    holder: _Holder

    @property
    def is_data(self) -> bool:
        """It is the user's, and no field of a protocol."""
        return self.holder.is_data

    @property
    def is_string(self) -> bool:
        return self.raw.startswith(b'"')

    def lane(self) -> tuple[int, tuple[bytes, ...]]:
        """Its event, and what the fragments of one text share. Ask once that is read, since an index may come last."""
        indexes, holder, event = [self.key], self.holder, self.holder
        while holder.outer and len(indexes) < 10:
            indexes.append(holder.index)
            event, holder = event if holder.is_list else holder, holder.outer
        return id(event), tuple(indexes)

    def decoded(self) -> bytes:
        """A string that the end of the bytes cut short is read as far as it goes."""
        inner = self.raw[1 : -1 if self.is_closed else None]
        if b"\\" not in inner:
            return inner
        try:
            text: str = json.loads(f'"{inner.decode("utf-8", "surrogateescape")}"', strict=False)
        except ValueError:
            return inner
        return text.encode("utf-8", "surrogatepass")

    def spelled(self, text: bytes) -> bytes:
        try:
            plain = text.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            plain = text.decode("utf-8", "replace")
        written = json.dumps(plain, ensure_ascii=self.raw.isascii()).encode("utf-8", "backslashreplace")
        return written if self.is_closed else written[:-1]

    @property
    def is_closed(self) -> bool:
        body = self.raw[1:-1]
        return len(self.raw) > 1 and self.raw.endswith(b'"') and (len(body) - len(body.rstrip(b"\\"))) % 2 == 0


def values_in(document: bytes, is_data: bool) -> Iterator[Value]:
    """Keys count too, but for those that may be a protocol's own."""
    holder = root = _Holder(None, is_data)
    for token in _TOKEN.finditer(document):
        raw = token[0]
        if raw in (b"{", b"["):
            # Under `input`, Anthropic has a call's arguments, and the Responses API its list of messages.
            is_own = holder.key in _USERS_OWN and raw == b"{"
            holder = _Holder(
                holder,
                holder.is_data or is_own,
                raw == b"[",
                holder.key if raw == b"[" and holder.key != b'"input"' else b"",
            )
        elif raw in (b"}", b"]"):
            holder = holder.outer or root
        elif raw == b"\n":
            holder = holder if is_data else root  # an event that was cut short ends here
        elif token[2]:
            holder.key = document[token.start() : token.end(1)]
            if holder.is_data or not _FIELD.fullmatch(holder.key):
                yield Value(token.start(), holder.key, b"", holder)
        else:
            holder.index += raw + b" " if holder.key in _INDEXES and len(holder.index) < 50 else b""
            yield Value(token.start(), raw, holder.key, holder)


_MARK = REDACTED.encode()
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[\[\]{"\d-])')
_DEEPEST_QUOTING = 3
_FRAGMENTS = frozenset(
    b'"%b"' % name
    for name in b"content text delta arguments partial_json thinking reasoning reasoning_content refusal token"
    b" transcript summary stringValue".split()
)
# What a provider checks, or a client pairs by. A pattern that happens to fit it would break every replay.
_OPAQUE = re.compile(
    rb'"(?:(?:call_|tool_call_|tool_use_|item_|file_|previous_response_|previous_message_)?id|responseId|type|role|model'
    rb'|(?:thought_?)?[sS]ignature|encrypted_content|data|b64_json|jsonrpc)"'
)
_CREDENTIAL_FIELD = re.compile(rb'(?:token|key|secret|password|passwd|jwt)"$', re.IGNORECASE)
_PROSE = re.compile(rb"[\s@,;]|\\[nrt]")
_ESCAPE, _URL_PART = re.compile(rb"%[0-9A-Fa-f]{2}"), re.compile(rb"[\w%.~+@-]+")
_INLINE = re.compile(rb'"data:[\w/.+\\-]+;base64,')


class Edit(NamedTuple):
    start: int
    end: int
    new: bytes = _MARK


class Redactor:
    """`found` is told the name of the rule and the text, for each match."""

    def __init__(self, rules: Sequence[Rule], found: Callable[[str, bytes], object] | None = None) -> None:
        self._rules = [(rule, compiled(rule.pattern)) for rule in rules]
        self._found = found
        self._prefilter = prefilter_for(tuple(rules))
        self.is_slow = self._prefilter is None  # it has to parse every body

    @classmethod
    def of(cls, settings: RedactSettings, found: Callable[[str, bytes], object] | None = None) -> Self | None:
        own = (Rule(f"a match of {pattern}", pattern) for pattern in settings.patterns)
        rules = [*(rule for name in settings.presets_in_force for rule in PRESETS[name]), *own]
        return cls(rules, found) if rules else None

    def text(self, text: bytes) -> bytes:
        return _applied(text, self._in_text(text, 0))

    def body(self, body: bytes, is_data: bool) -> bytes:
        """With `is_data`, all of it is the user's, as with an HTTP tool."""
        streams = is_stream(body)
        if not (streams or _JSON_START.match(body)):
            return self.text(body)
        if self._prefilter:
            may_match = self._prefilter.may_match_in_stream if streams else self._prefilter.may_match
            if not may_match(body):
                return body
        edits = list(self._in_document(body, is_data, streams, 0))
        if is_data or (streams and not body.rstrip().endswith((b"}", b"]"))):  # it may have text outside any string
            edits = self._with_plain(body, edits)
        return _applied(body, edits)

    def _in_text(self, text: bytes, depth: int) -> list[Edit]:
        """A text that is JSON itself, as a call's arguments are, must stay JSON."""
        if self._prefilter and not self._prefilter.may_match(text):
            return []
        is_quoted = depth < _DEEPEST_QUOTING and _JSON_START.match(text)
        inner = self._in_document(text, True, False, depth + 1) if is_quoted else self._in_urls(text)
        return self._with_plain(text, list(inner))

    def _in_urls(self, text: bytes) -> Iterator[Edit]:
        """An error often quotes its URL, in which an address reads ann%40example.com."""
        for part in _URL_PART.finditer(text) if _ESCAPE.search(text) else ():
            if _ESCAPE.search(part[0]) and (edits := self._with_plain(plain := unquote_to_bytes(part[0]), [])):
                yield Edit(*part.span(), quote_from_bytes(_applied(plain, edits), "[]:+").encode())

    def _with_plain(self, text: bytes, edits: list[Edit]) -> list[Edit]:
        """`edits` have dealt with their stretches. A match that holds a mark takes that in."""
        marks = [Edit(*mark.span()) for mark in re.finditer(re.escape(_MARK), text)] if _MARK in text else []
        edits, matches = _merged(edits), []
        for rule, pattern in self._rules:
            for match in pattern.finditer(text) if pattern.search(text) else ():
                start, end = match.span(match.lastindex if rule.replaces_a_group else 0)
                mark = _last_overlap(marks, start, end)
                is_marked = _last_overlap(edits, start, end) or (mark and mark.start <= start and end <= mark.end)
                if not is_marked and rule.holds(text[start:end]):
                    matches += [Edit(start, end), *filter(None, (mark, _last_overlap(marks, start, start + 1)))]
                    if self._found:
                        self._found(rule.name, text[start:end])
        return _merged([*edits, *matches])

    def _in_document(self, document: bytes, is_data: bool, streams: bool, depth: int) -> Iterator[Edit]:
        fragments: list[Value] = []
        for value in values_in(document, is_data):
            if not value.is_string:
                if value.is_data and self._with_plain(value.raw, []):
                    yield Edit(value.start, value.start + len(value.raw), b'"%b"' % _MARK)
            elif streams and value.key in _FRAGMENTS and not value.is_data:
                fragments.append(value)
            elif value.is_data and (edit := self._by_its_name(value)):
                yield edit
            elif not _is_opaque(value) and (edits := self._in_text(text := value.decoded(), depth)):
                yield _respelled(value, _applied(text, edits))
        lanes: defaultdict[tuple[bytes, ...], list[Value]] = defaultdict(list)
        seen: Counter[object] = Counter()  # two texts in one event are not fragments of one
        for value in fragments:
            event, lane = value.lane()
            seen[event, lane] += 1
            lanes[*lane, b"%d" % seen[event, lane]].append(value)
        for values in lanes.values():
            yield from self._across(values)

    def _by_its_name(self, value: Value) -> Edit | None:
        """Replaces a string that only the name of its field shows to be a key."""
        if not value.is_closed or not _CREDENTIAL_FIELD.search(value.key):
            return None
        named = value.key + b":" + value.raw
        if Edit(len(value.key) + 2, len(named) - 1) in self._with_plain(named, []):
            return _respelled(value, _MARK)
        return None

    def _across(self, fragments: list[Value]) -> Iterator[Edit]:
        """The fragment in which a match starts gets the mark, and the others lose their share of it."""
        texts = [value.decoded() for value in fragments]
        starts = [0, *itertools.accumulate(map(len, texts))]
        shares: defaultdict[int, list[Edit]] = defaultdict(list)
        for edit in self._in_text(b"".join(texts), 0):
            first = bisect.bisect_right(starts, edit.start) - 1
            for index in range(first, bisect.bisect_left(starts, edit.end)):
                at = starts[index]
                shares[index].append(Edit(max(edit.start - at, 0), edit.end - at, edit.new if index == first else b""))
        return (_respelled(fragments[index], _applied(texts[index], edits)) for index, edits in shares.items())


def _is_opaque(value: Value) -> bool:
    if _INLINE.match(value.raw):
        return True
    return not value.is_data and bool(_OPAQUE.fullmatch(value.key)) and not _PROSE.search(value.raw, 0, 4096)


def _respelled(value: Value, text: bytes) -> Edit:
    return Edit(value.start, value.start + len(value.raw), value.spelled(text))


def _last_overlap(edits: list[Edit], start: int, end: int) -> Edit | None:
    after = bisect.bisect_left(edits, (end,))
    return edits[after - 1] if after and edits[after - 1].end > start else None


def _merged(edits: Iterable[Edit]) -> list[Edit]:
    merged: list[Edit] = []
    for edit in sorted(edits):
        if merged and edit.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, edit.end))
        else:
            merged.append(edit)
    return merged


def _applied(text: bytes, edits: Iterable[Edit]) -> bytes:
    parts, at = [], 0
    for edit in sorted(edits):
        parts += [text[at : edit.start], edit.new]
        at = edit.end
    return b"".join([*parts, text[at:]]) if parts else text
