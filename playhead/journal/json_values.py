"""Finds the strings and numbers of a JSON document in place, so that redaction can change one and keep all other bytes.

The scanner accepts any bytes: an SSE stream of JSON events, a document that was cut short, or one that is not valid.
It tells the user's own data, such as a tool's arguments, from the fields of the protocol around it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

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
_INDEX_KEYS = (b'"index"', b'"output_index"', b'"content_index"', b'"summary_index"')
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
)


@dataclass(slots=True)
class _Container:
    """An object or a list that the scanner is inside."""

    parent: "_Container | None"
    is_user_data: bool
    is_list: bool = False
    key: bytes = b""
    """The latest key of an object. A list takes over the key that it stands under."""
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
    """The key that it stands under, with its quotes. It is empty if the value is itself a key."""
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
        """Return a string's text in UTF-8. One that was cut short is read as far as it goes."""
        content = self.raw[1:-1] if self.is_closed else self.raw[1:]
        if b"\\" not in content:
            return content
        try:
            text: str = json.loads(f'"{content.decode("utf-8", "surrogateescape")}"', strict=False)
        except ValueError:
            return content
        return text.encode("utf-8", "surrogatepass")

    def encode_replacement(self, text: bytes) -> bytes:
        """Write a text as a JSON string in this one's style: in ASCII if it is, and unclosed if it is."""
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
