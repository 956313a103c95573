"""Describes a step and its routing as text, so that the terminal and the dashboard use the same words."""

from collections.abc import Mapping

from msgspec.structs import replace

from playhead.analysis.formatting import (
    UNKNOWN,
    format_duration,
    format_error,
    format_step_cost,
    format_tokens,
    format_tool_name,
    shorten,
    usage_facts,
)
from playhead.analysis.shell.commands import find_commands
from playhead.analysis.telling_argument import find_telling_argument
from playhead.schemas.exchange import STDIO
from playhead.schemas.routing import Attempt
from playhead.schemas.steps import Step, ToolUse, Usage
from playhead.wire.neutral import Finish, classify_finish
from playhead.wire.providers.registry import is_embedding

_MIN_SHOWN_WAIT_MS = 10
_MIN_SHOWN_GAP_MS = 500
_MAX_LABEL_ARGUMENT_CHARS = 80


def step_name(step: Step) -> str:
    """Name a step by its tool, model, MCP method or request line, whichever it has."""
    if step.tool:
        return format_tool_name(step.tool.name)
    if step.kind == "http" and step.model:
        path = (step.path or "").partition("?")[0]
        return f"{step.model}, {shorten(path, 60)}"
    if name := step.model or step.api:
        return name
    if step.rpc:
        return f"{step.upstream} {step.rpc}"
    return format_request_line(step)


def step_label(step: Step) -> str:
    """Name a step so that it differs from its neighbours, as in "Bash: pytest -q"."""
    name = step_name(step)
    if not step.tool:
        return name
    commands = "; ".join(find_commands(step.tool.name, step.tool.arguments))
    if argument := find_telling_argument(commands or step.tool.arguments):
        return f"{name}: {shorten(argument, _MAX_LABEL_ARGUMENT_CHARS)}"
    return name


def format_request_line(step: Step) -> str:
    """Format the method and the path as the proxy received them, as in "GET /weather/forecast"."""
    return f"{step.method} /{step.upstream}{step.path}"


def step_facts(step: Step) -> list[str]:
    """List short phrases for a step's source, timing, outcome, tokens and cost."""
    facts = []
    is_simulated_result = step.simulated and step.kind != "model"
    if is_simulated_result:
        facts.append("simulated")
    elif step.replayed:
        facts.append("mocked" if step.mocked else "from the tape")
    if step.simulated and not is_simulated_result:
        facts.append("simulated user")
    if step.from_span:
        facts.append("from a span")
    if step.tool:
        return facts + _tool_facts(step, step.tool)
    return facts + _call_facts(step)


def row_facts(step: Step) -> list[str]:
    """List the `step_facts` for a row of a run, leaving out a gap that is too short to matter."""
    if (step.gap_ms or 0) < _MIN_SHOWN_GAP_MS:
        step = replace(step, gap_ms=None)
    return step_facts(step)


def brief_facts(step: Step) -> list[str]:
    """List a step's duration, tokens and cost, as far as they are known."""
    if step.in_flight:
        return ["in flight"]
    facts = [format_duration(step.latency_ms), format_tokens(step.usage), format_step_cost(step)]
    return [fact for fact in facts if fact != UNKNOWN]


def _call_facts(step: Step) -> list[str]:
    facts = []
    if step.gap_ms is not None:
        # A gap covers the tools, the agent's own work and any wait, so it is not shown as a tool's duration.
        facts.append(f"after a gap of {format_duration(step.gap_ms)}")
    if step.in_flight:
        return [*facts, "in flight"]
    if step.latency_ms is not None:
        facts.append(format_duration(step.latency_ms))
    if step.cancelled:
        facts.append("cancelled")
    if step.streamed and step.first_token_ms is not None:
        facts.append(f"first token {format_duration(step.first_token_ms)}")
    if step.method == STDIO:
        return facts
    if step.is_billed:
        facts += usage_facts(_format_token_details(step.usage), format_step_cost(step))
    elif step.status:
        facts.append(f"status {step.status}")
    return facts


def _format_token_details(usage: Usage) -> str:
    counts = {
        "cached": usage.cached_tokens,
        "written to the cache": usage.cache_write_tokens,
        "reasoning": usage.reasoning_tokens,
    }
    details = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    if details:
        return f"{format_tokens(usage)} ({details})"
    return format_tokens(usage)


def _tool_facts(step: Step, tool: ToolUse) -> list[str]:
    sources = {"mcp": f"MCP server {step.upstream}", "hook": "hooked", "http": shorten(format_request_line(step), 100)}
    facts = []
    if tool.seen in sources:
        facts.append(sources[tool.seen])
    if step.in_flight:
        return [*facts, "in flight"]
    if step.latency_ms is not None:
        facts.append(format_duration(step.latency_ms))
    if outcome := _format_tool_outcome(step, tool):
        facts.append(outcome)
    return facts


def _format_tool_outcome(step: Step, tool: ToolUse) -> str | None:
    """Describe a tool call's outcome, or return None if the call returned a result with no error."""
    if tool.state == "answer":
        return "the model's answer"
    if tool.state == "ending":
        return "ends the run"
    if tool.state == "unanswered":
        return "no result"
    if not step.error:
        return None
    if step.cancelled:
        return "cancelled"
    if tool.guess:
        return "failed (a guess from its text)"
    return "failed"


def step_links(step: Step, numbers: Mapping[str, int], *, mark_unrouted: bool = True) -> list[str]:
    """List how a step relates to other steps, where its position does not show it.

    `numbers` maps step ids to step numbers. `mark_unrouted` also marks a call that no route of the policy matched.
    """
    links = []
    if step.retry_of:
        if step.retry_of in numbers:
            links.append(f"retry of {numbers[step.retry_of]}")
    elif step.spawned_by and step.spawned_by in numbers and not is_embedding(step.api):
        links.append(f"sub-agent of {numbers[step.spawned_by]}")
    if mark_unrouted and step.route and step.route.policy and not has_routing_details(step):
        links.append("not routed")
    if step.handoff:
        links.append(f"agent transfer: new {' and '.join(step.handoff)}")
    return links


def has_unusual_finish(step: Step) -> bool:
    """Whether the finish reason is worth showing, for example because the response was truncated."""
    return classify_finish(step.finish_reason) is not Finish.WHOLE


def has_routing_details(step: Step) -> bool:
    """Whether a route matched, the agent gave a reason, or the proxy retried or waited."""
    if not step.route:
        return False
    return bool(step.route.rule or step.route.agent_reason or was_retried_or_delayed(step))


def was_retried_or_delayed(step: Step) -> bool:
    """Whether the proxy made more than one attempt, or waited noticeably before one."""
    return len(step.attempts) > 1 or any(attempt.wait_ms >= _MIN_SHOWN_WAIT_MS for attempt in step.attempts)


def format_attempt(attempt: Attempt) -> str:
    """Say how one attempt to reach an upstream went, as in "failed in 20 ms: 429, slow down"."""
    wait = ""
    if attempt.wait_ms >= _MIN_SHOWN_WAIT_MS:
        wait = f", after a wait of {format_duration(attempt.wait_ms)}"
    latency = ""
    if attempt.latency_ms is not None:
        latency = f" in {format_duration(attempt.latency_ms)}"
    if attempt.error:
        return f"failed{latency}{wait}: {format_error(attempt.status, attempt.error.message)}"
    if attempt.status:
        return f"answered{latency}{wait}"
    return f"in flight{wait}"
