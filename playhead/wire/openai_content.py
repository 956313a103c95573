"""The content blocks and tool definitions that Chat Completions and Responses share."""

from typing import Any

from playhead.schemas.messages import Media, Message, Part, Refusal, Role, Text, Thinking, Tool, ToolResult
from playhead.wire.values import as_text, media, obj, other, shallow, text, word

_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "assistant": "assistant"}


def role_of(value: Any) -> Role:
    return _ROLES.get(text(value), "user")


def read_content(content: Any) -> list[Part]:
    if content is None or isinstance(content, str):
        return [Text(content)] if content else []
    return [_read_block(block) for block in (content if isinstance(content, list) else [content])]


def _read_block(value: Any) -> Part:
    block = obj(value)
    match block.get("type"):
        case "text" | "input_text" | "output_text":
            return Text(text(block.get("text")))
        case "refusal":
            return Refusal(text(block.get("refusal")))
        case "thinking":  # Mistral's, whose text is a list of blocks
            return Thinking(Message("assistant", tuple(_flat(block.get("thinking")))).text)
        case "image_url" | "input_image":
            image = block.get("image_url")
            return media("image", obj(image).get("url") or image or block.get("file_id"))
        case "input_audio":
            audio = obj(block.get("input_audio"))
            return Media(f"audio/{text(audio.get('format'))}", data=word(audio.get("data")))
        case "file" | "input_file":
            file = obj(block.get("file")) or block
            return media("file", file.get("file_data") or file.get("file_url") or file.get("file_id"))
    return Text(value) if isinstance(value, str) else other(value)


def _flat(content: Any) -> list[Text]:
    blocks = content if isinstance(content, list) else [content]
    return [Text(text(block) or text(obj(block).get("text"))) for block in blocks]


def read_result(call_id: Any, content: Any, name: Any = None) -> Message:
    parts = read_content(content)
    words = [part.text if isinstance(part, Text) else as_text(getattr(part, "value", None)) for part in parts]
    attached = tuple(part for part in parts if isinstance(part, Media))
    return Message("tool", (ToolResult(word(call_id), "".join(words), word(name), media=attached),))


def read_tool(value: Any) -> list[Tool]:
    tool = obj(value)
    inner = obj(tool.get("function")) or obj(tool.get("custom")) or tool
    name = text(inner.get("name")) or text(tool.get("type"))
    return [Tool(name, text(inner.get("description")), shallow(inner.get("parameters")))] if name else []
