"""Search the text of runs, and prepare that text when it is stored.

A search covers prompts, responses, tool results and tool descriptions, in any case and with JSON escapes undone. It
also finds a run by its label or the start of its id, by its command and stderr, and by notes such as those of scores.

Reading every message would take a minute in a large store. The recorder therefore writes each run's distinct words to
the much smaller `terms` table, which has an index on groups of four letters. A search takes runs newest first, stops
when its page is full, and reads only the runs whose terms allow a match. Terms have no order, so the slow case is a
rare phrase that is made of common words, or of punctuation alone.

A message's text is stored only once where possible: ClickHouse searches a long JSON string in place, inside its piece.
Only short texts, and texts whose case ClickHouse cannot fold, get a folded copy next to the piece.
"""

import json
import math
import re
import shlex
import string
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.events import Checked, Exited, HandedOff, Resolved, Scored, Started, Stopped
from playhead.schemas.exchange import Event
from playhead.schemas.messages import Message, OtherPart, Tool, searchable_texts
from playhead.store import id_filters
from playhead.store.database import Database, from_microseconds
from playhead.store.filters import START, Conditions
from playhead.store.id_filters import query_batches

# Searching

_STAGE_SIZES = (100, 5000, 25_000)  # the newest 100 runs are searched first, then the newest 5,000, and at last all
_FIRST_GROUP_SIZE = 60
_MAX_GROUP_SIZE = 2500
_MIN_MISSES_TO_GIVE_UP = 100  # with fewer non-matching runs read, a search does not count as slow
_MAX_TERMS_COMPARED = 8
_SAMPLED_TERM_ROWS = 500
_MIN_ID_PREFIX_LENGTH = 4
_EARLIEST = -(2**62)
_LATEST = 2**62

_TEXTS_IN_PLACE = "arrayMap(at -> lower(JSONExtractString(substring(body, at.1, at.2))), quoted)"
# For each table that has text: the expressions for a row's day, and for the array of its folded texts.
_TEXT_TABLES = {
    "pieces": ("day", f"arrayPushBack({_TEXTS_IN_PLACE}, words)"),
    "steps": ("toDate(ts)", "[words]"),
}


class SearchResult(NamedTuple):
    """The runs that a search found."""

    ids: list[str]
    """Newest first."""
    searched_back_to: datetime | None = None
    """If the search gave up: the start of the oldest run that it covered."""


class _CandidateRun(NamedTuple):
    """A run whose terms allow a match."""

    id: str
    start: int


def search_runs(
    database: Database, texts: Sequence[str], where: Conditions, limit: int, seconds: float = math.inf
) -> SearchResult:
    """Find the runs that meet the conditions and contain all these texts. A single text may also match the run's id.

    In the slow case, the search gives up after that many seconds.
    """
    result = _search_content(database, texts, where, limit, seconds)
    if len(texts) > 1:
        return result
    named_runs = _search_ids(database, texts[0], where, limit)
    if not named_runs:
        return result

    batches = id_filters.by_ids("id", list({*result.ids, *named_runs}))
    rows = query_batches(database, f"SELECT {START}, id FROM runs FINAL WHERE $where", batches)
    newest_first = sorted(map(tuple, rows), reverse=True)
    return SearchResult([run_id.decode() for _, run_id in newest_first[:limit]], result.searched_back_to)


def find_newest_runs(database: Database, where: Conditions, limit: int) -> list[str]:
    """Return the ids of the newest runs that meet the conditions."""
    sql = f"SELECT id FROM runs FINAL WHERE {where} ORDER BY ts DESC, id DESC LIMIT {limit}"
    return [run_id.decode() for (run_id,) in database.query(sql, where.parameters)]


def _search_ids(database: Database, text: str, where: Conditions, limit: int) -> list[str]:
    """Find a labelled run by any part of its id. A random id matches only by its prefix, since short words would
    otherwise match by chance.
    """
    where = where.copy()
    position = f"positionCaseInsensitiveUTF8(id, {where.bind_text(text)})"
    matches = f"{position} > 0 AND NOT match(id, '^[0-9a-f]{{16}}$')"
    if len(text) >= _MIN_ID_PREFIX_LENGTH:
        matches += f" OR {position} = 1"
    where.add(f"id IN (SELECT id FROM runs WHERE {matches})")
    return find_newest_runs(database, where, limit)


def _search_content(
    database: Database, texts: Sequence[str], where: Conditions, limit: int, seconds: float
) -> SearchResult:
    deadline = time.monotonic() + seconds
    needles = [fold(text) for text in texts]
    found: list[str] = []
    runs_read = 0
    # Without a deadline the groups can grow, since nothing needs to be checked between them.
    for group, is_last in _iter_candidate_groups(database, needles, where, may_grow=seconds == math.inf):
        found += _select_matching_runs(database, needles, group)
        runs_read += len(group)
        if len(found) >= limit or is_last:
            break
        is_slow = runs_read - len(found) >= _MIN_MISSES_TO_GIVE_UP
        if is_slow and time.monotonic() > deadline:
            return SearchResult(found, from_microseconds(group[-1].start))
    return SearchResult(found[:limit])


