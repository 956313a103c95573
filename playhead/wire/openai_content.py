"""The content blocks and tool definitions that Chat Completions and Responses share."""

from typing import Any, Literal

from msgspec.structs import replace

from playhead.schemas.messages import MediaPart, Message, Part, RefusalPart, Role, TextPart, ThinkingPart, Tool
from playhead.wire.attachments import media_at, result_of
from playhead.wire.values import obj, objects, other, shallow, text, word

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}
_TOOL_KINDS: dict[str, Literal["function", "text", "built_in"]] = {"function": "function", "custom": "text"}


def role_of(value: Any) -> Role:
    return _ROLES.get(text(value), "user")


def read_content(content: Any) -> list[Part]:
    if content is None or isinstance(content, str):
        return [TextPart(content)] if content else []
    return [_read_block(block) for block in (content if isinstance(content, list) else [content])]


def _read_block(value: Any) -> Part:
    block = obj(value)
    match block.get("type"):
        case "text" | "input_text" | "output_text":
            return TextPart(text(block.get("text")))
        case "refusal":
            return RefusalPart(text(block.get("refusal")))
        case "thinking":  # Mistral's, whose text is a list of blocks
            return ThinkingPart(_joined_text(block.get("thinking")))
        case "image_url" | "input_image":
            image = block.get("image_url")
            return media_at("image", obj(image).get("url") or image or block.get("file_id"))
        case "input_audio":
            audio = obj(block.get("input_audio"))
            return MediaPart(f"audio/{text(audio.get('format'))}", data=word(audio.get("data")))
        case "file" | "input_file":
            file = obj(block.get("file")) or block
            return media_at("file", file.get("file_data") or file.get("file_url") or file.get("file_id"))
    return TextPart(value) if isinstance(value, str) else other(value)


def _joined_text(content: Any) -> str:
    blocks = content if isinstance(content, list) else [content]
    return "".join(text(block) or text(obj(block).get("text")) for block in blocks)


def read_result(call_id: Any, content: Any, name: Any = None, is_error: bool = False) -> Message:
    return Message("tool", (result_of(call_id, read_content(content), name, is_error),))


def read_tool(value: Any) -> list[Tool]:
    tool = obj(value)
    if tool.get("type") == "namespace":
        members = (read for member in objects(shallow(tool.get("tools"))) for read in read_tool(member))
        return [replace(member, namespace=word(tool.get("name"))) for member in members]
    inner = obj(tool.get("function")) or obj(tool.get("custom")) or tool
    name, kind = text(inner.get("name")) or text(tool.get("type")), text(tool.get("type")) or "function"
    description, parameters = text(inner.get("description")), shallow(inner.get("parameters"))
    deferred = tool.get("defer_loading") is True
    return [Tool(name, description, parameters, _TOOL_KINDS.get(kind, "built_in"), deferred)] if name else []
