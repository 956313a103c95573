"""`playhead sql`."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption
from playhead.cli.terminal import harmless, out, out_json, say
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.store.user_sql import QueryResult

_MOST_SHOWN, _WIDEST_CELL = 1000, 60


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT, or - to read it from standard input.")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")] = False,
    as_json: AsJsonOption = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write that CSV here.")] = None,
) -> None:
    """Query the views runs, steps, messages and tool_calls. It changes nothing."""
    from playhead.cli.csv_text import csv_lines
    from playhead.cli.stored import open_store
    from playhead.schemas.files import check_writable, replacing
    from playhead.store.user_sql import run_query

    if as_json and (as_csv or output):
        raise PlayheadError("--csv and -o write CSV. Drop them or --json.")
    if output:
        check_writable(output)
    text = _typed() if query == "-" else query
    with open_store() as database:
        result = run_query(database, text)
    lines = csv_lines(itertools.chain([result.names], result.rows))
    if output:
        with replacing(output, 0o600) as file:
            file.writelines(line.encode() for line in itertools.chain("\ufeff", lines))  # or Excel guesses the encoding
    elif as_csv:
        sys.stdout.buffer.writelines((harmless(line) if sys.stdout.isatty() else line).encode() for line in lines)
    elif as_json:
        columns = [{"name": name, "type": kind} for name, kind in zip(result.names, result.types, strict=True)]
        out_json({"columns": columns, "rows": [dict(zip(result.names, row, strict=True)) for row in result.rows]})
    else:
        _print_table(result)


def _typed() -> str:
    from playhead.schemas.files import unicode_encoding
    from playhead.store.user_sql import LONGEST_QUERY

    data = sys.stdin.buffer.read(4 * LONGEST_QUERY + 8)
    try:
        return data.decode(unicode_encoding(data[:4]))
    except UnicodeError:
        raise PlayheadError("the query is not UTF-8. Save it as that.") from None


def _print_table(result: "QueryResult") -> None:
    from playhead.analysis.wording import clipped
    from playhead.cli.tables import table
    from playhead.schemas import jsontext

    def cell(value: object, is_last: bool) -> str:
        text = "NULL" if value is None else value if isinstance(value, str) else jsontext.dumps(value).decode()
        return text[:1000] if is_last else clipped(text, _WIDEST_CELL)

    rows = [result.names, *itertools.islice(result.rows, _MOST_SHOWN)]
    out(table([[cell(value, place == len(row)) for place, value in enumerate(row, 1)] for row in rows]))
    if more := sum(1 for _ in result.rows):
        say(f"and {more:,} more rows, which --csv or --json prints")