def _iter_candidate_groups(
    database: Database, needles: list[bytes], where: Conditions, may_grow: bool
) -> Iterator[tuple[list[_CandidateRun], bool]]:
    """Yield the candidate runs in groups, newest first, each group with whether it is known to be the last."""
    term_conditions = _choose_term_conditions(database, needles)
    group_size = _FIRST_GROUP_SIZE
    stage_end = _LATEST
    for stage_start in (*_find_stage_starts(database, where), _EARLIEST):
        candidates = _find_candidates(database, where, term_conditions, stage_start, stage_end)
        while candidates:
            group = candidates[:group_size]
            candidates = candidates[group_size:]
            yield group, not candidates and stage_start == _EARLIEST
            if may_grow:
                group_size = min(3 * group_size, _MAX_GROUP_SIZE)
        stage_end = stage_start


def _find_stage_starts(database: Database, where: Conditions) -> list[int]:
    """Return the start time of the oldest run in each stage that has older runs behind it."""
    newest = f"SELECT {START} AS start FROM runs FINAL WHERE {where} ORDER BY ts DESC LIMIT {_STAGE_SIZES[-1] + 1}"
    [(run_count, starts)] = database.query(
        "WITH arrayReverseSort(groupArray(start)) AS sorted "
        f"SELECT count(), arrayMap(rank -> sorted[rank], {list(_STAGE_SIZES)}) FROM ({newest})",
        where.parameters,
    )
    return [start for size, start in zip(_STAGE_SIZES, starts, strict=True) if size < run_count]


def _find_candidates(
    database: Database, where: Conditions, term_conditions: list[str], start: int, end: int
) -> list[_CandidateRun]:
    """Return the runs that began between two times and have the terms, newest first."""
    in_stage = f"{START} >= {start} AND {START} < {end}"
    run_ids = f"SELECT id FROM runs WHERE {in_stage}"
    for has_term in term_conditions:
        run_ids = f"SELECT run FROM terms WHERE day >= {_sql_day(start)} AND run IN ({run_ids}) AND {has_term}"
    where = where.copy().add(in_stage).add(f"id IN ({run_ids})")
    sql = f"SELECT id, {START} FROM runs FINAL WHERE {where} ORDER BY ts DESC, id DESC"
    return [_CandidateRun(run_id.decode(), run_start) for run_id, run_start in database.query(sql, where.parameters)]


def _choose_term_conditions(database: Database, needles: list[bytes]) -> list[str]:
    """Return conditions on `terms` for the two rarest terms. The rarest is first, since only the first condition uses
    the index.
    """
    by_length = sorted(split_terms(b" ".join(needles)), key=len, reverse=True)
    conditions = [_sql_has_term(term) for term in by_length[:_MAX_TERMS_COMPARED]]
    if len(conditions) > 1:
        counters = ", ".join(f"countIf({condition})" for condition in conditions)
        [counts] = database.query(f"SELECT {counters} FROM (SELECT terms FROM terms LIMIT {_SAMPLED_TERM_ROWS})")
        frequencies = dict(zip(conditions, counts, strict=True))
        conditions.sort(key=lambda condition: frequencies[condition])
    return conditions[:2]


def _select_matching_runs(database: Database, needles: list[bytes], runs: list[_CandidateRun]) -> list[str]:
    """Read the text of these runs, and return the ids of the runs that contain every needle."""
    # A run's mask has one bit for each needle, since different needles may be in different rows and tables.
    masks = dict.fromkeys((run.id for run in runs), 0)
    full_mask = 2 ** len(needles) - 1
    row_mask = " + ".join(
        f"{2**bit} * arrayExists(text -> position(text, x'{needle.hex()}') > 0, texts)"
        for bit, needle in enumerate(needles)
    )
    for table, (day, texts) in _TEXT_TABLES.items():
        sql = (
            f"WITH {texts} AS texts SELECT run, groupBitOr({row_mask}) FROM {table} "
            f"PREWHERE $where WHERE {day} >= {_sql_day(runs[-1].start)} GROUP BY run"
        )
        undecided = [run_id for run_id, mask in masks.items() if mask != full_mask]
        for run_id, mask in query_batches(
            database, sql, id_filters.by_ids("run", undecided, batch_size=_MAX_GROUP_SIZE)
        ):
            masks[run_id.decode()] |= mask
    return [run_id for run_id, mask in masks.items() if mask == full_mask]


def _sql_has_term(term: bytes) -> str:
    pattern = b"%" + term.replace(b"_", rb"\_") + b"%"
    return f"terms LIKE x'{pattern.hex()}'"


