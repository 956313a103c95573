"""Formats the results and the estimate of `playhead evaluate`."""

from collections import Counter
from collections.abc import Sequence

from playhead.analysis.formatting import format_cost, format_count, shorten
from playhead.render.terminal import format_table, wrap_text
from playhead.schemas.evaluations import EvaluationReport, EvaluationRow, EvaluatorEstimate

_MAX_LISTED = 20
_MAX_REASON_LENGTH = 400


def format_evaluations(report: EvaluationReport) -> str:
    """List the failures and the missing verdicts with their reasons, and then count each evaluator's results."""
    if not report.results:
        return "Nothing was evaluated."
    failures = [row for row in report.results if row.outcome == "failed"]
    lines = []
    for row in failures[:_MAX_LISTED]:
        lines += _format_failure(row)
    if len(failures) > _MAX_LISTED:
        lines.append(f"… and {len(failures) - _MAX_LISTED:,} more failures. --json lists them all.")
    lines += _format_missing_verdicts([row for row in report.results if row.outcome == "no_verdict"])
    if lines:
        lines.append("")

    lines.append(_format_counts(report.results))
    if kept := sum(row.is_earlier for row in report.results):
        lines.append(f"This includes {format_count(kept, 'earlier score')}. To evaluate again, add --fresh.")
    return "\n".join(lines)


def _format_failure(row: EvaluationRow) -> list[str]:
    heading = f"run {row.run} failed {row.evaluator}"
    if row.reason:
        heading += f": {shorten(row.reason, _MAX_REASON_LENGTH)}"
    return [wrap_text(heading), *(f"  “{shorten(quote, 200)}”" for quote in row.quotes)]


def _format_missing_verdicts(rows: Sequence[EvaluationRow]) -> list[str]:
    """Give each reason once, since a broken evaluator or a spent budget affects many runs alike."""
    runs_by_problem: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        runs_by_problem.setdefault((row.evaluator, row.reason), []).append(row.run)

    lines = []
    for (evaluator, reason), runs in list(runs_by_problem.items())[:_MAX_LISTED]:
        subject = f"run {runs[0]}"
        if len(runs) > 1:
            subject += f" and {len(runs) - 1:,} more"
        lines.append(wrap_text(f"{evaluator} gave no verdict on {subject}: {shorten(reason, _MAX_REASON_LENGTH)}"))
    if len(runs_by_problem) > _MAX_LISTED:
        lines.append("… and more without a verdict. --json lists them all.")
    return lines


def _format_counts(rows: Sequence[EvaluationRow]) -> str:
    table = [["evaluator", "passed", "failed", "value only", "no verdict", "cost"]]
    for name in sorted({row.evaluator for row in rows}):
        own_rows = [row for row in rows if row.evaluator == name]
        counts = Counter(row.outcome for row in own_rows)
        cells = [f"{counts[outcome]:,}" for outcome in ("passed", "failed", "value", "no_verdict")]
        table.append([name, *cells, _format_spending(own_rows)])
    return format_table(table)


def _format_spending(rows: Sequence[EvaluationRow]) -> str:
    known_usd = sum(row.cost_usd or 0.0 for row in rows)
    if all(row.cost_usd is not None for row in rows):
        return format_cost(known_usd)
    if known_usd:
        return f"at least {format_cost(known_usd)}"
    return format_cost(None)


def format_evaluation_estimate(estimates: Sequence[EvaluatorEstimate]) -> str:
    """Say how many runs each evaluator would score, and what that would cost."""
    table = [["evaluator", "to evaluate", "already scored", "estimated cost"]]
    for estimate in estimates:
        cells = [estimate.evaluator, f"{estimate.runs:,}", f"{estimate.already_scored:,}"]
        table.append([*cells, _format_estimated_cost(estimate)])
    return f"{format_table(table)}\nThis was a dry run, so nothing was evaluated."


def _format_estimated_cost(estimate: EvaluatorEstimate) -> str:
    if estimate.model is None:
        return "no model calls"
    if estimate.cost_usd is None:
        return f"unknown: {estimate.model} has no price"
    return f"about {format_cost(estimate.cost_usd)} on {estimate.model}"
