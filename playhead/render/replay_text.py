"""Writes the report of a replay, and the diff of two runs, as text for the terminal."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from playhead.analysis.formatting import (
    UNKNOWN,
    format_call,
    format_cost,
    format_count,
    format_duration,
    format_list,
    format_tokens,
    shorten,
)
from playhead.render.terminal import Field, format_fields, format_table
from playhead.replay.diff import Diff, DifferenceKind, RunDifference, Side
from playhead.replay.matching.misses import Difference, changed_lines, explain_miss
from playhead.replay.report import CauseStatus, ChangedCall, Origin, Repeats, ReplayReport, RunFigures, Simulation
from playhead.replay.run import JudgedReplay
from playhead.replay.verdict import name_steps
from playhead.schemas.projects import short_run_id
from playhead.schemas.routing import RequestChange
from playhead.schemas.steps import Usage

MISSING_RESULT_HINT: Field = (
    "hint",
    "add --mock TOOL=TEXT or --simulate tools to answer a call that was never recorded, "
    "or --mode steps to judge it without an answer",
)

_LABEL_WIDTH = 7
_MAX_MISSES = 3
_MAX_CALLS = 8
_MAX_ANSWERS = 8
_MAX_FILES = 12
_MAX_LATER_DIFFERENCES = 20

_CAUSE_HEADLINES: dict[CauseStatus, str] = {
    "gone": "and the failure is gone",
    "new": "with a new failure",
    "reproduced": "and the failure was reproduced",
}
_SOURCE_NAMES: dict[Origin, str] = {"tape": "from the tape", "mock": "mocked", "simulator": "simulated", "live": "live"}
_DIFFERENCE_NAMES: dict[DifferenceKind, str] = {
    "prompt": "the system prompt",
    "tools": "the tool",
    "input": "the user's message",
    "calls": "what the model did",
    "deed": "a call that the agent made",
    "text": "the model's text",
    "result": "the result of",
    "error": "the failure",
}


def format_replay(replay: JudgedReplay, source: str, tape: Path | None = None) -> str:
    """Write a replay's first misses, its verdict and its details.

    `source` is the recording as the user named it. `tape` has the replay, if the store that commands read lacks it.
    """
    report = replay.report
    lines = [f"\n{explain_miss(miss)}\n" for miss in report.misses[:_MAX_MISSES]]

    headline = f"replay {report.verdict}"
    if report.cause:
        headline += f", {_CAUSE_HEADLINES[report.cause]}"
    if report.simulated:
        headline += " (simulated)"
    lines.append(f"{headline}: {report.reason}")

    fields = [*_outcome_fields(report), *_live_fields(report), *sandbox_fields(report), *_caveat_fields(report)]
    if report.lacks_tool_result:
        fields.append(MISSING_RESULT_HINT)
    fields += _run_fields(report, source, tape)
    return "\n".join(lines + format_details(fields))


def format_brief_verdict(report: ReplayReport) -> str:
    """Write a one-line verdict for a single replay of `--repeat`."""
    label = " (simulated)" if report.simulated else ""
    return f"  {report.verdict}{label}: {shorten(report.reason, 200)}"


def format_details(fields: Iterable[Field]) -> list[str]:
    """Lay out fields so that they line up with the details of a report."""
    return format_fields(fields, label_width=_LABEL_WIDTH)


def _outcome_fields(report: ReplayReport) -> Iterator[Field]:
    """Yield what the replay did differently."""
    if report.cause_message is not None:
        label = "fixed" if report.cause == "gone" else "cause"
        yield label, report.cause_message
    if report.repeats:
        yield "repeats", _describe_repeats(report.repeats)
    yield from _call_fields(report.changed_calls)
    label = "answer"
    for line in _answer_lines(report):
        yield label, line
        label = ""


def _answer_lines(report: ReplayReport) -> Iterator[str]:
    """Yield how the answers changed. In a chat, each change is headed by what the user had said."""
    changed = report.changed_answers
    if not changed and report.answer_changed and report.basis != "requests" and report.text:
        yield from _text_changes(report.recorded_text, report.text)
    is_chat = any(answer.user_turn > 1 for answer in changed) or len(report.answers) > 1
    for answer in changed[:_MAX_ANSWERS]:
        if not answer.received and not is_chat:
            continue
        if is_chat:
            yield f'to turn {answer.user_turn}, "{shorten(answer.question, 80)}"'
        yield from _text_changes(answer.recorded, answer.received)
    if len(changed) > _MAX_ANSWERS:
        yield f"and {len(changed) - _MAX_ANSWERS} more, which --report lists"


def _describe_repeats(repeats: Repeats) -> str:
    counts = repeats.counts
    return (
        f"{format_count(len(repeats.runs), 'replay')}: {counts.same} same, {counts.different} different and "
        f"{counts.inconclusive} inconclusive. They made {format_count(repeats.distinct_calls, 'distinct set')} of "
        f"calls and gave {format_count(repeats.distinct_answers, 'distinct answer')}. This report is of the worst."
    )


def _call_fields(calls: Sequence[ChangedCall]) -> Iterator[Field]:
    for call in calls[:_MAX_CALLS]:
        text = format_call(call.tool, call.arguments)
        if call.side_effects:
            text += ", which has side effects"
        yield call.change, text
    if len(calls) > _MAX_CALLS:
        yield "", f"and {len(calls) - _MAX_CALLS} more"


def _text_changes(before: str, after: str) -> list[str]:
    return changed_lines(*Difference("", before, after).excerpts())


def _live_fields(report: ReplayReport) -> Iterator[Field]:
    """Yield what did not come from the tape, and what it cost."""
    counts = Counter(step.source for step in report.steps)
    if counts.keys() - {"tape"}:
        parts = [f"{counts[source]} {name}" for source, name in _SOURCE_NAMES.items() if counts[source]]
        yield "steps", ", ".join(parts)
    if report.before and report.after and report.after.calls:
        yield "live", _describe_figures(report.after)
        yield "before", _describe_figures(report.before)
    yield from _simulation_fields(report)
    yield from change_fields(report.changes)


def _simulation_fields(report: ReplayReport) -> Iterator[Field]:
    """Yield what a simulator made up, and what the replay cost with the simulator's calls."""
    simulation = report.simulation or Simulation(model="")
    made_up = []
    if simulation.tool_results:
        made_up.append(format_count(simulation.tool_results, "tool result"))
    if simulation.user_turns:
        made_up.append(format_count(simulation.user_turns, "user turn"))
    if simulation.ended_chat:
        made_up.append("the end of the chat")

    if made_up:
        yield "made up", f"{format_list(made_up)}, by {simulation.model}"
    elif report.simulated:
        yield "made up", "the recording has tool results or user turns that a simulator wrote"
    if simulation.cost_usd is None:
        yield "cost", f"unknown for the simulator's {format_count(simulation.calls, 'call')}"
    elif simulation.calls:
        share = f"{format_cost(simulation.cost_usd)} for the simulator's {format_count(simulation.calls, 'call')}"
        yield "cost", f"{format_cost(report.cost_usd)} in all, with {share}"


