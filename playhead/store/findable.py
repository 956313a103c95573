"""What is written so that text can be found. `search` reads it."""

import json
import re
import shlex
import string
import unicodedata
from collections.abc import Iterable, Iterator
from datetime import date

from cachetools import LRUCache

from playhead.schemas import jsontext
from playhead.schemas.attention import HandedOff, Resolved, Stopped
from playhead.schemas.events import Checked, Scored
from playhead.schemas.exchange import Event
from playhead.schemas.messages import Message, OtherPart, Tool, findable_texts
from playhead.schemas.process import Exited, Started

Span = tuple[int, int]  # a start, counted from 1 as in SQL, and a length

_SHORTEST_QUOTED, _MOST_QUOTED = 100, 8
_MOST_REMEMBERED, _RUN_OVERHEAD = 200_000, 10  # terms
_DOTTED_I = "İ".casefold()  # an i with a second dot, which nobody types
_SEPARATORS = bytes(byte for byte in range(128) if chr(byte) not in string.ascii_letters + string.digits + "_-")
_SHOWN_EVENTS = {kind.KIND for kind in (Exited, Scored, Checked, HandedOff, Stopped, Resolved)}
_DEEPEST_QUOTING = 3
_JSON_START = re.compile(r'\s*[{\["]')
_LINE = re.compile(r"(?:[^\\\n]++|\\[^n\n])++")  # it ends at a line break, or at an escaped one
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/t])++')
_OPAQUE = re.compile(r"[\w+/=-]{200,}", re.ASCII)  # such as a signature
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


def folded(text: str) -> bytes:
    """Text as it is stored for search, and as it is searched for."""
    lowered = jsontext.encodable(text).casefold()
    return (lowered if lowered.isascii() else unicodedata.normalize("NFC", lowered.replace(_DOTTED_I, "i"))).encode()


def texts_of(item: Message | Tool) -> list[str]:
    return findable_texts(item) + decoded_texts_of(item)


def decoded_texts_of(item: Message | Tool) -> list[str]:
    """What a page shows of a message, and its plain texts lack: JSON's escapes undone, and blocks of other kinds."""
    if isinstance(item, Tool):
        return []
    blocks = (part.value for part in item.parts if isinstance(part, OtherPart))
    others = [text for block in blocks for text in jsontext.strings_in(block) if not _OPAQUE.fullmatch(text)]
    return others + [line for text in findable_texts(item) for line in _unescaped_lines(text, _DEEPEST_QUOTING)]


def _unescaped_lines(text: str, depth: int) -> Iterator[str]:
    """Of a text that is JSON, the lines that have escapes. Its strings may be JSON in their turn."""
    if "\\" not in text or (depth == _DEEPEST_QUOTING and not _JSON_START.match(text)):
        return
    for line in _LINE.findall(text):
        if "\\" in line and (plain := _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), line)) != line:
            yield plain
            if depth > 1:
                yield from _unescaped_lines(plain, depth - 1)


def texts_in_event(event: Event) -> list[str]:
    """A command, its stderr, and what people and gates have said of a run."""
    if started := Started.of(event):
        return [shlex.join(started.command)]
    return list(jsontext.strings_in(event.data)) if event.kind in _SHOWN_EVENTS else []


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


class TermCache:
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
