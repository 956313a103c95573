"""What `playhead compare` prints in the terminal: its estimate and its report."""

from collections.abc import Callable, Sequence

from playhead.analysis.formatting import format_call, format_cost, format_count, format_duration, shorten
from playhead.analysis.statistics import Interval, includes_zero
from playhead.evals.compare import Estimate
from playhead.evals.comparison import ComparedRun, Comparison, MetricRatio, Rate, RateDifference, SideEffect
from playhead.render.cost_text import format_expected_cost
from playhead.render.replay_text import MISSING_RESULT_HINT
from playhead.render.terminal import Field, format_fields
from playhead.replay.options import RECORDED
from playhead.schemas.projects import short_run_id

_MAX_LISTED = 10
_SIMULATED_MARK = "[simulated] "
_SUGGEST_CHECK = "agreement is not success, because the recorded model may be wrong too; --check CMD judges each answer"


def format_estimate(estimate: Estimate, model: str, budget: float | None) -> str:
    """Say what is about to be replayed, and what that is likely to cost."""
    sentences = [f"{format_count(estimate.runs, 'run')} to replay on {_model_name(model)}."]
    if estimate.resumed:
        sentences.append(f"Already done: {estimate.resumed:,}. Use --fresh to start over.")
    sentences.append(
        f"Going by the recordings, that takes {format_count(estimate.calls, 'call')}, "
        f"with {estimate.input_tokens:,} input tokens and {estimate.output_tokens:,} output tokens."
    )
    sentences.append(format_expected_cost(estimate, budget))
    return " ".join(sentences)


def format_comparison(comparison: Comparison) -> str:
    """Format the result. Changed calls with side effects come first, because they would do the most harm."""
    different = [result for result in comparison.results if result.trial.verdict == "different"]
    inconclusive = [result for result in comparison.results if result.trial.verdict == "inconclusive"]
    failed = [result for result in comparison.results if result.trial.passed is False]
    unjudged = [result for result in comparison.results if _is_only_unjudged(result)]
    simulated = [result for result in comparison.results if _is_only_simulated(result)]
    sections = [
        _format_list("Changed calls to tools with side effects", list(map(_side_effect_line, comparison.side_effects))),
        "\n".join([_headline(comparison), *format_fields(_figures(comparison), label_width=10)]),
        _format_list("Different (run, its replay, and why)", list(map(_run_line, different))),
        _format_list("Inconclusive (run, its replay, and why)", list(map(_run_line, inconclusive))),
        _format_list("Same, with simulated steps (run, its replay, and why)", list(map(_run_line, simulated))),
        _format_list("Failed the check (run, its replay, and why)", list(map(_check_line, failed))),
        _format_list("Left out of success (run, its replay, and why)", list(map(_check_line, unjudged))),
    ]
    if different:
        sections.append(f"To see a run beside its replay: playhead diff {_run_ids(different[0])}")
    return "\n\n".join(filter(None, sections))


def _headline(comparison: Comparison) -> str:
    counts = comparison.counts
    sentences = [f"Replayed {format_count(comparison.runs, 'run')} on {_model_name(comparison.model)}."]
    if counts.same:
        sentences.append(f"{_subject(counts.same, comparison.runs)} matched the recording.")
    if comparison.answer_changed:
        subject = _subject(comparison.answer_changed, counts.same, suffix=" of those")
        sentences.append(f"{subject} made the same tool calls, but gave a different answer.")
    if counts.different:
        sentences.append(f"{_subject(counts.different, comparison.runs)} did something different.")
    if counts.inconclusive:
        sentences.append(f"{_subject(counts.inconclusive, comparison.runs)} could not be judged.")
    if comparison.simulated:
        subject = _subject(comparison.simulated, comparison.runs)
        sentences.append(f"{subject} got a verdict that rests on simulated steps.")
    return " ".join(sentences)


def _model_name(model: str) -> str:
    return "the original model" if model == RECORDED else model


def _subject(count: int, total: int, suffix: str = "") -> str:
    """Name some of the runs, at the start of a sentence."""
    if total == 1:
        return "It"
    if count < total:
        return f"{count:,}{suffix}"
    return "Both" if total == 2 else f"All {total:,}"


