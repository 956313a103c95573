"""The commands that look across all runs: `stats` and `sql`."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.inputs import open_store, stored_id
from playhead.cli.options import (
    AsJsonOption,
    ProjectOption,
    SessionOption,
    SinceOption,
    TagsOption,
    UntilOption,
    UserOption,
)
from playhead.formats.files import atomic_write, check_writable, decode_text
from playhead.render.terminal import csv_lines, escape_controls, print_json, print_message, print_result
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.store.user_sql import QueryResult

_MAX_TABLE_ROWS = 1000
_BYTE_ORDER_MARK = "\ufeff"


def stats(
    by: Annotated[str, typer.Option(metavar="KEY", help="Split every row by the values of this tag.")] = "",
    tag: TagsOption = None,
    user: UserOption = "",
    session: SessionOption = "",
    project: ProjectOption = "",
    since: SinceOption = "",
    until: UntilOption = "",
    limit: Annotated[
        int, typer.Option(metavar="N", help="Print this many of each table's largest rows, up to 1,000.")
    ] = 50,
    as_json: AsJsonOption = False,
) -> None:
    """Print statistics on failures, tools, models and routes.

    The tables cover run statuses, causes, tools, gates, models, modules, routes and their targets. Replays do not
    count, and the trials of experiments count only with `--tag experiment`. To see what each judge has cost, use
    `--tag playhead.judge --by playhead.judge`.

    A pass rate is the runs that passed, of those whose scores give a verdict. A run counts once in each row. It counts
    for a target only if that target got the last attempt of one of its calls.

    Latencies are those of successful calls. A call is cancelled if its client disconnected or its run was stopped,
    and it then does not count as an error. --json prints the same as `GET /api/stats`, where such calls are
    `abandoned`.
    """
    from playhead.render.stats_text import format_stats
    from playhead.store.stats import StatsFilter, get_stats

    wanted = StatsFilter(
        tag or (), since, by, limit, until=until, user=stored_id(user), session=stored_id(session), project=project
    )
    with open_store() as store:
        statistics = store.read(get_stats, wanted)
    if as_json:
        print_json(statistics)
        return

    if tables := format_stats(statistics, by):
        print_result(tables)
    elif not wanted.is_everything:
        print_message("No run matches.")
    else:
        print_message("No run has been recorded yet. Try `playhead demo`.")
    if statistics.shortened:
        print_message(f"\nThere are more {', '.join(statistics.shortened)}. Raise --limit to see them.")


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT statement, or `-` to read it from stdin.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all rows as CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print `columns` and all `rows` as JSON.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the CSV to this file, with a byte order mark for Excel."
        ),
    ] = None,
) -> None:
    """Run a read-only SQL query on the recorded data.

    The views are `runs`, `steps`, `messages`, `tool_calls` and `scores`. Playhead prints the first 1,000 rows as a
    table.

    The CSV is safe to open in a spreadsheet: text that looks like a formula gets a `'` in front. So does such text
    after a semicolon, a tab or a line break, because some spreadsheets start a new cell there. The dash of a plain
    list item is left alone. Use --json to get every text unchanged.
    """
    from playhead.store.user_sql import run_query

    if as_json and (as_csv or output):
        raise PlayheadError("--json cannot be combined with --csv or -o, which write CSV. Choose one format.")
    if output:
        check_writable(output)
    if query == "-":
        query = _read_query_from_stdin()

    with open_store() as store:
        result = store.read(run_query, query)
    if output:
        _write_csv(result, output)
    elif as_csv:
        _print_csv(result)
    elif as_json:
        _print_as_json(result)
    else:
        _print_table(result)


def _read_query_from_stdin() -> str:
    from playhead.store.user_sql import MAX_QUERY_BYTES

    # Read just enough to notice a query that is too long: a character takes up to four bytes.
    data = sys.stdin.buffer.read(4 * MAX_QUERY_BYTES + 8)
    return decode_text(data, "the query")


def _result_as_csv(result: "QueryResult") -> Iterator[str]:
    return csv_lines(itertools.chain([result.names], result.rows))


def _write_csv(result: "QueryResult", path: Path) -> None:
    with atomic_write(path, 0o600) as file:
        file.write(_BYTE_ORDER_MARK.encode())  # without it, Excel guesses the encoding
        file.writelines(line.encode() for line in _result_as_csv(result))


def _print_csv(result: "QueryResult") -> None:
    lines = _result_as_csv(result)
    if sys.stdout.isatty():
        lines = map(escape_controls, lines)
    sys.stdout.buffer.writelines(line.encode() for line in lines)


def _print_as_json(result: "QueryResult") -> None:
    columns = [{"name": name, "type": type_} for name, type_ in zip(result.names, result.types, strict=True)]
    rows = [dict(zip(result.names, row, strict=True)) for row in result.rows]
    print_json({"columns": columns, "rows": rows})


def _print_table(result: "QueryResult") -> None:
    from playhead.render.stats_text import format_query_table

    print_result(format_query_table(result.names, itertools.islice(result.rows, _MAX_TABLE_ROWS)))
    remaining = sum(1 for _ in result.rows)
    if remaining:
        print_message(f"There are {remaining:,} more rows. Add --csv or --json to get them all.")
