"""List calls across runs, with their total: model calls, their attempts, tool calls and the checks of gates."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from playhead.analysis.findings.analyzer import RunAnalyzer
from playhead.analysis.formatting import format_call, format_error, shorten
from playhead.analysis.runs import LongResults, assemble_steps
from playhead.schemas import jsontext
from playhead.schemas.calls import CallList, ListedCall
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Checked
from playhead.schemas.readings import Reading
from playhead.schemas.steps import Step
from playhead.store import filters, id_filters
from playhead.store.call_filters import MODEL_OUTCOMES, SORT_KEYS, SOURCES, TOOL_OUTCOMES, CallFilter, listed_calls
from playhead.store.database import Database, Row, as_hex, from_microseconds
from playhead.store.filters import MAX_RUNS, MODEL_NAME, START, Conditions
from playhead.store.id_filters import query_batches
from playhead.store.read import get_readings
from playhead.store.runs import find_matching_runs, get_summaries, search_texts
from playhead.store.stats import FIGURES, parse_figures

_MAX_TEXT_CHARS = 200
_CALLS_PER_READ = 1000

_OUTCOME = f"multiIf({MODEL_OUTCOMES['ok']}, 'ok', {MODEL_OUTCOMES['error']}, 'error', 'abandoned')"
_COLUMNS = {
    "model": f"run, id, toString({MODEL_NAME}), {_OUTCOME}, 0",
    "attempt": f"run, id, target, {_OUTCOME}, place",
    "check": f"run, {START}, data",
}
# An imported tape can put the same step in two runs.
_ROW_IDS = {"model": "concat(id, run)", "attempt": "concat(id, run, toString(place))", "check": "concat(id, run)"}


def list_calls(database: Database, wanted: CallFilter) -> CallList:
    """Return one page of the calls that match a filter, with the figures of all of them."""
    where = listed_calls(wanted)
    is_shortened = _keep_searched_runs(database, wanted, where)
    if wanted.kind == "tool":
        found = _list_tool_calls(database, wanted, where)
    else:
        found = _list_stored_calls(database, wanted, where)

    runs = get_summaries(database, list({call.run for call in found.calls}))
    titles = {run.id: run.title for run in runs}
    replays = {run.id for run in runs if run.replay_of}
    calls = [replace(call, run_title=titles.get(call.run, ""), in_replay=call.run in replays) for call in found.calls]
    return replace(found, calls=calls, shortened=is_shortened)


def _keep_searched_runs(database: Database, wanted: CallFilter, where: Conditions) -> bool:
    """Narrow the conditions to the newest runs that have the filter's texts. Return whether there are more."""
    if not search_texts(wanted):
        return False
    runs = where.copy()
    column = "id"
    if wanted.kind != "tool":
        runs = runs.nested().add(f"id IN (SELECT run FROM {SOURCES[wanted.kind]} WHERE {where})")
        column = "run"
    ids = find_matching_runs(database, wanted, runs, MAX_RUNS + 1)
    where.is_among(column, ids[:MAX_RUNS])
    return len(ids) > MAX_RUNS


# Model calls, attempts and checks, each of which has a row


def _list_stored_calls(database: Database, wanted: CallFilter, where: Conditions) -> CallList:
    rows, next_cursor = _query_page(database, wanted, where.copy())
    if wanted.kind == "check":
        [(count,)] = database.query(f"SELECT count() FROM {SOURCES['check']} WHERE {where}", where.parameters)
        return CallList([_describe_check(row) for row in rows], next_cursor, count)

    [figures] = database.query(f"SELECT {FIGURES} FROM {SOURCES[wanted.kind]} WHERE {where}", where.parameters)
    total = parse_figures(figures)
    return CallList(list(_describe_model_calls(database, rows)), next_cursor, total.calls, total)


def _query_page(database: Database, wanted: CallFilter, where: Conditions) -> tuple[list[Row], str | None]:
    """Return the kind's `_COLUMNS` for one page, and the cursor of the next."""
    order = f"{SORT_KEYS[wanted.sort]}, {_ROW_IDS[wanted.kind]}"
    if wanted.cursor:
        filters.continue_from(where, wanted.cursor, "<", order)
    rows = database.query(
        f"SELECT {order}, {_COLUMNS[wanted.kind]} FROM {SOURCES[wanted.kind]} WHERE {where} "
        f"ORDER BY 1 DESC, 2 DESC LIMIT {wanted.limit + 1}",
        where.parameters,
    )
    return [row[2:] for row in rows[: wanted.limit]], filters.cursor_after(rows, wanted.limit)


def _describe_check(row: Row) -> ListedCall:
    run, start, data = row
    check = jsontext.decode(data, Checked)
    return ListedCall(
        run=run.decode(),
        step=check.step,
        started_at=from_microseconds(start),
        name=check.name,
        text=shorten(check.evidence, _MAX_TEXT_CHARS),
        outcome="passed" if check.ok else "failed",
    )


def _describe_model_calls(database: Database, rows: Sequence[Row]) -> Iterator[ListedCall]:
    """Read the steps of one page. The query for the page does not, because it would read them for every call."""
    keys = [(run.decode(), step_id.decode()) for run, step_id, *_ in rows]
    sql = "SELECT step FROM steps WHERE $where ORDER BY version DESC LIMIT 1 BY id, run"
    found = [jsontext.decode(step, Step) for (step,) in query_batches(database, sql, id_filters.steps_in_runs(keys))]
    steps = {(step.run, step.id): step for step in found}
    for key, (_, _, name, outcome, place) in zip(keys, rows, strict=True):
        step = steps.get(key)
        if step is None:  # it has just been deleted
            continue
        call = _describe_step(step, name.decode(), _describe_response(step), outcome.decode())
        if place:
            call = _as_attempt(call, step, place)
        yield call


