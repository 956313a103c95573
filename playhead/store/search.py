"""Finds the runs that say some texts. `findable` writes what it reads.

Reading every message would take seconds in a large store. So the runs are read newest first, only until there are
enough, and beyond the newest few only those whose terms allow a match.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from playhead.store.conditions import Conditions
from playhead.store.database import Database, Parameters, as_hex
from playhead.store.findable import SHORTEST_TERM, folded, terms_in
from playhead.store.reading import in_groups

_NEWEST = 100  # runs; the terms would rule out none for a common word
_MOST_AT_ONCE = 2000
_MOST_TERMS = 4
_SAYS = {
    "pieces": "day >= %(day)s AND (position(words, %(text)s) > 0 OR arrayExists("
    "span -> position(lower(JSONExtractString(substring(body, span.1, span.2))), %(text)s) > 0, quoted))",
    "steps": "toDate(ts) >= %(day)s AND position(words, %(text)s) > 0",
}


class _Run(NamedTuple):
    id: str
    day: str  # on which it began


def runs_saying(database: Database, texts: Sequence[str], among: Conditions, most: int) -> list[str]:
    """The ids of those that say each of the texts, in any case, newest first."""
    words = [folded(text) for text in texts]
    return list(itertools.islice(_matches(database, words, among, min(most, _MOST_AT_ONCE)), most))


def _matches(database: Database, words: list[bytes], among: Conditions, at_first: int) -> Iterator[str]:
    newest = _runs(database, f"{among}", among.parameters, f"LIMIT {_NEWEST}")
    yield from _checked(database, words, newest, at_first)
    if len(newest) == _NEWEST:
        having, terms = _having_terms(words)
        rest, checked = _runs(database, f"{among} AND {having}", among.parameters | terms), set(newest)
        yield from _checked(database, words, [run for run in rest if run not in checked], at_first)


def _runs(database: Database, condition: str, parameters: Parameters, limit: str = "") -> list[_Run]:
    sql = f"SELECT id, toString(toDate(ts)) FROM runs FINAL WHERE {condition} ORDER BY ts DESC, id DESC {limit}"
    return [_Run(id.decode(), day.decode()) for id, day in database.query(sql, parameters)]


def _having_terms(words: list[bytes]) -> tuple[str, dict[str, str]]:
    """The longest terms are likely to be the rarest."""
    terms = sorted({term for text in words for term in terms_in(text) if len(term) >= SHORTEST_TERM}, key=len)
    parameters = {f"term{place}": (b"%" + term + b"%").hex() for place, term in enumerate(terms[-_MOST_TERMS:])}
    if not (has := [f"terms LIKE unhex({{{name}:String}})" for name in parameters]):
        return "1", {}
    has_all = " AND ".join(f"max({one})" for one in has)
    return f"id IN (SELECT run FROM terms WHERE {' OR '.join(has)} GROUP BY run HAVING {has_all})", parameters


def _checked(database: Database, words: list[bytes], runs: list[_Run], at_once: int) -> Iterator[str]:
    while runs:
        found, runs = runs[:at_once], runs[at_once:]
        for text in words:
            found = _saying(database, text, found) if found else []
        yield from (run.id for run in found)
        at_once = min(2 * at_once, _MOST_AT_ONCE)


def _saying(database: Database, text: bytes, runs: list[_Run]) -> list[_Run]:
    names, found = {"day": "{day:Date}", "text": "unhex({text:String})"}, set[str]()
    for table, says in _SAYS.items():
        sql = f"SELECT DISTINCT run FROM {table} PREWHERE run IN (SELECT unhex(arrayJoin({{ids:Array(String)}})))"
        ids, more = [as_hex(run.id) for run in runs if run.id not in found], {"day": runs[-1].day, "text": text.hex()}
        found |= {id.decode() for (id,) in in_groups(database, f"{sql} WHERE {says % names}", ids, more)}
    return [run for run in runs if run.id in found]
