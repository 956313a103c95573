"""Finds the runs that say some texts. `findable` writes what it reads.

Reading every message would take many seconds in a large store. So runs are read newest first, only until there are
enough, and beyond the newest few only those whose terms allow a match.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from playhead.store.conditions import Conditions
from playhead.store.database import Database, as_hex
from playhead.store.findable import SHORTEST_TERM, folded, terms_in
from playhead.store.reading import in_groups

_NEWEST, _RECENT, _ALL = 100, 5000, 2**31  # runs; among the newest, terms would only cost time
_MOST_AT_ONCE = 2500
_MOST_TERMS, _SAMPLED_ROWS = 8, 1000
_TEXT = "unhex({text:String})"
_IN_WORDS = f"position(words, {_TEXT}) > 0"
_IN_PLACE = f"arrayExists(at -> position(lower(JSONExtractString(substring(body, at.1, at.2))), {_TEXT}) > 0, quoted)"
_SAYS = {
    "pieces": f"day >= {{day:Date}} AND ({_IN_WORDS} OR {_IN_PLACE})",
    "steps": f"toDate(ts) >= {{day:Date}} AND {_IN_WORDS}",
}


class _Run(NamedTuple):
    id: str
    day: str  # on which it began


def runs_saying(database: Database, texts: Sequence[str], among: Conditions, most: int) -> list[str]:
    """The ids of those that say each of the texts, in any case, newest first."""
    return list(itertools.islice(_matches(database, [folded(text) for text in texts], among), most))


def _matches(database: Database, words: list[bytes], among: Conditions) -> Iterator[str]:
    read, having = set[_Run](), "1"
    for most in (_NEWEST, _RECENT, _ALL):
        newest = f"(SELECT id, ts FROM runs FINAL WHERE {among} ORDER BY ts DESC, id DESC LIMIT {most})"
        [(count, day)] = database.query(f"SELECT count(), toString(toDate(min(ts))) FROM {newest}", among.parameters)
        sql = f"SELECT id, toString(toDate(ts)) FROM {newest} WHERE {having} ORDER BY ts DESC, id DESC"
        rows = database.query(sql, among.parameters | {"day": day.decode()})
        runs = [run for id, day in rows if (run := _Run(id.decode(), day.decode())) not in read]
        yield from _checked(database, words, runs)
        if count < most:
            return
        read.update(runs)
        having = _having_terms(database, words) if most == _NEWEST else having


def _having_terms(database: Database, words: list[bytes]) -> str:
    """The rarest term goes first, since the index on letters helps only with a rare one."""
    terms = sorted({term for text in words for term in terms_in(text) if len(term) >= SHORTEST_TERM}, key=len)
    has = [f"terms LIKE x'{_anywhere(term).hex()}'" for term in reversed(terms[-_MOST_TERMS:])]
    if len(has) > 1:
        counts = ", ".join(f"countIf({one})" for one in has)
        [row] = database.query(f"SELECT {counts} FROM (SELECT terms FROM terms LIMIT {_SAMPLED_ROWS})")
        has = [has[place] for place in sorted(range(len(has)), key=row.__getitem__)]
    runs = ""
    for one in has[:2]:
        runs = f"SELECT run FROM terms WHERE day >= {{day:Date}} AND {one}" + f" AND run IN ({runs})" * bool(runs)
    return f"id IN ({runs})" if runs else "1"


def _anywhere(term: bytes) -> bytes:
    return b"%" + term.replace(b"_", rb"\_") + b"%"


def _checked(database: Database, words: list[bytes], runs: list[_Run]) -> Iterator[str]:
    at_once = _NEWEST
    while runs:
        found, runs = runs[:at_once], runs[at_once:]
        for text in words:
            found = _saying(database, text, found) if found else []
        yield from (run.id for run in found)
        at_once = min(3 * at_once, _MOST_AT_ONCE)


def _saying(database: Database, text: bytes, runs: list[_Run]) -> list[_Run]:
    found, more = set[str](), {"day": runs[-1].day, "text": text.hex()}
    for table, says in _SAYS.items():
        sql = f"SELECT DISTINCT run FROM {table} PREWHERE run IN (SELECT unhex(arrayJoin({{ids:Array(String)}})))"
        ids = [as_hex(run.id) for run in runs if run.id not in found]
        found |= {id.decode() for (id,) in in_groups(database, f"{sql} WHERE {says}", ids, more, _MOST_AT_ONCE)}
    return [run for run in runs if run.id in found]
