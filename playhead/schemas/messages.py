"""The neutral message and tool, which the requests and responses of every API are parsed into."""

import functools
import hashlib
import json
from typing import Any, Literal

from msgspec import Struct

from playhead.schemas.jsontext import canonical

Api = str
"""A name such as `openai-chat`. The names are those in `wire.providers.registry.PROVIDERS`, so that adding an API needs
no change here. `config.validate` refuses settings that use any other."""


Role = Literal["system", "user", "assistant", "tool"]
ToolKind = Literal["function", "text", "built_in"]

_COMPACTION_KINDS = ("compaction", "compaction_summary")


class TextPart(Struct, frozen=True, tag="text"):
    """Plain text."""

    text: str
    """The text."""


class ThinkingPart(Struct, frozen=True, tag="thinking"):
    """The model's reasoning."""

    text: str
    """The reasoning or its summary. It is empty if the provider keeps it hidden."""
    signature: str | None = None
    """An opaque value that the provider needs back with this reasoning, if it sent one."""


class RefusalPart(Struct, frozen=True, tag="refusal"):
    """The model's refusal to answer."""

    text: str
    """The model's explanation."""


class MediaPart(Struct, frozen=True, tag="media"):
    """An image, a sound or a file."""

    media_type: str
    """A MIME type, or a general word such as `image` if the request gives none."""
    url: str | None = None
    """Its URL or the provider's file id. It is null if the content is inline."""
    data: str | None = None
    """The content in base64, if it is inline."""


class ToolCallPart(Struct, frozen=True, tag="tool_call"):
    """A tool call that the client must run. A call that the provider runs itself is a part of the type `other`."""

    id: str | None
    """The call's id. It is null if the provider gave none."""
    name: str
    """The tool's name."""
    arguments: Any
    """The parsed arguments, or their text if that is not JSON."""
    signature: str | None = None
    """The thought signature that the provider needs back with this call, if it sent one."""
    namespace: str | None = None
    """The tool's namespace, if it has one."""


class ToolResultPart(Struct, frozen=True, tag="tool_result"):
    """What a tool returned, as the client sent it to the model."""

    call_id: str | None
    """The id of the call that it answers. It is null if the client gave none."""
    text: str
    """The result as text."""
    name: str | None = None
    """The tool's name, if the client gave it."""
    is_error: bool = False
    """Whether the client marked the result as an error."""
    media: tuple[MediaPart, ...] = ()
    """The attachments that came with it."""


class OtherPart(Struct, frozen=True, tag="other"):
    """A block that only its own API knows, kept as it came."""

    kind: str
    """The block's type in that API."""
    value: Any
    """The block itself."""

    @property
    def is_compaction(self) -> bool:
        """Whether the provider has summed up everything before this block in it."""
        return self.kind in _COMPACTION_KINDS


Part = TextPart | ThinkingPart | RefusalPart | MediaPart | ToolCallPart | ToolResultPart | OtherPart
Action = ToolCallPart | ToolResultPart | MediaPart


class MessageDigest(Struct, frozen=True):
    """What stays the same however a client echoes a message. It ignores ids, whitespace, thinking and cache marks."""

    words: bytes
    """The hash of the text, or nothing if there is no text.

    For an assistant this is the text itself. Clients split a turn in different ways, so its messages are joined first
    and hashed later.
    """
    actions: tuple[bytes, ...]
    """A hash for each of the message's `actions`."""


class Message(Struct, frozen=True, dict=True):
    """One message of a conversation, in the same form for every API."""

    role: Role
    """Who it is from: the `system` prompt, the `user`, the `assistant` (the model) or a `tool`."""
    parts: tuple[Part, ...]
    """Its content, in order."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextPart))

    @property
    def calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if isinstance(part, ToolCallPart)]

    @property
    def results(self) -> list[ToolResultPart]:
        return [part for part in self.parts if isinstance(part, ToolResultPart)]

    @property
    def compactions(self) -> list[OtherPart]:
        """The blocks in which a provider has summed up everything before them."""
        return [part for part in self.parts if isinstance(part, OtherPart) and part.is_compaction]

    @property
    def actions(self) -> list[Action]:
        """The parts other than text that identify the message."""
        if self.role == "assistant":  # Clients do not echo the images that a model made.
            return [part for part in self.parts if isinstance(part, ToolCallPart | ToolResultPart)]
        return [part for part in self.parts if isinstance(part, Action)]

    @functools.cached_property
    def size(self) -> int | None:
        """The bytes of its text, or None if it has a part whose tokens cannot be estimated from text."""
        if any(map(_has_hidden_tokens, self.parts)):
            return None
        return len(searchable_text(self).encode("utf-8", "surrogatepass"))

    @functools.cached_property
    def digest(self) -> MessageDigest:
        """Its digest. That is cached, since every later request of a conversation repeats the message."""
        actions = tuple(_hash_action(action) for action in self.actions)
        words = remove_whitespace(self.text)
        if words and self.role != "assistant":
            words = hashlib.sha256(words).digest()
        return MessageDigest(words, actions)


class Tool(Struct, frozen=True):
    """A tool that a request offers to the model."""

    name: str
    """The name by which the model calls it."""
    description: str = ""
    """What the model is told about it."""
    parameters: Any = None
    """The schema of its arguments, as the request gave it. It is null if there is none."""
    kind: ToolKind = "function"
    """A `function` takes JSON, a `text` tool takes plain text, and a `built_in` tool is defined by the provider."""
    deferred: bool = False
    """Whether the model sees it only after searching for tools."""
    namespace: str | None = None
    """Its namespace, if it has one. Tools in different namespaces may have the same name."""


def _has_hidden_tokens(part: Part) -> bool:
    if isinstance(part, ThinkingPart):
        return not part.text
    if isinstance(part, ToolResultPart):
        return bool(part.media)
    return isinstance(part, MediaPart | OtherPart)


def _hash_action(action: Action) -> bytes:
    if isinstance(action, ToolCallPart):
        description = f"call {action.name} {canonical(action.arguments)}"
    elif isinstance(action, ToolResultPart):
        description = f"result {action.text}"
    else:
        description = f"media {action.data or action.url}"
    return hashlib.sha256(remove_whitespace(description)).digest()


def remove_whitespace(text: str) -> bytes:
    """Encode a text without its spaces, tabs and line breaks."""
    return text.encode("utf-8", "surrogatepass").translate(None, b" \t\r\n")


def searchable_text(item: Message | Tool) -> str:
    """Join the `searchable_texts` of a message or a tool, one to a line."""
    return "\n".join(searchable_texts(item))


def searchable_texts(item: Message | Tool) -> list[str]:
    """List the texts that a search should find in a message or a tool."""
    if isinstance(item, Tool):
        return [item.name, item.description]
    texts = []
    for part in item.parts:
        if isinstance(part, ToolCallPart):
            texts += [part.name, json.dumps(part.arguments, ensure_ascii=False)]
        elif isinstance(part, TextPart | ThinkingPart | RefusalPart | ToolResultPart):
            texts.append(part.text)
    return texts
