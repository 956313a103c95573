"""Compute figures over many runs: for causes, tools, gates, models, modules and routes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict

from playhead.analysis.versions import version_title
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import KnownTotals, RunSummary
from playhead.schemas.stats import (
    MAX_MALFORMED_RATE,
    CallFigures,
    CallStats,
    CauseStats,
    GateStats,
    PassRate,
    Reason,
    RouteStats,
    RunStats,
    RunTotals,
    Stats,
    TargetStats,
    ToolStats,
)
from playhead.store import filters
from playhead.store.call_filters import (
    ATTEMPTS,
    CHECK_OUTCOMES,
    GATE_NAME,
    MODEL_OUTCOMES,
    ROUTE_REASON,
    RULED_OUT,
    TOOL_OUTCOMES,
    without_numbers,
)
from playhead.store.confinement import confine
from playhead.store.database import Database, Row, from_microseconds
from playhead.store.filters import (
    ALL_MODEL_CALLS,
    CURRENT_STATUS,
    GATE_CHECKS,
    IS_EMBEDDING,
    LAST_TARGET,
    LIVE_RUNS,
    LIVE_RUNS_WITH_A_CAUSE,
    MODEL_CALLS,
    MODEL_NAME,
    START,
    Conditions,
    RunFilter,
    Scope,
)
from playhead.store.read import get_version_texts

_Number = TypeVar("_Number", int, float)

MAX_ROWS = 1000
_MAX_REASONS_PER_ROUTE = 12

_CHOSEN_TARGETS = f"""(
    SELECT *, {ROUTE_REASON} AS reason, {LAST_TARGET} AS target FROM {ALL_MODEL_CALLS} WHERE rule != ''
)"""
_RULED_OUT_TARGETS = f"""(
    SELECT *, candidate.1 AS target, candidate.2 AS reason FROM {ALL_MODEL_CALLS} ARRAY JOIN {RULED_OUT} AS candidate
    WHERE rule != ''
)"""


@dataclass(frozen=True)
class StatsFilter(Scope):
    """Which figures to compute."""

    by: str = ""
    """The key of a tag by which to split every list."""
    limit: int = 50
    parts: Sequence[str] = ()
    """The names of the lists to fill. The others stay empty."""


def get_stats(database: Database, wanted: StatsFilter) -> Stats:
    """Compute the lists of figures that the filter asks for."""
    if not 1 <= wanted.limit <= MAX_ROWS:
        raise PlayheadError(f"limit must be from 1 to {MAX_ROWS}. Use --tag or --since to see other rows.")
    if "=" in wanted.by:
        key = wanted.by.partition("=")[0]
        raise PlayheadError(f"`by` takes a tag's key, such as '{key}'. To keep only one of its values, use `tag`.")
    filters.check_length(wanted.tags, wanted.by)

    queries = _StatsQueries(database, wanted)
    return Stats(
        by=wanted.by or None,
        runs=queries.runs(),
        causes=queries.causes(),
        tools=queries.tools(),
        gates=queries.gates(),
        models=queries.models(),
        modules=queries.modules(),
        routes=queries.routes(),
        targets=queries.targets(),
        shortened=queries.shortened,
    )


def _real_rows(scope: Scope) -> Conditions:
    """Select what the lists of runs and calls have for this scope with `real`."""
    return Conditions().matching_calls(RunFilter(**vars(scope.scope()), real=True))


class _StatsQueries:
    """Runs the query for each list of `Stats`, all with the same filter."""

    def __init__(self, database: Database, wanted: StatsFilter) -> None:
        self.shortened: list[str] = []
        # The conditions apply to both runs and calls, which have their run's id in different columns.
        self._database = confine(database, wanted.project)
        self._wanted = wanted
        self._where = _real_rows(replace(wanted, project=""))
        key = self._where.bind_text(wanted.by)
        self._tag_value = f"if({key} != '' AND mapContains(tags, {key}), tags[{key}], NULL)"

    def runs(self) -> list[RunStats]:
        columns = f"count(), sumMap(map(toString({CURRENT_STATUS}), 1)), {PASS_RATE_OF_RUNS}"
        return [
            RunStats(tag, runs, _decode_keys(statuses), parse_pass_rate(pass_counts))
            for tag, runs, statuses, pass_counts in self._query("runs", columns, LIVE_RUNS)
        ]

    def causes(self) -> list[CauseStats]:
        columns = "count(), toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)), argMax(summary, (ts, id))"
        causes = []
        for tag, runs, first, last, summary in self._query("causes", columns, LIVE_RUNS_WITH_A_CAUSE, ["cause"]):
            latest = jsontext.decode(summary, RunSummary)
            assert latest.cause
            causes.append(
                CauseStats(tag, runs, from_microseconds(first), from_microseconds(last), latest.id, latest.cause)
            )
        return causes

    def tools(self) -> list[ToolStats]:
        columns = "tool.1, " + ", ".join(f"sum({count})" for count in TOOL_OUTCOMES.values())
        source = f"{LIVE_RUNS} ARRAY JOIN tools AS tool"
        return [_parse_tool_stats(row) for row in self._query("tools", columns, source, ["tool.1"], "sum(tool.2)")]

    def gates(self) -> list[GateStats]:
        columns = f"{GATE_NAME} AS name, count(), countIf({CHECK_OUTCOMES['passed']})"
        return [
            GateStats(tag, name.decode(), checks, passed, _divide(passed, checks))
            for tag, name, checks, passed in self._query("gates", columns, GATE_CHECKS, ["name"])
        ]

    def models(self) -> list[CallStats]:
        rows = self._query("models", f"{MODEL_NAME} AS name, {FIGURES}", MODEL_CALLS, ["name"])
        return [
            CallStats(**asdict(parse_figures(figures, tag)), name=name.decode() or None) for tag, name, *figures in rows
        ]

    def modules(self) -> list[CallStats]:
        """Group calls by module, and group calls with no module by the version of their prompt."""
        columns = f"module, if(module = '', setup, '') AS unlabelled, {FIGURES}"
        rows = self._query("modules", columns, MODEL_CALLS, ["module", "unlabelled"])
        texts = get_version_texts(self._database, list({version.decode() for _, _, version, *_ in rows if version}))
        titles = {version_id: version_title(text) for version_id, text in texts.items()}
        return [
            CallStats(
                **asdict(parse_figures(figures, tag)),
                name=module.decode() or None,
                version=version.decode() or None,
                title=titles.get(version.decode()),
            )
            for tag, module, version, *figures in rows
        ]

    def routes(self) -> list[RouteStats]:
        columns = f"rule, countIf({MODEL_OUTCOMES['retried']}), countIf({MODEL_OUTCOMES['fallback']}), {FIGURES}"
        source = f"(SELECT * FROM {MODEL_CALLS} WHERE rule != '')"
        return [
            RouteStats(
                **asdict(parse_figures(figures, tag)), route=route.decode(), retried=retried, fallbacks=fallbacks
            )
            for tag, route, retried, fallbacks, *figures in self._query("routes", columns, source, ["rule"])
        ]

    def targets(self) -> list[TargetStats]:
        rows = self._query("targets", f"rule, target, {FIGURES}", ATTEMPTS, ["rule", "target"])
        return [
            TargetStats(**asdict(parse_figures(figures, tag)), route=route.decode(), target=target.decode())
            for tag, route, target, *figures in rows
        ]

    def _query(
        self, name: str, columns: str, source: str, keys: Sequence[str] = (), size: str = "count()"
    ) -> list[Row]:
        """Group a source by the tag's value and by `keys`, and return the groups that are largest by `size`.

        Each row starts with the tag's value, followed by `columns`.
        """
        if self._wanted.parts and name not in self._wanted.parts:
            return []
        limit = self._wanted.limit
        group = ", ".join(["tag", *keys])
        rows = self._database.query(
            f"SELECT {self._tag_value} AS tag, {columns} FROM {source} WHERE {self._where} "
            f"GROUP BY {group} ORDER BY {size} DESC, {group} LIMIT {limit + 1}",
            self._where.parameters,
        )
        if len(rows) > limit:
            self.shortened.append(name)
        return [(None if tag is None else tag.decode(), *rest) for tag, *rest in rows[:limit]]


def _decode_keys(counts: dict[bytes, int]) -> dict[str, int]:
    return {key.decode(): count for key, count in counts.items()}


def _parse_tool_stats(row: Row) -> ToolStats:
    tag, name, calls, malformed, returned, failed, recovered = row
    malformed_rate = _divide(malformed, calls)
    return ToolStats(
        tag=tag,
        name=name.decode(),
        calls=calls,
        malformed=malformed,
        returned=returned,
        failed=failed,
        recovered=recovered,
        malformed_rate=malformed_rate,
        failed_rate=_divide(failed, returned),
        recovered_rate=_divide(recovered, failed),
        flagged=malformed_rate is not None and malformed_rate > MAX_MALFORMED_RATE,
    )


def _divide(part: int, whole: int) -> float | None:
    if not whole:
        return None
    return part / whole


# Pass rates

PASS_RATE_OF_RUNS = "[countIf(ifNull(passed, false)), countIf(passed IS NOT NULL)]"
"""The SQL column that `parse_pass_rate` reads, for a group of runs."""

PASS_RATE_OF_CALLS = "[uniqExactIf(run, ifNull(passed, false)), uniqExactIf(run, passed IS NOT NULL)]"
"""The same for a group of calls, in which each run counts once."""


def parse_pass_rate(counts: Sequence[int]) -> PassRate:
    passed, scored = counts
    return PassRate(passed, scored, _divide(passed, scored))


# The figures of a group of runs

RUN_TOTALS = f"""
    count() AS run_count,
    countIf(cost_usd IS NULL),
    sum(known_input_tokens),
    sum(known_output_tokens),
    round(sum(known_cost_usd), 12) AS known_cost,
    {PASS_RATE_OF_RUNS} AS pass_counts,
    min({START}),
    max({START} + toInt64(duration_ms * 1000)) AS last_seen
