"""How a run went, in one plain sentence.

Figures, steps and runs in the words that the terminal and the pages share. Unknown is never shown as zero.
"""

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from playhead.schemas.exchange import STDIO, WAY_ON
from playhead.schemas.routing import Attempt
from playhead.schemas.runs import FanOut, Finding, KnownTotals, Run, RunSummary, Score, Step, ToolUse, Usage
from playhead.wire.finish_reasons import Finish, finish_of

UNKNOWN = "unknown"

_NOTICEABLE_MS, _LONG_GAP_MS = 10, 500


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if ms < 999.5:
        return f"{ms:.0f} ms" if ms >= 1 else "<1 ms"
    minutes, seconds = divmod(round(ms / 1000), 60)
    if ms < 59_950:
        return f"{ms / 1000:.1f} s"
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if amount == 0 or amount >= 0.1:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 0.001 else f"${amount:.6f}" if amount >= 0.000001 else "<$0.000001"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def clipped(text: str, most: int) -> str:
    """On one line."""
    line = " ".join(text[: most * 4].split())
    return line if len(line) <= most and len(text) <= most * 4 else line[: most - 1] + "…"


def error_text(status: int | None, message: str) -> str:
    """Without the advice that the message of a halt ends with."""
    cause, is_a_halt, _ = message.partition(f". {WAY_ON}")
    return f"{status}, " * bool(status and status >= 300 and not is_a_halt) + clipped(cause, 200)


def listed(names: Sequence[str]) -> str:
    shown = [*names[:3], f"{len(names) - 3} more"] if len(names) > 4 else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def call_text(name: str, arguments: object) -> str:
    """As in book_hotel(city="Rome", nights=2)."""
    name = clipped(name, 100) or "a tool"
    if not isinstance(arguments, dict):
        return name if arguments is None else f"{name}({clipped(str(arguments), 80)})"
    pairs = (f"{key}={clipped(json.dumps(value, ensure_ascii=False), 60)}" for key, value in arguments.items())
    return f"{name}({clipped(', '.join(itertools.islice(pairs, 12)), 120)})"


def percent(part: float) -> str:
    """Of a fraction. Only none is shown as 0%, and only all as 100%."""
    if part in (0, 1) or 0.1 <= part <= 0.99:
        return f"{part:.0%}"
    return "<0.1%" if 0 < part < 0.001 else ">99.9%" if 0.999 < part < 1 else f"{part:.1%}"


def share(part: int, whole: int) -> str:
    """With its denominator."""
    return f"{part:,}/{whole:,} {percent(part / whole)}" if whole else "-"


def tokens(usage: Usage) -> str:
    sides = ((usage.input_tokens, "in"), (usage.output_tokens, "out"))
    return ", ".join(f"{number:,} {side}" for number, side in sides if number is not None) or UNKNOWN


def run_tokens(run: RunSummary) -> str:
    return total_tokens(run.usage, run.at_least)


def total_tokens(usage: Usage, floor: KnownTotals) -> str:
    if None in (usage.input_tokens, usage.output_tokens) and (floor.input_tokens or floor.output_tokens):
        return f"at least {tokens(Usage(floor.input_tokens or None, floor.output_tokens or None))}"
    return tokens(usage)


def run_cost(run: RunSummary) -> str:
    return total_cost(run.cost_usd, run.at_least)


def step_cost(step: Step) -> str:
    return total_cost(step.cost_usd, KnownTotals(cost_usd=step.cost_at_least_usd or 0.0))


def total_cost(cost: float | None, floor: KnownTotals) -> str:
    return f"at least {dollars(floor.cost_usd)}" if cost is None and floor.cost_usd else dollars(cost)


def run_facts(run: RunSummary) -> list[str]:
    others = (run.tool_calls, "tool call"), (run.step_count - run.model_calls - run.tool_calls, "other call")
    facts = [counted(run.model_calls, "model call"), *(counted(number, what) for number, what in others if number)]
    facts.append(duration(run.duration_ms))
    return facts + (_spending(run_tokens(run), run_cost(run)) if run.model_calls else [])


def run_marks(run: RunSummary) -> list[str]:
    return ["replay"] * bool(run.replay_of) + ["needs a person"] * bool(run.attention) + ["stopped"] * run.stopped


def attempt_text(attempt: Attempt) -> str:
    waited = f", after a wait of {duration(attempt.wait_ms)}" * (attempt.wait_ms >= _NOTICEABLE_MS)
    took = "" if attempt.latency_ms is None else f" in {duration(attempt.latency_ms)}"
    if attempt.error:
        return f"failed{took}{waited}: {error_text(attempt.status, attempt.error.message)}"
    return f"answered{took}{waited}" if attempt.status else f"in flight{waited}"


def has_a_way(step: Step) -> bool:
    """Whether there is more to say of how it was routed than that no route took it."""
    route = step.route
    return bool(route and (route.rule or route.agent_reason or has_detours(step)))


def has_detours(step: Step) -> bool:
    return len(step.attempts) > 1 or any(one.wait_ms >= _NOTICEABLE_MS for one in step.attempts)


def step_facts(step: Step) -> list[str]:
    source = ["mocked" if step.mocked else "from the tape"] * step.replayed
    return source + (_tool_facts(step, step.tool) if step.tool else _call_facts(step))


def row_facts(step: Step) -> list[str]:
    """Without a gap too short to matter."""
    is_noticeable = (step.gap_ms or 0) >= _LONG_GAP_MS
    return step_facts(step if is_noticeable else replace(step, gap_ms=None))


