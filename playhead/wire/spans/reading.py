"""Reads what a span reports, by OpenTelemetry's GenAI conventions or by OpenInference's.

A model's span becomes a call of the `otel` API. A tool's span becomes a call in the form that a hook reports. Only the
attributes that are named here are kept, since the others often hold headers and keys.
"""

import re
from typing import Any

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.events import MAX_NAME_LENGTH
from playhead.schemas.exchange import HOOK, Exchange, Fault, Headers, Labels, Request, Response
from playhead.schemas.runs import UNCHECKED_TAG
from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from playhead.schemas.spans import NO_CONTENT, UNKNOWN_ARGUMENTS, Span, SpanKind
from playhead.wire.errors import infer_status
from playhead.wire.providers import otel
from playhead.wire.spans import messages
from playhead.wire.spans.received import ReceivedSpan, is_hidden, unflatten
from playhead.wire.translation.base import PARAMETERS
from playhead.wire.values import Json, as_dict, as_list, as_str, drop_nulls, optional_str, parse_arguments, to_text

_EMBEDDING_OPERATIONS = ("embeddings", "embedding")
_KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("chat", "generate_content", "text_completion", "completion", "llm"), "model"),
    **dict.fromkeys(_EMBEDDING_OPERATIONS, "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("retrieval", "retriever", "reranker"), "retrieval"),
}
_UPSTREAMS_BY_PROVIDER = {"gcp.gemini": "gemini", "gcp.gen_ai": "gemini", "google": "gemini", "aws.bedrock": "bedrock"}
_USAGE_ATTRIBUTES = {
    "input_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cached_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "cache_write_tokens": (
        "gen_ai.usage.cache_write.input_tokens",
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
    "reasoning_tokens": (
        "gen_ai.usage.reasoning.output_tokens",
        "gen_ai.usage.details.reasoning_tokens",
        "llm.token_count.completion_details.reasoning",
    ),
}
_OPTIONS = (*PARAMETERS, "tool_choice", "parallel_tool_calls", "response_format")
_STATUS_IN_MESSAGE = re.compile(r"(?i)\b(?:error code|status[ _]code|status|http)\W{1,3}([45]\d\d)\b")
_HOST = re.compile(r"[A-Za-z0-9.-]{1,253}")


def is_own_export(span: ReceivedSpan) -> bool:
    """Whether Playhead itself exported a span, which a collector has then sent back."""
    return span.scope == "playhead" or "playhead.step" in span.attributes or "playhead.status" in span.attributes


def describe_span(span: ReceivedSpan) -> Span:
    """Return what is kept of every span."""
    kind = _find_kind(span)
    description = Span(
        trace=span.trace,
        id=span.id,
        parent=span.parent,
        name=span.name,
        kind=kind,
        scope=span.scope,
        started_at=span.started_at,
        duration_ms=span.duration_ms,
        error=span.error,
        user=span.get_text("user.id", "enduser.id", "gen_ai.user") or optional_str(_read_invocation(span).get("user")),
        session=span.get_text("session.id", "gen_ai.conversation.id"),
    )
    if kind != "retrieval":
        return description
    query = span.get_text("gen_ai.retrieval.query.text", "reranker.query", "input.value")
    return replace(description, query=query, documents=_read_documents(span))


def build_exchange(span: ReceivedSpan, description: Span, labels: Labels) -> Exchange | None:
    """Rebuild the call that a model's or a tool's span reports. `labels` are those of the request with the spans."""
    if description.kind not in ("model", "tool"):
        return None
    labels = replace(
        labels,
        module=labels.module or span.get_text("gen_ai.agent.name", "agent.name"),
        user=description.user or labels.user,
        session=description.session or labels.session,
    )
    upstream = url = ""
    if description.kind == "tool":
        upstream = "tools"
        request, response = _build_tool_call(span)
    else:
        upstream, url = _find_upstream(span)
        request, response, has_content = _build_model_call(span)
        if not has_content:
            labels = replace(labels, tags=labels.tags | {UNCHECKED_TAG: NO_CONTENT})
    return Exchange(
        id=description.own_step(labels.project),
        started_at=span.started_at,
        upstream=upstream,
        url=url,
        request=request,
        labels=labels,
        response=response,
        latency_ms=span.duration_ms,
        from_span=True,
    )


def _find_operation(span: ReceivedSpan) -> str:
    return (span.get_text("openinference.span.kind", "gen_ai.operation.name", "llm.request.type") or "").lower()


def _find_kind(span: ReceivedSpan) -> SpanKind:
    if operation := _find_operation(span):
        return _KINDS.get(operation, "agent")
    if span.get("gen_ai.tool.name"):
        return "tool"
    has_response = span.get("gen_ai.response.model", "gen_ai.response.id") or _read_usage(span)
    if span.get("gen_ai.request.model") and has_response:
        return "model"
    return "other"


def _read_documents(span: ReceivedSpan) -> tuple[str, ...]:
    documents = as_list(span.get_json("gen_ai.retrieval.documents"))
    for prefix in ("retrieval.documents", "reranker.output_documents"):
        for document in unflatten(span.attributes, prefix):
            documents.append(document.get("document.content") or document.get("document.id"))
    return tuple(to_text(document) for document in documents if document and not is_hidden(document))


def _build_headers(span: ReceivedSpan) -> Headers:
    return ("content-type", "application/json"), ("traceparent", f"00-{span.trace}-{span.id}-01")


