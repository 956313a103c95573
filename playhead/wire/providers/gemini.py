"""Reads Gemini's generateContent, on Google's own API and on Vertex AI.

Requests may spell their fields in camelCase or in snake_case.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas.messages import (
    MediaPart,
    Message,
    Part,
    Role,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.schemas.steps import Usage
from playhead.wire.deltas import Delta, DeltaReader, Prose
from playhead.wire.errors import parse_error
from playhead.wire.neutral import Billing, ModelResponse, build_terms, build_units, merge_usage
from playhead.wire.options import find_cached_content
from playhead.wire.paths import google_model_suffix, version_prefix
from playhead.wire.providers.base import ItemParser, Provider
from playhead.wire.providers.gemini_translation import GeminiTranslation
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    build_other_part,
    camel_case_keys,
    first_count,
    limit_depth,
    optional_str,
    parse_arguments,
    sum_known,
    to_text,
)

_ROLES: dict[str, Role] = {"model": "assistant", "system": "system"}
_UNSPECIFIED_REASON = "FINISH_REASON_UNSPECIFIED"
# Clients that ask for `enum-encoding=int` get the finish reason as a number.
_FINISH_REASONS = {
    0: _UNSPECIFIED_REASON,
    1: "STOP",
    2: "MAX_TOKENS",
    3: "SAFETY",
    4: "RECITATION",
    5: "OTHER",
    6: "BLOCKLIST",
    7: "PROHIBITED_CONTENT",
    8: "SPII",
    9: "MALFORMED_FUNCTION_CALL",
}
_ERROR_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
    529: "UNAVAILABLE",
}
_VERTEX_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_OFFPEAK": "offpeak"}
_MODALITIES = {"audio": ("AUDIO",), "image": ("IMAGE", "DOCUMENT"), "video": ("VIDEO",)}
_VERSIONED_BASE = re.compile(r"/v\d\w*$|/publishers/google$")
_JSON_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[(['"])(.*?)\3\]""")
_MAX_JSON_PATH_STEPS = 100


def _parse_system(value: Any) -> list[Message]:
    if not value:
        return []
    return [Message("system", _parse_parts(value))]


def _parse_content(value: Any) -> list[Message]:
    if not value:
        return []
    role = _ROLES.get(as_str(as_dict(value).get("role")), "user")
    return [Message(role, _parse_parts(value))]


def _parse_tool(value: Any) -> list[Tool]:
    """Parse one entry of `tools`. Each of its keys other than `functionDeclarations` is a built-in tool."""
    entry = camel_case_keys(value)
    tools = []
    for function in map(camel_case_keys, as_dicts(entry.pop("functionDeclarations", None))):
        schema = function.get("parameters") or function.get("parametersJsonSchema")
        tools.append(Tool(as_str(function.get("name")), as_str(function.get("description")), limit_depth(schema)))
    tools.extend(Tool(name, kind="built_in") for name in entry)
    return tools


class GeminiDeltaReader(DeltaReader):
    """Reads the output of a streamGenerateContent stream."""

    def __init__(self) -> None:
        self._has_partial_calls = False  # Such calls are not JSON text, so they wait for the end of the stream.

    def read(self, event: Json) -> Iterator[Delta]:
        for raw_part in _raw_parts(_first_candidate(event).get("content")):
            self._has_partial_calls = self._has_partial_calls or _is_partial_call(raw_part)
            part = _parse_part(raw_part)
            if isinstance(part, ToolCallPart) and not self._has_partial_calls:
                yield part
            if isinstance(part, Prose) and part.text:
                yield part


class GeminiProvider(Provider):
    """Gemini's generateContent and streamGenerateContent."""

    name = "gemini"
    upstream = "gemini"
    path_suffixes = (":generateContent", ":streamGenerateContent")
    key_header = "x-goog-api-key"
    has_model_in_body = False
    prompt_fields: ClassVar[dict[str, ItemParser]] = {
        "systemInstruction": _parse_system,
        "system_instruction": _parse_system,
        "contents": _parse_content,
        "tools": _parse_tool,
    }
    flags_tool_errors = True
    output_field = "usageMetadata"
    terminal_pattern = re.compile(rb'"finishReason" ?: ?(?:"(?!FIN)[A-Z_]{3}|[1-9])')
    delta_reader_class = GeminiDeltaReader
    price_list_id = "google"
    otel_operation = "generate_content"
    translation_class = GeminiTranslation

    def build_endpoint(self, base_path: str, original: str, model: str) -> str:
        suffix = google_model_suffix(original, model)
        if _VERSIONED_BASE.search(base_path):
            return suffix
        version = version_prefix(original)
        if not version or "/projects/" in original:  # Vertex AI numbers its versions differently.
            version = "/v1beta"
        return version + suffix

    def parse_response(self, document: Json) -> ModelResponse:
        finish_reason = _parse_finish_reason(document)
        return ModelResponse(
            id=optional_str(document.get("responseId")),
            model=optional_str(document.get("modelVersion")),
            message=Message("assistant", _parse_output(document)),
            finish_reason=finish_reason,
            usage=_parse_usage(as_dict(document.get("usageMetadata")), is_finished=finish_reason is not None),
            billing=_parse_billing(document),
            error=parse_error(document),
        )

    def parse_stream(self, events: list[Json]) -> ModelResponse:
        document: Json = {}
        usage: Json = {}
        grounding: Json = {}
        parts: list[Json] = []
        finish_reason = None
        for event in events:
            candidate = _first_candidate(event)
            document |= {name: event[name] for name in ("responseId", "modelVersion", "error") if event.get(name)}
            usage = merge_usage(usage, as_dict(event.get("usageMetadata")))
            grounding = merge_usage(grounding, as_dict(candidate.get("groundingMetadata")))
            parts += _raw_parts(candidate.get("content"))
            finish_reason = _parse_finish_reason(event) or finish_reason
        candidate = {"content": {"parts": parts}, "finishReason": finish_reason, "groundingMetadata": grounding}
        response = self.parse_response(document | {"usageMetadata": usage, "candidates": [candidate]})
        message = Message("assistant", _join_text_fragments(response.message.parts))
        return replace(response, message=message, complete=finish_reason is not None)

    def has_output(self, event: Json) -> bool:
        return any(part != TextPart("") for part in _parse_output(event))

    def describe_unrecorded_context(self, body: Json) -> str | None:
        if find_cached_content(body):
            return "its cachedContent is held by Gemini, and is not in the recording"
        return None

    def build_error(self, status: int, code: str, message: str) -> Json:
        status_name = _ERROR_STATUSES.get(status, "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": status_name}}


