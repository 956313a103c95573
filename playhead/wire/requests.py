"""Parses requests: their messages and tools, and what they need from the model that answers them."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from msgspec import Struct
from msgspec.structs import replace

from playhead.formats.pieces import SplitBody, interleave, split_body
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Api, MediaPart, Message, OtherPart, Tool, searchable_text
from playhead.schemas.settings import Ability
from playhead.wire.neutral import Prompt
from playhead.wire.options import (
    find_cached_content,
    read_fields,
    wants_json,
)
from playhead.wire.providers.base import ItemParser, Provider, parse_items
from playhead.wire.providers.registry import detect_api, get_provider
from playhead.wire.values import Json, as_dict, find_media, first_count, is_uploaded, optional_str, wrap_in_list

_CACHE_BYTES = 48 * 2**20
_CACHE_ENTRY_OVERHEAD = 500  # bytes
_MAX_CACHED_PLACEHOLDERS = 250

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_ATTACHMENT = 500
_REQUIREMENT_FIELDS = (
    *("stream", "thread", "thinking", "prompt", "cachedContent", "cached_content", "container", "outputConfig"),
    *("response_format", "format", "text", "output_format", "output_config", "generationConfig", "generation_config"),
)
_ID_FIELD = re.compile(rb'"id"\s*:\s*"([^"\\]{1,2000})"')
_MAX_STATE_IDS = 50

_Items = Sequence[Message | Tool]
_Generation = defaultdict[ItemParser, dict[bytes, _Items]]  # parsed pieces, by parser and hash


class PromptReader:
    """Parses requests, and caches each piece, so that the work per call depends only on what is new in it.

    A piece is a separately stored part of a body, such as one message. The cache has two generations and does not track
    the order of use, so a long history can be looked up without a loop in Python.
    """

    def __init__(self, is_bounded: bool = True) -> None:
        """Create a reader.

        An unbounded reader never evicts a piece, which suits a recording that is in memory anyway.
        """
        self._generation_limit = _CACHE_BYTES // 2 if is_bounded else math.inf
        self._young: _Generation = defaultdict(dict)
        self._old: _Generation = defaultdict(dict)
        self._young_bytes = 0

    def read(self, api: Api, request: Request, body: SplitBody) -> Prompt:
        provider = get_provider(api)
        outline = _BodyOutline(body)
        items: list[Message | Tool] = []
        by_piece: dict[bytes, _Items] = {}
        for name, parser in provider.prompt_fields.items():
            values = wrap_in_list(outline.fields.get(name))
            if span := outline.find_pieces(values):
                hashes = body.hashes[span]
                parsed = self._parse_pieces(parser, hashes, body.pieces[span])
                by_piece.update(zip(hashes, parsed, strict=True))
                items += itertools.chain.from_iterable(parsed)
            else:
                for value in values:
                    items += parse_items(parser, value)

        messages = tuple([item for item in items if isinstance(item, Message)])
        tools = tuple([item for item in items if isinstance(item, Tool)])
        options = {
            name: outline.resolve(value) for name, value in outline.fields.items() if name in provider.option_fields
        }
        return replace(provider.build_prompt(request, options, messages, tools), by_piece=by_piece)

    def _parse_pieces(self, parser: ItemParser, hashes: Sequence[bytes], pieces: Sequence[bytes]) -> list[_Items]:
        """Look up all the pieces at once, and visit only the few that are missing."""
        parsed = list(map(self._young[parser].get, hashes))
        index = -1
        for _ in range(parsed.count(None)):
            index = parsed.index(None, index + 1)
            parsed[index] = self._parse_piece(parser, hashes[index], pieces[index])
        return cast(list[_Items], parsed)

    def _parse_piece(self, parser: ItemParser, piece_hash: bytes, piece: bytes) -> _Items:
        items = self._young[parser].get(piece_hash)  # The same request may have had this piece already.
        if items is not None:
            return items
        items = self._old[parser].pop(piece_hash, None)
        if items is None:
            items = parse_items(parser, jsontext.loads_or_none(piece))

        size = len(piece) + _CACHE_ENTRY_OVERHEAD
        if size >= self._generation_limit / 2:
            return items
        if self._young_bytes + size > self._generation_limit:
            self._old = self._young
            self._young = defaultdict(dict)
            self._young_bytes = 0
        self._young[parser][piece_hash] = items
        self._young_bytes += size
        return items


class _Placeholders(NamedTuple):
    """The strings that stand for a body's pieces: a NUL and the piece's number."""

    encoded: list[bytes]
    numbers: dict[str, int]


def _build_placeholders(count: int) -> _Placeholders:
    return _Placeholders(
        encoded=[b'"\\u0000%d"' % number for number in range(count)],
        numbers={f"\0{number}": number for number in range(count)},
    )


_cached_placeholders = functools.cache(_build_placeholders)


class _BodyOutline:
    """A body with each of its pieces replaced by a placeholder, which makes it cheap to parse."""

    def __init__(self, body: SplitBody) -> None:
        self._pieces = body.pieces
        if len(body.pieces) <= _MAX_CACHED_PLACEHOLDERS:
            placeholders = _cached_placeholders(len(body.pieces))
        else:
            placeholders = _build_placeholders(len(body.pieces))
        self._numbers = placeholders.numbers
        self.fields = as_dict(self.resolve(jsontext.loads_or_none(interleave(body.gaps, placeholders.encoded))))

    def resolve(self, value: Any) -> Any:
        """Parse the piece that a placeholder stands for. Any other value is returned as it is."""
        if isinstance(value, str) and value in self._numbers:
            return jsontext.loads_or_none(self._pieces[self._numbers[value]])
        return value

    def find_pieces(self, values: list[Any]) -> slice | None:
        """Return the range of pieces that a list of placeholders stands for. Either all elements of a list are
        placeholders or none are, so only the first is checked.
        """
        if not values or not isinstance(values[0], str) or values[0] not in self._numbers:
            return None
        first = self._numbers[values[0]]
        return slice(first, first + len(values))


class ProviderState(NamedTuple):
    """Something that one upstream keeps and that a request names, such as an earlier response or an uploaded file."""

    field: str
    id: str


class Requirements(Struct, frozen=True, kw_only=True):
    """What a request needs from the model that answers it."""

    abilities: tuple[Ability, ...] = ()
    input_tokens: int = 0
    """The estimated input tokens, without any history that the provider keeps."""
    max_output_tokens: int | None = None
    min_output_tokens: int = 0
    """The lowest valid output limit. Anthropic requires the limit to exceed the thinking budget."""
    streams: bool = False
    prompt: Prompt | None = None
    state: ProviderState | None = None
    leaves_state: bool = False
    """Whether a later request may name the response."""


def read_requested_model(request: Request) -> str | None:
    """Return the model that a request names.

    No message is parsed, so this is cheap for a call that matches no route.
    """
    if model := optional_str(read_fields(request.body, ("model",)).get("model")):
        return model
    return get_provider(detect_api(request)).model_in_path(request)


def read_requirements(reader: PromptReader, api: Api, request: Request) -> Requirements:
    provider = get_provider(api)
    prompt = reader.read(api, request, split_body(request.body))
    options = read_fields(request.body, _REQUIREMENT_FIELDS)
    attachments = find_media(prompt.messages)

    sizes = [*map(estimate_tokens, prompt.messages), *map(_estimate_tool_tokens, prompt.tools)]
    # Each input of an embedding call has the model's context to itself.
    input_tokens = max(sizes, default=0) if provider.is_embedding else sum(sizes)
    thinking_budget = first_count(as_dict(options.get("thinking")).get("budget_tokens"))
    return Requirements(
        abilities=_find_abilities(prompt, options, attachments),
        input_tokens=input_tokens,
        max_output_tokens=prompt.max_output_tokens,
        min_output_tokens=thinking_budget + 1 if thinking_budget else 0,
        streams=provider.asks_for_stream(request, options),
        prompt=prompt,
        state=_find_state(provider, prompt, options, attachments),
        leaves_state=provider.stores_every_response or bool(options.get("thread")),
    )


def _find_abilities(prompt: Prompt, options: Json, attachments: list[MediaPart]) -> tuple[Ability, ...]:
    abilities: list[Ability] = []
    if prompt.tools or any(message.calls or message.results for message in prompt.messages):
        abilities.append("tools")
    if any(media.media_type.startswith("image") for media in attachments):
        abilities.append("images")
    if wants_json(options):
        abilities.append("json")
    return tuple(abilities)


def _find_state(
    provider: Provider, prompt: Prompt, options: Json, attachments: list[MediaPart]
) -> ProviderState | None:
    values = {
        provider.continuation_field: prompt.continues,
        "conversation": prompt.conversation,
        "cachedContent": find_cached_content(options),
        "prompt": as_dict(options.get("prompt")).get("id"),
        "container": options.get("container"),
        "item_reference": _find_item_reference(prompt.messages),
        "file": next((media.url for media in attachments if is_uploaded(media)), None),
    }
    for field, value in values.items():
        if state_id := optional_str(value):
            return ProviderState(field, state_id)
    return None


def _find_item_reference(messages: Sequence[Message]) -> object:
    for message in messages:
        for part in message.parts:
            if isinstance(part, OtherPart) and part.kind == "item_reference":
                return as_dict(part.value).get("id")
    return None


def find_state_ids(response_body: bytes) -> list[str]:
    """List the ids of a response and its items, by which a later request may name what the provider has kept."""
    unique_ids = list(dict.fromkeys(_ID_FIELD.findall(response_body)))
    return [state_id.decode("utf-8", "replace") for state_id in unique_ids[:_MAX_STATE_IDS]]


def estimate_tokens(message: Message) -> int:
    """Estimate a message's tokens from its UTF-8 bytes, which predict tokens better than characters do across writing
    systems.
    """
    size = message.size
    if size is None:
        size = len(searchable_text(message).encode("utf-8", "surrogatepass"))
    return size // _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE + _TOKENS_PER_ATTACHMENT * len(find_media([message]))


def _estimate_tool_tokens(tool: Tool) -> int:
    if tool.deferred:
        return 0
    return len(jsontext.dumps([tool.name, tool.description, tool.parameters])) // _BYTES_PER_TOKEN
