"""`playhead stats`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, LimitOption, SinceOption, TagsOption
from playhead.cli.terminal import out, out_json, say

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
    from playhead.cli.tables import table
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
    from playhead.analysis.wording import share
    from playhead.cli.tables import local_time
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
    from playhead.analysis import wording
    from playhead.schemas.runs import Usage

    return (
        *(f"{one.calls:,}", f"{one.errors:,}", f"{one.abandoned:,}"),
        *(wording.duration(one.median_ms), wording.duration(one.p95_ms)),
        wording.total_tokens(Usage(one.input_tokens, one.output_tokens), one.at_least),
        wording.total_cost(one.cost_usd, one.at_least),
    )
