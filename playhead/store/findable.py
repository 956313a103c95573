"""What is written so that text can be found. `search` reads it."""

import json
import string
import unicodedata
from collections.abc import Iterable
from datetime import date

from cachetools import LRUCache

from playhead.schemas import jsontext
from playhead.schemas.messages import Message, Tool, findable_texts

Span = tuple[int, int]  # a start, counted from 1 as in SQL, and a length

_SHORTEST_QUOTED, _MOST_QUOTED = 100, 8
_MOST_REMEMBERED, _RUN_OVERHEAD = 200_000, 10  # terms
_DOTTED_I = "İ".casefold()  # an i with a second dot, which nobody types
_SEPARATORS = bytes(byte for byte in range(128) if chr(byte) not in string.ascii_letters + string.digits + "_-")
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


def folded(text: str) -> bytes:
    """Text as it is stored for search, and as it is searched for."""
    lowered = jsontext.encodable(text).casefold()
    return (lowered if lowered.isascii() else unicodedata.normalize("NFC", lowered.replace(_DOTTED_I, "i"))).encode()


def texts_of(item: Message | Tool) -> list[str]:
    """A call's arguments are found as JSON spells them, and as they are meant."""
    calls = item.calls if isinstance(item, Message) else ()
    lines = (line for call in calls for text in jsontext.strings_in(call.arguments) for line in text.split("\n"))
    return findable_texts(item) + [line for line in lines if '"' in line or "\\" in line]


def terms_in(words: bytes) -> set[bytes]:
    """Of folded text. If one text is within another, each of its terms is within one of the other's."""
    return set(words.translate(_TO_SPACES).split())


def placed(piece: bytes, texts: Iterable[str]) -> tuple[bytes, list[Span], bytes]:
    """The folded text that has to be stored beside a piece, where the piece itself has the rest, and all of it."""
    beside, spans, whole = [], list[Span](), []
    for text in texts:
        whole.append(words := folded(text))
        if len(words) >= _SHORTEST_QUOTED and len(spans) < _MOST_QUOTED and (span := _span_of(text, words, piece)):
            spans.append(span)
        else:
            beside.append(words)
    return b"\n".join(beside), spans, b"\n".join(whole)


def _span_of(text: str, words: bytes, piece: bytes) -> Span | None:
    """ClickHouse can decode a JSON string and lower its ASCII letters. That must give the folded text."""
    if not text.isascii() and text.encode("utf-8", "surrogatepass").lower() != words:
        return None
    if (at := piece.find(spelled := jsontext.dumps(text))) < 0:
        at = piece.find(spelled := json.dumps(text).encode())
    return (at + 1, len(spelled)) if at >= 0 else None


class Vocabulary:
    """The terms that were written lately. One that is forgotten is only written again."""

    def __init__(self) -> None:
        self._written: LRUCache[tuple[str, date], set[bytes]] = LRUCache(
            _MOST_REMEMBERED, lambda terms: len(terms) + _RUN_OVERHEAD
        )

    def new_in(self, run: str, day: date, words: bytes) -> bytes:
        written = self._written.pop((run, day), set())
        new = terms_in(words) - written
        written |= new
        if len(written) < _MOST_REMEMBERED // 4:
            self._written[run, day] = written
        return b" ".join(sorted(new))