def _build_response(status: int, body: Json) -> Response:
    return Response(status, (("content-type", "application/json"),), jsontext.dumps(body))


# Tools


def _build_tool_call(span: ReceivedSpan) -> tuple[Request, Response]:
    name = span.get_text("gen_ai.tool.name", "tool.name") or span.name.removeprefix("execute_tool ")
    arguments = span.get("gen_ai.tool.call.arguments", "tool_arguments", "input.value")
    call = drop_nulls(
        name=name,
        arguments=UNKNOWN_ARGUMENTS if arguments is None else parse_arguments(arguments),
        call_id=span.get_text("gen_ai.tool.call.id", "tool_call.id", "tool.id"),
    )
    outcome = drop_nulls(result=span.get("gen_ai.tool.call.result", "tool_response", "output.value"))
    if span.error:
        outcome = {"error": {"message": span.error, "traceback": as_str(span.exception.get("exception.stacktrace"))}}
    return Request(HOOK, "", _build_headers(span), jsontext.dumps(call)), _build_response(200, outcome)


# Models


def _find_upstream(span: ReceivedSpan) -> tuple[str, str]:
    """Return the name and the base URL of the provider. The URL selects prices, and nothing is ever sent to it."""
    provider = (span.get_text("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system") or "").lower()
    name = _UPSTREAMS_BY_PROVIDER.get(provider) or re.sub(r"[^a-z0-9._-]+", "-", provider[:MAX_NAME_LENGTH])
    host = span.get_text("server.address") or ""
    if not _HOST.fullmatch(host):
        return name or "unknown", BUILT_IN_UPSTREAMS.get(name, "")
    port = span.get_count("server.port")
    if port in (None, 443):
        return name or "unknown", f"https://{host}"
    return name or "unknown", f"http://{host}:{port}"


def _read_invocation(span: ReceivedSpan) -> Json:
    return as_dict(span.get_json("llm.invocation_parameters", "embedding.invocation_parameters"))


def _build_model_call(span: ReceivedSpan) -> tuple[Request, Response, bool]:
    """Return a model call's request and response, and whether they have all of its messages."""
    invocation = _read_invocation(span)
    responding_model = span.get_text("gen_ai.response.model", "llm.model_name", "embedding.model_name")
    model = span.get_text("gen_ai.request.model") or optional_str(invocation.get("model")) or responding_model
    output = messages.read_output(span)
    if _find_operation(span) in _EMBEDDING_OPERATIONS:
        path = otel.EMBEDDINGS_PATH
        sent: list[Json] | None = messages.read_embedded_texts(span)
        has_content = True
    else:
        path = otel.CHAT_PATH
        sent = messages.read_input(span)
        has_content = sent is not None and bool(output or span.error)

    body = drop_nulls(model=model, messages=sent, tools=messages.read_tools(span) or None)
    request = Request("POST", path, _build_headers(span), jsontext.dumps(body | _read_options(span, invocation)))
    if span.error:
        return (
            request,
            _build_response(_find_error_status(span, span.error), {"error": {"message": span.error}}),
            has_content,
        )
    answer = drop_nulls(
        id=_find_response_id(span),
        model=responding_model,
        output=output or [{"role": "assistant"}],
        finish_reason=_find_finish_reason(span, output or []),
        usage=_read_usage(span),
    )
    return request, _build_response(200, answer), has_content


def _read_options(span: ReceivedSpan, invocation: Json) -> Json:
    options: dict[str, Any] = {name: span.get(f"gen_ai.request.{name}") for name in PARAMETERS}
    options["stop"] = span.get("gen_ai.request.stop_sequences")
    options = drop_nulls(**options)
    if limit := invocation.get("max_completion_tokens") or invocation.get("max_output_tokens"):
        options["max_tokens"] = limit
    return options | drop_nulls(**{name: invocation.get(name) for name in _OPTIONS})


def _read_usage(span: ReceivedSpan) -> Json:
    return drop_nulls(**{name: span.get_count(*attributes) for name, attributes in _USAGE_ATTRIBUTES.items()})


def _find_response_id(span: ReceivedSpan) -> str | None:
    """Return the response's id. OpenInference has no attribute for it, but keeps the SDK's whole response."""
    response = as_dict(span.get_json("output.value"))
    return span.get_text("gen_ai.response.id") or optional_str(response.get("id") or response.get("response_id"))


def _find_finish_reason(span: ReceivedSpan, choices: list[Json]) -> str | None:
    reasons = [choice.get("finish_reason") for choice in choices[:1]]
    reasons += as_list(span.get_json("gen_ai.response.finish_reasons"))
    reasons.append(span.get("llm.finish_reason"))
    reason = next(filter(None, map(as_str, reasons)), "")
    # Some instrumentations write an enum's name, as in `FinishReason.STOP`, or a spelling such as `tool-calls`.
    return reason.rpartition(".")[2].replace("-", "_") or None


def _find_error_status(span: ReceivedSpan, message: str) -> int:
    """Work out a failed call's HTTP status. Most spans have it only in the error's type or message."""
    error_type = span.get_text("error.type") or as_str(span.exception.get("exception.type"))
    in_message = _STATUS_IN_MESSAGE.search(message[:1000])
    error = {
        "status": span.get("http.response.status_code"),
        "status_code": in_message[1] if in_message else error_type,
        "type": re.sub(r"(?<=[a-z])(?=[A-Z])", "_", error_type[:MAX_NAME_LENGTH]).lower(),
    }
    return infer_status(error, Fault("provider_error", message))
