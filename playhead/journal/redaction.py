"""Replaces what the redaction patterns match, and leaves every other byte as it was.

Patterns are applied to each decoded string of a JSON body, to the decoded URLs in those strings, to the strings and
numbers in a tool's arguments, and to a stream's text joined across its events. Patterns are not applied to ids,
signatures, a model's name or base64 attachments, because changing those would break a replay.

A scanner finds those strings in place. It accepts any bytes: an SSE stream of JSON events, a document that was cut
short, or one that is not valid. It tells the user's own data, such as a tool's arguments, from the fields of the
protocol around it.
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

from playhead.journal.redaction_presets import FRAGMENT_FIELDS, PRESETS, Rule, get_prefilter
from playhead.schemas.marks import REDACTED
from playhead.schemas.patterns import compile_pattern
from playhead.schemas.settings import RedactSettings
from playhead.wire import frames
from playhead.wire.streams import is_stream

_TOKEN = re.compile(
    rb"""
    " (?: [^"\\\n]++ | \\. )*+                       # a string,
      (?: (?P<quote> " ) (?P<colon> \s* : )? )?      # which may be cut short, or be a key
    | -? \d [\d.eE+-]*+                              # a number
    | [{}\[\]]
    | \n (?= [\r\n] )                                # the blank line that ends an SSE event
    """,
    re.VERBOSE,
)
_IDENTIFIER_KEY = re.compile(rb'"[\w$]*"')

# The keys that say which of a stream's parallel texts a fragment belongs to.
_INDEX_KEYS = (b'"index"', b'"output_index"', b'"content_index"', b'"summary_index"', b'"contentBlockIndex"')
_MAX_INDEX_BYTES = 50
_MAX_ADDRESS_LENGTH = 10

# An object under one of these keys holds the user's own data.
_USER_DATA_KEYS = (
    b'"arguments"',
    b'"args"',
    b'"input"',
    b'"structuredContent"',
    b'"functionResponse"',
    b'"metadata"',
    b'"variables"',
    b'"json"',
    b'"requestMetadata"',
    b'"promptVariables"',
)


@dataclass(slots=True)
class _Container:
    """An object or a list that the scanner is inside."""

    parent: "_Container | None"
    is_user_data: bool
    is_list: bool = False
    key: bytes = b""
    """The latest key of an object. A list inherits the key whose value it is."""
    index: bytes = b""
    """The values of its index fields."""

    def open_object(self) -> "_Container":
        return _Container(self, self.is_user_data or self.key in _USER_DATA_KEYS)

    def open_list(self) -> "_Container":
        # An object under "input" is a tool call's arguments, but a list there holds messages, which are not user data.
        key = b"" if self.key == b'"input"' else self.key
        return _Container(self, self.is_user_data, is_list=True, key=key)


class JsonValue(NamedTuple):
    """A string or a number, as it is written in a document."""

    start: int
    raw: bytes
    key: bytes
    """The key that this value belongs to, with its quotes. It is empty if the value is itself a key."""
    container: _Container

    @property
    def end(self) -> int:
        return self.start + len(self.raw)

    @property
    def is_user_data(self) -> bool:
        return self.container.is_user_data

    @property
    def is_string(self) -> bool:
        return self.raw.startswith(b'"')

    @property
    def is_closed(self) -> bool:
        """Whether a string has its closing quote. A quote after an odd number of backslashes is escaped."""
        if len(self.raw) < 2 or not self.raw.endswith(b'"'):
            return False
        content = self.raw[1:-1]
        backslashes = len(content) - len(content.rstrip(b"\\"))
        return backslashes % 2 == 0

    def decode(self) -> bytes:
        """Return a string's text in UTF-8. A string that was cut short is read as far as it goes."""
        content = self.raw[1:-1] if self.is_closed else self.raw[1:]
        if b"\\" not in content:
            return content
        try:
            text: str = json.loads(f'"{content.decode("utf-8", "surrogateescape")}"', strict=False)
        except ValueError:
            return content
        return text.encode("utf-8", "surrogatepass")

    def encode_replacement(self, text: bytes) -> bytes:
        """Encode a text as a JSON string to replace this value. The result is ASCII if this value is ASCII, and has no
        closing quote if this value has none.
        """
        try:
            decoded = text.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            decoded = text.decode("utf-8", "replace")
        string = json.dumps(decoded, ensure_ascii=self.raw.isascii()).encode("utf-8", "backslashreplace")
        if self.is_closed:
            return string
        return string[:-1]

    def locate_in_stream(self) -> tuple[int, tuple[bytes, ...]]:
        """Return an id of this value's event, and an address that all fragments of one streamed text share.

        The address is the value's key and the indexes of the containers around it. Call this only after the whole
        event is scanned, because an index may come after the text.
        """
        address = [self.key]
        container = self.container
        outermost_object = container
        while container.parent and len(address) < _MAX_ADDRESS_LENGTH:
            address.append(container.index)
            if not container.is_list:
                outermost_object = container
            container = container.parent
        return id(outermost_object), tuple(address)


def iter_json_values(document: bytes, is_user_data: bool) -> Iterator[JsonValue]:
    """Yield a document's strings and numbers. With `is_user_data`, the whole document is the user's own.

    Keys are yielded too, except those outside user data that are plain identifiers and so may belong to the protocol.
    """
    root = _Container(None, is_user_data)
    container = root
    for token in _TOKEN.finditer(document):
        raw = token[0]
        if raw == b"{":
            container = container.open_object()
        elif raw == b"[":
            container = container.open_list()
        elif raw in (b"}", b"]"):
            container = container.parent or root
        elif raw == b"\n":
            if not is_user_data:  # This closes an event that was cut short.
                container = root
        elif token["colon"]:
            container.key = document[token.start() : token.end("quote")]
            if container.is_user_data or not _IDENTIFIER_KEY.fullmatch(container.key):
                yield JsonValue(token.start(), container.key, b"", container)
        else:
            if container.key in _INDEX_KEYS and len(container.index) < _MAX_INDEX_BYTES:
                container.index += raw + b" "
            yield JsonValue(token.start(), raw, container.key, container)


MARK = REDACTED.encode()

_MAX_JSON_IN_STRING_DEPTH = 3
_PROSE_SAMPLE_BYTES = 4096
_FRAGMENT_KEYS = frozenset(b'"%b"' % name for name in FRAGMENT_FIELDS)

_MARK_PATTERN = re.compile(re.escape(MARK))
_JSON_START = re.compile(
    rb"""
    (?: \xef\xbb\xbf )? \s*      # perhaps a byte order mark
    (?: \{ \s* ["}]              # an object
      | \[ \s* [\[\]{"\d-]       # or a list
    )
    """,
    re.VERBOSE,
)
# Fields that a provider verifies, or that a client uses to pair calls with results. Redacting such a field by accident
# would break every replay.
_OPAQUE_KEY = re.compile(
    rb"""
    " (?: (?: call_ | tool_call_ | tool_use_ | item_ | file_ | previous_(?: response | message | interaction )_ )? id
        | responseId | toolUseId | continuation_token | type | role | model | jsonrpc
        | (?: thought_? )? [sS]ignature | encrypted_content | redactedContent | data | b64_json | bytes | images?
    ) "
    """,
    re.VERBOSE,
)
_CREDENTIAL_KEY = re.compile(rb'(?:token|key|secret|password|passwd|jwt)"$', re.IGNORECASE)
_PROSE = re.compile(rb"[\s@,;]|\\[nrt]")
_DATA_URL = re.compile(rb'"data:[\w/.+\\-]+;base64,')
_PERCENT_ESCAPE = re.compile(rb"%[0-9A-Fa-f]{2}")
_URL_PART = re.compile(rb"[\w%.~+@-]+")

MatchObserver = Callable[[str, bytes], object]


class Edit(NamedTuple):
    """The replacement of a range of bytes."""

    start: int
    end: int
    replacement: bytes = MARK


class Redactor:
    """Applies redaction rules to texts and bodies. `on_match` is called with the rule's name and the matched text."""

    def __init__(self, rules: Sequence[Rule], on_match: MatchObserver | None = None) -> None:
        self._rules = [(rule, compile_pattern(rule.pattern)) for rule in rules]
        self._on_match = on_match
        self._prefilter = get_prefilter(tuple(rules))
        self.is_slow = self._prefilter is None
        """Whether the redactor has to parse every body. This is false if only the `keys` preset is active."""

    @classmethod
    def from_settings(cls, settings: RedactSettings, on_match: MatchObserver | None = None) -> Self | None:
        """Build the redactor for these settings, or return None if they redact nothing."""
        rules: list[Rule] = []
        for preset in settings.active_presets:
            rules += PRESETS[preset]
        rules += [Rule(f"a match of {pattern}", pattern) for pattern in settings.patterns]
        if not rules:
            return None
        return cls(rules, on_match)

    def redact_text(self, text: bytes) -> bytes:
        return apply_edits(text, self._edits_in_text(text, depth=0))

    def redact_body(self, body: bytes, is_user_data: bool) -> bytes:
        """Redact a request or response. With `is_user_data`, no field belongs to a protocol, as with an HTTP tool."""
        if frames.is_framed(body):
            return frames.edit_as_sse(body, lambda events: self.redact_body(events, is_user_data))
        is_sse = is_stream(body)
        if not is_sse and not _JSON_START.match(body):
            return self.redact_text(body)
        if not self._may_match_body(body, is_sse):
            return body
        edits = list(self._edits_in_json(body, is_user_data, is_sse, depth=0))
        may_have_text_outside_strings = is_user_data or (is_sse and not body.rstrip().endswith((b"}", b"]")))
        if may_have_text_outside_strings:
            edits = self._add_plain_matches(body, edits)
        return apply_edits(body, edits)

    def _may_match_body(self, body: bytes, is_sse: bool) -> bool:
        if self._prefilter is None:
            return True
        if is_sse:
            return self._prefilter.may_match_stream(body)
        return self._prefilter.may_match(body)

    def _edits_in_text(self, text: bytes, depth: int) -> list[Edit]:
        """Find the edits for a decoded text. `depth` counts the JSON strings that it is nested in."""
        if self._prefilter and not self._prefilter.may_match(text):
            return []
        if depth < _MAX_JSON_IN_STRING_DEPTH and _JSON_START.match(text):
            # A text that is JSON itself, as a tool call's arguments are, must stay valid JSON.
            edits = self._edits_in_json(text, is_user_data=True, is_sse=False, depth=depth + 1)
        else:
            edits = self._edits_in_urls(text)
        return self._add_plain_matches(text, list(edits))

    def _edits_in_urls(self, text: bytes) -> Iterator[Edit]:
        """Find matches that percent-encoding hides. An error often quotes a URL with `ann%40example.com` in it."""
        if not _PERCENT_ESCAPE.search(text):
            return
        for part in _URL_PART.finditer(text):
            if not _PERCENT_ESCAPE.search(part[0]):
                continue
            decoded = unquote_to_bytes(part[0])
            if edits := self._add_plain_matches(decoded, []):
                encoded = quote_from_bytes(apply_edits(decoded, edits), safe="[]:+")
                yield Edit(part.start(), part.end(), encoded.encode())

    def _add_plain_matches(self, text: bytes, edits: list[Edit]) -> list[Edit]:
        """Run the rules on the bytes as they are, and add the matches that `edits` do not touch."""
        edits = _merge_edits(edits)
        marks = _find_marks(text)
        new_edits = []
        for rule, start, end in self._find_pattern_matches(text):
            is_handled = _last_overlap(edits, start, end) or _is_inside_mark(marks, start, end)
            if is_handled or not rule.confirms(text[start:end]):
                continue
            new_edits.append(_extend_over_marks(marks, start, end))
            if self._on_match:
                self._on_match(rule.name, text[start:end])
        return _merge_edits([*edits, *new_edits])

    def _find_pattern_matches(self, text: bytes) -> Iterator["_PatternMatch"]:
        for rule, pattern in self._rules:
            if not pattern.search(text):  # Most texts have no match, and one search settles that.
                continue
            for match in pattern.finditer(text):
                group = match.lastindex if rule.replaces_group else 0
                yield _PatternMatch(rule, *match.span(group))

    def _edits_in_json(self, document: bytes, is_user_data: bool, is_sse: bool, depth: int) -> Iterator[Edit]:
        fragments = []
        for value in iter_json_values(document, is_user_data):
            if not value.is_string:
                if value.is_user_data and self._add_plain_matches(value.raw, []):
                    yield Edit(value.start, value.end, b'"%b"' % MARK)  # The mark in a number's place needs quotes.
            elif is_sse and value.key in _FRAGMENT_KEYS and not value.is_user_data:
                fragments.append(value)
            elif edit := self._edit_string(value, depth):
                yield edit
        for fragments_of_one_text in _group_fragments(fragments):
            yield from self._edits_across_fragments(fragments_of_one_text)

    def _edit_string(self, value: JsonValue, depth: int) -> Edit | None:
        if value.is_user_data and self._is_named_credential(value):
            return _replace_string(value, MARK)
        if _is_opaque(value):
            return None
        text = value.decode()
        edits = self._edits_in_text(text, depth)
        if not edits:
            return None
        return _replace_string(value, apply_edits(text, edits))

    def _is_named_credential(self, value: JsonValue) -> bool:
        """Whether a rule matches the whole string once its key is in front of it, as in `"token":"..."`."""
        if not value.is_closed or not _CREDENTIAL_KEY.search(value.key):
            return False
        field = value.key + b":" + value.raw
        whole_string = Edit(len(value.key + b':"'), len(field) - 1)
        return whole_string in self._add_plain_matches(field, [])

    def _edits_across_fragments(self, fragments: list[JsonValue]) -> Iterator[Edit]:
        texts = [fragment.decode() for fragment in fragments]
        edits = self._edits_in_text(b"".join(texts), depth=0)
        for index, edited in spread_edits(texts, edits).items():
            yield _replace_string(fragments[index], edited)


class _PatternMatch(NamedTuple):
    """A match of a rule's pattern, which the rule has yet to confirm."""

    rule: Rule
    start: int
    end: int


def apply_edits(text: bytes, edits: Iterable[Edit]) -> bytes:
    """Apply edits that do not overlap. With no edits, the text is returned without being copied."""
    parts = []
    position = 0
    for edit in sorted(edits):
        parts += [text[position : edit.start], edit.replacement]
        position = edit.end
    if not parts:
        return text
    return b"".join([*parts, text[position:]])


def spread_edits(fragments: Sequence[bytes], edits: Iterable[Edit]) -> dict[int, bytes]:
    """Apply edits of a joined text to its fragments, and return the changed fragments by index.

    The fragment in which an edit starts gets the replacement. The rest of the edited range is deleted from the later
    fragments.
    """
    starts = [0, *itertools.accumulate(map(len, fragments))]
    shares: defaultdict[int, list[Edit]] = defaultdict(list)
    for edit in edits:
        first = bisect.bisect_right(starts, edit.start) - 1
        replacement = edit.replacement
        for index in range(first, bisect.bisect_left(starts, edit.end)):
            offset = starts[index]
            shares[index].append(Edit(max(edit.start - offset, 0), edit.end - offset, replacement))
            replacement = b""
    return {index: apply_edits(fragments[index], fragment_edits) for index, fragment_edits in shares.items()}


def _group_fragments(fragments: list[JsonValue]) -> Iterable[list[JsonValue]]:
    """Group a stream's fragments by the text that they belong to."""
    texts: defaultdict[object, list[JsonValue]] = defaultdict(list)
    occurrences: Counter[object] = Counter()
    for fragment in fragments:
        event, address = fragment.locate_in_stream()
        # Two values with one address in the same event are separate texts, not fragments of one text.
        occurrences[event, address] += 1
        texts[address, occurrences[event, address]].append(fragment)
    return texts.values()


def _is_opaque(value: JsonValue) -> bool:
    """Whether a string is an attachment, or an id or signature of the protocol."""
    if _DATA_URL.match(value.raw):
        return True
    if value.is_user_data or not _OPAQUE_KEY.fullmatch(value.key):
        return False
    return not _PROSE.search(value.raw, 0, _PROSE_SAMPLE_BYTES)


def _replace_string(value: JsonValue, text: bytes) -> Edit:
    return Edit(value.start, value.end, value.encode_replacement(text))


def _find_marks(text: bytes) -> list[Edit]:
    """Find where an earlier scrubbing or redaction has already inserted `MARK`."""
    if MARK not in text:  # This is faster than the pattern.
        return []
    return [Edit(*mark.span()) for mark in _MARK_PATTERN.finditer(text)]


def _is_inside_mark(marks: list[Edit], start: int, end: int) -> bool:
    mark = _last_overlap(marks, start, end)
    return mark is not None and mark.start <= start and end <= mark.end


def _extend_over_marks(marks: list[Edit], start: int, end: int) -> Edit:
    """Widen a match that begins or ends inside an existing mark, so that no part of a mark is left behind."""
    if last := _last_overlap(marks, start, end):
        end = max(end, last.end)
    if first := _last_overlap(marks, start, start + 1):
        start = first.start
    return Edit(start, end)


def _last_overlap(edits: list[Edit], start: int, end: int) -> Edit | None:
    """Return the last of these sorted, disjoint edits that overlaps the range."""
    count_before_end = bisect.bisect_left(edits, (end,))
    if count_before_end == 0:
        return None
    last = edits[count_before_end - 1]
    if last.end <= start:
        return None
    return last


def _merge_edits(edits: Iterable[Edit]) -> list[Edit]:
    """Sort edits, and join those that overlap. The first one's replacement wins."""
    merged: list[Edit] = []
    for edit in sorted(edits):
        if merged and edit.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, edit.end))
        else:
            merged.append(edit)
    return merged
