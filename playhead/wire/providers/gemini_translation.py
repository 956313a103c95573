"""Writes Gemini's generateContent, and converts schemas to and from Gemini's own dialect."""

import mimetypes
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from playhead.schemas import jsontext
from playhead.schemas.exchange import Headers, Request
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
from playhead.schemas.steps import Usage
from playhead.wire.neutral import JsonFormat, ModelRequest, OutgoingResponse, RequestChanges
from playhead.wire.options import function_calling_config
from playhead.wire.paths import streams_by_path
from playhead.wire.translation.base import TOOL_CHOICES, Framing, Translation
from playhead.wire.translation.history import (
    FOREIGN_THINKING,
    GEMINI_PLACEHOLDER,
    SIGNATURE_REPLACED,
    SYSTEM_AS_USER,
    arguments_as_object,
    group_by_speaker,
    json_instruction,
    split_system,
)
from playhead.wire.translation.json_schemas import (
    MAX_INLINED_REFERENCES,
    MAX_REFERENCE_DEPTH,
    SchemaMerger,
    map_subschemas,
    resolve_reference,
    to_object_schema,
)
from playhead.wire.translation.writer import OutputPart, StreamWriter
from playhead.wire.values import (
    Json,
    as_dict,
    as_dicts,
    as_list,
    as_str,
    camel_case_keys,
    drop_nulls,
    limit_depth,
    optional_str,
    pop_path,
    without_keys,
)

