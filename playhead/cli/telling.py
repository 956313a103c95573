"""A run in words, for the terminal."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from playhead.analysis import wording
from playhead.analysis.transcript import Line, Transcript
from playhead.schemas.runs import Run

_MOST_FINDINGS = 5
_LONGEST_LINE = 1000


def run_summary(run: Run) -> str:
    ending = f" (exit {run.exit_code})" if run.exit_code else ""
    lines = [f"run {run.id} {run.status}{ending}: {', '.join(wording.run_facts(run))}"]
    if run.cause:
        lines.append(f"  cause  {run.cause.message}")
    crashes = (finding.evidence.strip() for finding in run.findings if finding.kind == "crash")
    lines += [f"  stderr {evidence.splitlines()[-1][:300]}" for evidence in crashes if evidence]
    others = [finding for finding in run.findings if finding != run.cause and finding.kind != "crash"]
    lines += [f"  also   {other.message}{' (recovered)' * other.recovered}" for other in others[:_MOST_FINDINGS]]
    if len(others) > _MOST_FINDINGS:
        lines.append(f"  also   {len(others) - _MOST_FINDINGS} more")
    return "\n".join([*lines, *(f"  hint   {hint}" for hint in run.hints[:_MOST_FINDINGS])])


def next_steps(run: str, tape: Path | None, command: list[str]) -> str:
    if tape:
        return f"  next   playhead show {run[:8]} | playhead replay {shlex.quote(str(tape))} -- {shlex.join(command)}"
    return f"  next   playhead show {run[:8]} | playhead export {run[:8]} -o run.jsonl"


def transcript_lines(transcript: Transcript) -> Iterator[str]:
    for turn in transcript.turns:
        step = turn.step
        retry = [f"retry of {transcript.numbers[step.retry_of]}"] if step.retry_of in transcript.numbers else []
        facts = [*filter(None, [step.module]), *retry, *wording.step_facts(step)]
        yield f"\n{step.n}. {wording.step_name(step)}: {', '.join(facts)}"
        tools = [Line("tools", ", ".join(turn.tools))] if turn.tools else []
        ending = [Line("ended", step.finish_reason or "")] if wording.odd_ending(step) else []
        error = [Line("error", step.error.message)] if step.error else ending
        yield from map(_labelled, [*tools, *turn.sent, *turn.received, *error])


def _labelled(line: Line) -> str:
    left_out = line.clipped + max(0, len(line.text) - _LONGEST_LINE)
    text = line.text[:_LONGEST_LINE].strip() + (f"… ({left_out:,} more characters)" if left_out else "")
    said = f"{line.name} {text}" if line.name else text
    return f"   {line.kind:<10} {textwrap.indent(said, ' ' * 14).lstrip()}"
