"""What `playhead why` prints in the terminal when it tries a fix: its estimate and its report."""

from playhead.analysis.formatting import format_cost, format_count
from playhead.evals.why.fix import FixEstimate
from playhead.evals.why.fix_report import FixReport
from playhead.evals.why.results import ReplayTally
from playhead.render.cost_text import format_expected_cost
from playhead.render.terminal import Field, format_fields


def format_fix_estimate(estimate: FixEstimate, budget: float | None) -> str:
    """Say what is about to be replayed, and what that is likely to cost."""
    subject = f"Trying the change from step {estimate.from_step}"
    if estimate.similar_runs:
        subject += f", and on {format_count(estimate.similar_runs, 'similar run')},"
    expected = estimate.expected
    replays = format_count(estimate.replays, "replay")
    sentences = [f"{subject} takes {replays} with about {format_count(expected.calls, 'call')}."]
    if estimate.resumed:
        sentences.append(f"Already done: {estimate.resumed:,}. Use --fresh to start over.")
    sentences.append(format_expected_cost(expected, budget))
    if estimate.max_replays > estimate.replays:
        most = format_count(estimate.max_replays, "replay")
        if estimate.at_most.cost_usd is not None:
            most += f" and {format_cost(estimate.at_most.cost_usd)}"
        sentences.append(f"If similar runs fail, it can take up to {most}.")
    return " ".join(sentences)


def format_fix_report(report: FixReport, offer_test: bool = True) -> str:
    """Format the result. With `offer_test`, a change that helps ends with how to save it as a test."""
    fields: list[Field] = [("change", part) for part in report.change]
    fields += [
        ("from", f"step {report.from_step}: {report.start}"),
        ("before", _format_tally(report.before)),
        ("after", _format_tally(report.after)),
    ]
    if report.difference:
        low, high = report.difference
        fields.append(("effect", f"{100 * low:+.0f} to {100 * high:+.0f} points (95% interval)"))

    fields.append(("similar", report.similar_summary))
    fields += [("", f"{check.run}: {check.text}") for check in report.similar if check.result != "passes"]
    fields += [("scored", f"by {report.scored_by}"), ("spent", report.spending.text)]
    fields += [("note", note) for note in report.notes]
    if report.test:
        fields.append(("see", f"playhead diff {report.run} {report.test.run}"))
    if report.test and offer_test and report.verdict == "helps":
        replay = "a passing replay, which has simulated steps," if report.test.simulated else "a passing replay"
        fields.append(("next", f"to save {replay} as a test, add --suite FILE.toml; nothing is replayed again"))
    return "\n".join([report.summary, *format_fields(fields, label_width=8)])


def _format_tally(tally: ReplayTally) -> str:
    if not tally.total:
        return f"unknown, because none of {format_count(tally.unjudged, 'replay')} got a verdict"
    low, high = tally.interval
    rate = tally.passed / tally.total
    text = f"{tally.passed} of {tally.total} passed, or {rate:.0%} (95% interval: {low:.0%} to {high:.0%})"
    if tally.unjudged:
        text += f"; {tally.unjudged} more got no verdict"
    if tally.simulated:
        text += "; simulated"
    return text
