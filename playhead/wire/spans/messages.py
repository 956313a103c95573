"""Finds the messages and the tools in a model's span, and returns them in the form of the GenAI conventions.

A span has its messages in one of three forms:

- the GenAI conventions: JSON in `gen_ai.input.messages` and `gen_ai.output.messages`. A message there has `parts`, or
  else the fields of Chat Completions;
- OpenInference: one attribute for each field, such as `llm.input_messages.0.message.role`;
- earlier GenAI instrumentations: likewise, under `gen_ai.prompt` and `gen_ai.completion`.
"""

from typing import Any

from playhead.schemas import jsontext
from playhead.wire.spans.received import ReceivedSpan, is_hidden, unflatten
from playhead.wire.values import Json, as_dict, as_dicts, as_list, as_str, drop_nulls, limit_depth, to_text

_CONTENT_FIELDS = ("content", "arguments", "response", "result", "uri")


def read_input(span: ReceivedSpan) -> list[Json] | None:
    """Return what was sent to the model, with the system prompt first. None if the span lacks any of it."""
    messages = _read_json_messages(span, "gen_ai.input.messages")
    if not messages and not span.has_lost_attributes:
        messages = _read_flat_messages(span, "llm.input_messages", "gen_ai.prompt")
        messages = messages or _read_plain_prompts(span)
    if not _has_content(messages):
        return None
    if any(message.get("role") == "system" for message in messages):
        return messages
    if system := _read_system_parts(span):
        return [{"role": "system", "parts": system}, *messages]
    return messages


def read_output(span: ReceivedSpan) -> list[Json] | None:
    """Return the model's choices, or None if the span does not have them."""
    choices = _read_json_messages(span, "gen_ai.output.messages")
    choices = choices or _read_flat_messages(span, "llm.output_messages", "gen_ai.completion")
    if not choices:
        texts = [choice.get("completion.text") for choice in unflatten(span.attributes, "llm.choices")]
        choices = [_text_message("assistant", text) for text in texts]
    is_empty_answer = bool(choices) and not choices[0].get("parts")
    if is_empty_answer or _has_content(choices):
        return choices
    return None


def read_tools(span: ReceivedSpan) -> list[Json]:
    """Return the tools that the model was offered. They may be in the form of the API that was called."""
    definitions = as_dicts(span.get_json("gen_ai.tool.definitions"))
    if not definitions:
        definitions = [as_dict(_load(tool.get("tool.json_schema"))) for tool in unflatten(span.attributes, "llm.tools")]
    definitions = definitions or unflatten(span.attributes, "llm.request.functions")

    tools = []
    for entry in definitions:
        tool = as_dict(entry.get("function")) or entry
        schema = _load(tool.get("parameters") or tool.get("input_schema"))
        name = tool.get("name")
        tools.append(
            drop_nulls(type=entry.get("type"), name=name, description=tool.get("description"), parameters=schema)
        )
    return tools


def read_embedded_texts(span: ReceivedSpan) -> list[Json]:
    """Return the texts of a call for embeddings, each as a user's message."""
    texts = [item.get("embedding.text") for item in unflatten(span.attributes, "embedding.embeddings")]
    return [_text_message("user", text) for text in texts if text and not is_hidden(text)]


def _has_content(messages: list[Json]) -> bool:
    """Whether the messages say anything. With content turned off, some instrumentations still list the empty parts."""
    values: list[Any] = []
    for message in messages:
        for part in as_dicts(message.get("parts")):
            values += [part[name] for name in _CONTENT_FIELDS if name in part]
    return bool(values) and not any(map(is_hidden, values))


def _read_system_parts(span: ReceivedSpan) -> list[Json]:
    if parts := as_dicts(span.get_json("gen_ai.system_instructions")):
        return parts
    if text := span.get_text("gen_ai.system_instructions"):
        return [{"type": "text", "content": text}]
    return []


def _read_plain_prompts(span: ReceivedSpan) -> list[Json]:
    """Read the prompts of an API that completes text."""
    texts = [prompt.get("prompt.text") for prompt in unflatten(span.attributes, "llm.prompts")]
    return [_text_message("user", text) for text in texts or as_list(span.get("llm.prompts"))]


def _text_message(role: str, text: Any) -> Json:
    return {"role": role, "parts": [{"type": "text", "content": to_text(text)}]}


def _read_json_messages(span: ReceivedSpan, attribute: str) -> list[Json]:
    messages = []
    for message in as_dicts(span.get_json(attribute)):
        if "parts" in message:
            messages.append(message)
        else:
            messages.append(_read_flat_message(_flatten_chat_message(message)))
    return messages


def _flatten_chat_message(message: Json) -> Json:
    """Give a message of Chat Completions the names that its fields would have as attributes."""
    fields = dict(message)
    if blocks := as_dicts(message.get("content")):
        del fields["content"]
        for index, block in enumerate(blocks):
            fields[f"contents.{index}.type"] = block.get("type")
            fields[f"contents.{index}.text"] = block.get("text")
            fields[f"contents.{index}.image.image.url"] = as_dict(block.get("image_url")).get("url")
    for index, call in enumerate(as_dicts(message.get("tool_calls"))):
        for name, value in (call | as_dict(call.get("function"))).items():
            fields[f"tool_calls.{index}.{name}"] = value
    return fields


def _read_flat_messages(span: ReceivedSpan, *prefixes: str) -> list[Json]:
    for prefix in prefixes:
        if items := unflatten(span.attributes, prefix):
            return [_read_flat_message(_without_prefixes(item, "message.")) for item in items]
    return []


def _read_flat_message(fields: Json) -> Json:
    parts = [_read_flat_content(_without_prefixes(item, "message_content.")) for item in unflatten(fields, "contents")]
    if content := to_text(fields.get("content")):
        parts.insert(0, {"type": "text", "content": content})

    call_id = fields.get("tool_call_id")
    if call_id or fields.get("role") in ("tool", "function"):
        result = "".join(as_str(part.get("content")) for part in parts)
        part = drop_nulls(type="tool_call_response", id=call_id, name=fields.get("name"), response=result)
        return {"role": "tool", "parts": [part]}

    for item in unflatten(fields, "tool_calls"):
        call = _without_prefixes(item, "tool_call.", "function.")
        arguments = call.get("arguments", {})
        parts.append(drop_nulls(type="tool_call", id=call.get("id"), name=call.get("name"), arguments=arguments))
    if name := fields.get("function_call_name"):
        parts.append({"type": "tool_call", "name": name, "arguments": fields.get("function_call_arguments_json")})
    return drop_nulls(role=fields.get("role"), parts=parts, finish_reason=fields.get("finish_reason"))


def _read_flat_content(fields: Json) -> Json:
    if url := fields.get("image.image.url"):
        if is_hidden(url):
            return {"type": "hidden_image"}
        return {"type": "uri", "modality": "image", "uri": url}
    kind = as_str(fields.get("type")) or "text"
    return drop_nulls(type=kind, content=fields.get("text"))


def _without_prefixes(fields: Json, *prefixes: str) -> Json:
    for prefix in prefixes:
        fields = {name.removeprefix(prefix): value for name, value in fields.items()}
    return fields


def _load(value: Any) -> Any:
    if isinstance(value, str):
        return limit_depth(jsontext.loads_or_none(value))
    return value
