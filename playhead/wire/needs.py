"""What a request needs of the model that is to answer it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, OtherPart, Tool, findable_text
from playhead.schemas.pieces import cut, field_spans
from playhead.schemas.policy import Ability
from playhead.wire.apis import model_in_path, streams_by_path
from playhead.wire.attachments import is_uploaded, media_in
from playhead.wire.gemini import generation_config
from playhead.wire.prompts import PromptReader
from playhead.wire.values import Json, count, obj, text, word

_BYTES_PER_TOKEN = 4

_TOKENS_PER_MESSAGE, _TOKENS_PER_ATTACHMENT = 4, 500
_OPTIONS = (
    *("stream", "thread", "thinking", "prompt", "cachedContent", "cached_content", "container"),
    *("response_format", "text", "output_format", "output_config", "generationConfig", "generation_config"),
)
_ID = re.compile(rb'"id"\s*:\s*"([^"\\]{1,2000})"')
_MOST_IDS = 50


class Requirements(Struct, frozen=True, kw_only=True):
    abilities: tuple[Ability, ...] = ()
    input_tokens: int = 0  # an estimate, without what the provider keeps
    most_output: int | None = None
    least_output: int = 0  # Anthropic refuses a limit that does not exceed the budget for thinking
    streams: bool = False
    task: str | None = None
    state: tuple[str, str] | None = None  # the field that names something which one upstream keeps, and its id
    leaves_state: bool = False  # a later request may name the reply


def asked_model(request: Request) -> str | None:
    """It parses no message, so a call that no route takes costs little."""
    return word(_fields(request.body, ("model",)).get("model")) or model_in_path(request)


def read_needs(reader: PromptReader, api: Api, request: Request) -> Requirements:
    prompt, options = reader.read(api, request, cut(request.body)), _fields(request.body, _OPTIONS)
    attached = media_in(prompt.messages)
    abilities: list[tuple[Ability, object]] = [
        ("tools", prompt.tools or any(message.calls or message.results for message in prompt.messages)),
        ("images", any(part.media_type.startswith("image") for part in attached)),
        ("json", _wants_json(options)),
    ]
    states = {
        "thread" if api == "anthropic" else "previous_response_id": prompt.continues,
        "conversation": prompt.conversation,
        "cachedContent": options.get("cachedContent") or options.get("cached_content"),
        "prompt": obj(options.get("prompt")).get("id"),
        "container": options.get("container"),
        "item_reference": next(_references(prompt.messages), None),
        "file": next((part.url for part in attached if is_uploaded(part)), None),
    }
    tokens = [*map(tokens_in, prompt.messages), *map(_tool_tokens, prompt.tools)]
    return Requirements(
        abilities=tuple(ability for ability, is_needed in abilities if is_needed),
        input_tokens=max(tokens, default=0) if api == "openai-embeddings" else sum(tokens),
        most_output=prompt.most_output,
        least_output=(count(obj(options.get("thinking")).get("budget_tokens")) or -1) + 1,
        streams=options.get("stream") is True or streams_by_path(request),
        task=prompt.task,
        state=next(((name, text(id)) for name, id in states.items() if word(id)), None),
        leaves_state=api == "openai-responses" or bool(options.get("thread")),
    )


def state_ids_in(reply: bytes) -> list[str]:
    """Those of the reply and of its items, by which a later request may name what the provider has kept."""
    return [id.decode("utf-8", "replace") for id in list(dict.fromkeys(_ID.findall(reply)))[:_MOST_IDS]]


def tokens_in(message: Message) -> int:
    """By UTF-8 bytes, which follow tokens across scripts far better than characters do."""
    size = len(findable_text(message).encode("utf-8", "surrogatepass")) if message.size is None else message.size
    return size // _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE + _TOKENS_PER_ATTACHMENT * len(media_in([message]))


def _tool_tokens(tool: Tool) -> int:
    if tool.deferred:
        return 0
    return len(jsontext.dumps([tool.name, tool.description, tool.parameters])) // _BYTES_PER_TOKEN


def _references(messages: Iterable[Message]) -> Iterator[Any]:
    others = (part for message in messages for part in message.parts if isinstance(part, OtherPart))
    return (obj(part.value).get("id") for part in others if part.kind == "item_reference")


def _wants_json(options: Json) -> bool:
    holders = (obj(options.get(name)).get("format") for name in ("text", "output_config"))
    formats = (options.get("response_format"), options.get("output_format"), *holders)
    mime_type = generation_config(options).get("responseMimeType")
    return mime_type == "application/json" or any(text(obj(one).get("type")).startswith("json") for one in formats)


def _fields(body: bytes, names: Iterable[str]) -> Json:
    if (spans := field_spans(body)) is None:
        return obj(jsontext.loads_or_none(body))
    return {name: jsontext.loads_or_none(body[slice(*spans[name])]) for name in names if name in spans}
