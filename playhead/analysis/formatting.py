"""Formats numbers, calls and runs as text, so that the terminal and the dashboard use the same words.

A value of None means unknown, and is never shown as zero.
"""

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence

from playhead.schemas.exchange import RESUME_ADVICE_PREFIX
from playhead.schemas.runs import FanOut, Finding, KnownTotals, Run, RunSummary, Score
from playhead.schemas.steps import Step, Usage

UNKNOWN = "unknown"

_MAX_SHOWN_ARGUMENTS = 12
_SENTENCE_ENDINGS = (".", "!", "?", "。", "…")
_HEADLINE_OPENINGS = {
    "failed": "The run failed",
    "degraded": "The run finished, but went wrong",
    "incomplete": "The run stopped short",
}


# Text and numbers


def shorten(text: str, width: int) -> str:
    """Put text on one line of at most `width` characters, ending in an ellipsis if anything was cut."""
    scanned = text[: width * 4]  # the text may be megabytes long
    line = " ".join(scanned.split())
    if len(line) <= width and len(scanned) == len(text):
        return line
    return line[: width - 1] + "…"


def format_list(names: Sequence[str]) -> str:
    """Join one or more names as in "a, b and c". Five or more become "a, b, c and 2 more"."""
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    leading = ", ".join(names[:-1])
    return " and ".join(filter(None, [leading, names[-1]]))


def format_count(number: int, noun: str) -> str:
    """Format a count with its noun, as in "1 call" or "1,200 calls"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def format_duration(ms: float | None) -> str:
    """Format milliseconds as in "12 ms", "1.5 s", "2 min 5 s" or "1 h 30 min"."""
    if ms is None:
        return UNKNOWN
    if ms < 1:
        return "<1 ms"
    # These limits lie just below a second and a minute, so that rounding never gives "1000 ms" or "60.0 s".
    if ms < 999.5:
        return f"{ms:.0f} ms"
    if ms < 59_950:
        return f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def format_cost(usd: float | None) -> str:
    """Format US dollars, with enough decimals that a small cost does not look like zero."""
    if usd is None:
        return UNKNOWN
    if usd == 0 or usd >= 0.1:
        return f"${usd:,.2f}"
    if usd >= 0.001:
        return f"${usd:.4f}"
    if usd >= 0.000001:
        return f"${usd:.6f}"
    return "<$0.000001"


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage. Only exactly 0 gives "0%", and only exactly 1 gives "100%"."""
    if fraction in (0, 1) or 0.1 <= fraction <= 0.99:
        return f"{fraction:.0%}"
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}"


def format_share(part: int, whole: int) -> str:
    """Format a ratio together with its denominator, as in "3/4 75%"."""
    if not whole:
        return "-"
    return f"{part:,}/{whole:,} {format_percent(part / whole)}"


def format_call(name: str, arguments: object) -> str:
    """Format a tool call on one line, as in `book_hotel(city="Rome", nights=2)`."""
    name = format_tool_name(name)
    if arguments is None:
        return name
    if not isinstance(arguments, dict):
        return f"{name}({shorten(str(arguments), 80)})"
    shown = itertools.islice(arguments.items(), _MAX_SHOWN_ARGUMENTS)
    pairs = ", ".join(f"{key}={shorten(json.dumps(value, ensure_ascii=False), 60)}" for key, value in shown)
    return f"{name}({shorten(pairs, 120)})"


def format_tool_name(name: str) -> str:
    return shorten(name, 100) or "a tool"


def format_error(status: int | None, message: str) -> str:
    """Format an error on one line, as in "429, slow down".

    When Playhead itself refuses a call at a limit or a stop, its message ends with instructions for resuming the run.
    Those are left out, and so is the status.
    """
    cause, instructions, _ = message.partition(f". {RESUME_ADVICE_PREFIX}")
    if status and status >= 300 and not instructions:
        return f"{status}, {shorten(cause, 200)}"
    return shorten(cause, 200)


# Tokens and cost


def format_tokens(usage: Usage) -> str:
    """Format the known token counts, as in "1,200 in, 35 out"."""
    counts = {"in": usage.input_tokens, "out": usage.output_tokens}
    known = [f"{count:,} {direction}" for direction, count in counts.items() if count is not None]
    return ", ".join(known) or UNKNOWN


def format_total_tokens(usage: Usage, known: KnownTotals) -> str:
    """Format a sum of tokens. If it is unknown, show the known part as a lower bound."""
    is_unknown = usage.input_tokens is None or usage.output_tokens is None
    if is_unknown and (known.input_tokens or known.output_tokens):
        lower_bound = Usage(known.input_tokens or None, known.output_tokens or None)
        return f"at least {format_tokens(lower_bound)}"
    return format_tokens(usage)


def format_total_cost(usd: float | None, known: KnownTotals) -> str:
    """Format a sum of costs. If it is unknown, show the known part as a lower bound."""
    if usd is None and known.cost_usd:
        return f"at least {format_cost(known.cost_usd)}"
    return format_cost(usd)


def format_run_tokens(run: RunSummary) -> str:
    return format_total_tokens(run.usage, run.at_least)


def format_run_cost(run: RunSummary) -> str:
    return format_total_cost(run.cost_usd, run.at_least)


def format_run_duration(run: RunSummary) -> str:
    """Format how long a run took. The stored duration of a running run lacks the call that it is waiting for."""
    if run.status == "running":
        return "running"
    return format_duration(run.duration_ms)


