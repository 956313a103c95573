"""Gemini's generateContent, on Google's own API and on Vertex AI. Requests may use camelCase or snake_case.

Joins a Gemini call whose arguments are streamed in pieces, as `partialArgs`.
"""

import itertools
import re
from typing import Any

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
from playhead.schemas.runs import Usage
from playhead.wire.billing import Billing, terms_of, units_of, updated_usage
from playhead.wire.errors import error_in
from playhead.wire.providers.base import Dialect, ModelResponse
from playhead.wire.values import Json, arguments, as_text, count, items, obj, objects, other, shallow, text, total, word

_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\[(['"])(.*?)\3\]""")
_DEEPEST_PATH = 100


def with_whole_calls(parts: list[Json]) -> list[Json]:
    """Only the first piece of a call has its name, and each but the last says `willContinue`."""
    joined: list[Json] = []
    pieces: list[Json] = []
    for part in parts:
        call = part.get("functionCall")
        if pieces and isinstance(call, dict) and not call.get("name"):
            pieces.append(part)
            continue
        if pieces:
            joined.append(_whole_call(pieces))
            pieces = []
        if obj(call).get("willContinue") or obj(call).get("partialArgs"):
            pieces = [part]
        else:
            joined.append(part)
    return [*joined, _whole_call(pieces)] if pieces else joined


def _whole_call(pieces: list[Json]) -> Json:
    values: dict[str, list[Json]] = {}  # by their path; a string may come in several fragments
    part: Json = {}
    for piece in pieces:
        part = piece | part
        for fragment in objects(piece["functionCall"].get("partialArgs")):
            values.setdefault(text(fragment.get("jsonPath")), []).append(fragment)
    first = pieces[0]["functionCall"]
    arguments = dict(obj(first.get("args")))
    for path, fragments in values.items():
        _put(arguments, _steps_of(path), _value_of(fragments))
    return part | {"functionCall": {"id": first.get("id"), "name": first.get("name"), "args": arguments}}


def _value_of(fragments: list[Json]) -> Any:
    if any("stringValue" in fragment for fragment in fragments):
        return "".join(text(fragment.get("stringValue")) for fragment in fragments)
    return fragments[-1].get("numberValue", fragments[-1].get("boolValue"))


def _steps_of(path: str) -> list[str | int]:
    found = _PATH_STEP.findall(path)[:_DEEPEST_PATH]
    return [int(index) if index else name or quoted for name, index, _, quoted in found]


def _put(container: Any, steps: list[str | int], value: Any) -> None:
    """Makes the objects and lists on the way. A path that does not fit what is there already is dropped."""
    if not steps:
        return
    step, *rest = steps
    new = value
    if rest:
        new = [] if isinstance(rest[0], int) else {}
    if isinstance(container, dict) and isinstance(step, str):
        _put(container.setdefault(step, new), rest, value)
    elif isinstance(container, list) and isinstance(step, int):
        if step >= len(container):
            container.append(new)
        _put(container[min(step, len(container) - 1)], rest, value)


# Clients that ask for `enum-encoding=int` get the reason as a number.
_FINISH_REASONS = (
    *("FINISH_REASON_UNSPECIFIED", "STOP", "MAX_TOKENS", "SAFETY", "RECITATION", "OTHER"),
    *("BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MALFORMED_FUNCTION_CALL"),
)
_ROLES: dict[str, Role] = {"model": "assistant", "system": "system"}
_VERTEX_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_OFFPEAK": "offpeak"}
_MODALITIES = {"audio": ("AUDIO",), "image": ("IMAGE", "DOCUMENT"), "video": ("VIDEO",)}


def camel(value: Any) -> Json:
    """An object with its keys in camelCase, and without nulls. Only the outer keys: those further in are the user's."""
    return {
        re.sub(r"_([a-z])", lambda found: found[1].upper(), key) if "_" in key else key: item
        for key, item in obj(value).items()
        if item is not None
    }


def generation_config(request: Json) -> Json:
    return camel(camel(request).get("generationConfig"))


def calling_config(request: Json) -> Json:
    return camel(camel(camel(request).get("toolConfig")).get("functionCallingConfig"))


def _read_system(value: Any) -> list[Message]:
    return [Message("system", _read_parts(value))] if value else []


def _read_content(value: Any) -> list[Message]:
    return [Message(_ROLES.get(text(obj(value).get("role")), "user"), _read_parts(value))] if value else []


def _read_tool(value: Any) -> list[Tool]:
    tool = camel(value)
    declared = [
        Tool(
            text(function.get("name")),
            text(function.get("description")),
            shallow(function.get("parameters") or function.get("parametersJsonSchema")),
        )
        for function in map(camel, objects(tool.pop("functionDeclarations", None)))
    ]
    return [*declared, *(Tool(name, kind="built_in") for name in tool)]


def _read_parts(content: Any) -> tuple[Part, ...]:
    if isinstance(content, str):
        return (TextPart(content),)
    return tuple(map(_read_part, with_whole_calls(_parts_in(content))))


def _parts_in(content: Any) -> list[Json]:
    parts = obj(content).get("parts")
    return [parts] if isinstance(parts, dict) else objects(parts)


def _read_part(value: Json) -> Part:
    part = camel(value)
    signature = word(part.get("thoughtSignature"))
    if call := obj(part.get("functionCall")):
        return ToolCallPart(word(call.get("id")), text(call.get("name")), arguments(call.get("args")), signature)
    if result := obj(part.get("functionResponse")):
        response = result.get("response")
        attached = tuple(media for inner in objects(result.get("parts")) if (media := _read_media(camel(inner))))
        failed = bool(obj(response).get("error"))
        return ToolResultPart(word(result.get("id")), as_text(response), word(result.get("name")), failed, attached)
    if media := _read_media(part):
        return media
    if "text" not in part:
        return other(part)
    if part.get("thought") or (signature and not part["text"]):
        return ThinkingPart(text(part["text"]), signature)
    return TextPart(text(part["text"]))


def _read_media(part: Json) -> MediaPart | None:
    if not (file := camel(part.get("inlineData") or part.get("fileData"))):
        return None
    return MediaPart(text(file.get("mimeType")) or "file", word(file.get("fileUri")), word(file.get("data")))


def _first_candidate(document: Json) -> Json:
    return next((candidate for candidate in objects(document.get("candidates")) if not candidate.get("index")), {})


def _finish_reason(document: Json) -> str | None:
    reason = _first_candidate(document).get("finishReason")
    if isinstance(reason, int):
        reason = _FINISH_REASONS[reason] if 0 <= reason < len(_FINISH_REASONS) else str(reason)
    reason = None if reason == _FINISH_REASONS[0] else reason
    return word(reason) or word(as_text(obj(document.get("promptFeedback")).get("blockReason")))


def _tokens_of(modality: str, *details: Any) -> int | None:
    found = (one for listed in details for one in objects(listed) if one.get("modality") in _MODALITIES[modality])
    return total(*(count(one.get("tokenCount")) for one in found))


def _read_billing(document: Json) -> Billing:
    usage = obj(document.get("usageMetadata"))
    grounding = obj(_first_candidate(document).get("groundingMetadata"))
    searches = len(set(filter(None, map(text, items(grounding.get("webSearchQueries"))))))
    if re.search(r"gemini-[12]\.", text(document.get("modelVersion"))):  # these pay once for a grounded prompt
        searches = min(searches, 1)
    has_maps = any("maps" in chunk for chunk in objects(grounding.get("groundingChunks")))
    unpriced = ("grounding on images or maps",) if has_maps or grounding.get("imageSearchQueries") else ()
    counts: dict[str, int | None] = {"web_searches": searches}
    for modality in _MODALITIES:
        sent = usage.get("promptTokensDetails"), usage.get("toolUsePromptTokensDetails")
        counts[f"input_{modality}_tokens"] = _tokens_of(modality, *sent)
        counts[f"cache_{modality}_read_tokens"] = _tokens_of(modality, usage.get("cacheTokensDetails"))
        counts[f"output_{modality}_tokens"] = _tokens_of(modality, usage.get("candidatesTokensDetails"))
    tier = _VERTEX_TIERS.get(text(usage.get("trafficType"))) or text(usage.get("serviceTier"))
    terms = terms_of(service_tier=tier.lower().removeprefix("service_tier_"))
    return Billing(units_of(**counts), terms, unpriced=unpriced)


def _read_reply(document: Json) -> ModelResponse:
    usage = obj(document.get("usageMetadata"))
    sent, thoughts = count(usage.get("promptTokenCount")), count(usage.get("thoughtsTokenCount"))
    made = total(count(usage.get("candidatesTokenCount")), thoughts)
    reason = _finish_reason(document)
    return ModelResponse(
        id=word(document.get("responseId")),
        model=word(document.get("modelVersion")),
        message=Message("assistant", _read_parts(obj(_first_candidate(document).get("content")))),
        finish_reason=reason,
        usage=Usage(
            input_tokens=total(sent, count(usage.get("toolUsePromptTokenCount"))),
            output_tokens=0 if made is None and sent is not None and reason else made,  # Gemini leaves zeros out
            cached_tokens=count(usage.get("cachedContentTokenCount")),
            reasoning_tokens=thoughts,
        ),
        billing=_read_billing(document),
        error=error_in(document),
    )


def _read_stream(chunks: list[Json]) -> ModelResponse:
    head: Json = {}
    usage: Json = {}
    parts: list[Json] = []
    grounding: Json = {}
    reason = None
    for chunk in chunks:
        candidate = _first_candidate(chunk)
        head |= {name: chunk[name] for name in ("responseId", "modelVersion", "error") if chunk.get(name)}
        usage = updated_usage(usage, obj(chunk.get("usageMetadata")))
        parts += _parts_in(candidate.get("content"))
        grounding = updated_usage(grounding, obj(candidate.get("groundingMetadata")))
        reason = _finish_reason(chunk) or reason
    whole = {"content": {"parts": parts}, "finishReason": reason, "groundingMetadata": grounding}
    reply = _read_reply(head | {"usageMetadata": usage, "candidates": [whole]})
    return replace(reply, message=Message("assistant", _joined(reply.message.parts)), complete=reason is not None)


def _joined(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    joined: list[Part] = []
    for kind, group in itertools.groupby(parts, type):
        same = list(group)
        words = "".join(getattr(part, "text", "") for part in same)
        if kind is TextPart:
            joined.append(TextPart(words))
        elif kind is ThinkingPart:
            joined.append(ThinkingPart(words, next(filter(None, (getattr(p, "signature", None) for p in same)), None)))
        else:
            joined += same
    return tuple(joined)


def _has_token(chunk: Json) -> bool:
    return any(part != TextPart("") for part in _read_parts(obj(_first_candidate(chunk).get("content"))))


DIALECT = Dialect(
    fields={
        "systemInstruction": _read_system,
        "system_instruction": _read_system,
        "contents": _read_content,
        "tools": _read_tool,
    },
    answer_field="usageMetadata",
    read_reply=_read_reply,
    read_stream=_read_stream,
    has_token=_has_token,
    terminal=re.compile(rb'"finishReason" ?: ?(?:"(?!FIN)[A-Z_]{3}|[1-9])'),
)
