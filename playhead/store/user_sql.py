"""Run a user's SQL query so that it can read the store's views and nothing else.

A query may be one SELECT, SHOW TABLES, or DESCRIBE of a view. It cannot change anything, and cannot reach a file,
another database or the network.

ClickHouse's `readonly` setting does not ensure that. The embedded engine would still run a second statement, write INTO
OUTFILE, and read any file through `file()` or DESCRIBE. So there are three more safeguards:

1. ClickHouse parses the query as data, and prints it again in a normal form.
2. That form is searched for every name that could lead outside the store.
3. The query runs as a subquery, where it can only be a SELECT.

A project's member may name only the views, and not the tables behind them. ClickHouse also chooses a table's filter by
its alias, so a table that was given another's name would get the wrong filter.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.store.confinement import get_confinement
from playhead.store.database import Database, StoreError, sql_identifier, sql_literal

VIEWS = ("runs", "steps", "messages", "tool_calls", "scores")
MAX_QUERY_BYTES = 100_000

_SCOPE = f"`playhead sql` reads only the store: {', '.join(VIEWS)}."

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|"(?:[^"\\]|\\.)*"|[\w$]+|\S""", re.DOTALL)
_FORBIDDEN_CLAUSES = ("SETTINGS", "FORMAT", "OUTFILE")
# Built-in functions that read files, dictionaries, other tables or the server's settings, or that call a service.
_UNSAFE_FUNCTION = re.compile(
    r"file|filesystem\w+|ai[a-z]+|dict[a-z0-9]+|joinGet\w*|catboost\w+|getServer\w+|getMacro|addressTo\w+"
    r"|hasColumnInTable",
    re.IGNORECASE,
)
_SAFE_TABLE_FUNCTIONS = frozenset({"numbers", "values", "generate_series", "generateseries", "null"})
_LIST_NAMES = """
    SELECT 'function', lower(name), toString(origin) = 'System' FROM system.functions
    UNION ALL SELECT 'table', lower(name), 1 FROM system.table_functions
    UNION ALL SELECT 'database', lower(name), 1 FROM system.databases
    UNION ALL SELECT 'stored', lower(name), 1 FROM system.tables WHERE database = currentDatabase()"""

# Where ClickHouse's error message stops describing the problem and starts to quote the wrapped query.
_ERROR_TRAILER = re.compile(
    r"[.:,]? (?:[Ii]n scope |In query |while executing|Expected one of|Maybe you meant|\(version |\([A-Z_]{6,}\))"
)


class QueryResult(NamedTuple):
    """The names and types of a result's columns, and its rows."""

    names: list[str]
    types: list[str]
    rows: Iterator[list[Any]]


class _ForbiddenNames(NamedTuple):
    """The lower-case names through which a query could reach outside the store."""

    functions: set[str]
    table_functions: set[str]
    databases: set[str]
    tables: set[str]


def run_query(database: Database, query: str) -> QueryResult:
    """Check and run a user's query. Raises PlayheadError if it is refused or fails."""
    if len(query.encode("utf-8", "surrogatepass")) > MAX_QUERY_BYTES:
        raise PlayheadError(f"a query may have at most {MAX_QUERY_BYTES:,} bytes. Shorten it.")
    try:
        [(normalized,)] = database.query(f"SELECT formatQuerySingleLine({sql_literal(query)})")
        statement = _build_statement(database, normalized.decode("utf-8", "replace"))
        lines = database.read_only(statement).split(b"\n")
    except StoreError as error:
        raise _simplify_error(error) from None
    rows = (jsontext.loads(line) for line in itertools.islice(lines, 2, None) if line)
    return QueryResult(names=jsontext.loads(lines[0]), types=jsontext.loads(lines[1]), rows=rows)


