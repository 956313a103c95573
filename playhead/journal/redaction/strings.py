"""Finds the strings and numbers of JSON in place, so that every other byte can stay. It reads a stream's events too."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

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