def _figures(comparison: Comparison) -> list[Field]:
    fields = [("agreement", _format_rate(comparison.agreement, "run"))]
    if comparison.turn_agreement.of:
        fields.append(("", _format_rate(comparison.turn_agreement, "turn")))
    if control := comparison.control:
        fields.append(("control", f"the original model agrees with itself on {_format_rate(control.other, 'run')}"))
        fields.append(("", _format_difference(control)))
    if success := comparison.success:
        recorded = f"as recorded, {success.other.hits:,} passed"
        fields.append(("success", f"the check passed {_format_rate(success.candidate, 'run')}; {recorded}"))
        fields.append(("", _format_difference(success)))
    if comparison.unjudged:
        runs = format_count(comparison.unjudged, "run")
        fields.append(("unjudged", f"{runs} did not finish on both sides, or got no verdict from the check"))

    fields += [
        ("cost", _format_ratio(comparison.cost_usd, format_cost)),
        ("tokens", _format_ratio(comparison.tokens, "{:,.0f}".format)),
        ("latency", _format_ratio(comparison.latency_ms, format_duration)),
        ("spent", f"{comparison.spent_text} for this comparison"),
    ]

    fields += [(change.kind, change.what) for change in comparison.changes]
    fields += [("note", note) for note in comparison.notes]
    if comparison.unjudged is None:
        fields.append(("note", _SUGGEST_CHECK))
    if any(result.trial.lacked_tool_result for result in comparison.results):
        fields.append(MISSING_RESULT_HINT)
    fields.append(("replays", f"playhead runs --tag comparison={comparison.id}"))
    return fields


def _format_rate(rate: Rate, noun: str) -> str:
    return (
        f"{rate.hits:,} of {format_count(rate.of, noun)}, or {rate.rate:.0%} {_format_interval(rate.interval, '.0%')}"
    )


def _format_difference(difference: RateDifference) -> str:
    low, high = difference.interval
    interval = _format_interval((100 * low, 100 * high), "+.0f")
    text = f"the new model differs from that by {100 * difference.difference:+.0f} points {interval}"
    if includes_zero(difference.interval):
        text += ", which may be chance"
    return text


def _format_ratio(metric: MetricRatio | None, format_value: Callable[[float], str]) -> str:
    if metric is None:
        return "unknown, because no judged run has it for both the recording and the replay"
    text = f"{format_value(metric.before)} → {format_value(metric.after)} over {format_count(metric.runs, 'run')}"
    if metric.ratio is not None:
        text += f", or {metric.ratio - 1:+.0%}"
        if metric.interval:
            low, high = metric.interval
            text += f" {_format_interval((low - 1, high - 1), '+.0%')}"
    return text


def _format_interval(interval: Interval, number_format: str) -> str:
    low, high = interval
    return f"(95% interval: {low:{number_format}} to {high:{number_format}})"


def _format_list(heading: str, lines: Sequence[str]) -> str:
    """Put a heading over the first few lines. With no lines, there is no heading either."""
    if not lines:
        return ""
    shown = list(lines[:_MAX_LISTED])
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more, which --report lists")
    return "\n  ".join([heading, *shown])


def _side_effect_line(effect: SideEffect) -> str:
    call = effect.call
    mark = _SIMULATED_MARK if effect.simulated else ""
    return f"{short_run_id(effect.run)}  {call.change:<7}  {mark}{format_call(call.tool, call.arguments)}"


def _run_line(result: ComparedRun) -> str:
    return f"{_run_ids(result):<17}  {_simulation_mark(result)}{shorten(result.trial.reason, 200)}"


def _simulation_mark(result: ComparedRun) -> str:
    return _SIMULATED_MARK if result.trial.simulated else ""


def _is_only_simulated(result: ComparedRun) -> bool:
    """Return whether a run's verdict rests on simulation, and no list of other verdicts has it."""
    return result.trial.simulated and result.trial.verdict == "same"


def _is_only_unjudged(result: ComparedRun) -> bool:
    """Return whether a run is left out of `success` for a reason that no other list gives."""
    trial = result.trial
    return bool(trial.check_note) and trial.passed is not False and trial.verdict != "inconclusive"


def _check_line(result: ComparedRun) -> str:
    return f"{_run_ids(result):<17}  {_simulation_mark(result)}{shorten(result.trial.check_note, 200)}".rstrip()


def _run_ids(result: ComparedRun) -> str:
    """Return the short ids of a run and of its replay."""
    replay = result.trial.replay or "-"
    return f"{short_run_id(result.run)} {short_run_id(replay)}"
