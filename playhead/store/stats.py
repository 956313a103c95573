"""Figures over many runs.

Why each route sent its calls where it did, and why it passed over other candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from playhead.analysis.versions import title_of
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import RunSummary
from playhead.schemas.stats import (
    MAX_MALFORMED_RATE,
    CallStats,
    CauseStats,
    GateStats,
    Reason,
    RouteStats,
    RunStats,
    Stats,
    TargetStats,
    ToolStats,
)
from playhead.store.database import Database, Row, as_hex, moment
from playhead.store.filters import (
    CALLS,
    CAUSE_NOW,
    FIGURES,
    MODEL,
    ROUTED,
    RUN_TAGS,
    RUNS,
    STATUS_NOW,
    Conditions,
    check_length,
    figures_in,
    rate,
)
from playhead.store.versions import texts_of

_MOST_PER_ROUTE = 12
_CHOSEN = f"""(
    SELECT run, ts, id, tags, rule, JSONExtractString(step, 'route', 'reason') AS reason,
        if(empty(attempts), '', attempts[-1].1) AS target
    FROM {ROUTED}
)"""
_RULED_OUT = f"""(
    SELECT run, ts, id, tags, rule, JSONExtractString(one, 'reason') AS reason,
        JSONExtractString(one, 'target') AS target
    FROM {ROUTED} ARRAY JOIN JSONExtractArrayRaw(step, 'route', 'candidates') AS one
    WHERE NOT JSONExtractBool(one, 'eligible')
)"""


def chosen(database: Database, tags: Sequence[str], since: str) -> list[Reason]:
    return _reasons(database, _CHOSEN, Conditions.of_real_use(tags, since))


def ruled_out(database: Database, tags: Sequence[str], since: str) -> list[Reason]:
    return _reasons(database, _RULED_OUT, Conditions.of_real_use(tags, since))


def _reasons(database: Database, source: str, conditions: Conditions) -> list[Reason]:
    rows = database.query(
        f"SELECT rule, target, argMax(reason, ts), count() AS calls, argMax(run, (ts, id)), argMax(id, (ts, id)) "
        f"FROM {source} WHERE {conditions} GROUP BY rule, target, replaceRegexpAll(reason, '[0-9][0-9.,]*', '') "
        f"ORDER BY rule, calls DESC, target LIMIT {_MOST_PER_ROUTE} BY rule",
        conditions.parameters,
    )
    return [
        Reason(rule.decode(), target.decode() or None, reason.decode(), calls, run.decode(), step.decode())
        for rule, target, reason, calls, run, step in rows
    ]


MOST_ROWS = 1000

_TAG = "if({by:String} != '' AND mapContains(tags, unhex({by:String})), tags[unhex({by:String})], NULL) AS tag"
# Only the last attempt can have been billed, as far as anyone is told.
_ATTEMPTS = f"""(
    SELECT ts, tags, api, rule, input_tokens, output_tokens, cost_usd, one.1 AS target,
        one.3 AS error, one.4 AS latency_ms, if(place = length(attempts), call_status, 599) AS status
    FROM (SELECT * EXCEPT (status, error, latency_ms), status AS call_status FROM {ROUTED})
    ARRAY JOIN attempts AS one, arrayEnumerate(attempts) AS place
)"""
_CHECKS = f"""(
    SELECT e.ts AS ts, e.data AS data, r.run_tags AS tags
    FROM (SELECT run, ts, data FROM events FINAL WHERE kind = 'check') AS e
    LEFT JOIN {RUN_TAGS} AS r USING run WHERE r.replay_of = ''
)"""
_DETOURS = "countIf(length(attempts) > 1), countIf(attempts[1].1 != attempts[-1].1)"


@dataclass(frozen=True)
class StatsFilter:
    """As the user gave it. An empty value filters nothing."""

    tags: Sequence[str] = ()
    since: str = ""
    by: str = ""
    limit: int = 50
    parts: Sequence[str] = ()  # the lists to fill


def get_stats(database: Database, wanted: StatsFilter) -> Stats:
    if not 1 <= wanted.limit <= MOST_ROWS:
        raise PlayheadError(f"limit must be from 1 to {MOST_ROWS}. Use --tag or --since to see other rows.")
    if "=" in wanted.by:
        raise PlayheadError(
            f"by takes a tag's key, such as '{wanted.by.partition('=')[0]}'. Use tag to keep one value."
        )
    check_length(wanted.tags, wanted.by)
    ask = _Asker(database, wanted)
    runs = ask("runs", f"count(), sumMap(map(toString({STATUS_NOW}), 1))", RUNS, "", "count()")
    causes = ask(
        "causes",
        "count(), toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)), argMax(summary, (ts, id))",
        f"(SELECT * FROM {RUNS} WHERE {CAUSE_NOW} != '')",
        ", cause",
        "count()",
    )
    counts = ", ".join(f"sum(t.{place})" for place in range(2, 7))
    tools = ask("tools", f"t.1, {counts}", f"{RUNS} ARRAY JOIN tools AS t", ", t.1", "sum(t.2)")
    gate = "JSONExtractString(data, 'name') AS name, count(), countIf(JSONExtractBool(data, 'ok'))"
    gates = ask("gates", gate, _CHECKS, ", name", "count()")
    models = ask("models", f"{MODEL} AS name, '', {FIGURES}", CALLS, ", name", "count()")
    module = f"module, if(module = '', setup, '') AS unlabelled, {FIGURES}"
    modules = ask("modules", module, CALLS, ", module, unlabelled", "count()")
    routes = ask("routes", f"rule, {_DETOURS}, {FIGURES}", ROUTED, ", rule", "count()")
    targets = ask("targets", f"rule, target, {FIGURES}", _ATTEMPTS, ", rule, target", "count()")
    texts = texts_of(database, list({row[2].decode() for row in modules if row[2]}))
    titles = {id: title_of(text) for id, text in texts.items()}
    return Stats(
        by=wanted.by or None,
        runs=[RunStats(tag, n, {name.decode(): k for name, k in statuses.items()}) for tag, n, statuses in runs],
        causes=[_cause(*row) for row in causes],
        tools=[_tool(*row) for row in tools],
        gates=[GateStats(tag, name.decode(), checks, ok, rate(ok, checks)) for tag, name, checks, ok in gates],
        models=[_calls(row, titles) for row in models],
        modules=[_calls(row, titles) for row in modules],
        routes=[
            RouteStats(**figures_in(tag, rest), route=rule.decode(), retried=retried, fallbacks=fallbacks)
            for tag, rule, retried, fallbacks, *rest in routes
        ],
        targets=[
            TargetStats(**figures_in(tag, rest), route=rule.decode(), target=target.decode())
            for tag, rule, target, *rest in targets
        ],
        shortened=ask.shortened,
    )


class _Asker:
    def __init__(self, database: Database, wanted: StatsFilter) -> None:
        self.shortened: list[str] = []
        self._database = database
        self._limit = wanted.limit
        self._conditions = Conditions.of_real_use(wanted.tags, wanted.since)
        self._parts = wanted.parts
        self._conditions.parameters |= {"by": as_hex(wanted.by), "limit": wanted.limit + 1}

    def __call__(self, name: str, figures: str, source: str, keys: str, size: str) -> list[Row]:
        """The largest groups, each row led by its tag."""
        if self._parts and name not in self._parts:
            return []
        rows = self._database.query(
            f"SELECT {_TAG}, {figures} FROM {source} WHERE {self._conditions} GROUP BY tag{keys} "
            f"ORDER BY {size} DESC, tag{keys} LIMIT {{limit:UInt32}}",
            self._conditions.parameters,
        )
        self.shortened += [name] * (len(rows) > self._limit)
        return [(None if tag is None else tag.decode(), *rest) for tag, *rest in rows[: self._limit]]


def _cause(tag: str | None, runs: int, first: int, last: int, summary: bytes) -> CauseStats:
    latest = jsontext.decode(summary, RunSummary)
    assert latest.cause
    return CauseStats(tag, runs, moment(first), moment(last), latest.id, latest.cause)


def _tool(tag: str | None, name: bytes, calls: int, bad: int, returned: int, failed: int, recovered: int) -> ToolStats:
    rates = rate(bad, calls), rate(failed, returned), rate(recovered, failed)
    flagged = (rates[0] or 0) > MAX_MALFORMED_RATE
    return ToolStats(tag, name.decode(), calls, bad, returned, failed, recovered, *rates, flagged)


def _calls(row: Row, titles: dict[str, str]) -> CallStats:
    tag, name, version, *rest = row
    title = titles.get(version.decode())
    return CallStats(**figures_in(tag, rest), name=name.decode() or None, version=version.decode() or None, title=title)
