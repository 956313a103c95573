"""Reads the top-level options of a request body, and changes its model and output limit.

Each function knows every common spelling of its option, because gateways accept one API's options in another's body.
"""

import re
from collections.abc import Callable, Iterable, Mapping

from playhead.formats.pieces import field_spans
from playhead.schemas import jsontext
from playhead.wire.values import (
    Json,
    as_dict,
    as_list,
    as_str,
    camel_case_keys,
    first_count,
    load_object,
    optional_str,
    wrap_in_list,
)

OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_GENERATION_CONFIG_FIELDS = ("generationConfig", "generation_config")
_STORED_SETUP_FIELDS = ("prompt", "cachedContent", "cached_content", "mcp_servers")
_EMPTY_VALUE = re.compile(rb'null|""|\[\s*\]')
_CLAUDE_CODE_USER = re.compile(r"user_(?P<device>[^_]+)_account_(?P<account>[^_]*)_session_(?P<session>[^_]+)")

PROMPT_OPTION_FIELDS = frozenset(
    {
        *("model", "conversation", "thread", "previous_response_id", "user", "safety_identifier", "metadata"),
        *("tool_choice", "function_call", "toolConfig", "tool_config", "inferenceConfig", "options"),
        *OUTPUT_LIMIT_FIELDS,
        *_GENERATION_CONFIG_FIELDS,
        *_STORED_SETUP_FIELDS,
    }
)
"""The fields that a `Prompt` is built from, besides its messages and tools."""

_Edit = Callable[[bytes], bytes]


def read_fields(body: bytes, names: Iterable[str]) -> Json:
    """Parse some top-level fields of a body, without the cost of parsing its messages."""
    spans = field_spans(body)
    if spans is None:
        return load_object(body)
    return {name: jsontext.loads_or_none(body[slice(*spans[name])]) for name in names if name in spans}


def may_have_fields(body: bytes, *names: str) -> bool:
    """Whether a body has these top-level fields, and none of them is empty.

    An empty body may have them, because a stored request is kept apart from its body.
    """
    if not body:
        return True
    spans = field_spans(body)
    if spans is None:
        return all(map(load_object(body).get, names))
    return all(name in spans and not _EMPTY_VALUE.fullmatch(body, *spans[name]) for name in names)


def generation_config(options: Json) -> Json:
    """Return Gemini's `generationConfig`, with its keys in camelCase."""
    return camel_case_keys(camel_case_keys(options).get("generationConfig"))


def function_calling_config(options: Json) -> Json:
    """Return Gemini's `toolConfig.functionCallingConfig`, with its keys in camelCase."""
    tool_config = camel_case_keys(camel_case_keys(options).get("toolConfig"))
    return camel_case_keys(tool_config.get("functionCallingConfig"))


def interaction_tool_choice(options: Json) -> tuple[str, list[str]]:
    """Return the mode of the tool choice in Gemini's Interactions API, and the tools that it is limited to."""
    choice = generation_config(options).get("toolChoice")
    allowed = as_dict(as_dict(choice).get("allowed_tools"))
    names = [as_str(name) for name in as_list(allowed.get("tools"))]
    return as_str(choice) or as_str(allowed.get("mode")), names


def interaction_json_format(options: Json) -> Json:
    """Return the response format that asks Gemini's Interactions API for JSON, or an empty object."""
    for format in map(as_dict, wrap_in_list(options.get("response_format"))):
        if format.get("mime_type") == "application/json":
            return format
    return {}


def find_output_limit(options: Json) -> int | None:
    """Return the most tokens that the request lets the model write."""
    limits = map(options.get, OUTPUT_LIMIT_FIELDS)
    ollama_limit = as_dict(options.get("options")).get("num_predict")
    bedrock_limit = as_dict(options.get("inferenceConfig")).get("maxTokens")
    return first_count(*limits, generation_config(options).get("maxOutputTokens"), ollama_limit, bedrock_limit)


def find_user_and_session(options: Json) -> tuple[str | None, str | None]:
    """Return the end user and the session that a request names."""
    metadata = as_dict(options.get("metadata"))
    user = _as_id(options.get("user")) or _as_id(options.get("safety_identifier")) or _as_id(metadata.get("user_id"))
    session = _as_id(metadata.get("session_id"))
    if user and (packed := _unpack_claude_code_user(user)):
        return packed[0], session or packed[1]
    return user, session


def _as_id(value: object) -> str | None:
    if type(value) is int:
        return str(value)
    return optional_str(value)


def _unpack_claude_code_user(packed: str) -> tuple[str, str] | None:
    """Split Claude Code's user id into its account, or else its device, and its session. It has had two forms."""
    if match := _CLAUDE_CODE_USER.fullmatch(packed):
        return match["account"] or match["device"], match["session"]
    if not packed.startswith("{"):
        return None
    fields = as_dict(jsontext.loads_or_none(packed))
    user = optional_str(fields.get("account_uuid")) or optional_str(fields.get("device_id"))
    session = optional_str(fields.get("session_id"))
    return (user, session) if user and session else None