def format_step_cost(step: Step) -> str:
    return format_total_cost(step.cost_usd, KnownTotals(cost_usd=step.cost_at_least_usd or 0.0))


def usage_facts(tokens: str, cost: str) -> list[str]:
    if cost == UNKNOWN:  # a dollar sign marks an amount as a cost, but "unknown" needs a label
        cost = f"cost {cost}"
    return [f"tokens {tokens}", cost]


# Runs


def format_headline(run: Run) -> str:
    """Say in one sentence how a run went."""
    if run.cause:
        return _format_failure_headline(run, run.cause)
    if run.status == "running":
        return f"The run is still going, after {format_count(run.step_count, 'step')}."
    if run.status == "incomplete":
        return "The run stopped before it had an answer."
    if run.stopped:
        return "The run was scored as passed, but it is stopped."
    if run.shown_status == "unchecked" and run.lacks_messages:
        return "Not checked: no call failed, but the spans do not say what the model was asked or what it answered."
    if run.shown_status == "unchecked":
        return "Not checked: the original failed, and nothing has scored this replay."
    errors = [finding for finding in run.findings if finding.class_ != "advice"]
    if run.passed and not all(error.recovered for error in errors):
        return f"The run was scored as passed, despite {format_count(len(errors), 'error')} on the way."
    recovered = [finding for finding in run.findings if finding.recovered]
    if recovered:
        return f"The run finished, and recovered from {format_count(len(recovered), 'error')} on the way."
    return "The run finished with no error."


def _format_failure_headline(run: Run, cause: Finding) -> str:
    message = shorten(cause.message, 300)
    if not message.rstrip("”\"'").endswith(_SENTENCE_ENDINGS):
        message += "."
    number = run.numbers.get(cause.step or "")
    if cause.kind == "failed_score" and not number:
        return f"No step failed, but {message}"
    opening = _HEADLINE_OPENINGS.get(run.status, "The run went wrong")
    if number:
        return f"{opening} at step {number}: {message}"
    return f"{opening}: {message}"


def run_facts(run: RunSummary) -> list[str]:
    """List short phrases for a run's calls, duration, tokens and cost."""
    facts = [format_count(run.model_calls, "model call")]
    if run.tool_calls:
        facts.append(format_count(run.tool_calls, "tool call"))
    if other_calls := run.step_count - run.model_calls - run.tool_calls:
        facts.append(format_count(other_calls, "other call"))
    if run.status != "running":
        facts.append(format_duration(run.duration_ms))
    if run.model_calls:
        facts += usage_facts(format_run_tokens(run), format_run_cost(run))
    return facts


def run_badges(run: RunSummary) -> list[str]:
    """List the labels that are shown beside a run's status."""
    badges = {"replay": run.replay_of, "needs a person": run.attention, "stopped": run.stopped}
    return [badge for badge, applies in badges.items() if applies]


def format_finding(finding: Finding, steps: Mapping[str, Step]) -> str:
    """Format a finding with its step number and, if the run recovered from it, how. `steps` is keyed by id."""
    step = steps.get(finding.step or "")
    recovery = ", recovered" if finding.recovered else ""
    recovery += _format_recovery(step, steps.get(finding.recovered_by or ""))
    text = finding.message
    if recovery:
        text = text.rstrip(".。") + recovery
    if step:
        return f"step {step.n}: {text}"
    return text


def _format_recovery(failed: Step | None, succeeded: Step | None) -> str:
    if not succeeded:
        return ""
    if failed and succeeded.retry_of:
        delay = succeeded.started_at - failed.ended_at
        return f" after {format_duration(max(0, delay.total_seconds() * 1000))}"
    if succeeded is failed:
        return ""
    if failed and failed.tool and succeeded.tool and failed.tool.name != succeeded.tool.name:
        return f" at step {succeeded.n} by another tool (a guess)"
    return f" at step {succeeded.n}"


def format_score(score: Score) -> str:
    """Format a score as in "failed on 'tone' (0.2): too curt"."""
    text = {True: "passed", False: "failed", None: "rated"}[score.ok]
    text += format_score_name(score.name)
    if score.value is not None:
        text += f" ({score.value:g})"
    if score.note:
        text += f": {shorten(score.note, 500)}"
    return text


def format_score_name(name: str) -> str:
    """Format the words that follow a verdict, as in " on 'tone'". A score with no name of its own has none."""
    if name == "default":
        return ""
    return f" on '{name}'"


def format_ineffective_pass(run: Run) -> str | None:
    """If a person's latest verdict is a pass, but other scores still fail the run, say which."""
    own_scores = [score for score in run.scores if score.source == "person" and not score.step]
    verdicts = [score.ok for score in own_scores if score.ok is not None]
    if not verdicts or not verdicts[-1] or not run.failing_scores:
        return None
    numbers = run.numbers
    names = []
    for score in run.failing_scores:
        name = f"'{score.name}'"
        if score.is_of_one_step and score.step in numbers:
            name += f" of step {numbers[score.step]}"
        names.append(name)
    return f"The run stays failed until you change or remove each failing score: {format_list(names)}."


def format_fan_out(fan_out: FanOut) -> str:
    """Say how the branches of a fan-out ended."""
    text = f"in parallel: {fan_out.finished} of {len(fan_out.branches)} branches finished"
    counts = Counter(branch.end for branch in fan_out.branches)
    for end in ("cancelled", "failed", "open"):
        if counts[end]:
            text += f", {counts[end]} {end}"
    return text
