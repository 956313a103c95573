"""The rows that figures are taken from, and the figures of a group of calls.

Replays are left out: their times are not a provider's, and their failures are not new.
"""

from typing import Any

from msgspec.structs import asdict

from playhead.schemas.runs import KnownTotals
from playhead.schemas.stats import CallFigures
from playhead.store.database import Row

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
