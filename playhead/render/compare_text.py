"""A comparison in words, for the terminal."""

from collections.abc import Callable, Iterator

from playhead.analysis.formatting import call_text, clipped, counted, dollars, duration, listed
from playhead.analysis.statistics import Interval
from playhead.evals.compare import Comparison, Estimate, MetricRatio, Rate, RateDifference
from playhead.render.replay_text import Line, change_lines, hint_lines

_MOST_LISTED = 10
_NOT_SUCCESS = "agreement is not success, since the recorded model may be wrong too; --check CMD judges each answer"


def estimate_text(estimate: Estimate, model: str, budget: float | None) -> str:
    cost = (
        f"no price is known for {listed(estimate.unpriced)}"
        if estimate.unpriced
        else f"about {dollars(estimate.cost_usd)}"
    )
    over = ", which is over the budget" * (budget is not None and (estimate.cost_usd or 0) > budget)
    resumed = f", of which {estimate.resumed} are done already (--fresh starts over)" * bool(estimate.resumed)
    return (
        f"{counted(estimate.runs, 'run')} on {model}{resumed}. At the recorded lengths that is "
        f"{counted(estimate.calls, 'call')}, {estimate.input_tokens:,} tokens in and {estimate.output_tokens:,} out: "
        f"{cost}{over}."
    )


def comparison_text(comparison: Comparison) -> str:
    counts, acting = comparison.counts, comparison.side_effects
    lines = ["Changed calls to tools with side effects"] * bool(acting)
    lines += (
        f"  {one.run[:8]}  {one.call.change:<7}  {call_text(one.call.tool, one.call.arguments)}"
        for one in acting[:_MOST_LISTED]
    )
    lines += [*_more(len(acting)), *[""] * bool(acting)]
    changed = f" ({comparison.answer_changed} with a changed answer)" * bool(comparison.answer_changed)
    lines.append(
        f"{comparison.model} on {counted(comparison.runs, 'run')}: {counts.same} same{changed}, "
        f"{counts.different} different, {counts.inconclusive} inconclusive"
    )
    lines += (f"  {label:<10} {text}" for label, text in _lines(comparison))
    for verdict in ("different", "inconclusive"):
        found = [one for one in comparison.results if one.trial.verdict == verdict]
        lines += [f"\n{verdict.capitalize()}"] * bool(found)
        lines += (
            f"  {one.run[:8]}  {(one.trial.replay or '-')[:8]:<8}  {clipped(one.trial.reason, 200)}"
            for one in found[:_MOST_LISTED]
        )
        lines += _more(len(found))
    if first := next(
        (one for one in comparison.results if one.trial.verdict == "different" and one.trial.replay), None
    ):
        lines.append(
            f"\nEach line has a run and its replay: playhead diff {first.run[:8]} {(first.trial.replay or '')[:8]}"
        )
    return "\n".join(lines)


def _more(total: int) -> list[str]:
    return [f"  and {total - _MOST_LISTED} more, which --report lists"] * (total > _MOST_LISTED)


def _lines(comparison: Comparison) -> Iterator[Line]:
    yield "agreement", f"{_rate(comparison.agreement, 'run')}; {_rate(comparison.turn_agreement, 'turn')}"
    if control := comparison.control:
        yield "control", f"the recorded model agrees with itself on {_rate(control.other, 'run')}; {_gap(control)}"
    if success := comparison.success:
        yield "success", f"{_rate(success.candidate, 'run')}, against {success.other.hits} as recorded; {_gap(success)}"
    if comparison.unjudged:
        yield "unjudged", f"{counted(comparison.unjudged, 'run')}, for want of an answer or of the check's verdict"
    yield "cost", _shift(comparison.cost_usd, dollars)
    yield "tokens", _shift(comparison.tokens, lambda tokens: f"{tokens:,.0f}")
    yield "latency", _shift(comparison.latency_ms, duration)
    yield "spent", "at most " * comparison.spent_is_a_bound + dollars(comparison.spent_usd)
    yield from change_lines(comparison.changes)
    yield from (("note", note) for note in (*comparison.notes, *[_NOT_SUCCESS] * (not comparison.success)))
    yield from hint_lines(one.trial.reason for one in comparison.results)
    yield "replays", f"playhead runs --tag comparison={comparison.id}"


def _span(interval: Interval, format: str) -> str:
    return f"95%: {interval[0]:{format}} to {interval[1]:{format}}"


def _rate(rate: Rate, noun: str) -> str:
    share = "" if rate.rate is None else f", {rate.rate:.0%} ({_span(rate.interval, '.0%')})"
    return f"{rate.hits} of {counted(rate.of, noun)}{share}"


def _gap(against: RateDifference) -> str:
    low, high = against.interval
    chance = ", which may be chance" * (low <= 0 <= high)
    return (
        f"the candidate is at {against.difference * 100:+.0f} points ({_span((low * 100, high * 100), '+.0f')}){chance}"
    )


def _shift(shift: MetricRatio | None, written: Callable[[float], str]) -> str:
    if not shift:
        return "unknown: no conclusive run has it on both sides"
    span = f" ({_span((shift.interval[0] - 1, shift.interval[1] - 1), '+.0%')})" if shift.interval else ""
    change = "" if shift.ratio is None else f", {shift.ratio - 1:+.0%}{span}"
    return f"{written(shift.before)} → {written(shift.after)}{change}, over {counted(shift.runs, 'run')}"
