"""Formats what `playhead stats` and `playhead sql` print."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from playhead.analysis import formatting
from playhead.render.terminal import format_local_time, format_table
from playhead.schemas import jsontext
from playhead.schemas.stats import (
    MAX_MALFORMED_RATE,
    CallFigures,
    CallStats,
    CauseStats,
    GateStats,
    PassRate,
    RouteStats,
    RunStats,
    Stats,
    TargetStats,
    ToolStats,
)
from playhead.schemas.steps import Usage

_STATUSES = ("clean", "recovered", "degraded", "incomplete", "failed", "running")
_CALL_COLUMNS = ("ERRORS", "CANCELLED", "MEDIAN", "P95", "TOKENS", "COST", "RUNS PASSED")

_MAX_NAME_LENGTH = 50
_MAX_LABEL_LENGTH = 40
_MAX_CELL_LENGTH = 60
_MAX_LAST_CELL_LENGTH = 1000


class _Tagged(Protocol):
    """A row of statistics, which has the value of the tag that `--by` names."""

    @property
    def tag(self) -> str | None: ...


_Row = TypeVar("_Row", bound=_Tagged)


def format_stats(stats: Stats, by: str) -> str:
    """Return a table for each list of statistics that has rows. `by` is the tag that splits the rows, if any."""

    def table(headings: Sequence[str], rows: Sequence[_Row], cells: Callable[[_Row], list[str]]) -> str:
        if not rows:
            return ""
        if not by:
            return format_table([headings, *map(cells, rows)])
        tagged_rows = [[_format_tag(row.tag), *cells(row)] for row in rows]
        return format_table([[by.upper(), *headings], *tagged_rows])

    tables = [
        table(["RUNS", *map(str.upper, _STATUSES), "PASSED"], stats.runs, _run_cells),
        table(["CAUSE", "RUNS", "LAST SEEN", "KIND", "LATEST MESSAGE"], stats.causes, _cause_cells),
        table(["TOOL", "CALLS", "MALFORMED", "FAILED", "RECOVERED", ""], stats.tools, _tool_cells),
        table(["GATE", "PASSED"], stats.gates, _gate_cells),
        table(["MODEL", "CALLS", *_CALL_COLUMNS, ""], stats.models, lambda row: _named_cells(row, "(unnamed)")),
        table(["MODULE", "CALLS", *_CALL_COLUMNS, ""], stats.modules, lambda row: _named_cells(row, "(no prompt)")),
        table(["ROUTE", "CALLS", *_CALL_COLUMNS, "RETRIED", "FELL BACK"], stats.routes, _route_cells),
        table(["ROUTE", "TARGET", "ATTEMPTS", *_CALL_COLUMNS], stats.targets, _target_cells),
    ]
    return "\n\n".join(filter(None, tables))


def _format_tag(value: str | None) -> str:
    if value is None:
        return "(none)"
    return value[:_MAX_LABEL_LENGTH]


def _format_pass_rate(pass_rate: PassRate) -> str:
    return formatting.format_share(pass_rate.passed, pass_rate.scored)


def _run_cells(row: RunStats) -> list[str]:
    counts = [row.runs, *(row.statuses.get(status, 0) for status in _STATUSES)]
    return [*(f"{count:,}" for count in counts), _format_pass_rate(row.pass_rate)]


def _cause_cells(row: CauseStats) -> list[str]:
    cause = row.cause
    return [cause.signature, f"{row.runs:,}", format_local_time(row.last_seen), cause.kind, cause.message]


def _tool_cells(row: ToolStats) -> list[str]:
    advice = ""
    if row.flagged:
        advice = f"over {MAX_MALFORMED_RATE:.0%} malformed: check its description and schema"
    return [
        row.name[:_MAX_NAME_LENGTH] or "(unnamed)",
        f"{row.calls:,}",
        formatting.format_share(row.malformed, row.calls),
        formatting.format_share(row.failed, row.returned),
        formatting.format_share(row.recovered, row.failed),
        advice,
    ]


def _gate_cells(row: GateStats) -> list[str]:
    return [row.name[:_MAX_NAME_LENGTH], formatting.format_share(row.passed, row.checks)]


def _named_cells(row: CallStats, placeholder: str) -> list[str]:
    """Return the cells of a model or a module. Calls with no module are grouped by their prompt version."""
    name = row.name or row.version or placeholder
    return [name[:_MAX_NAME_LENGTH], *_call_cells(row), row.title or ""]


def _route_cells(row: RouteStats) -> list[str]:
    return [row.route[:_MAX_NAME_LENGTH], *_call_cells(row), f"{row.retried:,}", f"{row.fallbacks:,}"]


def _target_cells(row: TargetStats) -> list[str]:
    return [row.route[:_MAX_NAME_LENGTH], row.target[:_MAX_NAME_LENGTH], *_call_cells(row)]


def _call_cells(row: CallFigures) -> list[str]:
    return [
        f"{row.calls:,}",
        f"{row.errors:,}",
        f"{row.abandoned:,}",
        formatting.format_duration(row.median_ms),
        formatting.format_duration(row.p95_ms),
        formatting.format_total_tokens(Usage(row.input_tokens, row.output_tokens), row.at_least),
        formatting.format_total_cost(row.cost_usd, row.at_least),
        _format_pass_rate(row.pass_rate),
    ]


def format_query_table(names: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the result of a SQL query as a table, with long values shortened."""
    return format_table([_query_cells(row) for row in [names, *rows]])


def _query_cells(row: Sequence[object]) -> list[str]:
    *texts, last = map(_format_sql_value, row)
    cells = [formatting.shorten(text, _MAX_CELL_LENGTH) for text in texts]
    return [*cells, last[:_MAX_LAST_CELL_LENGTH]]


def _format_sql_value(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return value
    return jsontext.dumps(value).decode()
