"""Formats runs for the terminal: a table of runs, and one run's summary and transcript."""

import itertools
import shlex
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from playhead.analysis import formatting, step_formatting
from playhead.analysis.error_path import findings_off_the_path
from playhead.analysis.reading.tool_errors import find_crash_line
from playhead.analysis.transcript import Transcript, TranscriptLine, Turn
from playhead.render.terminal import Field, format_fields, format_local_time, format_table
from playhead.schemas.callers import OWNER
from playhead.schemas.runs import Finding, Run, RunSummary, Score
from playhead.schemas.steps import Step

_LABEL_WIDTH = 6  # `playhead run` prints more lines under a summary, which align with it
_MAX_ITEMS = 5  # of each kind of finding, of resolutions and of hints
_MAX_STDERR_LENGTH = 300
_MAX_NOTE_LENGTH = 500

_INDENT = "    "
_MAX_DEPTH = 8
_MAX_TEXT_LENGTH = 1000
_MAX_NAME_LENGTH = 100
_FINDINGS_SHOWN_WITH_EVIDENCE = ("history_dropped", "cache_break", "loop")


def format_run_table(runs: Iterable[RunSummary]) -> str:
    """Return a table with one row for each run."""
    headings = ["RUN", "STARTED", "STATUS", "STEPS", "DURATION", "COST", "TASK"]
    return format_table([headings, *map(_run_cells, runs)])


def _run_cells(run: RunSummary) -> list[str]:
    badges = "".join(f"({badge}) " for badge in formatting.run_badges(run))
    return [
        run.id,
        format_local_time(run.started_at),
        run.shown_status,
        str(run.step_count),
        formatting.format_run_duration(run),
        formatting.format_run_cost(run),
        badges + run.title,
    ]


def format_run_summary(run: Run) -> str:
    """Summarize a run: its status and totals, then what went wrong, its scores, and what people did about it."""
    status = run.shown_status
    if run.exit_code:
        status += f" (exit {run.exit_code})"
    heading = f"run {run.id} {status}: {', '.join(formatting.run_facts(run))}"
    return "\n".join([heading, *format_fields(_summary_fields(run), label_width=_LABEL_WIDTH)])


def _summary_fields(run: Run) -> Iterator[Field]:
    steps = {step.id: step for step in run.steps}
    if run.replay_of:
        yield "replay", f"of run {run.replay_of}"
    yield from _identity_fields(run)
    yield from _error_path_fields(run, steps)
    yield from _crash_fields(run)
    yield from _other_finding_fields(run, steps)
    yield from _score_fields(run)
    yield from _intervention_fields(run)
    for hint in run.hints[:_MAX_ITEMS]:
        yield "hint", hint


def _identity_fields(run: Run) -> Iterator[Field]:
    if run.user and run.session:
        yield "user", f"{run.user}, in session {run.session}"
    elif run.user:
        yield "user", run.user
    elif run.session:
        yield "user", f"unknown, in session {run.session}"


def _error_path_fields(run: Run, steps: Mapping[str, Step]) -> Iterator[Field]:
    for link in run.error_path:
        if link.role == "end" and run.exit_code:
            continue  # the heading has the exit code, and the stderr line has the reason
        label = link.role if link.role in ("cause", "retry", "end") else "then"
        if link.step and link.step in steps:
            yield label, f"step {steps[link.step].n}: {link.text}"
        else:
            yield label, link.text


def _crash_fields(run: Run) -> Iterator[Field]:
    for finding in run.findings:
        if finding.kind != "crash" or finding == run.cause:
            continue
        if line := find_crash_line(finding.evidence):
            yield "stderr", line[:_MAX_STDERR_LENGTH]


def _other_finding_fields(run: Run, steps: Mapping[str, Step]) -> Iterator[Field]:
    def label_for(finding: Finding) -> str:
        return "advice" if finding.class_ == "advice" else "also"

    for label, group in itertools.groupby(findings_off_the_path(run), label_for):
        findings = list(group)
        for finding in findings[:_MAX_ITEMS]:
            yield label, formatting.format_finding(finding, steps)
        if len(findings) > _MAX_ITEMS:
            yield label, f"{len(findings) - _MAX_ITEMS} more"


def _score_fields(run: Run) -> Iterator[Field]:
    cause_is_a_score = any(finding == run.cause for finding in run.findings if finding.kind == "failed_score")
    is_shown_as_cause = cause_is_a_score and len(run.scores) == 1
    numbers = run.numbers
    for score in run.scores:
        if not is_shown_as_cause or score.source == "evaluator":
            yield "score", _format_score_line(score, numbers, has_note=not is_shown_as_cause)
        for quote in score.quotes[:_MAX_ITEMS]:
            yield "quote", f"“{formatting.shorten(quote, _MAX_NOTE_LENGTH)}”"


def _format_score_line(score: Score, numbers: Mapping[str, int], has_note: bool) -> str:
    text = formatting.format_score(score if has_note else replace(score, note=""))
    if score.step and score.step in numbers:
        text = f"step {numbers[score.step]}: {text}"
    remarks = {
        "by an evaluator": score.source == "evaluator",
        f"by {score.by}": score.by not in (None, OWNER.name),
        "unsure": score.unsure,
        "overruled by a person": score.overruled,
    }
    if shown := [remark for remark, applies in remarks.items() if applies]:
        text += f" ({', '.join(shown)})"
    return text


