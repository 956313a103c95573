"""Finds the runs that say some texts. `findable` writes what it reads.

Reading every message would take a minute in a large store. So runs are read newest first, only until there are enough,
and only those whose terms allow a match. The slow case is a rare text whose terms are common, or which has none.

What is written so that text can be found. `search` reads it.
"""

import json
import math
import re
import shlex
import string
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from typing import NamedTuple

from cachetools import LRUCache

from playhead.schemas import jsontext
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Scored, Started, Stopped
from playhead.schemas.exchange import Event
from playhead.schemas.messages import Message, OtherPart, Tool, findable_texts
from playhead.store.database import Database, as_hex, moment
from playhead.store.filters import Conditions
from playhead.store.read import in_groups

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
    lowered = jsontext.replace_surrogates(text).casefold()
    return (lowered if lowered.isascii() else unicodedata.normalize("NFC", lowered.replace(_DOTTED_I, "i"))).encode()


def texts_of(item: Message | Tool) -> list[str]:
    return findable_texts(item) + decoded_texts_of(item)


def decoded_texts_of(item: Message | Tool) -> list[str]:
    """What a page shows of a message, and its plain texts lack: JSON's escapes undone, and blocks of other kinds."""
    if isinstance(item, Tool):
        return []
    blocks = (part.value for part in item.parts if isinstance(part, OtherPart))
    others = [text for block in blocks for text in jsontext.iter_strings(block) if not _OPAQUE.fullmatch(text)]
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
    return list(jsontext.iter_strings(event.data)) if event.kind in _SHOWN_EVENTS else []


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


_STRETCHES = (100, 5000, 25_000)  # so many of the newest runs are tried in turn, and then all
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 60, 2500
_MOST_IN_VAIN = 100  # runs that were read and did not match; below it, a search is not the slow case
_MOST_TERMS, _SAMPLED_ROWS = 8, 500
_SHORTEST_ID = 4
_EVER = -(2**62)
_START = "toUnixTimestamp64Micro(ts)"
_IN_PLACE = "arrayMap(at -> lower(JSONExtractString(substring(body, at.1, at.2))), quoted)"
_TEXTS = {"pieces": ("day", f"arrayPushBack({_IN_PLACE}, words)"), "steps": ("toDate(ts)", "[words]")}


class SearchResult(NamedTuple):
    ids: list[str]  # newest first
    back_to: datetime | None = None  # if the search gave up, the start of the oldest run that it covered


class _Run(NamedTuple):
    id: str
    start: int


def runs_saying(
    database: Database, texts: Sequence[str], among: Conditions, most: int, patience: float = math.inf
) -> SearchResult:
    """Those that say each of the texts, in any case, or have the one text in their id.

    The slow case gives up after `patience` seconds.
    """
    found = _runs_with_words(database, texts, among, most, patience)
    if len(texts) > 1 or not (named := _runs_named(database, texts[0], among, most)):
        return found
    sql = f"SELECT {_START}, id FROM runs FINAL WHERE id IN (SELECT unhex(arrayJoin({{ids:Array(String)}})))"
    rows = in_groups(database, sql, [as_hex(id) for id in {*found.ids, *named}])
    return SearchResult([id.decode() for _, id in sorted(map(tuple, rows), reverse=True)][:most], found.back_to)


def _runs_named(database: Database, text: str, among: Conditions, most: int) -> list[str]:
    """A label is found by any part of it. A random id is found by its start, or a short word would find many."""
    place = "positionCaseInsensitiveUTF8(id, unhex({name:String}))"
    by_its_start = f"{place} = 1" if len(text) >= _SHORTEST_ID else "0"
    named = f"SELECT id FROM runs WHERE {place} > 0 AND ({by_its_start} OR NOT match(id, '^[0-9a-f]{{16}}$'))"
    sql = f"SELECT id FROM runs FINAL WHERE {among} AND id IN ({named}) ORDER BY ts DESC, id DESC LIMIT {most}"
    return [id.decode() for (id,) in database.query(sql, among.parameters | {"name": as_hex(text)})]