def find_conversation_id(options: Json) -> str | None:
    conversation = options.get("conversation")
    return optional_str(conversation) or optional_str(as_dict(conversation).get("id"))


def find_previous_message_id(options: Json) -> str | None:
    """Return the id of the message that a `thread` continues from."""
    return optional_str(as_dict(options.get("thread")).get("previous_message_id"))


def find_cached_content(options: Json) -> object:
    """Return the name of the context that Gemini has cached for this request, if there is one."""
    return options.get("cachedContent") or options.get("cached_content")


def requires_tool_call(options: Json) -> bool:
    """Whether the model must call some tool."""
    choice = options.get("tool_choice")
    choice_type = as_dict(choice).get("type") or choice
    mode = function_calling_config(options).get("mode")
    return choice_type in ("required", "any") or mode in ("ANY", "any", 2)  # 2 is ANY as a number


def forces_one_tool(options: Json, tool_count: int) -> bool:
    """Whether the model must call one particular tool.

    Forcing a tool is a common way to ask for structured output, and then the call is not meant to get a result.
    """
    choice = as_dict(options.get("tool_choice") or options.get("function_call"))
    if choice.get("name") or as_dict(choice.get("function")).get("name"):
        return True
    allowed = as_list(function_calling_config(options).get("allowedFunctionNames"))
    choices = len(allowed) or tool_count
    return choices == 1 and requires_tool_call(options)


def has_hidden_tools(options: Json) -> bool:
    """Whether the request uses a thread, stored prompt, cache or MCP server, any of which may add tools."""
    return bool(as_dict(options.get("thread"))) or any(map(options.get, _STORED_SETUP_FIELDS))


def wants_json(options: Json) -> bool:
    """Whether the request asks for output in JSON."""
    if generation_config(options).get("responseMimeType") == "application/json":
        return True
    if interaction_json_format(options) or options.get("format") == "json" or as_dict(options.get("format")):
        return True
    formats = (
        options.get("response_format"),
        options.get("output_format"),
        as_dict(options.get("text")).get("format"),
        as_dict(options.get("output_config")).get("format"),
        as_dict(options.get("outputConfig")).get("textFormat"),
    )
    return any(as_str(as_dict(format).get("type")).startswith("json") for format in formats)


def is_editable(body: bytes) -> bool:
    """Whether a body is a JSON object, so that `retarget_body` can change it."""
    return field_spans(body) is not None or isinstance(jsontext.loads_or_none(body), dict)


def retarget_body(body: bytes, model: str, output_limit: int | None, must_name: bool) -> bytes:
    """Change a body's model, and lower its output limit to `output_limit`. All other bytes are kept.

    A missing `model` field is added only if `must_name` is set, since otherwise the request's path names the model.
    """

    def rename(value: bytes) -> bytes:
        if jsontext.loads_or_none(value) == model:
            return value
        return jsontext.dumps(model)

    edits: dict[str, _Edit] = {"model": rename}
    if output_limit is not None:
        edits |= _output_limit_edits(output_limit)
    body = _edit_fields(body, edits)
    if must_name:
        return _add_missing_model(body, model)
    return body


def _output_limit_edits(limit: int) -> dict[str, _Edit]:
    def lower(value: bytes) -> bytes:
        requested = first_count(jsontext.loads_or_none(value)) or 0
        return b"%d" % limit if requested > limit else value

    def lower_in_config(config: bytes) -> bytes:
        return _edit_fields(
            config, dict.fromkeys(("maxOutputTokens", "max_output_tokens", "num_predict", "maxTokens"), lower)
        )

    config_fields = (*_GENERATION_CONFIG_FIELDS, "options", "inferenceConfig")
    return dict.fromkeys(OUTPUT_LIMIT_FIELDS, lower) | dict.fromkeys(config_fields, lower_in_config)


def _add_missing_model(body: bytes, model: str) -> bytes:
    fields = field_spans(body) or {}
    if "model" in fields:
        return body
    opening = b'{"model":' + jsontext.dumps(model)
    if fields:
        opening += b","
    return body.replace(b"{", opening, 1)


def _edit_fields(body: bytes, edits: Mapping[str, _Edit]) -> bytes:
    """Apply each edit to the bytes of the top-level field that it is listed under."""
    spans = field_spans(body)
    if spans is None:
        # The body may have a duplicate field. An upstream could use either copy, so serialize the body again.
        document = jsontext.loads_or_none(body)
        if not isinstance(document, dict):
            return body
        body = jsontext.dumps(document)
        spans = field_spans(body) or {}
    chunks = []
    position = 0
    for name, (start, end) in spans.items():
        if name in edits:
            chunks.append(body[position:start])
            chunks.append(edits[name](body[start:end]))
            position = end
    chunks.append(body[position:])
    return b"".join(chunks)
