"""What a request needs of the model that is to answer it.

Addresses a request to another model. In its body, every byte but the name's and a lowered limit's stays.

Reads requests. A piece is parsed once, so the work per call follows what is new in it.

The few options of a request that decide how its reply is to be judged, in each API's spelling.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast
from urllib.parse import quote, urlsplit

from msgspec import Struct

from playhead.formats.pieces import SplitBody, cut, field_spans, interleave
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, OtherPart, Tool, findable_text
from playhead.schemas.settings import Ability
from playhead.wire.providers.base import ItemReader, Prompt
from playhead.wire.providers.gemini import calling_config, generation_config
from playhead.wire.providers.openai_responses import without_hosted_results
from playhead.wire.providers.registry import DIALECTS, ENDINGS, model_in_path, streams_by_path
from playhead.wire.values import Json, count, is_uploaded, items, media_in, obj, text, word

LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STORED_SETUPS = ("prompt", "cachedContent", "cached_content", "mcp_servers")
OPTIONS = frozenset(
    {*LIMITS, *_STORED_SETUPS, "tool_choice", "function_call", "user", "safety_identifier", "metadata"}
    | {"generationConfig", "generation_config", "toolConfig", "tool_config"}
)


def most_output(options: Json) -> int | None:
    return count(*map(options.get, LIMITS), generation_config(options).get("maxOutputTokens"))


def end_user(options: Json) -> str | None:
    names = (options.get("user"), options.get("safety_identifier"), obj(options.get("metadata")).get("user_id"))
    return next(filter(None, map(word, names)), None)


def forces_a_tool(options: Json, offered: int) -> bool:
    """That is how structured output is often asked for, and then nothing is meant to answer the call."""
    choice = options.get("tool_choice") or options.get("function_call")
    if obj(choice).get("name") or obj(obj(choice).get("function")).get("name"):
        return True
    allowed = items(calling_config(options).get("allowedFunctionNames"))
    return needs_a_tool(options) and (len(allowed) or offered) == 1


def needs_a_tool(options: Json) -> bool:
    choice = options.get("tool_choice")
    mode = calling_config(options).get("mode")
    return (obj(choice).get("type") or choice) in ("required", "any") or mode in ("ANY", "any", 2)


def has_hidden_tools(options: Json) -> bool:
    return any(map(options.get, _STORED_SETUPS))


_CACHE_BYTES = 48 * 2**20
_ENTRY_OVERHEAD = 500
_MOST_KEPT_MARKS = 250

Items = Sequence[Message | Tool]
_Cache = defaultdict[ItemReader, dict[bytes, Items]]


class PromptReader:
    def __init__(self, is_bounded: bool = True) -> None:
        """One that is not bounded keeps all that it has read. It is for a recording that is in memory anyway."""
        self._room = _CACHE_BYTES // 2 if is_bounded else math.inf
        # Two generations, and no order of use: a history is then looked up with no loop in Python.
        self._young: _Cache = defaultdict(dict)
        self._old: _Cache = defaultdict(dict)
        self._young_bytes = 0

    def read(self, api: Api, request: Request, body: SplitBody) -> Prompt:
        # The outline is the body with each piece replaced by a mark that holds its number.
        marks, numbers = _marks(len(body.pieces))

        def resolved(value: Any) -> Any:
            is_mark = isinstance(value, str) and value in numbers
            return jsontext.loads_or_none(body.pieces[numbers[value]]) if is_mark else value

        outline = obj(resolved(jsontext.loads_or_none(interleave(body.gaps, marks))))
        found: list[Message | Tool] = []
        by_piece: dict[bytes, Items] = {}
        for name, read_item in DIALECTS[api].fields.items():
            values = field if isinstance(field := outline.get(name), list) else [field]
            if values and isinstance(values[0], str) and (first := numbers.get(values[0])) is not None:
                hashes = body.hashes[first : first + len(values)]  # a list is cut at all its elements, or at none
                read = self._pieces(read_item, hashes, body.pieces[first : first + len(values)])
                by_piece.update(zip(hashes, read, strict=True))
                found += itertools.chain.from_iterable(read)
            else:
                found += (item for value in values for item in read_each(read_item, value))
        conversation = resolved(outline.get("conversation"))
        thread = obj(resolved(outline.get("thread")))
        messages = tuple([item for item in found if isinstance(item, Message)])
        tools = tuple([item for item in found if isinstance(item, Tool)])
        if api == "openai-responses" and any(tool.name == "shell" for tool in tools):
            messages = without_hosted_results(messages)
        options = {name: resolved(outline[name]) for name in outline.keys() & OPTIONS}
        return Prompt(
            model=word(resolved(outline.get("model"))) or model_in_path(request),
            messages=messages,
            tools=tools,
            continues=word(resolved(outline.get("previous_response_id"))) or word(thread.get("previous_message_id")),
            conversation=word(conversation) or word(obj(conversation).get("id")),
            user=end_user(options),
            most_output=most_output(options),
            needs_a_tool=needs_a_tool(options),
            forces_a_tool=forces_a_tool(options, len(tools)),
            hidden_tools=bool(thread) or has_hidden_tools(options),
            by_piece=by_piece,
        )

    def _pieces(self, read_item: ItemReader, hashes: Sequence[bytes], pieces: Sequence[bytes]) -> list[Items]:
        read = list(map(self._young[read_item].get, hashes))
        at = -1
        for _ in range(read.count(None)):
            at = read.index(None, at + 1)
            read[at] = self._piece(read_item, hashes[at], pieces[at])
        return cast(list[Items], read)

    def _piece(self, read_item: ItemReader, hash: bytes, piece: bytes) -> Items:
        if (read := self._young[read_item].get(hash)) is not None:
            return read
        if (read := self._old[read_item].pop(hash, None)) is None:
            read = read_each(read_item, jsontext.loads_or_none(piece))
        if (size := len(piece) + _ENTRY_OVERHEAD) < self._room / 2:
            if self._young_bytes + size > self._room:
                self._old, self._young, self._young_bytes = self._young, defaultdict(dict), 0
            self._young[read_item][hash] = read
            self._young_bytes += size
        return read


def _marks(count: int) -> tuple[list[bytes], dict[str, int]]:
    """So many marks in JSON, and the number of each as it reads."""
    return (_kept_marks if count <= _MOST_KEPT_MARKS else _made_marks)(count)


def _made_marks(count: int) -> tuple[list[bytes], dict[str, int]]:
    return [b'"\\u0000%d"' % index for index in range(count)], {f"\0{index}": index for index in range(count)}


_kept_marks = functools.cache(_made_marks)


def read_each(read_item: ItemReader, value: Any) -> Items:
    return [item for element in (value if isinstance(value, list) else [value]) for item in read_item(element)]


_ON_VERTEX = re.compile(r"(?::|%3A)(?:streamR|r)awPredict/?(?:\?|$)", re.IGNORECASE)
_GOOGLE_MODEL = re.compile(r"/(?:models|tunedModels|endpoints)/.+(?::|%3[Aa])(\w+)/?$")
_DEPLOYMENT = re.compile(r"(?<=/deployments/)[^/]+(?=/)")
_VERSION = re.compile(r"/v\d\w*(?=/)")


def is_vertex_form(path: str) -> bool:
    """Anthropic's API as Vertex AI takes it, with a body that no other host does."""
    return bool(_ON_VERTEX.search(path))