"""
"""The SQL columns that `parse_run_totals` reads."""


def parse_run_totals(row: Row) -> RunTotals:
    """Build the figures of a group of runs from the values of `RUN_TOTALS`."""
    runs, runs_without_cost, input_tokens, output_tokens, known_cost, pass_counts, first_seen, last_seen = row
    return RunTotals(
        runs=runs,
        cost_usd=None if runs_without_cost else known_cost,
        at_least=KnownTotals(input_tokens, output_tokens, known_cost),
        pass_rate=parse_pass_rate(pass_counts),
        first_seen=from_microseconds(first_seen),
        last_seen=from_microseconds(last_seen),
    )


# The figures of a group of model calls

IS_BILLED = "ifNull(status, 0) < 300"  # as in `Step.is_billed`
MEDIAN_LATENCY = f"quantileExactLowIf(0.5)(latency_ms, {MODEL_OUTCOMES['ok']})"

FIGURES = f"""
    count(),
    countIf({MODEL_OUTCOMES["error"]}),
    countIf({MODEL_OUTCOMES["abandoned"]}),
    {MEDIAN_LATENCY},
    quantilesExactIf(0.95, 0.99)(assumeNotNull(latency_ms), {MODEL_OUTCOMES["ok"]} AND latency_ms IS NOT NULL),
    countIf({IS_BILLED}),
    countIf({IS_BILLED} AND input_tokens IS NOT NULL),
    sumIf(ifNull(input_tokens, 0), {IS_BILLED}),
    countIf({IS_BILLED} AND (output_tokens IS NOT NULL OR {IS_EMBEDDING})),
    sumIf(ifNull(output_tokens, 0), {IS_BILLED}),
    countIf({IS_BILLED} AND cost_usd IS NOT NULL),
    sumIf(ifNull(cost_usd, 0), {IS_BILLED}),
    {PASS_RATE_OF_CALLS}
