"""The neutral message: what every API's requests and replies are read into."""

import functools
import hashlib
import json
from typing import Any, Literal

from msgspec import Struct

from playhead.schemas.jsontext import canonical

Role = Literal["system", "user", "assistant", "tool"]

_COMPACTIONS = ("compaction", "compaction_summary")


class TextPart(Struct, frozen=True, tag="text"):
    text: str


class ThinkingPart(Struct, frozen=True, tag="thinking"):
    text: str  # empty when the provider keeps it hidden
    signature: str | None = None


class RefusalPart(Struct, frozen=True, tag="refusal"):
    text: str


class MediaPart(Struct, frozen=True, tag="media"):
    media_type: str
    url: str | None = None  # or a provider's file id
    data: str | None = None  # base64


class ToolCallPart(Struct, frozen=True, tag="tool_call"):
    """A call that the client must run. Those that the provider runs itself are `OtherPart`."""

    id: str | None
    name: str
    arguments: Any  # the text as sent, when it is not JSON
    signature: str | None = None
    namespace: str | None = None


class ToolResultPart(Struct, frozen=True, tag="tool_result"):
    call_id: str | None
    text: str
    name: str | None = None
    is_error: bool = False
    media: tuple[MediaPart, ...] = ()


class OtherPart(Struct, frozen=True, tag="other"):
    """A block that has no neutral form, kept as it came."""

    kind: str
    value: Any


Part = TextPart | ThinkingPart | RefusalPart | MediaPart | ToolCallPart | ToolResultPart | OtherPart


class MessageDigest(Struct, frozen=True):
    """What is left of a message however a client echoes it: no ids, whitespace, thinking or cache marks."""

    words: bytes
    actions: tuple[bytes, ...]  # a digest for each of the message's `actions`


class Message(Struct, frozen=True, dict=True):
    role: Role
    parts: tuple[Part, ...]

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
        """The blocks in which a provider has summed up all that came before them."""
        return [part for part in self.parts if isinstance(part, OtherPart) and part.kind in _COMPACTIONS]

    @property
    def actions(self) -> list[ToolCallPart | ToolResultPart | MediaPart]:
        """What counts beside its words. Clients do not echo the images that a model made."""
        return [
            part
            for part in self.parts
            if isinstance(part, ToolCallPart | ToolResultPart)
            or (isinstance(part, MediaPart) and self.role != "assistant")
        ]

    @functools.cached_property
    def size(self) -> int | None:
        """The bytes of its text, or None if it has a part whose tokens no text stands for."""
        for part in self.parts:
            is_hidden = isinstance(part, ThinkingPart) and not part.text
            if (
                is_hidden
                or isinstance(part, MediaPart | OtherPart)
                or (isinstance(part, ToolResultPart) and part.media)
            ):
                return None
        return len(findable_text(self).encode("utf-8", "surrogatepass"))

    @functools.cached_property
    def gist(self) -> MessageDigest:
        """Kept on the message, since a history repeats it in every later request."""
        actions = []
        for part in self.actions:
            if isinstance(part, ToolCallPart):
                actions.append(f"call {part.name} {canonical(part.arguments)}")
            elif isinstance(part, ToolResultPart):
                actions.append(f"result {part.text}")
            else:
                actions.append(f"media {part.data or part.url}")
        digests = tuple(hashlib.sha256(squeezed(action)).digest() for action in actions)
        words = squeezed(self.text)
        # An assistant's words are joined with its neighbours' before they are hashed: echoes split a turn differently.
        return MessageDigest(
            words if self.role == "assistant" else hashlib.sha256(words).digest() * bool(words), digests
        )


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: Any = None
    kind: Literal["function", "text", "built_in"] = "function"  # text: its input is not JSON
    deferred: bool = False  # the model is shown it only after a search
    namespace: str | None = None  # tools in two namespaces may have the same name


def squeezed(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass").translate(None, b" \t\r\n")


def findable_text(item: Message | Tool) -> str:
    return "\n".join(findable_texts(item))


def findable_texts(item: Message | Tool) -> list[str]:
    """What a search should find in a message or a tool."""
    if isinstance(item, Tool):
        return [item.name, item.description]
    lines = []
    for part in item.parts:
        if isinstance(part, ToolCallPart):
            lines += [part.name, json.dumps(part.arguments, ensure_ascii=False)]
        elif isinstance(part, TextPart | ThinkingPart | RefusalPart | ToolResultPart):
            lines.append(part.text)
    return lines
