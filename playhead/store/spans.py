"""Find received spans, and the proxied calls that they may report."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Exchange
from playhead.schemas.projects import run_id_in
from playhead.schemas.readings import Reading, StepFacts
from playhead.schemas.spans import Span
from playhead.schemas.steps import Step
from playhead.store import id_filters
from playhead.store.database import Database, from_microseconds, sql_literal, sql_time
from playhead.store.filters import START, Conditions
from playhead.store.id_filters import query_batches

Period = tuple[datetime, datetime]

_IS_SPAN = f"kind = '{Span.KIND}'"
_TRACE = "substring(id, 1, 32)"  # A span's event has an id that starts with its trace's.
_LATEST = "ORDER BY version DESC LIMIT 1 BY id, run"


def has_spans(database: Database) -> bool:
    """Return whether a span of the last day is stored."""
    return bool(database.query(f"SELECT 1 FROM events WHERE {_IS_SPAN} AND ts > now() - INTERVAL 1 DAY LIMIT 1"))


def get_trace_spans(database: Database, traces: Sequence[str], periods: Iterable[Period]) -> list[tuple[str, Span]]:
    """Return each span of these traces that began in these periods, with its run. Corrections come last."""
    return _query_spans(database, id_filters.by_ids(_TRACE, traces, _IS_SPAN, _began_in(periods)))


def get_spans_of_steps(database: Database, runs: Sequence[str], steps: Collection[str]) -> list[Span]:
    """Return the spans that report these steps of these runs."""
    spans = _query_spans(database, id_filters.by_runs(runs, _IS_SPAN, "JSONHas(data, 'step')"))
    return [span for _, span in spans if span.step in steps]


def _query_spans(database: Database, batches: Iterable[Conditions]) -> list[tuple[str, Span]]:
    sql = "SELECT run, data FROM events WHERE $where ORDER BY id LIMIT 1 BY id, run"
    return [(run.decode(), jsontext.decode(data, Span)) for run, data in query_batches(database, sql, batches)]


def find_spans_with_own_step(
    database: Database, project: str, periods: Iterable[Period], output_tokens: Collection[int | None]
) -> list[Span]:
    """Return the spans that were made into steps, began in these periods and may have one of these token counts."""
    tokens = "JSONExtract(data, 'call', 'output_tokens', 'Nullable(UInt64)')"
    digest = f"SHA256(concat({sql_literal(run_id_in(project, ''))}, id))"  # as in `Span.own_step`
    has_own_step = f"JSONExtractString(data, 'step') = lower(hex(substring({digest}, 1, 8)))"
    counts = [count for count in output_tokens if count]
    where = Conditions(_IS_SPAN, _began_in(periods), has_own_step, _may_be_among(tokens, counts))
    return [span for _, span in _query_spans(database, [where])]


def find_proxied_steps(
    database: Database, periods: Iterable[Period], output_tokens: Collection[int | None]
) -> list[tuple[str, str]]:
    """Return the run and the id of each finished call to a model or a tool that began in these periods and may have one
    of these token counts.
    """
    where = Conditions("kind != 'http'", "ending != ''", "NOT JSONExtractBool(step, 'from_span')")
    where.add(_began_in(periods)).add(_may_be_among("output_tokens", output_tokens))
    rows = database.query(f"SELECT DISTINCT run, id FROM steps WHERE {where}")
    return [(run.decode(), step.decode()) for run, step in rows]


def get_answered_calls(database: Database, runs_and_ids: Sequence[tuple[str, str]]) -> list[tuple[Reading, Exchange]]:
    """Return these steps with their exchanges, which have a response but no request body."""
    readings = {}
    sql = f"SELECT step, facts FROM steps WHERE $where {_LATEST}"
    for step_json, facts in query_batches(database, sql, id_filters.steps_in_runs(runs_and_ids)):
        step = jsontext.decode(step_json, Step)
        readings[step.run, step.id] = Reading(step, jsontext.decode(facts or b"{}", StepFacts))

    calls = []
    sql = f"SELECT run, exchange, response FROM exchanges WHERE $where {_LATEST}"
    for run, exchange_json, body in query_batches(database, sql, id_filters.steps_in_runs(runs_and_ids)):
        exchange = jsontext.decode(exchange_json, Exchange)
        if exchange.response:
            exchange = replace(exchange, response=replace(exchange.response, body=body))
        if reading := readings.get((run.decode(), exchange.id)):
            calls.append((reading, exchange))
    return calls


def find_runs_of_steps(database: Database, runs: Sequence[str], steps: Collection[str]) -> dict[str, str]:
    """Return the run of each of these steps that one of these runs has."""
    rows = query_batches(database, "SELECT DISTINCT id, run FROM steps WHERE $where", id_filters.by_runs(runs))
    return {step.decode(): run.decode() for step, run in rows if step.decode() in steps}


def get_latest_model_starts(database: Database, runs: Sequence[str]) -> dict[str, datetime]:
    """Return when the latest model call of each of these runs began."""
    sql = f"SELECT run, max({START}) FROM steps WHERE $where GROUP BY run"
    rows = query_batches(database, sql, id_filters.by_runs(runs, "kind = 'model'"))
    return {run.decode(): from_microseconds(start) for run, start in rows}


def _may_be_among(count: str, counts: Collection[int | None]) -> str:
    """Build the condition that a count is one of these, or that either side does not know it."""
    if not all(counts):
        return "1"
    return f"coalesce({count}, 0) IN ({', '.join(map(str, [0, *set(counts)]))})"


def _began_in(periods: Iterable[Period]) -> str:
    """Build the condition that a row began in one of these periods. Periods that are close together are joined."""
    joined: list[Period] = []
    for start, end in sorted(periods):
        if joined and (start - joined[-1][1] < timedelta(minutes=1) or len(joined) == 100):
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    terms = [f"ts BETWEEN {sql_time(start)} AND {sql_time(end)}" for start, end in joined]
    return f"({' OR '.join(terms) or '0'})"