"""
"""The SQL columns that `parse_figures` reads."""


class _FigureColumns(NamedTuple):
    """The values of `FIGURES`, in the same order."""

    calls: int
    errors: int
    abandoned: int
    median_ms: float | None
    p95_and_p99_ms: Sequence[float]
    billed_calls: int
    calls_with_input_tokens: int
    input_tokens: int
    calls_with_output_tokens: int
    output_tokens: int
    calls_with_cost: int
    cost_usd: float
    pass_counts: Sequence[int]


def parse_figures(row: Row, tag: str | None = None) -> CallFigures:
    """Build the figures of a group of calls from the values of `FIGURES`."""
    columns = _FigureColumns(*row)
    known = KnownTotals(columns.input_tokens, columns.output_tokens, round(columns.cost_usd, 12))
    successes = columns.calls - columns.errors - columns.abandoned

    median_ms = p95_ms = p99_ms = None
    if successes and columns.median_ms is not None:
        median_ms = columns.median_ms
        p95_ms, p99_ms = columns.p95_and_p99_ms

    def total_if_complete(total: _Number, calls_with_figure: int) -> _Number | None:
        """Return the total if every billed call contributed to it, and otherwise None."""
        if columns.billed_calls and calls_with_figure == columns.billed_calls:
            return total
        return None

    return CallFigures(
        tag=tag,
        calls=columns.calls,
        errors=columns.errors,
        abandoned=columns.abandoned,
        success_rate=_divide(successes, columns.calls),
        median_ms=median_ms,
        p95_ms=p95_ms,
        p99_ms=p99_ms,
        input_tokens=total_if_complete(known.input_tokens, columns.calls_with_input_tokens),
        output_tokens=total_if_complete(known.output_tokens, columns.calls_with_output_tokens),
        cost_usd=total_if_complete(known.cost_usd, columns.calls_with_cost),
        at_least=known,
        pass_rate=parse_pass_rate(columns.pass_counts),
    )


# The reasons for routing decisions


def get_choice_reasons(database: Database, scope: Scope) -> list[Reason]:
    """Return each route's most common reasons for sending calls where it did."""
    return _count_reasons(database, _CHOSEN_TARGETS, _real_rows(scope))