def is_editable(body: bytes) -> bool:
    return field_spans(body) is not None or isinstance(jsontext.loads_or_none(body), dict)


def path_for(api: Api, path: str, model: str, other_base: str | None) -> str:
    """`other_base` is the base URL of an upstream that the caller did not name, where its prefixes mean nothing."""
    place, mark, query = path.partition("?")
    name, google = quote(model.removeprefix("models/"), safe="/@"), _GOOGLE_MODEL.search(place)
    name = name.replace("/", "%2F") if ".." in name.split("/") else name  # it must not lead out of its place
    ending = f"/models/{name}:{google[1]}" if google else ""
    if other_base is None:
        place = place[: google.start()] + ending if google else _DEPLOYMENT.sub(quote(model, safe=""), place)
        return place + mark + query
    base = urlsplit(other_base).path.rstrip("/")
    version = found[0] if (found := _VERSION.match(place)) else ""
    if api == "gemini":
        is_complete = re.search(r"/v\d\w*$|/publishers/google$", base)
        place = ending if is_complete else ("/v1beta" if "/projects/" in place else version or "/v1beta") + ending
    else:
        place = ("" if base or api == "anthropic" else version) + ENDINGS[api][0]
    kept = "&".join(pair for pair in query.split("&") if pair and not pair.startswith("api-version="))
    return place + "?" * bool(kept) + kept


def body_for(body: bytes, model: str, output_limit: int | None, must_name: bool) -> bytes:
    """Unless `must_name`, a body that has no model gets none, since its path names it."""

    def lowered(value: bytes) -> bytes:
        is_over = output_limit is not None and (count(jsontext.loads_or_none(value)) or 0) > output_limit
        return b"%d" % (output_limit or 0) if is_over else value

    def lowered_within(value: bytes) -> bytes:
        return _edited(value, dict.fromkeys(("maxOutputTokens", "max_output_tokens"), lowered))

    def renamed(value: bytes) -> bytes:
        return value if jsontext.loads_or_none(value) == model else jsontext.dumps(model)

    edits: dict[str, Callable[[bytes], bytes]] = {"model": renamed}
    if output_limit is not None:
        edits |= dict.fromkeys(LIMITS, lowered)
        edits |= dict.fromkeys(("generationConfig", "generation_config"), lowered_within)
    body = _edited(body, edits)
    if must_name and "model" not in (spans := field_spans(body) or {}):
        return body.replace(b"{", b'{"model":%b%b' % (jsontext.dumps(model), b"," * bool(spans)), 1)
    return body


def _edited(body: bytes, edits: Mapping[str, Callable[[bytes], bytes]]) -> bytes:
    if (spans := field_spans(body)) is None:
        # Which of two models an upstream would take is anyone's guess, so such a body is written anew.
        if not isinstance(value := jsontext.loads_or_none(body), dict):
            return body
        spans = field_spans(body := jsontext.dumps(value)) or {}
    parts, at = [], 0
    for name, (start, end) in spans.items():
        if name in edits:
            parts += [body[at:start], edits[name](body[start:end])]
            at = end
    return b"".join([*parts, body[at:]])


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