def _runs_with_words(
    database: Database, texts: Sequence[str], among: Conditions, most: int, patience: float
) -> SearchResult:
    words, deadline = [folded(text) for text in texts], time.monotonic() + patience
    found, read = list[str](), 0
    for runs, are_the_last in _candidates(database, words, among, may_grow=patience == math.inf):
        found += _saying(database, words, runs)
        read += len(runs)
        if len(found) >= most or are_the_last:
            break
        if read - len(found) >= _MOST_IN_VAIN and time.monotonic() > deadline:
            return SearchResult(found, moment(runs[-1].start))
    return SearchResult(found[:most])


def _candidates(
    database: Database, words: list[bytes], among: Conditions, may_grow: bool
) -> Iterator[tuple[list[_Run], bool]]:
    """In groups, newest first, each with whether it is known to be the last."""
    terms, later, at_once = _rarest_terms(database, words), -_EVER, _FEWEST_AT_ONCE
    for first in (*_borders(database, among), _EVER):
        in_stretch = f"{_START} >= {first} AND {_START} < {later}"
        having = f"SELECT id FROM runs WHERE {in_stretch}"
        for has in terms:
            having = f"SELECT run FROM terms WHERE day >= {{day:Date}} AND run IN ({having}) AND {has}"
        sql = f"SELECT id, {_START} FROM runs FINAL WHERE {among} AND {in_stretch} AND id IN ({having})"
        rows = database.query(f"{sql} ORDER BY ts DESC, id DESC", among.parameters | {"day": _day_of(first)})
        runs, later = [_Run(id.decode(), start) for id, start in rows], first
        while runs:
            group, runs = runs[:at_once], runs[at_once:]
            yield group, not runs and first == _EVER
            at_once = min(3 * at_once, _MOST_AT_ONCE) if may_grow else at_once


def _borders(database: Database, among: Conditions) -> list[int]:
    """The start of the oldest run in each stretch that has runs behind it."""
    newest = f"SELECT {_START} AS start FROM runs FINAL WHERE {among} ORDER BY ts DESC LIMIT {_STRETCHES[-1] + 1}"
    [(count, starts)] = database.query(
        f"WITH arrayReverseSort(groupArray(start)) AS sorted "
        f"SELECT count(), arrayMap(rank -> sorted[rank], {list(_STRETCHES)}) FROM ({newest})",
        among.parameters,
    )
    return [start for rank, start in zip(_STRETCHES, starts, strict=True) if rank < count]


def _rarest_terms(database: Database, words: list[bytes]) -> list[str]:
    """As conditions. The rarest goes first, since the index on letters helps only with a rare one."""
    terms = sorted({term for text in words for term in terms_in(text)}, key=len)
    has = [f"terms LIKE x'{_anywhere(term).hex()}'" for term in reversed(terms[-_MOST_TERMS:])]
    if len(has) > 1:
        counts = ", ".join(f"countIf({one})" for one in has)
        [row] = database.query(f"SELECT {counts} FROM (SELECT terms FROM terms LIMIT {_SAMPLED_ROWS})")
        has = [has[place] for place in sorted(range(len(has)), key=row.__getitem__)]
    return has[:2]


def _anywhere(term: bytes) -> bytes:
    return b"%" + term.replace(b"_", rb"\_") + b"%"


def _day_of(start: int) -> str:
    return moment(max(start, 0)).date().isoformat()


def _saying(database: Database, words: list[bytes], runs: list[_Run]) -> list[str]:
    """A run's bits tell which of the words it says."""
    said, every = dict.fromkeys((run.id for run in runs), 0), 2 ** len(words) - 1
    has = (f"arrayExists(text -> position(text, x'{word.hex()}') > 0, texts)" for word in words)
    bits = " + ".join(f"{2**place} * {one}" for place, one in enumerate(has))
    for table, (day, texts) in _TEXTS.items():
        sql = (
            f"WITH {texts} AS texts SELECT run, groupBitOr({bits}) FROM {table} "
            f"PREWHERE run IN (SELECT unhex(arrayJoin({{ids:Array(String)}}))) WHERE {day} >= {{day:Date}} GROUP BY run"
        )
        ids = [as_hex(id) for id, so_far in said.items() if so_far != every]
        for id, more in in_groups(database, sql, ids, {"day": _day_of(runs[-1].start)}, _MOST_AT_ONCE):
            said[id.decode()] |= more
    return [id for id, so_far in said.items() if so_far == every]