def get_exclusion_reasons(database: Database, scope: Scope) -> list[Reason]:
    """Return each route's most common reasons for ruling out a candidate."""
    return _count_reasons(database, _RULED_OUT_TARGETS, _real_rows(scope))


def count_calls_by_policy(database: Database, scope: Scope) -> dict[str, int]:
    """Return how many of the real model calls each routing policy decided."""
    where = _real_rows(scope).add("policy != ''")
    sql = f"SELECT policy, count() FROM {ALL_MODEL_CALLS} WHERE {where} GROUP BY policy"
    return {policy.decode(): calls for policy, calls in database.query(sql, where.parameters)}


def _count_reasons(database: Database, source: str, where: Conditions) -> list[Reason]:
    rows = database.query(
        "SELECT rule, target, argMax(reason, ts), count() AS calls, argMax(run, (ts, id)), argMax(id, (ts, id)) "
        f"FROM {source} WHERE {where} GROUP BY rule, target, {without_numbers('reason')} "
        f"ORDER BY rule, calls DESC, target LIMIT {_MAX_REASONS_PER_ROUTE} BY rule",
        where.parameters,
    )
    return [
        Reason(route.decode(), target.decode() or None, reason.decode(), calls, run.decode(), step.decode())
        for route, target, reason, calls, run, step in rows
    ]