def _first_candidate(document: Json) -> Json:
    return next((candidate for candidate in as_dicts(document.get("candidates")) if not candidate.get("index")), {})


def _parse_output(document: Json) -> tuple[Part, ...]:
    return _parse_parts(as_dict(_first_candidate(document).get("content")))


def _parse_parts(content: Any) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (TextPart(content),)
    return tuple(map(_parse_part, _join_partial_calls(_raw_parts(content))))


def _raw_parts(content: Any) -> list[Json]:
    parts = as_dict(content).get("parts")
    if isinstance(parts, dict):
        return [parts]
    return as_dicts(parts)


def _parse_part(value: Json) -> Part:
    part = camel_case_keys(value)
    signature = optional_str(part.get("thoughtSignature"))
    if call := as_dict(part.get("functionCall")):
        arguments = parse_arguments(call.get("args"))
        return ToolCallPart(optional_str(call.get("id")), as_str(call.get("name")), arguments, signature)
    if result := as_dict(part.get("functionResponse")):
        return _parse_function_response(result)
    if media := _parse_media(part):
        return media
    if "text" not in part:
        return build_other_part(part)
    is_bare_signature = signature is not None and not part["text"]
    if part.get("thought") or is_bare_signature:
        return ThinkingPart(as_str(part["text"]), signature)
    return TextPart(as_str(part["text"]))


def _parse_function_response(result: Json) -> ToolResultPart:
    response = result.get("response")
    attachments = (_parse_media(camel_case_keys(part)) for part in as_dicts(result.get("parts")))
    return ToolResultPart(
        call_id=optional_str(result.get("id")),
        text=to_text(response),
        name=optional_str(result.get("name")),
        is_error=bool(as_dict(response).get("error")),
        media=tuple(filter(None, attachments)),
    )


def _parse_media(part: Json) -> MediaPart | None:
    file = camel_case_keys(part.get("inlineData") or part.get("fileData"))
    if not file:
        return None
    media_type = as_str(file.get("mimeType")) or "file"
    return MediaPart(media_type, optional_str(file.get("fileUri")), optional_str(file.get("data")))


