"""Describe runs and steps as span attributes, following OpenTelemetry's conventions for GenAI and MCP.

The names are written out here because the constants in OpenTelemetry's own package lag behind those conventions.
"""

import re
from collections.abc import Sequence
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
from playhead.schemas.runs import RunSummary
from playhead.schemas.steps import Step, ToolUse
from playhead.wire.mcp import SESSION_HEADER, Rpc
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import get_provider

Attributes = dict[str, str | int | float | tuple[str, ...] | None]
"""An attribute whose value is None or empty is not exported."""

_MAX_TAGS = 32
_MAX_TEXT_LENGTH = 16_000
_MAX_HISTORY_LENGTH = 64_000  # every call resends its history, so the oldest messages beyond this are left out
_DEFAULT_PORTS = {"https": 443, "http": 80}

# The values that the conventions define for `gen_ai.provider.name`. Any other provider gets its upstream's name.
_PROVIDERS_BY_HOST = {
    r"api\.openai\.com": "openai",
    r".+\.openai\.azure\.com": "azure.ai.openai",
    r".+\.ai\.azure\.com": "azure.ai.inference",
    r"api\.anthropic\.com": "anthropic",
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r".*aiplatform\.googleapis\.com": "gcp.vertex_ai",
    r"bedrock.+\.amazonaws\.com": "aws.bedrock",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"api\.mistral\.ai": "mistral_ai",
    r"api\.x\.ai": "x_ai",
    r"api\.perplexity\.ai": "perplexity",
    r"api\.cohere\.(?:com|ai)": "cohere",
}
_PROVIDERS_BY_UPSTREAM = {"gemini": "gcp.gemini"}


def describe_run(run: RunSummary) -> Attributes:
    """Describe a run. The span has no token counts, because a backend would add them to the calls' own counts."""
    attributes: Attributes = {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.conversation.id": run.id,
        "process.exit.code": run.exit_code,
        "playhead.run": run.id,
        "playhead.status": run.status,
        "playhead.replay_of": run.replay_of,
    }
    if run.cause:
        attributes["playhead.cause"] = run.cause.kind
        if run.status == "failed":
            attributes["error.type"] = run.cause.kind
    return attributes | _describe_tags(run.tags)


def describe_step(step: Step) -> Attributes:
    """Return the attributes that the span of every kind of step has."""
    return {
        "playhead.run": step.run,
        "playhead.step": step.id,
        "playhead.module": step.module,
        "playhead.retry_of": step.retry_of,
        "error.type": _get_error_type(step.error, step.status),
        **_describe_tags(step.tags),
    }


def describe_model_call(step: Step, exchange: Exchange) -> Attributes:
    api = get_provider(step.api)
    server = _describe_server(exchange)
    provider = _find_provider(str(server["server.address"]), step.upstream or "")
    attributes = server | {
        "gen_ai.operation.name": api.otel_operation,
        "gen_ai.provider.name": provider,
        "gen_ai.conversation.id": step.run,
        "gen_ai.request.model": step.requested_model,
        "gen_ai.usage.input_tokens": step.usage.input_tokens,
        "gen_ai.usage.output_tokens": step.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": step.usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": step.usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": step.usage.reasoning_tokens,
        "playhead.cost_usd": step.cost_usd,
    }
    if not step.error:
        attributes["gen_ai.response.model"] = step.model
    if step.finish_reason:
        attributes["gen_ai.response.finish_reasons"] = (step.finish_reason,)
    if step.streamed:
        attributes["gen_ai.request.stream"] = True
        if step.first_token_ms is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = step.first_token_ms / 1000
    if provider == "openai":
        attributes["openai.api.type"] = api.otel_api_type
    if step.route:
        attributes["playhead.route"] = step.route.rule
    return attributes


def describe_attempt(attempt: Attempt, index: int) -> Attributes:
    """Describe one attempt of a routed call. It gets no `gen_ai` attribute, or a backend would count the call twice."""
    return {
        "http.response.status_code": attempt.status,
        "http.request.resend_count": index or None,
        "error.type": _get_error_type(attempt.error, attempt.status),
        "playhead.target": attempt.target,
        "playhead.upstream": attempt.upstream,
        "playhead.model": attempt.model,
        "playhead.wait_ms": attempt.wait_ms,
    }


def describe_tool(tool: ToolUse) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.id": tool.call_id,
        "gen_ai.tool.type": "function",
        "playhead.tool.seen": tool.seen,
    }


def describe_mcp_request(method: str, exchange: Exchange, rpc: Rpc | None) -> Attributes:
    """Describe an MCP request. `rpc` is None if its body was too long to keep."""
    headers = exchange.request.headers
    protocol_version = get_header(headers, "mcp-protocol-version")
    attributes = _describe_server(exchange) | {
        "mcp.method.name": method,
        "mcp.protocol.version": protocol_version,
        "mcp.session.id": get_header(headers, SESSION_HEADER),
        "playhead.upstream": exchange.upstream,
    }
    if rpc:
        attributes["mcp.protocol.version"] = protocol_version or rpc.version
        if rpc.ids:
            attributes["jsonrpc.request.id"] = str(rpc.ids[0])
    if exchange.request.method == STDIO:
        return attributes | {"network.transport": "pipe"}
    return attributes | {"network.transport": "tcp", "network.protocol.name": "http"}