_FINISH_REASONS = {"stop": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY", "failed": "OTHER"}
_CALLING_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_ROLES = {"assistant": "model", "user": "user"}
_SUPPORTED_KEYWORDS = frozenset(
    {"type", "title", "description", "nullable", "enum", "default", "properties", "required", "items", "anyOf"}
    | {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format"}
)
_SUPPORTED_FORMATS = ("date-time", "enum", "float", "double", "int32", "int64")
_STRUCTURAL_KEYWORDS = ("$schema", "$defs", "definitions", "$id")  # Dropping these loses no constraint.


class GeminiStreamWriter(StreamWriter):
    """Writes a streamGenerateContent stream.

    Tool calls come whole, and together in the last event. Google's SDK makes a turn of each event in its history, and
    Gemini requires parallel calls to be in one turn.
    """

    def write_fragment(self, index: int, part: OutputPart, fragment: str) -> Iterator[Json]:
        if isinstance(part, ToolCallPart) or not fragment:
            return
        content = {"role": "model", "parts": _write_parts([replace(part, text=fragment)], RequestChanges())}
        response = self.opening.response
        candidates = [{"content": content, "index": 0}]
        yield drop_nulls(candidates=candidates, modelVersion=response.model, responseId=response.id)

    def finish(self, outgoing: OutgoingResponse) -> Iterator[Json]:
        event = self.translation.write_response(outgoing)
        content = event["candidates"][0]["content"]
        calls = [part for part in content["parts"] if "functionCall" in part]
        content["parts"] = calls or [{"text": ""}]
        yield event


class GeminiTranslation(Translation):
    """Writes requests and responses of generateContent."""

    essential_fields = (
        *("cachedContent", "generationConfig.candidateCount"),
        *("generationConfig.responseModalities", "generationConfig.responseLogprobs"),
    )
    ends_with_connection = True
    stream_writer_class = GeminiStreamWriter
    history_field = "contents"
    system_fields = ("systemInstruction", "system_instruction")
    parameter_paths: ClassVar[dict[str, str]] = {
        "temperature": "generationConfig.temperature",
        "top_p": "generationConfig.topP",
        "top_k": "generationConfig.topK",
        "max_tokens": "generationConfig.maxOutputTokens",
        "stop": "generationConfig.stopSequences",
        "seed": "generationConfig.seed",
        "presence_penalty": "generationConfig.presencePenalty",
        "frequency_penalty": "generationConfig.frequencyPenalty",
    }

    def normalize(self, body: Json) -> Json:
        """Spell the body's own fields, and those of its `generationConfig`, in camelCase."""
        body = camel_case_keys(body)
        if "generationConfig" in body:
            body["generationConfig"] = camel_case_keys(body["generationConfig"])
        return body

    def take_options(self, request: ModelRequest, body: Json) -> ModelRequest:
        calling = function_calling_config(body)
        body.pop("toolConfig", None)
        tool_choice = TOOL_CHOICES.get(as_str(calling.get("mode")).lower())
        allowed = as_list(calling.get("allowedFunctionNames"))
        tools = request.tools
        if len(allowed) > 1:  # Other APIs have no such list, so they are offered only these tools.
            tools = tuple(tool for tool in tools if tool.name in allowed)
        elif allowed and tool_choice == "required":
            request = replace(request, forced_tool=optional_str(allowed[0]))

        schema = pop_path(body, "generationConfig.responseSchema")
        schema = schema or pop_path(body, "generationConfig.responseJsonSchema")
        if pop_path(body, "generationConfig.responseMimeType") == "application/json":
            request = replace(request, json_format=JsonFormat(as_dict(from_gemini_schema(schema)) or None))

        thinking = camel_case_keys(as_dict(body.get("generationConfig")).get("thinkingConfig"))
        return replace(
            request,
            tools=tuple(replace(tool, parameters=from_gemini_schema(tool.parameters)) for tool in tools),
            tool_choice=tool_choice,
            wants_thinking=thinking.get("includeThoughts") is True,
        )

    def write_request(self, request: ModelRequest, changes: RequestChanges) -> Json:
        if request.parallel_calls is False:
            changes.dropped("the ban on parallel calls, which Gemini does not have")
        if request.strict_tools:
            changes.dropped("strict on tools, which Gemini does not have")
        system, messages = split_system(request.messages)
        contents = self.write_items(messages, changes)
        system_instruction = None
        if system and contents:
            system_instruction = {"parts": [{"text": system}]}
        elif system:
            changes.adapted(SYSTEM_AS_USER)
            contents = [self.write_user_text(system)]
        generation_config = _write_generation_config(request.json_format, changes)
        return drop_nulls(
            systemInstruction=system_instruction,
            contents=contents,
            tools=_write_tools(request.tools, changes),
            toolConfig=_write_tool_config(request),
            generationConfig=generation_config,
        )

    def request_path(self, framing: Framing) -> str:
        method = "generateContent" if framing == "json" else "streamGenerateContent?alt=sse"
        return f"/v1beta/models/model:{method}"

    def write_items(self, messages: Sequence[Message], changes: RequestChanges) -> list[Json]:
        items = []
        for turn in group_by_speaker(messages, changes):
            if parts := _write_parts(turn.parts, changes):
                items.append({"role": _ROLES[turn.role], "parts": parts})
        return items

    def write_user_text(self, text: str) -> Json:
        return {"role": "user", "parts": [{"text": text}]}

    def add_system_prompt(self, body: Json, system: str) -> Json:
        return without_keys(body, *self.system_fields) | {"systemInstruction": {"parts": [{"text": system}]}}

    def strip_foreign_item(self, item: Json, model: str, changes: RequestChanges) -> Json | None:
        """Remove another model's thinking and signatures from an item. Gemini requires a signature on the first call of
        each turn, so that call gets the placeholder.
        """
        kept = []
        has_placeholder = False
        for part in map(camel_case_keys, as_dicts(item.get("parts"))):
            if part.pop("thoughtSignature", None) or part.get("thought"):
                changes.dropped(FOREIGN_THINKING)
            if as_dict(part.get("functionCall")) and not has_placeholder:
                changes.adapted(SIGNATURE_REPLACED)
                part["thoughtSignature"] = GEMINI_PLACEHOLDER
                has_placeholder = True
            if not part.get("thought") and part != {"text": ""}:
                kept.append(part)
        return item | {"parts": kept} if kept else None

    def is_translated_item(self, item: Json) -> bool:
        """Recognise a turn whose calls all have ids, and none a signature."""
        calls = [call for message in self.parse_history(item) for call in message.calls]
        return bool(calls) and all(call.id and not call.signature for call in calls)

    def fit_request(self, body: Json, model: str, headers: Headers, changes: RequestChanges) -> Json:
        body = dict(body)  # Gemini accepts any call id.
        is_before_gemini_3 = re.match(r"gemini-[12]\.", model.rpartition("/")[2])
        has_functions = any("functionDeclarations" in tool for tool in as_dicts(body.get("tools")))
        wants_json = as_dict(body.get("generationConfig")).get("responseMimeType") == "application/json"
        if is_before_gemini_3 and has_functions and wants_json:
            changes.adapted("JSON is asked for in the system prompt, since Gemini 2 has no JSON mode beside tools")
            _move_json_mode_to_prompt(body)
        return body

    def write_response(self, outgoing: OutgoingResponse) -> Json:
        response = outgoing.response
        candidate = {
            "content": {"role": "model", "parts": _write_parts(response.message.parts, RequestChanges())},
            "finishReason": "SAFETY" if outgoing.is_refusal else outgoing.finish_reason_in(_FINISH_REASONS),
            "index": 0,
        }
        return drop_nulls(
            candidates=[candidate],
            usageMetadata=_write_usage(response.usage),
            modelVersion=response.model,
            responseId=response.id,
        )

    def detect_framing(self, request: Request, body: Json) -> Framing:
        query = request.path.partition("?")[2]
        if streams_by_path(request) and "alt=sse" not in query:
            return "array"
        return super().detect_framing(request, body)


def _move_json_mode_to_prompt(body: Json) -> None:
    pop_path(body, "generationConfig.responseMimeType")
    gemini_schema = pop_path(body, "generationConfig.responseSchema")
    json_schema = pop_path(body, "generationConfig.responseJsonSchema")
    instruction = json_instruction(from_gemini_schema(gemini_schema) or json_schema)
    system_parts = as_list(as_dict(body.get("systemInstruction")).get("parts"))
    body["systemInstruction"] = {"parts": [*system_parts, {"text": instruction}]}


def _write_parts(parts: Sequence[Part], changes: RequestChanges) -> list[Json]:
    """Write a turn's parts. The attachments of tool results come last, as parts of their own."""
    with_attachments = list(parts)
    for part in parts:
        if isinstance(part, ToolResultPart):
            with_attachments += part.media
    return list(filter(None, (_write_part(part, changes) for part in with_attachments)))


def _write_part(part: Part, changes: RequestChanges) -> Json | None:
    match part:
        case TextPart(text) | RefusalPart(text) if text:
            return {"text": text}
        case ThinkingPart():
            return drop_nulls(text=part.text, thought=bool(part.text) or None, thoughtSignature=part.signature)
        case ToolCallPart():
            call = drop_nulls(id=part.id, name=part.name, args=arguments_as_object(part, changes))
            return drop_nulls(functionCall=call, thoughtSignature=part.signature)
        case ToolResultPart():
            return {"functionResponse": drop_nulls(id=part.call_id, name=part.name, response=_result_as_object(part))}
        case MediaPart() if part.data:
            return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
        case MediaPart():
            return {"fileData": {"mimeType": _guess_mime_type(part), "fileUri": part.url}}
        case OtherPart():
            return dict(part.value)
    return None


def _result_as_object(result: ToolResultPart) -> Json:
    """Convert a tool result to an object, which is all that Gemini accepts. An `error` field marks a failure."""
    parsed = as_dict(limit_depth(jsontext.loads_or_none(result.text)))
    if result.is_error and "error" not in parsed:
        return {"error": result.text}
    return parsed or {"output": result.text}


def _guess_mime_type(media: MediaPart) -> str:
    """Guess an attachment's MIME type from its URL. Gemini requires a full MIME type, which other APIs do not give."""
    if "/" in media.media_type:
        return media.media_type
    extension = as_str(media.url).partition("?")[0].rpartition(".")[2].lower()
    default = "image/jpeg" if media.media_type == "image" else "application/pdf"
    return mimetypes.types_map.get(f".{extension}", default)


def _write_tools(tools: Sequence[Tool], changes: RequestChanges) -> list[Json] | None:
    if not tools:
        return None
    declarations = []
    for tool in tools:
        declaration = drop_nulls(name=tool.name, description=tool.description or None)
        schema = to_gemini_schema(to_object_schema(tool.parameters, changes), changes)
        if schema.get("properties"):  # Gemini refuses an object with no properties.
            declaration["parameters"] = schema
        declarations.append(declaration)
    return [{"functionDeclarations": declarations}]


def _write_tool_config(request: ModelRequest) -> Json | None:
    if request.forced_tool:
        return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [request.forced_tool]}}
    if request.tool_choice:
        return {"functionCallingConfig": {"mode": _CALLING_MODES[request.tool_choice]}}
    return None