def _build_statement(database: Database, query: str) -> str:
    """Return the SELECT that is run for a query in normal form."""
    if query == "SHOW TABLES":
        return f"SELECT arrayJoin({list(VIEWS)}) AS name"
    for view in VIEWS:
        if query == f"DESCRIBE TABLE {view}":
            is_the_view = f"database = currentDatabase() AND table = '{view}_view'"
            return f"SELECT name, type FROM system.columns WHERE {is_the_view} ORDER BY position"
    if not re.match(r"\(*(?:SELECT|WITH) ", query):
        raise PlayheadError(f"{_SCOPE} It takes one SELECT, SHOW TABLES, or DESCRIBE of one of those views.")

    tokens = _TOKEN.findall(query)
    _check_tokens(tokens, _get_forbidden_names(database))

    # The views are named NAME_view in the database, and the tables behind them have the short names.
    [(database_name,)] = database.query("SELECT currentDatabase()")
    quoted_name = sql_identifier(database_name.decode())
    aliases = [f"{view} AS (SELECT * FROM {quoted_name}.{view}_view)" for view in VIEWS if view in tokens]
    statement = f"SELECT * FROM ({query})"
    if aliases:
        return f"WITH {', '.join(aliases)} {statement}"
    return statement


def _get_forbidden_names(database: Database) -> _ForbiddenNames:
    names_by_kind = defaultdict[bytes, set[str]](set)
    forbidden_functions = set()
    for kind, encoded_name, is_built_in in database.query(_LIST_NAMES):
        name = encoded_name.decode()
        names_by_kind[kind].add(name)
        if kind == b"function" and (not is_built_in or _UNSAFE_FUNCTION.fullmatch(name)):
            forbidden_functions.add(name)
    tables = set()
    if get_confinement(database):
        tables = names_by_kind[b"stored"].difference(VIEWS)
    return _ForbiddenNames(
        functions=forbidden_functions,
        # A name that is also an ordinary function, such as `format`, is judged as that function.
        table_functions=names_by_kind[b"table"] - names_by_kind[b"function"] - _SAFE_TABLE_FUNCTIONS,
        databases=names_by_kind[b"database"],
        tables=tables,
    )


def _check_tokens(tokens: list[str], forbidden: _ForbiddenNames) -> None:
    previous_tokens = ["", *tokens[:-1]]
    next_tokens = [*tokens[1:], ""]
    for previous, token, following in zip(previous_tokens, tokens, next_tokens, strict=True):
        is_string = token.startswith("'")
        is_new_alias = previous == "AS" and following not in ("(", ".")
        if is_string or is_new_alias:
            continue
        if token in _FORBIDDEN_CLAUSES:
            raise PlayheadError(f"{_SCOPE} It takes no {token}. Use --csv or --json to choose the output format.")
        if _leads_outside(token, following, forbidden):
            raise PlayheadError(f"{_SCOPE} {token[:60]} could lead outside it. If that is your own alias, rename it.")


def _leads_outside(token: str, following: str, forbidden: _ForbiddenNames) -> bool:
    name = token.strip('`"').lower()
    if name in forbidden.functions or name in forbidden.tables:
        return True
    if token[0] in '`"' and re.search(r"[./\\:]", name):  # the engine reads a quoted path as a table
        return True
    if following == "(":
        return name in forbidden.table_functions
    return following == "." and name in forbidden.databases


def _simplify_error(error: StoreError) -> PlayheadError:
    """Reduce an error from ClickHouse to its own description of the problem, and add advice."""
    match = re.search(r"DB::Exception: (?!Code)(.*)", str(error))
    if not match:
        return error
    clickhouse_message = match[1]
    problem = _ERROR_TRAILER.split(clickhouse_message)[0].rstrip(". ")
    sentences = [f"the query failed: {problem}."]
    if suggestion := re.search(r"Maybe you meant:? \[([^\]]*)\]", clickhouse_message):
        sentences.append(f"Did you mean {suggestion[1]}?")
    if "exceeded" in problem:
        sentences.append("Add a LIMIT, or select fewer columns.")
    else:
        sentences.append("SHOW TABLES and DESCRIBE list the views and their columns.")
    return PlayheadError(" ".join(sentences))