def _describe_response(step: Step) -> str:
    requested = ", ".join(format_call(call.name, call.arguments) for call in step.tool_calls)
    return requested or step.text


def _as_attempt(call: ListedCall, step: Step, place: int) -> ListedCall:
    """Narrow a call to its attempt with this number, from 1. Only the last attempt has the response and its cost."""
    attempt = step.attempts[place - 1]
    if place == len(step.attempts):
        return replace(call, latency_ms=attempt.latency_ms)
    return ListedCall(
        run=call.run,
        step=call.step,
        started_at=call.started_at,
        name=call.name,
        text="",
        outcome=call.outcome,
        error=format_error(attempt.status, attempt.error.message) if attempt.error else None,
        latency_ms=attempt.latency_ms,
    )


def _describe_step(step: Step, name: str, text: str, outcome: str) -> ListedCall:
    return ListedCall(
        run=step.run,
        step=step.id,
        started_at=step.started_at,
        name=name,
        text=shorten(text, _MAX_TEXT_CHARS),
        outcome=outcome,
        error=format_error(step.status, step.error.message) if step.error else None,
        latency_ms=step.latency_ms,
        usage=step.usage,
        cost_usd=step.cost_usd,
    )


# Tool calls. The store has only each run's counts, from which the total and the runs of a page are known. The analyzer
# that made those counts then names the calls of these few runs.


def _list_tool_calls(database: Database, wanted: CallFilter, where: Conditions) -> CallList:
    """List tool calls run by run. A cursor is a run's cursor, and how many of that run's calls earlier pages had."""
    of_tool = where.nested()
    if (name := _wanted_tool(wanted)) is not None:
        of_tool.equals("tool.1", name)
    count = f"arraySum(tool -> {TOOL_OUTCOMES[wanted.outcome or 'calls']} * ({of_tool}), tools)"
    [(total,)] = database.query(f"SELECT sum({count}) FROM runs FINAL WHERE {where}", where.parameters)

    run_cursor, skipped = _parse_tool_cursor(wanted.cursor)
    if run_cursor:
        filters.continue_from(where, run_cursor, "<=")
    rows = database.query(
        f"SELECT id, {START}, {count} AS calls, JSONExtractUInt(summary, 'step_count') FROM runs FINAL "
        f"WHERE {where} AND calls > 0 ORDER BY ts DESC, id DESC LIMIT {wanted.limit + 1}",
        where.parameters,
    )

    shares: dict[str, slice] = {}  # which of each run's calls are on the page
    next_cursor = None
    room = wanted.limit
    for run, start, calls, _ in rows:
        cursor = f"{start}-{as_hex(run.decode())}"
        first = skipped if cursor == run_cursor else 0
        taken = max(0, min(room, calls - first))
        room -= taken
        if taken:
            shares[run.decode()] = slice(first, first + taken)
        if first + taken < calls:
            next_cursor = f"{cursor}.{first + taken}"
            break

    step_counts = {run.decode(): step_count for run, *_, step_count in rows}
    listed = []
    for run, readings in _read_runs(database, {run: step_counts[run] for run in shares}):
        listed += _find_tool_calls(run, readings, wanted)[shares[run]]
    return CallList(listed, next_cursor, total)


def _wanted_tool(wanted: CallFilter) -> str | None:
    """Return the name of the tool to list, which is empty for calls whose tool is not known, or None for all tools."""
    if "tool" in wanted.without:
        return ""
    return wanted.tool or None


def _parse_tool_cursor(cursor: str) -> tuple[str, int]:
    if not cursor:
        return "", 0
    run_cursor, _, skipped = cursor.partition(".")
    if not (skipped.isascii() and skipped.isdigit() and len(skipped) < 10):
        raise PlayheadError("that cursor is not valid. Pass the `next` of an earlier response unchanged.")
    return run_cursor, int(skipped)


def _read_runs(database: Database, step_counts: dict[str, int]) -> Iterator[tuple[str, list[Reading]]]:
    """Yield each run's readings, in order. Short runs share a query, and long ones are not in memory together."""
    steps_so_far = dict(zip(step_counts, itertools.accumulate(step_counts.values()), strict=True))
    for _, group in itertools.groupby(step_counts, lambda run: steps_so_far[run] // _CALLS_PER_READ):
        readings: dict[str, list[Reading]] = {run: [] for run in group}
        for reading in get_readings(database, list(readings)):
            readings[reading.step.run].append(reading)
        yield from readings.items()


def _find_tool_calls(run: str, readings: Sequence[Reading], wanted: CallFilter) -> list[ListedCall]:
    """Return the tool calls of one run that match a filter, newest first."""
    analyzer = RunAnalyzer(run)
    analyzer.add(readings, ())
    counted = analyzer.tools.counted_steps
    wanted_tool = _wanted_tool(wanted)

    calls = []
    for step in reversed(assemble_steps(readings, LongResults())):
        outcomes = counted.get(step.id, ())
        if not step.tool or (wanted.outcome or "calls") not in outcomes:
            continue
        if wanted_tool not in (None, jsontext.replace_surrogates(step.tool.name)):
            continue
        worst = next((name for name in ("recovered", "failed", "malformed", "returned") if name in outcomes), None)
        text = format_call(step.tool.name, step.tool.arguments)
        calls.append(_describe_step(step, step.tool.name, text, worst or "no_result"))
    return calls