def _write_generation_config(json_format: JsonFormat | None, changes: RequestChanges) -> Json | None:
    if json_format is None:
        return None
    config: Json = {"responseMimeType": "application/json"}
    if json_format.schema:
        config["responseSchema"] = to_gemini_schema(json_format.schema, changes)
    return config


def _write_usage(usage: Usage) -> Json | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    thinking_tokens = usage.reasoning_tokens
    if thinking_tokens is not None:
        thinking_tokens = min(thinking_tokens, usage.output_tokens)
    return drop_nulls(
        promptTokenCount=usage.input_tokens,
        candidatesTokenCount=usage.output_tokens - (thinking_tokens or 0),
        thoughtsTokenCount=thinking_tokens,
        cachedContentTokenCount=usage.cached_tokens,
        totalTokenCount=usage.input_tokens + usage.output_tokens,
    )


def from_gemini_schema(schema: Any) -> Any:
    """Convert a schema in Gemini's dialect, which is a subset of OpenAPI's, to JSON Schema."""
    if not isinstance(schema, dict):
        return schema
    converted = map_subschemas(camel_case_keys(schema), from_gemini_schema)
    converted.pop("propertyOrdering", None)
    if isinstance(converted.get("type"), str):
        converted["type"] = converted["type"].lower()
        if converted.pop("nullable", None):
            converted["type"] = [converted["type"], "null"]
    for keyword, value in converted.items():
        if keyword.startswith(("min", "max")) and as_str(value).isdecimal():  # Google sends 64-bit numbers as text.
            converted[keyword] = int(value[:18])
    return converted


