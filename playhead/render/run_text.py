"""A run in words, for the terminal."""

import itertools
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from playhead.analysis import formatting as wording
from playhead.analysis.reading.tool_results import last_words
from playhead.analysis.runs import beside_the_path
from playhead.analysis.transcript import Transcript, TranscriptLine, Turn
from playhead.schemas.runs import Run, Step

_MOST_FINDINGS = 5
_LONGEST_LINE = 1000
_DEEPEST = 8


def run_summary(run: Run) -> str:
    ending = f" (exit {run.exit_code})" if run.exit_code else ""
    head = f"run {run.id} {run.status}{ending}: {', '.join(wording.run_facts(run))}"
    return "\n".join([head, *(f"  {label:<6} {text}" for label, text in _summary_lines(run))])


def _summary_lines(run: Run) -> Iterator[tuple[str, str]]:
    steps = {step.id: step for step in run.steps}
    if run.replay_of:
        yield "replay", f"of run {run.replay_of}"
    for link in run.error_path:
        if link.role != "end" or not run.exit_code:  # the first line has the code, and stderr the reason
            text = f"step {steps[link.step].n}: {link.text}" if link.step in steps else link.text
            yield link.role if link.role in ("cause", "retry", "end") else "then", text
    for crash in (finding for finding in run.findings if finding.kind == "crash" and finding != run.cause):
        if said := last_words(crash.evidence):
            yield "stderr", said[:300]
    for is_advice, group in itertools.groupby(beside_the_path(run), lambda finding: finding.class_ == "advice"):
        label, findings = "advice" if is_advice else "also", list(group)
        yield from ((label, wording.finding_text(one, steps)) for one in findings[:_MOST_FINDINGS])
        if len(findings) > _MOST_FINDINGS:
            yield label, f"{len(findings) - _MOST_FINDINGS} more"
    if not (len(run.scores) == 1 and run.cause and run.cause.kind == "failed_score"):
        yield from (("score", wording.score_text(score)) for score in run.scores)
    if attention := run.attention:
        why = "" if run.cause and run.cause.message == attention.message else f": {attention.message}"
        yield "person", f"it needs a person{why}"
    for one in run.resolutions[-_MOST_FINDINGS:]:
        yield "person", f"resolved{', and let go on' * one.resumed}: {wording.clipped(one.note, 500)}"
    if run.stop:
        yield "person", "stopped" + f": {wording.clipped(run.stop.note, 500)}" * bool(run.stop.note)
    yield from (("hint", hint) for hint in run.hints[:_MOST_FINDINGS])


def next_steps(run: str, tape: Path | None, command: list[str]) -> str:
    if tape:
        return f"  next   playhead show {run[:8]} | playhead replay {shlex.quote(str(tape))} -- {shlex.join(command)}"
    return f"  next   playhead show {run[:8]} | playhead export {run[:8]} -o run.jsonl"


def transcript_lines(transcript: Transcript) -> Iterator[str]:
    for turn in transcript.turns:
        margin = "    " * min(turn.depth, _DEEPEST)
        if turn.heading:
            yield f"\n{margin[4 * (not turn.step.tool) :]}{turn.heading}"
        yield "\n" + textwrap.indent("\n".join(_turn_lines(turn, transcript.numbers)), margin)


def _turn_lines(turn: Turn, numbers: dict[str, int]) -> Iterator[str]:
    step = turn.step
    module = [step.module] if step.module and not (step.tool or step.rpc) else []
    facts = ", ".join([*module, *wording.step_links(step, numbers), *wording.step_facts(step)])
    yield f"{step.n}. {'tool ' * bool(step.tool)}{wording.step_name(step)}{': ' * bool(facts)}{facts}"
    lines = [
        *[TranscriptLine("tools", ", ".join(turn.tools))] * bool(turn.tools),
        *turn.sent,
        *_way(step),
        *turn.received,
    ]
    if step.error and not step.tool and not step.cancelled:
        lines.append(TranscriptLine("error", step.error.message))
    elif wording.odd_ending(step):
        lines.append(TranscriptLine("ended", step.finish_reason or ""))
    for gate in turn.gates:
        lines.append(
            TranscriptLine(
                "gate", ("passed" if gate.ok else "failed") + f": {gate.evidence}" * bool(gate.evidence), gate.name
            )
        )
    for finding in turn.findings:
        evidence = f"\n{finding.evidence}" if finding.kind in ("history_dropped", "cache_break", "loop") else ""
        lines.append(TranscriptLine("advice" if finding.class_ == "advice" else "finding", finding.message + evidence))
    yield from map(_labelled, lines)


def _way(step: Step) -> Iterator[TranscriptLine]:
    if not (step.route and wording.has_a_way(step)):
        return
    yield TranscriptLine("route", step.route.reason)
    yield from (
        TranscriptLine("ruled out", one.reason, f"{one.target}:") for one in step.route.candidates if not one.eligible
    )
    if wording.has_detours(step):
        yield from (TranscriptLine("attempt", wording.attempt_text(one), one.target) for one in step.attempts)


def _labelled(line: TranscriptLine) -> str:
    left_out = line.clipped + max(0, len(line.text) - _LONGEST_LINE)
    text = line.text[:_LONGEST_LINE].strip() + (f"… ({left_out:,} more characters)" if left_out else "")
    said = f"{wording.clipped(line.name, 100)} {text}" if line.name else text
    return f"   {line.kind:<10} {textwrap.indent(said, ' ' * 14).lstrip()}"
