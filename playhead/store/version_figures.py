"""Computes each prompt version's figures, and compares them with those of its predecessor.

A version's runs are the real runs that have a step with that version. The conditions here are those of the lists of
runs and calls, so that a link from a figure opens exactly what was counted.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from msgspec.structs import replace

from playhead.analysis.version_measures import FAILED_STATUSES, RunSums, compare_measure, overall_verdict
from playhead.schemas.versions import MeasureName, Version
from playhead.store import filters
from playhead.store.database import Database
from playhead.store.filters import CURRENT_STATUS, MODEL_CALLS, VERSIONED_STEPS, Scope
from playhead.store.stats import parse_pass_rate


class _PerRun(NamedTuple):
    """The SQL for what one run adds to a measure. See `RunSums`."""

    total: str
    counted: str
    unknown: str = "0"


_HAS_ENDED = f"{CURRENT_STATUS} != 'running'"
_MEASURES_OF_RUNS: dict[MeasureName, _PerRun] = {
    "failure_rate": _PerRun(f"has({list(FAILED_STATUSES)}, toString({CURRENT_STATUS}))", _HAS_ENDED),
    "pass_rate": _PerRun("ifNull(passed, false)", "passed IS NOT NULL"),
    "tool_error_rate": _PerRun("arraySum(tool -> tool.5, tools)", "arraySum(tool -> tool.4, tools)"),
    "malformed_rate": _PerRun("arraySum(tool -> tool.3, tools)", "arraySum(tool -> tool.2, tools)"),
    "cost_usd": _PerRun(
        total=f"if({_HAS_ENDED}, ifNull(cost_usd, 0), 0)",
        counted=f"{_HAS_ENDED} AND cost_usd IS NOT NULL",
        unknown=f"{_HAS_ENDED} AND cost_usd IS NULL",
    ),
}
_LATENCY = _PerRun(
    total="sumIf(ifNull(latency_ms, 0), error = '')",
    counted="countIf(error = '' AND latency_ms IS NOT NULL)",
    unknown="countIf(error = '' AND latency_ms IS NULL)",
)


@dataclass
class _VersionUse:
    """What the real runs of one version add up to."""

    runs: int = 0
    calls: int = 0
    model_calls: int = 0
    sums: defaultdict[MeasureName, RunSums] = field(default_factory=lambda: defaultdict(RunSums))


def add_figures(database: Database, versions: Sequence[Version], scope: Scope) -> list[Version]:
    """Give each version its counts, measures and verdict. Only the runs and calls in the scope count, on both sides."""
    version_ids = {version.id for version in versions} | {version.previous for version in versions if version.previous}
    uses = {version_id: _VersionUse() for version_id in version_ids}
    if uses:
        _count_runs(database, uses, scope)
        _count_model_calls(database, uses, scope)
        _count_steps(database, uses, scope)
    return [_with_figures(version, uses) for version in versions]


def _with_figures(version: Version, uses: Mapping[str, _VersionUse]) -> Version:
    use = uses[version.id]
    measures = []
    for name in get_args(MeasureName):
        before = uses[version.previous].sums[name] if version.previous else None
        measures.append(compare_measure(name, before, use.sums[name]))
    passes = use.sums["pass_rate"]
    return replace(
        version,
        calls=use.calls,
        model_calls=use.model_calls,
        runs=use.runs,
        pass_rate=parse_pass_rate([int(passes.totals), int(passes.counts)]),
        measures=tuple(measures),
        verdict=overall_verdict(measures),
    )


def _count_runs(database: Database, uses: Mapping[str, _VersionUse], scope: Scope) -> None:
    where = filters.real_traffic(scope, "id").add("replay_of = ''")
    per_run = ", ".join(_sql_per_run(name, measure) for name, measure in _MEASURES_OF_RUNS.items())
    rows = database.query(
        f"SELECT setup, count(), {', '.join(map(_sql_sums, _MEASURES_OF_RUNS))} "
        f"FROM (SELECT id AS run, {per_run} FROM runs FINAL WHERE {where}) AS r "
        f"JOIN (SELECT DISTINCT run, setup FROM steps WHERE setup IN {where.bind_texts(uses)}) AS s USING run "
        "GROUP BY setup",
        where.parameters,
    )
    for version_id, runs, *sums in rows:
        use = uses[version_id.decode()]
        use.runs = runs
        for name, values in zip(_MEASURES_OF_RUNS, sums, strict=True):
            use.sums[name] = RunSums(*values)


def _count_model_calls(database: Database, uses: Mapping[str, _VersionUse], scope: Scope) -> None:
    where = filters.real_traffic(scope, "run").is_in("setup", uses)
    rows = database.query(
        f"SELECT setup, sum(calls), {_sql_sums('latency_ms')} FROM ("
        f"SELECT setup, count() AS calls, {_sql_per_run('latency_ms', _LATENCY)} FROM {MODEL_CALLS} "
        f"WHERE {where} GROUP BY setup, run) GROUP BY setup",
        where.parameters,
    )
    for version_id, calls, latency in rows:
        use = uses[version_id.decode()]
        use.model_calls = calls
        use.sums["latency_ms"] = RunSums(*latency)


def _count_steps(database: Database, uses: Mapping[str, _VersionUse], scope: Scope) -> None:
    where = filters.real_traffic(scope, "run").is_in("setup", uses)
    sql = f"SELECT setup, uniqExact(id) FROM {VERSIONED_STEPS} WHERE {where} GROUP BY setup"
    for version_id, calls in database.query(sql, where.parameters):
        uses[version_id.decode()].calls = calls


def _sql_per_run(name: MeasureName, measure: _PerRun) -> str:
    """Return the columns that `_sql_sums` adds up."""
    return ", ".join(f"toFloat64({sql}) AS {name}_{part}" for part, sql in measure._asdict().items())


def _sql_sums(name: MeasureName) -> str:
    """Return a column with the fields of `RunSums`."""
    total = f"{name}_total"
    count = f"{name}_counted"
    return (
        f"[toFloat64(countIf({count} > 0)), sum({total}), sum({count}), sum({total} * {total}), "
        f"sum({total} * {count}), sum({count} * {count}), sum({name}_unknown)]"
    )