def _sql_day(microseconds: int) -> str:
    return f"toDate('{from_microseconds(max(microseconds, 0)).date().isoformat()}')"


# Preparing text to be stored

_MIN_LENGTH_IN_PLACE = 100
_MAX_TEXTS_IN_PLACE = 8
_MAX_ESCAPE_DEPTH = 3
_SEARCHABLE_EVENTS = {kind.KIND for kind in (Exited, Scored, Checked, HandedOff, Stopped, Resolved)}

_FOLDED_DOTTED_I = "İ".casefold()  # an i followed by a combining dot, which nobody types
_SEPARATORS = bytes(byte for byte in range(128) if chr(byte) not in string.ascii_letters + string.digits + "_-")
_SEPARATORS_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_JSON_START = re.compile(r'\s*[{\["]')
_LINE = re.compile(r"(?:[^\\\n]++|\\[^n\n])++")  # ends at a line break or at an escaped one
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/t])++')
_OPAQUE_TEXT = re.compile(r"[\w+/=-]{200,}", re.ASCII)  # such as a signature


class PieceText(NamedTuple):
    """The searchable text of one piece, in the forms in which it is stored."""

    copied: bytes
    """The folded texts that must be stored next to the piece."""
    in_place: list[tuple[int, int]]
    """The start, counted from 1 as in SQL, and the length of each JSON string that is searched inside the piece."""
    whole: bytes
    """All of the folded text, from which the run's terms are taken."""


def fold(text: str) -> bytes:
    """Normalize text for searching. Both the stored text and the user's query go through this."""
    folded = jsontext.replace_surrogates(text).casefold()
    if not folded.isascii():
        folded = unicodedata.normalize("NFC", folded.replace(_FOLDED_DOTTED_I, "i"))
    return folded.encode()


def split_terms(folded_text: bytes) -> set[bytes]:
    """Split folded text into terms. If a text contains a phrase, each term of the phrase is a substring of one of the
    text's terms.
    """
    return set(folded_text.translate(_SEPARATORS_TO_SPACES).split())


def index_piece(piece: bytes, texts: Iterable[str]) -> PieceText:
    """Decide which of a piece's texts can be searched in place, and which need a folded copy."""
    all_folded = []
    copied = []
    in_place: list[tuple[int, int]] = []
    for text in texts:
        folded = fold(text)
        all_folded.append(folded)
        location = None
        if len(folded) >= _MIN_LENGTH_IN_PLACE and len(in_place) < _MAX_TEXTS_IN_PLACE:
            location = _locate_in_piece(text, folded, piece)
        if location:
            in_place.append(location)
        else:
            copied.append(folded)
    return PieceText(b"\n".join(copied), in_place, b"\n".join(all_folded))


def _locate_in_piece(text: str, folded: bytes, piece: bytes) -> tuple[int, int] | None:
    """Find the text's JSON string in the piece, if ClickHouse can fold it. ClickHouse lowercases only ASCII letters."""
    if not text.isascii() and text.encode("utf-8", "surrogatepass").lower() != folded:
        return None
    encoded = jsontext.dumps(text)
    position = piece.find(encoded)
    if position < 0:
        encoded = json.dumps(text).encode()  # the client may have escaped its non-ASCII characters
        position = piece.find(encoded)
    if position < 0:
        return None
    return position + 1, len(encoded)


def extract_texts(item: Message | Tool) -> list[str]:
    """Return everything that a search should find in a message or a tool."""
    return searchable_texts(item) + extract_decoded_texts(item)


def extract_decoded_texts(item: Message | Tool) -> list[str]:
    """Return what a page shows of a message beyond its plain texts: unknown blocks, and unescaped JSON."""
    if isinstance(item, Tool):
        return []
    blocks = [part.value for part in item.parts if isinstance(part, OtherPart)]
    texts = [text for text in jsontext.iter_strings(blocks) if not _OPAQUE_TEXT.fullmatch(text)]
    for text in searchable_texts(item):
        if "\\" in text and _JSON_START.match(text):
            texts += _unescape_lines(text, _MAX_ESCAPE_DEPTH)
    return texts


def _unescape_lines(text: str, depth: int) -> Iterator[str]:
    """Yield the decoded form of each line that has JSON escapes. A JSON string may itself hold JSON, hence `depth`."""
    for line in _LINE.findall(text):
        if "\\" not in line:
            continue
        decoded = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), line)
        if decoded == line:
            continue
        yield decoded
        if depth > 1 and "\\" in decoded:
            yield from _unescape_lines(decoded, depth - 1)


def extract_event_texts(event: Event) -> list[str]:
    """Return what a search should find in an event: a command, its stderr, or the words of a person or a gate."""
    if started := Started.from_event(event):
        return [shlex.join(started.command)]
    if event.kind in _SEARCHABLE_EVENTS:
        return list(jsontext.iter_strings(event.data))
    return []