def describe_http_request(step: Step, exchange: Exchange) -> Attributes:
    """Describe a plain HTTP call. Its path is left out, because it may contain what a user asked for."""
    return _describe_server(exchange) | {
        "http.request.method": step.method,
        "http.response.status_code": step.status,
        "playhead.upstream": step.upstream,
    }


def _describe_server(exchange: Exchange) -> Attributes:
    try:
        url = urlsplit(exchange.sent_to or exchange.url)
        return {"server.address": url.hostname, "server.port": url.port or _DEFAULT_PORTS.get(url.scheme)}
    except ValueError:
        return {"server.address": None}


def _describe_tags(tags: dict[str, str]) -> Attributes:
    # An empty value would not be exported, so a tag without a value becomes "true".
    return {f"playhead.tag.{key}": value or "true" for key, value in list(tags.items())[:_MAX_TAGS]}


def _find_provider(host: str, upstream: str) -> str:
    for pattern, provider in _PROVIDERS_BY_HOST.items():
        if re.fullmatch(pattern, host):
            return provider
    return _PROVIDERS_BY_UPSTREAM.get(upstream, upstream)


def _get_error_type(error: Fault | AttemptError | None, status: int | None) -> str | None:
    """Return the HTTP status for an upstream's error response, and otherwise the kind of error."""
    if error is None:
        return None
    if error.kind in ("provider_error", "rate_limited") and status is not None and status >= 400:
        return str(status)
    return error.kind


# Content, which is exported only if the user asks for it. It is exported as stored, after redaction.


def describe_model_content(step: Step, prompt: Prompt | None) -> Attributes:
    """Return a model call's system prompt, history and response."""
    system_parts = []
    history = []
    for message in prompt.messages if prompt else ():
        if message.role == "system":
            system_parts += [_format_part(part) for part in message.parts]
        else:
            history.append(message)

    attributes: Attributes = {}
    if system_parts:
        attributes["gen_ai.system_instructions"] = _to_json(system_parts)
    if history:
        attributes["gen_ai.input.messages"] = _format_history(history)
    if response_parts := _get_response_parts(step):
        response = _format_message(Message("assistant", response_parts))
        response["finish_reason"] = step.finish_reason or "error"
        attributes["gen_ai.output.messages"] = _to_json([response])
    return attributes


def describe_tool_content(tool: ToolUse, has_failed: bool) -> Attributes:
    """Return a tool call's arguments and, if it succeeded, its result."""
    attributes: Attributes = {"gen_ai.tool.call.arguments": _to_json(_truncate_value(tool.arguments))}
    if tool.result and not has_failed:
        attributes["gen_ai.tool.call.result"] = _truncate(tool.result)
    return attributes


def _get_response_parts(step: Step) -> tuple[Part, ...]:
    parts: list[Part] = []
    if step.reasoning:
        parts.append(ThinkingPart(step.reasoning))
    parts += [TextPart(text) for text in (step.text, step.refusal) if text]
    parts += [ToolCallPart(call.id, call.name, call.arguments) for call in step.tool_calls]
    return tuple(parts)


def _format_history(messages: Sequence[Message]) -> str:
    """Return a JSON list of the latest messages that fit in the limit. The last message is always included."""
    newest_first: list[str] = []
    length = 0
    for message in reversed(messages):
        encoded = _to_json(_format_message(message))
        length += len(encoded)
        if newest_first and length > _MAX_HISTORY_LENGTH:
            break
        newest_first.append(encoded)
    return f"[{','.join(reversed(newest_first))}]"


def _format_message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [_format_part(part) for part in message.parts]}


def _format_part(part: Part) -> dict[str, Any]:
    match part:
        case TextPart() | RefusalPart():
            return {"type": "text", "content": _truncate(part.text)}
        case ThinkingPart():
            return {"type": "reasoning", "content": _truncate(part.text)}
        case ToolCallPart():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": _truncate_value(part.arguments)}
        case ToolResultPart():
            return {"type": "tool_call_response", "id": part.call_id, "response": _truncate(part.text)}
        case MediaPart():
            return {"type": "media", "mime_type": part.media_type}
    return {"type": part.kind}


def _truncate_value(value: object) -> object:
    """Return a JSON value unchanged, or the start of its text if that is too long."""
    encoded = _to_json(value)
    if len(encoded) <= _MAX_TEXT_LENGTH:
        return value
    return _truncate(encoded)


def _truncate(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_MAX_TEXT_LENGTH]}…"


def _to_json(value: object) -> str:
    return jsontext.dumps(value).decode()
