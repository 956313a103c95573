"""Runs a user's query, which can read the store and nothing else.

`readonly` is not enough for that. The embedded engine would still run a second statement, write INTO OUTFILE, and read
any file through `file()` or DESCRIBE. So ClickHouse first parses the query as data and spells it anew, that spelling is
searched for every name that could lead outside, and it runs as a subquery, where it can only be a SELECT.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.store.database import Database, StoreError, literal

VIEWS = ("runs", "steps", "messages", "tool_calls")
LONGEST_QUERY = 100_000

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*"|[\w$]+|\S""", re.DOTALL)
_LEAVING = re.compile(
    r"(?i)file|filesystem\w+|ai[a-z]+|dict[a-z0-9]+|joinGet\w*|catboost\w+|getServer\w+|getMacro|addressTo\w+|hasColumnInTable"
)
_HARMLESS = frozenset({"numbers", "values", "generate_series", "generateseries", "null"})
_NAMES = """
    SELECT 'function', lower(name), toString(origin) = 'System' FROM system.functions
    UNION ALL SELECT 'table', lower(name), 1 FROM system.table_functions
    UNION ALL SELECT 'database', lower(name), 1 FROM system.databases"""
_AFTERTHOUGHT = re.compile(
    r"[.:,]? (?:[Ii]n scope |In query |while executing|Expected one of|Maybe you meant|\(version |\([A-Z_]{6,}\))"
)
_SCOPE = f"`playhead sql` reads only the store: {', '.join(VIEWS)}."


class QueryResult(NamedTuple):
    names: list[str]
    types: list[str]
    rows: Iterator[list[Any]]


def run_query(database: Database, query: str) -> QueryResult:
    if len(query.encode("utf-8", "surrogatepass")) > LONGEST_QUERY:
        raise PlayheadError(f"a query may have {LONGEST_QUERY:,} bytes. Shorten it.")
    try:
        [(spelled,)] = database.query(f"SELECT formatQuerySingleLine({literal(query)})")
        lines = database.read_only(_statement(database, spelled.decode("utf-8", "replace"))).split(b"\n")
    except StoreError as error:
        raise _plainer(error) from None
    names, types = map(jsontext.loads, lines[:2])
    return QueryResult(names, types, map(jsontext.loads, filter(None, itertools.islice(lines, 2, None))))


def _statement(database: Database, query: str) -> str:
    if query == "SHOW TABLES":
        return f"SELECT arrayJoin({list(VIEWS)}) AS name"
    if (described := re.fullmatch(r"DESCRIBE TABLE (\w+)", query)) and described[1] in VIEWS:
        of_the_view = f"database = currentDatabase() AND table = '{described[1]}_view'"
        return f"SELECT name, type FROM system.columns WHERE {of_the_view} ORDER BY position"
    if not re.match(r"\(*(?:SELECT|WITH) ", query):
        raise PlayheadError(f"{_SCOPE} It takes one SELECT, SHOW TABLES, or DESCRIBE of one of those.")
    _check(database, tokens := _TOKEN.findall(query))
    [(own,)] = database.query("SELECT currentDatabase()")
    place = "`{}`".format(re.sub(r"[`\\]", r"\\\g<0>", own.decode()))
    views = ", ".join(f"{name} AS (SELECT * FROM {place}.{name}_view)" for name in VIEWS if name in tokens)
    return f"{'WITH ' * bool(views)}{views} SELECT * FROM ({query})"


def _check(database: Database, tokens: list[str]) -> None:
    known: dict[bytes, set[str]] = {b"function": set(), b"table": set(), b"database": set()}
    barred = set()
    for kind, name, is_built_in in database.query(_NAMES):
        known[kind].add(name := name.decode())
        if kind == b"function" and (not is_built_in or _LEAVING.fullmatch(name)):
            barred.add(name)
    sources = known[b"table"] - known[b"function"] - _HARMLESS
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        name = token.strip('`"').lower()
        if token.startswith("'") or (before == "AS" and after not in ("(", ".")):
            continue
        if token in ("SETTINGS", "FORMAT", "OUTFILE"):
            raise PlayheadError(f"{_SCOPE} It takes no {token}; --csv and --json choose the output's form.")
        is_a_path = token[0] in '`"' and re.search(r"[./\\:]", name)
        is_elsewhere = (after == "(" and name in sources) or (after == "." and name in known[b"database"])
        if name in barred or is_a_path or is_elsewhere:
            raise PlayheadError(f"{_SCOPE} {token[:60]} could lead outside it. If it is your own name, choose another.")


def _plainer(error: StoreError) -> PlayheadError:
    """ClickHouse's own words, without the query as it was wrapped."""
    if not (said := re.search(r"DB::Exception: (?!Code)(.*)", str(error))):
        return error
    text = _AFTERTHOUGHT.split(said[1])[0].rstrip(". ")
    if hint := re.search(r"Maybe you meant:? \[([^\]]*)\]", said[1]):
        text += f". Did you mean {hint[1]}"
    way = "Add a LIMIT, or select less." if "exceeded" in text else "SHOW TABLES and DESCRIBE list what there is."
    return PlayheadError(f"the query failed: {text}{'?' if hint else '.'} {way}")