def _join_text_fragments(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Join consecutive text fragments into one part, and do the same for thinking fragments."""
    joined: list[Part] = []
    for kind, group in itertools.groupby(parts, type):
        run: list[Any] = list(group)
        if kind is TextPart:
            joined.append(TextPart("".join(part.text for part in run)))
        elif kind is ThinkingPart:
            signature = next((part.signature for part in run if part.signature), None)
            joined.append(ThinkingPart("".join(part.text for part in run), signature))
        else:
            joined += run
    return tuple(joined)


def _parse_finish_reason(document: Json) -> str | None:
    """Return the candidate's finish reason, or else the reason why the prompt was blocked."""
    reason = _first_candidate(document).get("finishReason")
    if isinstance(reason, int):
        reason = _FINISH_REASONS.get(reason, str(reason))
    if as_str(reason) not in ("", _UNSPECIFIED_REASON):
        return as_str(reason)
    return to_text(as_dict(document.get("promptFeedback")).get("blockReason")) or None


def _parse_usage(reported: Json, is_finished: bool) -> Usage:
    """Parse a usage. Gemini reports thinking tokens separately, and Playhead adds them to the output tokens."""
    prompt_tokens = first_count(reported.get("promptTokenCount"))
    thinking_tokens = first_count(reported.get("thoughtsTokenCount"))
    output_tokens = sum_known(first_count(reported.get("candidatesTokenCount")), thinking_tokens)
    if output_tokens is None and prompt_tokens is not None and is_finished:
        output_tokens = 0  # Gemini leaves out counts that are zero.
    return Usage(
        input_tokens=sum_known(prompt_tokens, first_count(reported.get("toolUsePromptTokenCount"))),
        output_tokens=output_tokens,
        cached_tokens=first_count(reported.get("cachedContentTokenCount")),
        reasoning_tokens=thinking_tokens,
    )


def _parse_billing(document: Json) -> Billing:
    usage = as_dict(document.get("usageMetadata"))
    grounding = as_dict(_first_candidate(document).get("groundingMetadata"))

    input_details = as_dicts(usage.get("promptTokensDetails")) + as_dicts(usage.get("toolUsePromptTokensDetails"))
    cache_details = as_dicts(usage.get("cacheTokensDetails"))
    output_details = as_dicts(usage.get("candidatesTokensDetails"))
    counts: dict[str, int | None] = {"web_searches": _count_searches(grounding, as_str(document.get("modelVersion")))}
    for modality in _MODALITIES:
        counts[f"input_{modality}_tokens"] = _count_tokens(modality, input_details)
        counts[f"cache_{modality}_read_tokens"] = _count_tokens(modality, cache_details)
        counts[f"output_{modality}_tokens"] = _count_tokens(modality, output_details)

    unpriced: tuple[str, ...] = ()
    has_maps = any("maps" in chunk for chunk in as_dicts(grounding.get("groundingChunks")))
    if has_maps or grounding.get("imageSearchQueries"):
        unpriced = ("grounding on images or maps",)

    tier = _VERTEX_TIERS.get(as_str(usage.get("trafficType"))) or as_str(usage.get("serviceTier"))
    terms = build_terms(service_tier=tier.lower().removeprefix("service_tier_"))
    return Billing(build_units(**counts), terms, unpriced=unpriced)


def _count_searches(grounding: Json, model: str) -> int:
    queries = {as_str(query) for query in as_list(grounding.get("webSearchQueries"))} - {""}
    if re.search(r"gemini-[12]\.", model):  # These models are billed once for a grounded prompt.
        return min(len(queries), 1)
    return len(queries)


def _count_tokens(modality: str, details: list[Json]) -> int | None:
    matching = [detail for detail in details if detail.get("modality") in _MODALITIES[modality]]
    return sum_known(*(first_count(detail.get("tokenCount")) for detail in matching))


def _join_partial_calls(parts: list[Json]) -> list[Json]:
    """Join each call whose arguments were streamed in fragments, as `partialArgs`.

    Only the first fragment has the call's name, and each but the last says `willContinue`.
    """
    joined: list[Json] = []
    fragments: list[Json] = []
    for part in parts:
        call = part.get("functionCall")
        if fragments and isinstance(call, dict) and not call.get("name"):
            fragments.append(part)
            continue
        if fragments:
            joined.append(_assemble_call(fragments))
            fragments = []
        if _is_partial_call(part):
            fragments = [part]
        else:
            joined.append(part)
    if fragments:
        joined.append(_assemble_call(fragments))
    return joined


def _is_partial_call(part: Json) -> bool:
    call = as_dict(part.get("functionCall"))
    return bool(call.get("willContinue") or call.get("partialArgs"))


def _assemble_call(fragments: list[Json]) -> Json:
    part: Json = {}
    values_by_path: dict[str, list[Json]] = {}
    for fragment in fragments:
        part = fragment | part
        for value in as_dicts(fragment["functionCall"].get("partialArgs")):
            values_by_path.setdefault(as_str(value.get("jsonPath")), []).append(value)
    first = fragments[0]["functionCall"]
    arguments = dict(as_dict(first.get("args")))
    for path, values in values_by_path.items():
        _insert(arguments, _parse_json_path(path), _join_partial_values(values))
    return part | {"functionCall": {"id": first.get("id"), "name": first.get("name"), "args": arguments}}


def _join_partial_values(values: list[Json]) -> Any:
    """Join the fragments of one argument. Strings are concatenated, and for any other type the last value is used."""
    if any("stringValue" in value for value in values):
        return "".join(as_str(value.get("stringValue")) for value in values)
    return values[-1].get("numberValue", values[-1].get("boolValue"))


def _parse_json_path(path: str) -> list[str | int]:
    steps: list[str | int] = []
    for name, index, _, quoted_name in _JSON_PATH_STEP.findall(path)[:_MAX_JSON_PATH_STEPS]:
        if index:
            steps.append(int(index))
        else:
            steps.append(name or quoted_name)
    return steps


def _insert(container: Any, steps: list[str | int], value: Any) -> None:
    """Put a value at a path, and create the objects and lists on the way. A path that does not fit is ignored."""
    if not steps:
        return
    step, *rest = steps
    child = value
    if rest:
        child = [] if isinstance(rest[0], int) else {}
    if isinstance(container, dict) and isinstance(step, str):
        _insert(container.setdefault(step, child), rest, value)
    elif isinstance(container, list) and isinstance(step, int):
        if step >= len(container):
            container.append(child)
        _insert(container[min(step, len(container) - 1)], rest, value)
