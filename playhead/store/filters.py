"""Cuts a span of time into slots of a round length.

The filters that lists and figures share, as SQL with bound parameters.

The rows that figures are taken from, and the figures of a group of calls.

Replays are left out: their times are not a provider's, and their failures are not new.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from msgspec.structs import asdict

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG, KnownTotals
from playhead.schemas.stats import CallFigures, Window
from playhead.store.database import Database, Row, as_hex, microseconds, moment

RUNS = "(SELECT * FROM runs FINAL WHERE replay_of = '')"
RUN_TAGS = "(SELECT id AS run, tags AS run_tags, replay_of FROM runs FINAL)"
# Plain HTTP has a model if it is billed, as a call for an image is.
# A call's own tag goes before its run's. One that was refused for its run's sake says nothing of a model.
CALLS = f"""(
    SELECT s.* EXCEPT tags, mapUpdate(r.run_tags, s.tags) AS tags
    FROM (
        SELECT run, ts, id, tags, api, model, requested_model, module, setup, status, error,
            latency_ms, input_tokens, output_tokens, cost_usd, rule, attempts, step
        FROM steps FINAL WHERE (kind = 'model' OR model != '') AND (status IS NOT NULL OR error != '')
            AND NOT (error IN ('limit', 'stopped') AND ifNull(status, 0) = 400 AND empty(attempts))
    ) AS s JOIN {RUN_TAGS} AS r USING run WHERE r.replay_of = ''
)"""
ROUTED = f"(SELECT * FROM {CALLS} WHERE rule != '')"

# A reply adds a date to the name that was asked for, and an error names no model. Both belong in one row.
_SENT = "if(empty(attempts), requested_model, attempts[-1].2)"
MODEL = f"if({_SENT} != '' AND startsWith(model, {_SENT}), {_SENT}, model)"

_LEFT = "('abandoned', 'limit', 'stopped')"
_BILLED = "ifNull(status, 0) < 300"
FIGURES = f"""count(), countIf(error != '' AND error NOT IN {_LEFT}), countIf(error IN {_LEFT}),
    quantileExactLowIf(0.5)(latency_ms, error = ''),
    quantilesExactIf(0.95, 0.99)(assumeNotNull(latency_ms), error = '' AND latency_ms IS NOT NULL),
    countIf({_BILLED}), countIf({_BILLED} AND input_tokens IS NOT NULL), sumIf(ifNull(input_tokens, 0), {_BILLED}),
    countIf({_BILLED} AND (output_tokens IS NOT NULL OR api = 'openai-embeddings')),
    sumIf(ifNull(output_tokens, 0), {_BILLED}),
    countIf({_BILLED} AND cost_usd IS NOT NULL), sumIf(ifNull(cost_usd, 0), {_BILLED})"""


def rate(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def figures_in(tag: str | None, row: Row) -> dict[str, Any]:
    """The fields of CallFigures, from the columns of FIGURES."""
    calls, errors, left, median, tail, billed, inputs, sent, outputs, made, costs, cost = row
    floor, answered = KnownTotals(sent, made, round(cost, 12)), calls - errors - left
    is_timed = answered and median is not None
    figures = CallFigures(
        tag=tag,
        calls=calls,
        errors=errors,
        abandoned=left,
        success_rate=rate(answered, calls),
        median_ms=median if is_timed else None,
        p95_ms=tail[0] if is_timed else None,
        p99_ms=tail[1] if is_timed else None,
        input_tokens=sent if inputs == billed > 0 else None,
        output_tokens=made if outputs == billed > 0 else None,
        cost_usd=floor.cost_usd if costs == billed > 0 else None,
        at_least=floor,
    )
    return asdict(figures)


# RunSummary.as_of, in SQL.
_WAITS = "ifNull(quiet_at > now64(6), 0)"
STATUS_NOW = f"if({_WAITS}, 'running', status)"
_FOR_WANT_OF_A_RESULT = "status = 'incomplete' AND JSONExtractString(summary, 'cause', 'kind') = 'unanswered_call'"
# In a subquery, so that only the summaries of runs that wait are read.
CAUSE_NOW = f"if((id, version) IN (SELECT id, version FROM runs WHERE {_WAITS} AND {_FOR_WANT_OF_A_RESULT}), '', cause)"

_LONGEST_TEXT = 2000
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def check_length(tags: Sequence[str], *texts: str) -> None:
    if sum(map(len, texts)) + sum(len(tag) + 20 for tag in tags) > _LONGEST_TEXT:
        raise PlayheadError(f"the search and tags may have {_LONGEST_TEXT} characters together. Use fewer.")


class Conditions:
    """As text, it is all of them joined by AND."""

    def __init__(self) -> None:
        self.parameters: dict[str, int | str | list[str]] = {}
        self.start: datetime | None = None
        self._terms: list[str] = []

    @classmethod
    def of(cls, tags: Sequence[str], since: str = "") -> Self:
        conditions = cls()
        conditions._tagged(tags)
        if since:
            conditions.start = _moment(since)
            conditions.add("toUnixTimestamp64Micro(ts) >= {since:Int64}", since=microseconds(conditions.start))
        return conditions

    @classmethod
    def of_real_use(cls, tags: Sequence[str], since: str = "") -> Self:
        conditions = cls.of(tags, since)
        conditions.without_trials(tags)
        return conditions

    def without_trials(self, tags: Sequence[str]) -> None:
        """One experiment would swamp a week of real runs. Its tag is how its trials are asked for."""
        if not any(tag.partition("=")[0] in (EXPERIMENT_TAG, TRIAL_TAG) for tag in tags):
            self.add(f"NOT mapContains(tags, '{TRIAL_TAG}')")

    def __str__(self) -> str:
        return " AND ".join(self._terms) or "1"

    def add(self, term: str, **parameters: int | str) -> None:
        self._terms.append(term)
        self.parameters |= parameters

    def _tagged(self, tags: Sequence[str]) -> None:
        for index, tag in enumerate(filter(None, tags)):
            key, equals, value = tag.partition("=")
            self.add(f"mapContains(tags, unhex({{key{index}:String}}))", **{f"key{index}": as_hex(key)})
            if equals:
                term = f"tags[unhex({{key{index}:String}})] = unhex({{value{index}:String}})"
                self.add(term, **{f"value{index}": as_hex(value)})

    def until(self, text: str, plus: str = "") -> None:
        if text:
            self.add(f"toUnixTimestamp64Micro(ts) {plus} < {{until:Int64}}", until=microseconds(_moment(text)))

    def having_steps(self, **wanted: str) -> None:
        """Of runs: those with a step that has this model, module and rule."""
        given = {name: as_hex(value) for name, value in wanted.items() if value}
        columns = {"model": f"toString(model), {MODEL}"}
        terms = [f"has([{columns.get(name, name)}], unhex({{{name}:String}}))" for name in given]
        if terms:
            self.add(f"id IN (SELECT run FROM steps WHERE {' AND '.join(terms)})", **given)


def _moment(text: str) -> datetime:
    try:
        if span := re.fullmatch(r"(\d+)([smhdw])", text):
            return now() - timedelta(**{_UNITS[span[2]]: int(span[1])})
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) |(?<=\.\d{6}) ", "+", text))  # a URL's + reads as a space
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise PlayheadError(f"'{text}' is not a time. Write it as 30m, 12h, 7d or 2026-12-24T18:00Z.") from None


_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_LENGTHS = (
    *(1, 2, 5, 10, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * _DAY for days in (1, 2, 7, 30)),
)


def window_of(database: Database, source: str, conditions: Conditions, most_slots: int) -> tuple[Window, int]:
    """From `since` until now, or with no `since`, from the first of the rows to the last; and their count."""
    sql = f"SELECT count(), toUnixTimestamp64Micro(min(ts)), toUnixTimestamp64Micro(max(ts)) FROM {source}"
    [(rows, first, last)] = database.query(f"{sql} WHERE {conditions}", conditions.parameters)
    start, end = (moment(first), moment(last)) if rows else (now(), now())
    if conditions.start:
        start, end = max(conditions.start, moment(0)), max(end, now())
    return _cut(min(start, end), end, most_slots), rows


def _cut(start: datetime, end: datetime, most_slots: int) -> Window:
    first, last = (microseconds(one) // 10**6 for one in (start, end))
    fitting = (one for one in _LENGTHS if last // one - first // one < most_slots)
    length = next(fitting, None) or ((last - first) // (most_slots - 2) // _DAY + 1) * _DAY
    return Window(moment(first // length * length * 10**6), length, last // length - first // length + 1)


def slot_in(window: Window) -> str:
    """The SQL for a row's slot. A row that came since the window was chosen goes into the nearest."""
    offset = f"toUnixTimestamp64Micro(ts) - {microseconds(window.start)}"
    return f"toUInt32(greatest(0, least({window.slots - 1}, intDiv({offset}, {window.slot_seconds * 10**6}))))"