def _describe_figures(figures: RunFigures) -> str:
    calls = format_count(figures.calls, "model call")
    tokens = format_tokens(Usage(figures.input_tokens, figures.output_tokens))
    return f"{calls}, {format_duration(figures.latency_ms)}, tokens {tokens}, cost {format_cost(figures.cost_usd)}"


def change_fields(changes: Iterable[RequestChange]) -> list[Field]:
    """List what Playhead adapted or dropped in the live requests."""
    return [(change.kind, change.what) for change in changes]


def sandbox_fields(report: ReplayReport) -> Iterator[Field]:
    """Yield the files that the replay would have changed without its sandbox."""
    if not report.sandbox:
        return
    files = report.sandbox.changed_files
    if not files:
        yield "sandbox", f"the replay changed no file in {report.sandbox.project}"
        return
    yield "sandbox", f"discarded the changes to {format_count(len(files), 'file')} in {report.sandbox.project}"
    added_last = sorted(files, key=lambda file: file.change == "added")  # caches can add thousands
    for file in added_last[:_MAX_FILES]:
        yield "", f"{file.change:<8} {file.path}"
    if len(files) > _MAX_FILES:
        yield "", f"and {len(files) - _MAX_FILES} more, which --report lists"


def _caveat_fields(report: ReplayReport) -> Iterator[Field]:
    for agent, labels in report.ignored_by_default.items():
        yield "ignored", f"{agent}'s {', '.join(labels)}"
    for name in report.unfired_mocks:
        yield "unused", f"the mock of {name} never fired"
    if report.redacted_steps:
        effect = "In a request, the marker matched any value. In a response, the agent got the marker"
        yield "note", f"{name_steps(report.redacted_steps)} had a secret replaced by a marker. {effect}"
    certainly_spared = [n for n in report.spared_steps if n not in report.unverified_steps]
    if certainly_spared:
        yield "note", f"{name_steps(certainly_spared)} ran inside a tool that the tape answered for"
    for note in report.notes:
        yield "note", note


