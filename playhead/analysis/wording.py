"""Figures as the terminal and the pages both show them. Unknown is never shown as zero."""

from playhead.schemas.runs import RunSummary, Step, Usage

UNKNOWN = "unknown"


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


def tokens(usage: Usage) -> str:
    sides = ((usage.input_tokens, "in"), (usage.output_tokens, "out"))
    return ", ".join(f"{number:,} {side}" for number, side in sides if number is not None) or UNKNOWN


def run_tokens(run: RunSummary) -> str:
    floor = run.at_least
    if None in (run.usage.input_tokens, run.usage.output_tokens) and (floor.input_tokens or floor.output_tokens):
        return f"at least {tokens(Usage(floor.input_tokens or None, floor.output_tokens or None))}"
    return tokens(run.usage)


def run_cost(run: RunSummary) -> str:
    partly_known = run.cost_usd is None and run.at_least.cost_usd
    return f"at least {dollars(run.at_least.cost_usd)}" if partly_known else dollars(run.cost_usd)


def run_facts(run: RunSummary) -> list[str]:
    other = run.step_count - run.model_calls
    facts = [counted(run.model_calls, "model call"), *[counted(other, "other call")] * bool(other)]
    facts.append(duration(run.duration_ms))
    return facts + (_spending(run_tokens(run), run_cost(run)) if run.model_calls else [])


def step_facts(step: Step) -> list[str]:
    if step.in_flight:
        return ["in flight"]
    facts = [duration(step.latency_ms)] if step.latency_ms is not None else []
    if step.streamed and step.first_token_ms is not None:
        facts.append(f"first token {duration(step.first_token_ms)}")
    if step.kind != "model" or (step.status or 0) >= 300:
        return [*facts, *([f"status {step.status}"] if step.status else [])]
    details = (
        (step.usage.cached_tokens, "cached"),
        (step.usage.cache_write_tokens, "written to the cache"),
        (step.usage.reasoning_tokens, "reasoning"),
    )
    inside = ", ".join(f"{number:,} {what}" for number, what in details if number)
    return facts + _spending(tokens(step.usage) + (f" ({inside})" if inside else ""), dollars(step.cost_usd))


def _spending(used: str, cost: str) -> list[str]:
    return [f"tokens {used}", f"cost {cost}" if cost == UNKNOWN else cost]


def step_name(step: Step) -> str:
    return step.model or step.api or f"{step.method} /{step.upstream}{step.path}"


def odd_ending(step: Step) -> bool:
    """Whether the finish reason is worth showing, as one that cut the reply short is."""
    return (step.finish_reason or "stop").lower() not in ("stop", "end_turn", "completed", "tool_calls", "tool_use")
