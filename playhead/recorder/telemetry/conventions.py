"""The attributes of OpenTelemetry's conventions for GenAI and MCP. The package's own constants lag behind them."""

import re
from urllib.parse import urlsplit

from playhead.schemas.exchange import STDIO, Exchange, Fault, header
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.runs import RunSummary, Step
from playhead.wire.mcp import SESSION_HEADER, Rpc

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
        "mcp.protocol.version": header(request.headers, "mcp-protocol-version") or (rpc.version if rpc else None),
        "mcp.session.id": header(request.headers, SESSION_HEADER),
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