def _intervention_fields(run: Run) -> Iterator[Field]:
    """Yield whether the run needs a person, and whether someone resolved or stopped it."""
    if run.attention:
        if run.cause and run.cause.message == run.attention.message:
            yield "review", "it needs a person"
        else:
            yield "review", f"it needs a person: {run.attention.message}"
    for resolution in run.resolutions[-_MAX_ITEMS:]:
        action = "resolved and resumed" if resolution.resumed else "resolved"
        yield "review", f"{action}: {formatting.shorten(resolution.note, _MAX_NOTE_LENGTH)}"
    if run.stop and run.stop.note:
        yield "review", f"stopped: {formatting.shorten(run.stop.note, _MAX_NOTE_LENGTH)}"
    elif run.stop:
        yield "review", "stopped"


def format_next_commands(run_id: str, tape: Path | None, command: list[str]) -> str:
    """Suggest what to run after `playhead run`. `tape` is where the run was saved, if it was."""
    short_id = run_id[:8]
    if tape:
        second = f"playhead replay {shlex.quote(str(tape))} -- {shlex.join(command)}"
    else:
        second = f"playhead export {short_id} -o run.jsonl"
    fields = [("next", f"playhead show {short_id}"), ("or", second)]
    return "\n".join(format_fields(fields, label_width=_LABEL_WIDTH))


def format_next_commands_for_tape(tape: Path, server_url: str) -> str:
    """Suggest what to run after `playhead run`, when commands read a server that does not have the run."""
    path = shlex.quote(str(tape))
    fields = [
        ("note", f"this run is on this machine only, not on {server_url}"),
        ("next", f"playhead show {path}"),
        ("share", f"playhead import {path}"),
    ]
    return "\n".join(format_fields(fields, label_width=_LABEL_WIDTH))


def format_transcript(transcript: Transcript, is_full: bool = False) -> Iterator[str]:
    """Yield a block of text for each step, indented by its depth in the run's tree. Each block starts with a blank
    line. With `is_full`, no text is shortened or folded.
    """
    return _format_turns(transcript, sys.maxsize if is_full else _MAX_TEXT_LENGTH, is_full)


def format_step(transcript: Transcript, is_full: bool) -> str:
    """Format a transcript of one step, which has room for all the text that the transcript holds."""
    return "".join(_format_turns(transcript, sys.maxsize, is_full)).lstrip("\n")


def _format_turns(transcript: Transcript, max_length: int, is_unfolded: bool) -> Iterator[str]:
    for turn in transcript.turns:
        margin = _INDENT * min(turn.depth, _MAX_DEPTH)
        if turn.heading:
            # The heading of a model step goes one level further out than the step.
            heading_margin = margin if turn.step.tool else margin.removeprefix(_INDENT)
            yield f"\n{heading_margin}{turn.heading}"
        lines = [_format_step_heading(turn.step, transcript.numbers)]
        lines += [_format_line(line, max_length, is_unfolded) for line in _turn_lines(turn)]
        yield "\n" + textwrap.indent("\n".join(lines), margin)


def _format_step_heading(step: Step, numbers: Mapping[str, int]) -> str:
    name = step_formatting.step_name(step)
    if step.tool:
        name = f"tool {name}"

    facts = [*step_formatting.step_links(step, numbers), *step_formatting.step_facts(step)]
    if step.module and not (step.tool or step.rpc):
        facts.insert(0, step.module)
    if not facts:
        return f"{step.n}. {name}"
    return f"{step.n}. {name}: {', '.join(facts)}"


def _turn_lines(turn: Turn) -> Iterator[TranscriptLine]:
    """Yield what was sent in a step, how it was routed, what came back, and what Playhead found."""
    step = turn.step
    if turn.tools:
        yield TranscriptLine("tools", ", ".join(turn.tools))
    yield from turn.sent
    yield from _routing_lines(step)
    yield from turn.received

    if step.error and not step.tool and not step.cancelled:
        yield TranscriptLine("error", step.error.message)
    elif step_formatting.has_unusual_finish(step):
        yield TranscriptLine("ended", step.finish_reason or "")

    for gate in turn.gates:
        result = "passed" if gate.ok else "failed"
        if gate.evidence:
            result += f": {gate.evidence}"
        yield TranscriptLine("gate", result, gate.name)
    yield from map(_finding_line, turn.findings)


def _routing_lines(step: Step) -> Iterator[TranscriptLine]:
    if step.route is None or not step_formatting.has_routing_details(step):
        return
    yield TranscriptLine("route", step.route.reason)
    for candidate in step.route.candidates:
        if not candidate.eligible:
            yield TranscriptLine("ruled out", candidate.reason, f"{candidate.target}:")
    if step_formatting.was_retried_or_delayed(step):
        for attempt in step.attempts:
            yield TranscriptLine("attempt", step_formatting.format_attempt(attempt), attempt.target)
    if step.attempts:
        for change in step.attempts[-1].changes:
            yield TranscriptLine(change.kind, change.what)


def _finding_line(finding: Finding) -> TranscriptLine:
    label = "advice" if finding.class_ == "advice" else "finding"
    if finding.kind in _FINDINGS_SHOWN_WITH_EVIDENCE:
        return TranscriptLine(label, f"{finding.message}\n{finding.evidence}")
    return TranscriptLine(label, finding.message)


def _format_line(line: TranscriptLine, max_length: int, is_unfolded: bool) -> str:
    shown = line.text[:max_length]
    length = len(line.text) + line.clipped
    text = shown.strip()
    if line.folded and not is_unfolded:
        text = f"({length:,} characters, shown with --full)"
    elif omitted := length - len(shown):
        text += f"… ({omitted:,} more characters)"
    if line.name:
        text = f"{formatting.shorten(line.name, _MAX_NAME_LENGTH)} {text}"

    label = f"   {line.kind:<10} "
    return label + textwrap.indent(text, " " * len(label)).lstrip()
