"""Define the kinds of calls and their outcomes in SQL.

Figures count calls with these terms, and the list of calls selects its rows with the same ones, so the two agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from playhead.schemas.errors import PlayheadError
from playhead.store import filters
from playhead.store.filters import ALL_MODEL_CALLS, GATE_CHECKS, LAST_TARGET, START, Conditions, RunFilter
from playhead.store.run_filters import add_run_outcome, check_run_filter, listed_runs

ATTEMPTS = f"""(
    SELECT * EXCEPT (call_status, run_passed), attempt.1 AS target, attempt.3 AS error, attempt.4 AS latency_ms,
        if(place = length(attempts), call_status, 599) AS status,
        if(place = length(attempts), run_passed, NULL) AS passed, place AS place
    FROM (
        SELECT * EXCEPT (status, error, latency_ms, passed), status AS call_status, passed AS run_passed
        FROM {ALL_MODEL_CALLS} WHERE rule != ''
    )
    ARRAY JOIN attempts AS attempt, arrayEnumerate(attempts) AS place
)"""
"""One row for each attempt of a routed call.

Only the last attempt is known to be billed, so the others get the error status 599, which keeps the call's tokens and
cost from being counted for them. They did not shape the run's answers, so its verdict does not count for them either.
"""

SOURCES = {"model": ALL_MODEL_CALLS, "attempt": ATTEMPTS, "check": GATE_CHECKS}
"""The rows of each kind of call. Tool calls have none: a run's row holds only their counts."""

_IS_ABANDONED = "error IN ('abandoned', 'limit', 'stopped')"

MODEL_OUTCOMES = {
    "ok": "error = ''",
    "error": f"(error != '' AND NOT {_IS_ABANDONED})",
    "abandoned": _IS_ABANDONED,
    "retried": "length(attempts) > 1",
    "fallback": f"attempts[1].1 != {LAST_TARGET}",
}
CHECK_OUTCOMES = {"passed": "JSONExtractBool(data, 'ok')", "failed": "NOT JSONExtractBool(data, 'ok')"}
TOOL_OUTCOMES = {
    "calls": "tool.2",
    "malformed": "tool.3",
    "returned": "tool.4",
    "failed": "tool.5",
    "recovered": "tool.6",
}
"""For each field of `ToolCounts`, its place in an entry of a run's `tools`."""

OUTCOMES: Mapping[str, list[str]] = {
    "model": list(MODEL_OUTCOMES),
    "tool": [name for name in TOOL_OUTCOMES if name != "calls"],
    "attempt": ["ok", "error", "abandoned"],
    "check": list(CHECK_OUTCOMES),
}
"""The outcomes by which each kind of call can be filtered."""

SORT_KEYS = {
    "time": START,
    "latency": "toInt64(ifNull(latency_ms, 0) * 1000)",
    "tokens": "toInt64(ifNull(input_tokens, 0) + ifNull(output_tokens, 0))",
    "cost": "toInt64(ifNull(cost_usd, 0) * 1e12)",
}
"""The orders of model calls. Each is a whole number, so that a cursor can hold it exactly."""

GATE_NAME = "JSONExtractString(data, 'name')"
ROUTE_REASON = "JSONExtractString(step, 'route', 'reason')"
RULED_OUT = """arrayMap(
    one -> (JSONExtractString(one, 'target'), JSONExtractString(one, 'reason')),
    arrayFilter(one -> NOT JSONExtractBool(one, 'eligible'), JSONExtractArrayRaw(step, 'route', 'candidates'))
)"""
"""The target and the reason of each candidate that a call's route ruled out."""

# Only the steps of replays are parsed.
_IS_LIVE = """(replay_of = '' OR (run, id) IN (
    SELECT run, id FROM steps
    WHERE run IN (SELECT id FROM runs WHERE replay_of != '') AND NOT JSONExtractBool(step, 'replayed')
))"""


@dataclass(frozen=True, kw_only=True)
class CallFilter(RunFilter):
    """Which calls to list or to count."""

    kind: str = "model"
    outcome: str = ""
    sort: str = "time"
    live: bool = False
    """Leave out the calls of replays that a tape or a mock responded to."""
    policy: str = ""
    reason: str = ""
    """Why the route chose its target or, with `ruled_out`, why it ruled that one out. Numbers are ignored."""
    ruled_out: str = ""
    """A target that the call's route ruled out."""
    gate: str = ""


def without_numbers(text: str) -> str:
    """Return the SQL for a text without its numbers, by which similar reasons are counted together."""
    return f"replaceRegexpAll({text}, '[0-9][0-9.,]*', '')"


def listed_calls(wanted: CallFilter) -> Conditions:
    """Validate a filter and return its conditions on the kind's source, or on `runs` for tool calls.

    The search and the cursor are left to the caller.
    """
    _check_call_filter(wanted)
    if wanted.kind == "tool":
        return listed_runs(replace(wanted, cursor="", without=()))

    where = Conditions()
    runs = where.nested()
    add_run_outcome(runs, wanted)
    if wanted.kind == "check":
        runs.with_step(wanted.model, wanted.module, wanted.route, wanted.target, wanted.version)
        _keep_checks(where, wanted)
    else:
        _keep_model_calls(where, wanted)
    if not runs.is_empty:
        where.add(f"run IN (SELECT id FROM runs FINAL WHERE {runs})")
    return where


def _keep_checks(where: Conditions, wanted: CallFilter) -> None:
    where.within(wanted, "run").from_origin(wanted)
    if wanted.gate:
        where.equals(GATE_NAME, wanted.gate)
    if wanted.outcome:
        where.add(CHECK_OUTCOMES[wanted.outcome])


def _keep_model_calls(where: Conditions, wanted: CallFilter) -> None:
    where.matching_calls(wanted, target="target" if wanted.kind == "attempt" else LAST_TARGET)
    if wanted.outcome:
        where.add(MODEL_OUTCOMES[wanted.outcome])
    if wanted.live:
        where.add(_IS_LIVE)
    if wanted.policy:
        where.equals("policy", wanted.policy)

    reason = without_numbers(where.bind_text(wanted.reason))
    if wanted.ruled_out:
        candidate = where.nested().equals("candidate.1", wanted.ruled_out)
        if wanted.reason:
            candidate.add(f"{without_numbers('candidate.2')} = {reason}")
        where.add(f"arrayExists(candidate -> {candidate}, {RULED_OUT})")
    elif wanted.reason:
        where.add(f"{without_numbers(ROUTE_REASON)} = {reason}")


def _check_call_filter(wanted: CallFilter) -> None:
    check_run_filter(wanted)
    filters.check_length((), wanted.policy, wanted.reason, wanted.ruled_out, wanted.gate)
    filters.check_choice("a kind of call", wanted.kind, OUTCOMES)
    filters.check_choice(f"an outcome for kind={wanted.kind}", wanted.outcome, OUTCOMES[wanted.kind])
    filters.check_choice("an order", wanted.sort, SORT_KEYS)

    if wanted.gate and wanted.kind != "check":
        raise PlayheadError("`gate` is about checks. Add `kind=check`, or remove it.")
    if wanted.kind in ("model", "attempt"):
        return
    exclusions = [name for name in wanted.without if (wanted.kind, name) != ("tool", "tool")]
    if exclusions or wanted.live or wanted.policy or wanted.reason or wanted.ruled_out or wanted.sort != "time":
        raise PlayheadError(
            "`sort`, `without`, `live`, `policy`, `reason` and `ruled_out` are about model calls. "
            f"Remove them, or remove `kind={wanted.kind}`."
        )
