"""Prompts, answers and tools' data as attributes, for those who ask for them.

The attributes of OpenTelemetry's conventions for GenAI and MCP. The package's own constants lag behind them.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from playhead.schemas import jsontext
from playhead.schemas.exchange import STDIO, Exchange, Fault, get_header
from playhead.schemas.messages import (
    MediaPart,
    Message,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.runs import RunSummary, Step
from playhead.wire.mcp import SESSION_HEADER, Rpc
from playhead.wire.providers.base import Prompt

Attributes = dict[str, str | int | float | tuple[str, ...] | None]  # an empty one is left out

_PROVIDERS = (
    (r"api\.openai\.com", "openai"),
    (r".+\.openai\.azure\.com", "azure.ai.openai"),
    (r".+\.ai\.azure\.com", "azure.ai.inference"),
    (r"api\.anthropic\.com", "anthropic"),
    (r"generativelanguage\.googleapis\.com", "gcp.gemini"),
    (r".*aiplatform\.googleapis\.com", "gcp.vertex_ai"),
    (r"bedrock.+\.amazonaws\.com", "aws.bedrock"),
    (r"api\.deepseek\.com", "deepseek"),
    (r"api\.groq\.com", "groq"),
    (r"api\.mistral\.ai", "mistral_ai"),
    (r"api\.x\.ai", "x_ai"),
    (r"api\.perplexity\.ai", "perplexity"),
    (r"api\.cohere\.(?:com|ai)", "cohere"),
)
_OPERATIONS = {"gemini": "generate_content", "openai-embeddings": "embeddings"}
_OPENAI_TYPES = {"openai-chat": "chat_completions", "openai-responses": "responses"}


def of_run(run: RunSummary) -> Attributes:
    """It has no usage of its own, which a backend would add to that of its calls."""
    return {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.conversation.id": run.id,
        "error.type": run.cause.kind if run.cause and run.status == "failed" else None,
        "process.exit.code": run.exit_code,
        "playhead.run": run.id,
        "playhead.status": run.status,
        "playhead.cause": run.cause.kind if run.cause else None,
        "playhead.replay_of": run.replay_of,
    } | _tags(run.tags)


def of_step(step: Step) -> Attributes:
    own: Attributes = {"playhead.run": step.run, "playhead.step": step.id, "playhead.module": step.module}
    return own | {"playhead.retry_of": step.retry_of, "error.type": _error(step.error, step.status)} | _tags(step.tags)


def of_model_call(step: Step, exchange: Exchange) -> Attributes:
    server, usage = _server(exchange), step.usage
    known = (name for host, name in _PROVIDERS if re.fullmatch(host, str(server["server.address"])))
    provider = next(known, "gcp.gemini" if step.upstream == "gemini" else step.upstream)
    is_timed = step.streamed and step.first_token_ms is not None
    return server | {
        "gen_ai.operation.name": _OPERATIONS.get(step.api or "", "chat"),
        "gen_ai.provider.name": provider,
        "gen_ai.conversation.id": step.run,
        "gen_ai.request.model": step.requested_model,
        "gen_ai.request.stream": step.streamed or None,
        "gen_ai.response.model": None if step.error else step.model,
        "gen_ai.response.finish_reasons": (step.finish_reason,) if step.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": (step.first_token_ms or 0) / 1000 if is_timed else None,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "openai.api.type": _OPENAI_TYPES.get(step.api or "") if provider == "openai" else None,
        "playhead.cost_usd": step.cost_usd,
        "playhead.route": step.route.rule if step.route else None,
    }


def of_attempt(attempt: Attempt, index: int) -> Attributes:
    """With no `gen_ai` attribute, or a backend would count the call twice."""
    return {
        "http.response.status_code": attempt.status,
        "http.request.resend_count": index or None,
        "error.type": _error(attempt.error, attempt.status),
        "playhead.target": attempt.target,
        "playhead.upstream": attempt.upstream,
        "playhead.model": attempt.model,
        "playhead.wait_ms": attempt.wait_ms,
    }


def of_tool(step: Step) -> Attributes:
    assert step.tool
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": step.tool.name,
        "gen_ai.tool.call.id": step.tool.call_id,
        "gen_ai.tool.type": "function",
        "playhead.tool.seen": step.tool.seen,
    }


def of_mcp(method: str, exchange: Exchange, rpc: Rpc | None) -> Attributes:
    request, is_piped = exchange.request, exchange.request.method == STDIO
    return _server(exchange) | {
        "mcp.method.name": method,
        "mcp.protocol.version": get_header(request.headers, "mcp-protocol-version") or (rpc.version if rpc else None),
        "mcp.session.id": get_header(request.headers, SESSION_HEADER),
        "jsonrpc.request.id": str(rpc.ids[0]) if rpc and rpc.ids else None,
        "network.transport": "pipe" if is_piped else "tcp",
        "network.protocol.name": None if is_piped else "http",
        "playhead.upstream": exchange.upstream,
    }


def of_http(step: Step, exchange: Exchange) -> Attributes:
    """A path may hold what a user asked for, so it counts as content."""
    about: Attributes = {"http.request.method": step.method, "http.response.status_code": step.status}
    return _server(exchange) | about | {"playhead.upstream": step.upstream}


def _server(exchange: Exchange) -> Attributes:
    try:
        parts = urlsplit(exchange.sent_to or exchange.url)
        return {
            "server.address": parts.hostname,
            "server.port": parts.port or {"https": 443, "http": 80}.get(parts.scheme),
        }
    except ValueError:
        return {"server.address": None}


def _error(error: Fault | AttemptError | None, status: int | None) -> str | None:
    is_http = error and error.kind in ("provider_error", "rate_limited") and (status or 0) >= 400
    return str(status) if is_http else error.kind if error else None


def _tags(tags: dict[str, str]) -> Attributes:
    return {f"playhead.tag.{key}": value or "true" for key, value in list(tags.items())[:32]}


_LONGEST_TEXT = 16_000
_LONGEST_HISTORY = 64_000  # every call resends it, so the oldest messages are left out


def of_model_call_content(step: Step, prompt: Prompt | None) -> Attributes:
    messages = prompt.messages if prompt else ()
    system = [_part(part) for message in messages if message.role == "system" for part in message.parts]
    said: list[Part] = [ThinkingPart(step.reasoning)] * bool(step.reasoning)
    said += [TextPart(text) for text in (step.text, step.refusal) if text]
    said += [ToolCallPart(call.id, call.name, call.arguments) for call in step.tool_calls]
    answer = _message(Message("assistant", tuple(said))) | {"finish_reason": step.finish_reason or "error"}
    history = list(_latest([message for message in messages if message.role != "system"]))
    return {
        "gen_ai.system_instructions": _json(system) if system else None,
        "gen_ai.input.messages": f"[{','.join(reversed(history))}]" if history else None,
        "gen_ai.output.messages": _json([answer]) if said else None,
    }


def of_tool_content(step: Step) -> Attributes:
    assert step.tool
    result = None if step.error else step.tool.result
    return {
        "gen_ai.tool.call.arguments": _json(_small(step.tool.arguments)),
        "gen_ai.tool.call.result": result and _cut(result),
    }


def _latest(messages: Sequence[Message]) -> Iterator[str]:
    size = 0
    for message in reversed(messages):
        spelled = _json(_message(message))
        if size and size + len(spelled) > _LONGEST_HISTORY:
            return
        size += len(spelled)
        yield spelled


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": list(map(_part, message.parts))}


def _part(part: Part) -> dict[str, Any]:
    match part:
        case TextPart() | RefusalPart():
            return {"type": "text", "content": _cut(part.text)}
        case ThinkingPart():
            return {"type": "reasoning", "content": _cut(part.text)}
        case ToolCallPart():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": _small(part.arguments)}
        case ToolResultPart():
            return {"type": "tool_call_response", "id": part.call_id, "response": _cut(part.text)}
        case MediaPart():
            return {"type": "media", "mime_type": part.media_type}
    return {"type": part.kind}


def _small(value: object) -> object:
    return value if len(spelled := _json(value)) <= _LONGEST_TEXT else _cut(spelled)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _json(value: object) -> str:
    return jsontext.dumps(value).decode()