def _run_fields(report: ReplayReport, source: str, tape: Path | None) -> list[Field]:
    if tape:
        original = report.replay_of if source == "last" else source  # the server may have a newer run by now
        return [
            ("run", f"this replay of run {report.replay_of} is on this machine only"),
            ("next", f"playhead diff {shlex.quote(original)} {shlex.quote(str(tape))}"),
        ]
    if not report.run:
        return []
    original = report.replay_of if source == "last" else source  # `last` would now mean the replay
    return [
        ("run", f"this replay of run {report.replay_of} is stored as run {report.run}"),
        ("next", f"playhead diff {shlex.quote(original)} {shlex.quote(short_run_id(report.run))}"),
    ]


def format_diff(diff: Diff) -> str:
    """Write where two runs first differ, their changed calls, their later differences, and their totals."""
    if diff.first:
        sections = [_describe_difference("The runs first differ at", diff.first)]
    else:
        sections = ["The runs have the same prompts, calls, results and text."]
    if diff.changed_calls:
        sections.append("\n".join(["Changed calls", *format_details(_call_fields(diff.changed_calls))]))

    later = diff.partings[1:]
    sections += [_describe_difference("Then at", difference) for difference in later[:_MAX_LATER_DIFFERENCES]]
    if len(later) > _MAX_LATER_DIFFERENCES:
        sections.append(f"--json lists {format_count(len(later) - _MAX_LATER_DIFFERENCES, 'more difference')}.")
    for name, side in (("A", diff.a), ("B", diff.b)):
        if side.simulated_steps:
            sections.append(f"Simulated in {name}, and so not real: {name_steps(side.simulated_steps)}.")
    sections.append(_format_totals(diff.a, diff.b))
    return "\n\n".join(sections)


def _describe_difference(lead: str, difference: RunDifference) -> str:
    heading = f"{lead} {_locate(difference)}: {_DIFFERENCE_NAMES[difference.what]} {difference.subject}".rstrip()
    changes = [f"  {line}" for line in _text_changes(difference.a_text, difference.b_text)]
    return "\n".join([heading, *changes])


def _locate(difference: RunDifference) -> str:
    if difference.a and difference.a == difference.b:
        return f"step {difference.a}"
    steps = [f"step {n} of {run}" for run, n in (("A", difference.a), ("B", difference.b)) if n]
    return " and ".join(steps) or "the end"


def _format_totals(a: Side, b: Side) -> str:
    return format_table(
        [
            ["", "A", "B", "CHANGE"],
            ["run", a.run, b.run, ""],
            ["status", a.shown_status, b.shown_status, ""],
            ["models", ", ".join(a.models), ", ".join(b.models), ""],
            _figure_row("steps", _format_number, a.steps, b.steps),
            _figure_row("tokens in", _format_number, a.figures.input_tokens, b.figures.input_tokens),
            _figure_row("tokens out", _format_number, a.figures.output_tokens, b.figures.output_tokens),
            _figure_row("cost", format_cost, a.figures.cost_usd, b.figures.cost_usd),
            _figure_row("model time", format_duration, a.figures.latency_ms, b.figures.latency_ms),
            _figure_row("total time", format_duration, a.duration_ms, b.duration_ms),
        ]
    )


def _figure_row(label: str, format_value: Callable[[float | None], str], a: float | None, b: float | None) -> list[str]:
    change = ""
    if a and b is not None and b != a:
        change = f"{b / a - 1:+.0%}"
    return [label, format_value(a), format_value(b), change]


def _format_number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"