def to_gemini_schema(schema: Json, changes: RequestChanges) -> Json:
    """Convert a JSON Schema to Gemini's dialect, which has no references and far fewer keywords."""
    return _GeminiSchemaWriter(schema, changes).write(schema, ())


class _GeminiSchemaWriter:
    """Converts one schema.

    It counts the references that it inlines, so that converting a recursive schema terminates.
    """

    def __init__(self, root: Json, changes: RequestChanges) -> None:
        self._root = root
        self._changes = changes
        self._inlined_count = 0

    def write(self, value: Any, open_references: tuple[str, ...]) -> Json:
        """Convert a schema and its subschemas. `open_references` are the references that were followed to reach it."""
        schema = dict(as_dict(value))
        if reference := as_str(schema.pop("$ref", None)):
            return self.write(self._inline(reference, open_references) | schema, (*open_references, reference))

        parts = as_dicts(schema.get("allOf"))
        if len(parts) == 1:
            return self.write(parts[0] | without_keys(schema, "allOf"), open_references)
        if parts:
            self._changes.adapted("allOf in a schema is merged into one object, since Gemini does not take it")
            self._inlined_count += 1
            if self._inlined_count < MAX_INLINED_REFERENCES and len(open_references) < MAX_REFERENCE_DEPTH:
                merged = SchemaMerger(self._root).merge(schema, open_references)
                return self.write(merged, (*open_references, "allOf"))

        self._replace_keywords(schema)
        options = as_dicts(schema.get("anyOf"))
        if len(options) == 1:
            return self.write(options[0] | without_keys(schema, "anyOf"), open_references)

        schema = self._keep_supported(schema)
        if isinstance(schema.get("type"), str):
            schema["type"] = schema["type"].upper()
        if schema.get("type") == "ARRAY" and not isinstance(schema.get("items"), dict):
            schema["items"] = {}
        return map_subschemas(schema, lambda inner: self.write(inner, open_references))

    def _inline(self, reference: str, open_references: tuple[str, ...]) -> Json:
        self._inlined_count += 1
        is_too_large = self._inlined_count > MAX_INLINED_REFERENCES or len(open_references) > MAX_REFERENCE_DEPTH
        if reference in open_references or is_too_large:
            self._changes.adapted("a recursive schema ends in a plain object, since Gemini takes no $ref")
            return {"type": "object"}
        self._changes.adapted("$ref in a schema is written out, since Gemini does not take it")
        return resolve_reference(self._root, reference)

    def _replace_keywords(self, schema: Json) -> None:
        """Replace unsupported keywords with Gemini's equivalents where possible. `schema` is modified in place."""
        if members := as_dicts(schema.pop("prefixItems", None)) or as_dicts(schema.get("items")):
            self._changes.adapted("prefixItems in a schema became items, since Gemini has no tuples")
            distinct = [member for index, member in enumerate(members) if member not in members[:index]]
            schema["items"] = {"anyOf": distinct}
        if "const" in schema:
            self._changes.adapted("const in a schema became enum, for Gemini")
            schema["enum"] = [schema.pop("const")]
        if "oneOf" in schema:
            self._changes.adapted("oneOf in a schema became anyOf, for Gemini")
            schema["anyOf"] = schema.pop("oneOf")
        if isinstance(schema.get("type"), list):
            schema["anyOf"] = [{"type": name} for name in schema.pop("type")]

        options = as_dicts(schema.get("anyOf"))
        not_null = [option for option in options if option.get("type") != "null"]
        if 0 < len(not_null) < len(options):
            schema |= {"anyOf": not_null, "nullable": True}
        if "enum" in schema and _is_supported("enum", schema["enum"]) and "anyOf" not in schema:
            schema.setdefault("type", "string")

    def _keep_supported(self, schema: Json) -> Json:
        kept = {}
        for keyword, value in schema.items():
            if _is_supported(keyword, value):
                kept[keyword] = value
            elif keyword not in _STRUCTURAL_KEYWORDS:
                self._changes.dropped(f"{keyword[:100]} in a schema, which Gemini does not take")
        return kept


def _is_supported(keyword: str, value: Any) -> bool:
    if keyword == "enum":
        return all(isinstance(member, str) for member in as_list(value))
    if keyword == "format":
        return value in _SUPPORTED_FORMATS
    return keyword in _SUPPORTED_KEYWORDS
