"""Writes Gemini's generateContent."""

import mimetypes
from collections.abc import Iterator, Sequence

from playhead.schemas import jsontext
from playhead.schemas.messages import (
    MediaPart,
    Message,
    OtherPart,
    Part,
    RefusalPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolResultPart,
)
from playhead.wire.providers.base import ModelRequest, OutgoingResponse, RequestChanges, Writer, present
from playhead.wire.translation.history import SYSTEM_AS_USER, arguments_object, by_speaker, split_system
from playhead.wire.translation.json_schemas import as_object, for_gemini
from playhead.wire.values import Json, obj, shallow

_ENDINGS = {"stop": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY", "failed": "OTHER"}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


def _items(messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
    turns = ((is_assistant, _parts(parts, changes)) for is_assistant, parts in by_speaker(messages, changes))
    return [{"role": "model" if own else "user", "parts": parts} for own, parts in turns if parts]


def _parts(parts: Sequence[Part], changes: RequestChanges) -> list[Json]:
    attached = (media for part in parts if isinstance(part, ToolResultPart) for media in part.media)
    return [written for part in (*parts, *attached) if (written := _part(part, changes))]


def _part(part: Part, changes: RequestChanges) -> Json | None:
    match part:
        case TextPart(said) | RefusalPart(said) if said:
            return {"text": said}
        case ThinkingPart():
            return present(text=part.text, thought=bool(part.text) or None, thoughtSignature=part.signature)
        case ToolCallPart():
            call = present(id=part.id, name=part.name, args=arguments_object(part, changes))
            return present(functionCall=call, thoughtSignature=part.signature)
        case ToolResultPart():
            return {"functionResponse": present(id=part.call_id, name=part.name, response=_response(part))}
        case MediaPart() if part.data:
            return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
        case MediaPart():
            return {"fileData": {"mimeType": _type_of(part), "fileUri": part.url}}
        case OtherPart():
            return dict(part.value)
    return None


def _response(result: ToolResultPart) -> Json:
    given = obj(shallow(jsontext.loads_or_none(result.text)))
    if given and (not result.is_error or "error" in given):
        return given
    return {"error" if result.is_error else "output": result.text}


def _type_of(media: MediaPart) -> str:
    by_ending = mimetypes.types_map.get("." + (media.url or "").partition("?")[0].rpartition(".")[2].lower())
    usual = "image/jpeg" if media.media_type == "image" else "application/pdf"
    return media.media_type if "/" in media.media_type else by_ending or usual


def _request(ask: ModelRequest, changes: RequestChanges) -> Json:
    system, messages = split_system(ask.messages)
    if ask.parallel is False:
        changes.dropped("the ban on parallel calls, which Gemini does not have")
    if ask.strict_tools:
        changes.dropped("strict on tools, which Gemini does not have")
    contents = _items(messages, changes)
    if system and not contents:
        changes.adapted(SYSTEM_AS_USER)
        system, contents = "", [{"role": "user", "parts": [{"text": system}]}]
    mode = "ANY" if ask.forced else _MODES.get(ask.choice or "")
    calling = present(mode=mode, allowedFunctionNames=ask.forced and [ask.forced])
    schema = ask.format and ask.format.schema and for_gemini(ask.format.schema, changes)
    return present(
        systemInstruction={"parts": [{"text": system}]} if system else None,
        contents=contents,
        tools=[{"functionDeclarations": [_declared(tool, changes) for tool in ask.tools]}] if ask.tools else None,
        toolConfig={"functionCallingConfig": calling} if calling else None,
        generationConfig=ask.format and present(responseMimeType="application/json", responseSchema=schema),
    )


def _declared(tool: Tool, changes: RequestChanges) -> Json:
    schema = for_gemini(as_object(tool.parameters, changes), changes)
    parameters = schema if schema.get("properties") else None  # Gemini refuses an object without any
    return present(name=tool.name, description=tool.description or None, parameters=parameters)


def _reply(answer: OutgoingResponse) -> Json:
    reply, usage = answer.reply, answer.reply.usage
    content = {"role": "model", "parts": _parts(reply.message.parts, RequestChanges())}
    reason = "SAFETY" if answer.refuses else answer.reason_in(_ENDINGS)
    is_known = usage.input_tokens is not None and usage.output_tokens is not None
    counts = present(
        promptTokenCount=usage.input_tokens,
        candidatesTokenCount=max(0, (usage.output_tokens or 0) - (usage.reasoning_tokens or 0)),
        thoughtsTokenCount=usage.reasoning_tokens and min(usage.reasoning_tokens, usage.output_tokens or 0),
        cachedContentTokenCount=usage.cached_tokens,
        totalTokenCount=(usage.input_tokens or 0) + (usage.output_tokens or 0),
    )
    return present(
        candidates=[{"content": content, "finishReason": reason, "index": 0}],
        usageMetadata=counts if is_known else None,
        modelVersion=reply.model,
        responseId=reply.id,
    )


def _events(answer: OutgoingResponse) -> Iterator[Json]:
    yield _reply(answer)


WRITER = Writer(history_field="contents", items=_items, request=_request, reply=_reply, events=_events)