def brief_facts(step: Step) -> list[str]:
    """Its time, tokens and cost, as far as they are known."""
    if step.in_flight:
        return ["in flight"]
    used = tokens(step.usage)
    facts = [duration(step.latency_ms), used, step_cost(step)]
    return [fact for fact in facts if fact != UNKNOWN]


def _call_facts(step: Step) -> list[str]:
    # A gap holds the tools, the agent's own work and any wait, so it is no one tool's duration.
    facts = [f"after a gap of {duration(step.gap_ms)}"] if step.gap_ms is not None else []
    if step.in_flight:
        return [*facts, "in flight"]
    facts += [duration(step.latency_ms)] if step.latency_ms is not None else []
    facts += ["cancelled"] * step.cancelled
    if step.streamed and step.first_token_ms is not None:
        facts.append(f"first token {duration(step.first_token_ms)}")
    if step.method == STDIO:
        return facts
    if not step.is_billed:
        return [*facts, *([f"status {step.status}"] if step.status else [])]
    details = (
        (step.usage.cached_tokens, "cached"),
        (step.usage.cache_write_tokens, "written to the cache"),
        (step.usage.reasoning_tokens, "reasoning"),
    )
    inside = ", ".join(f"{number:,} {what}" for number, what in details if number)
    return facts + _spending(tokens(step.usage) + (f" ({inside})" if inside else ""), step_cost(step))


def _tool_facts(step: Step, use: ToolUse) -> list[str]:
    ways = {"mcp": f"MCP server {step.upstream}", "hook": "hooked", "http": clipped(address(step), 100)}
    facts = [ways[use.seen]] if use.seen in ways else []
    if step.in_flight:
        return [*facts, "in flight"]
    facts += [duration(step.latency_ms)] if step.latency_ms is not None else []
    if use.state != "returned":
        return [*facts, "the model's answer" if use.state == "answer" else "no result"]
    failure = "cancelled" if step.cancelled else "failed (a guess from its text)" if use.guess else "failed"
    return facts + [failure] * bool(step.error)


def _spending(used: str, cost: str) -> list[str]:
    return [f"tokens {used}", f"cost {cost}" if cost == UNKNOWN else cost]


def step_links(step: Step, numbers: Mapping[str, int]) -> list[str]:
    """How it follows from other steps, where that is not plain from its place."""
    links = [f"retry of {numbers[step.retry_of]}"] if step.retry_of and step.retry_of in numbers else []
    if step.spawned_by and step.spawned_by in numbers and not step.retry_of and step.api != "openai-embeddings":
        links.append(f"sub-agent of {numbers[step.spawned_by]}")
    links += ["not routed"] * bool(step.route and step.route.policy and not has_a_way(step))
    return links + [f"handoff: new {' and '.join(step.handoff)}"] * bool(step.handoff)


def fan_out_text(fan_out: FanOut) -> str:
    ends = Counter(branch.end for branch in fan_out.branches)
    others = "".join(f", {ends[end]} {end}" for end in ("cancelled", "failed", "open") if ends[end])
    return f"in parallel: {fan_out.finished} of {len(fan_out.branches)} branches finished{others}"


def finding_text(finding: Finding, steps: Mapping[str, Step]) -> str:
    step, by = steps.get(finding.step or ""), steps.get(finding.recovered_by or "")
    recovered = ", recovered" if finding.recovered else ""
    if step and by and by.retry_of:
        recovered += f" after {duration(max(0, (by.started_at - step.ended_at).total_seconds() * 1000))}"
    elif by and by is not step:
        recovered += f" at step {by.n}"
    said = finding.message.rstrip(".。") + recovered if recovered else finding.message
    return f"step {step.n}: {said}" if step else said


def score_text(score: Score) -> str:
    value = "" if score.value is None else f" ({score.value:g})"
    named = "" if score.name == "default" else f" on '{score.name}'"
    return f"{'passed' if score.ok else 'failed'}{named}{value}" + f": {clipped(score.note, 500)}" * bool(score.note)


def step_name(step: Step) -> str:
    if step.tool:
        return clipped(step.tool.name, 100) or "a tool"
    if step.kind == "http" and step.model:
        return f"{step.model}, {clipped((step.path or '').partition('?')[0], 60)}"
    return step.model or step.api or (f"{step.upstream} {step.rpc}" if step.rpc else address(step))


def address(step: Step) -> str:
    return f"{step.method} /{step.upstream}{step.path}"


def odd_ending(step: Step) -> bool:
    """Whether the finish reason is worth showing, as one that cut the reply short is."""
    return finish_of(step.finish_reason) is not Finish.WHOLE


_OPENINGS = {
    "failed": "The run failed",
    "degraded": "The run finished, but went wrong",
    "incomplete": "The run stopped short",
}


def headline(run: Run) -> str:
    if cause := run.cause:
        n = run.numbers.get(cause.step or "")
        if cause.kind == "failed_score":
            return f"No step failed, but {_ended(cause.message)}"
        return f"{_OPENINGS.get(run.status, 'The run went wrong')}{f' at step {n}' * bool(n)}: {_ended(cause.message)}"
    if run.status == "running":
        return f"The run is still going, after {counted(run.step_count, 'step')}."
    if run.status == "incomplete":
        return "The run stopped before it had an answer."
    if errors := [one for one in run.findings if one.recovered]:
        return f"The run finished, and recovered from {counted(len(errors), 'error')} on the way."
    return "The run finished with no error."


def _ended(message: str) -> str:
    text = clipped(message, 300)
    return text if text.rstrip("”\"'").endswith((".", "!", "?", "。", "…")) else f"{text}."
