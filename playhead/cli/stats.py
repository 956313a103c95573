"""`playhead versions`.

`playhead stats`.

`playhead sql`.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, LimitOption, SinceOption, TagsOption
from playhead.render.terminal import harmless, out, out_json, say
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
    from playhead.cli.stored import open_store
    from playhead.formats.files import check_writable, replacing
    from playhead.render.terminal import csv_lines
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
    from playhead.formats.files import unicode_encoding
    from playhead.store.user_sql import LONGEST_QUERY

    data = sys.stdin.buffer.read(4 * LONGEST_QUERY + 8)
    try:
        return data.decode(unicode_encoding(data[:4]))
    except UnicodeError:
        raise PlayheadError("the query is not UTF-8. Save it as that.") from None


def _print_table(result: "QueryResult") -> None:
    from playhead.analysis.formatting import clipped
    from playhead.render.terminal import table
    from playhead.schemas import jsontext

    def cell(value: object, is_last: bool) -> str:
        text = "NULL" if value is None else value if isinstance(value, str) else jsontext.dumps(value).decode()
        return text[:1000] if is_last else clipped(text, _WIDEST_CELL)

    rows = [result.names, *itertools.islice(result.rows, _MOST_SHOWN)]
    out(table([[cell(value, place == len(row)) for place, value in enumerate(row, 1)] for row in rows]))
    if more := sum(1 for _ in result.rows):
        say(f"and {more:,} more rows, which --csv or --json prints")


if TYPE_CHECKING:
    from playhead.schemas.stats import CallFigures, CallStats, Stats

_Section = tuple[Sequence[str], list[tuple[str | None, Sequence[str]]]]  # its heading, and each row with its tag
_CALL_COLUMNS = ("CALLS", "ERRORS", "LEFT", "MEDIAN", "P95", "TOKENS", "COST")


def stats(
    by: Annotated[str, typer.Option(metavar="KEY", help="Split every figure by this tag.")] = "",
    tag: TagsOption = None,
    since: SinceOption = "",
    limit: LimitOption = 50,
    as_json: AsJsonOption = False,
) -> None:
    """Print figures by cause, tool, gate, model, module and route."""
    from playhead.cli.stored import open_store
    from playhead.render.terminal import table
    from playhead.store.stats import StatsFilter, get_stats

    with open_store() as database:
        found = get_stats(database, StatsFilter(tag or (), since, by, limit))
    if as_json:
        out_json(found)
        return
    tables = [
        table([(*[by.upper()] * bool(by), *head), *((*[_shown(value)] * bool(by), *row) for value, row in rows)])
        for head, rows in _sections(found)
        if rows
    ]
    if tables:
        out("\n\n".join(tables))
    else:
        say("No run matches." if tag or since else "No run has been recorded yet. Try `playhead demo`.")
    if found.shortened:
        say(f"\nThere are more {', '.join(found.shortened)}: raise --limit.")


def _shown(tag: str | None) -> str:
    return "(none)" if tag is None else tag[:40]


def _sections(found: "Stats") -> Iterator[_Section]:
    from playhead.analysis.formatting import share
    from playhead.render.terminal import local_time
    from playhead.schemas.stats import MALFORMED_LIMIT

    statuses = ("clean", "recovered", "degraded", "incomplete", "failed", "running")
    yield (
        ("RUNS", *map(str.upper, statuses)),
        [(one.tag, [f"{n:,}" for n in (one.runs, *(one.statuses.get(s, 0) for s in statuses))]) for one in found.runs],
    )
    yield (
        ("CAUSE", "RUNS", "LAST SEEN", "KIND", "LATEST"),
        [
            (
                one.tag,
                (one.cause.signature, f"{one.runs:,}", local_time(one.last_seen), one.cause.kind, one.cause.message),
            )
            for one in found.causes
        ],
    )
    tools = []
    for tool in found.tools:
        shares = (
            share(tool.malformed, tool.calls),
            share(tool.failed, tool.returned),
            share(tool.recovered, tool.failed),
        )
        flag = f"over {MALFORMED_LIMIT:.0%} malformed: check its description and schema" * tool.flagged
        tools.append((tool.tag, (tool.name[:50] or "(unnamed)", f"{tool.calls:,}", *shares, flag)))
    yield ("TOOL", "CALLS", "MALFORMED", "FAILED", "RECOVERED", ""), list(tools)
    yield ("GATE", "PASSED"), [(gate.tag, (gate.name[:50], share(gate.passed, gate.checks))) for gate in found.gates]
    yield ("MODEL", *_CALL_COLUMNS, ""), [(one.tag, _call_row(one, "(unnamed)")) for one in found.models]
    yield ("MODULE", *_CALL_COLUMNS, ""), [(one.tag, _call_row(one, "(no prompt)")) for one in found.modules]
    yield (
        ("ROUTE", *_CALL_COLUMNS, "RETRIED", "FELL BACK"),
        [(one.tag, (one.route[:50], *_figures(one), f"{one.retried:,}", f"{one.fallbacks:,}")) for one in found.routes],
    )
    yield (
        ("ROUTE", "TARGET", "ATTEMPTS", *_CALL_COLUMNS[1:]),
        [(one.tag, (one.route[:50], one.target[:50], *_figures(one))) for one in found.targets],
    )


def _call_row(one: "CallStats", nameless: str) -> Sequence[str]:
    return (one.name or one.version or nameless)[:50], *_figures(one), one.title or ""


def _figures(one: "CallFigures") -> Sequence[str]:
    from playhead.analysis import formatting as wording
    from playhead.schemas.runs import Usage

    return (
        *(f"{one.calls:,}", f"{one.errors:,}", f"{one.abandoned:,}"),
        *(wording.duration(one.median_ms), wording.duration(one.p95_ms)),
        wording.total_tokens(Usage(one.input_tokens, one.output_tokens), one.at_least),
        wording.total_cost(one.cost_usd, one.at_least),
    )


if TYPE_CHECKING:
    from playhead.schemas.stats import Version, VersionDetail


def versions(
    name: Annotated[str, typer.Argument(metavar="VERSION", help="Show this one's diff to the one before.")] = "",
    module: Annotated[str, typer.Option("--module", metavar="NAME", help="Only this module's.")] = "",
    limit: LimitOption = 50,
    as_json: AsJsonOption = False,
) -> None:
    """List the versions of system prompts and tools."""
    from playhead.cli.stored import open_store
    from playhead.store.versions import get_version, list_versions

    with open_store() as database:
        found = get_version(database, name) if name else list_versions(database, module, limit)
    if as_json:
        out_json({"versions": found} if isinstance(found, list) else found)
    elif not isinstance(found, list):
        out(_detail(found))
    elif found:
        out(_table(found))
    else:
        say(f"No recorded call{f' of the module {module}' * bool(module)} has a system prompt or tools.")


def _table(listed: "list[Version]") -> str:
    from playhead.render.terminal import local_time, table

    rows = [("VERSION", "FIRST SEEN", "CALLS", "MODULE", "AFTER", "WHAT")]
    for one in listed:
        before, what = f"{one.previous}{'?' * one.guess}" if one.previous else "", "; ".join(one.changes) or one.title
        rows.append((one.id, local_time(one.first_seen), f"{one.calls:,}", ", ".join(one.modules)[:40], before, what))
    return table(rows)


def _detail(version: "VersionDetail") -> str:
    from playhead.analysis.formatting import counted
    from playhead.render.terminal import local_time

    of = f" of {', '.join(version.modules)}" if version.modules else ""
    used = f"first seen {local_time(version.first_seen)} in step {version.first_step}, {counted(version.calls, 'call')}"
    lines = [f"version {version.id}{of}: {used}"]
    if version.previous:
        why = " (the latest that is much like it)" if version.guess else ""
        lines += [f"  after {version.previous}{why}: {'; '.join(version.changes)}", "", version.diff]
    else:
        tools = (f"tool {tool.name}: {tool.description}" for tool in version.tools)
        lines += ["  no earlier version is like it", "", *filter(None, [version.system]), *tools]
    return "\n".join(lines)
