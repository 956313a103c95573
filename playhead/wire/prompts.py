"""Reads requests. A piece is parsed once, so the work per call follows what is new in it."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, Tool
from playhead.schemas.pieces import Cut, interleave
from playhead.wire.apis import DIALECTS, model_in_path
from playhead.wire.dialect import ItemReader, Prompt
from playhead.wire.options import OPTIONS, forces_a_tool, has_hidden_tools, most_output, needs_a_tool
from playhead.wire.values import obj, word

_CACHE_BYTES = 32 * 2**20
_ENTRY_OVERHEAD = 500
_MARK = "\0"

Items = Sequence[Message | Tool]


class PromptReader:
    def __init__(self, is_bounded: bool = True) -> None:
        """One that is not bounded keeps all that it has read. It is for a recording that is in memory anyway."""
        self._room = _CACHE_BYTES if is_bounded else math.inf
        self._cache: OrderedDict[tuple[ItemReader, bytes], tuple[Items, int]] = OrderedDict()
        self._cached_bytes = 0

    def read(self, api: Api, request: Request, body: Cut) -> Prompt:
        # The outline is the body with each piece replaced by a mark that holds its number.
        marks = [b'"\\u0000%d"' % index for index in range(len(body.pieces))]
        numbers = {f"{_MARK}{index}": index for index in range(len(marks))}

        def resolved(value: Any) -> Any:
            is_mark = isinstance(value, str) and value in numbers
            return jsontext.loads_or_none(body.pieces[numbers[value]]) if is_mark else value

        outline = obj(resolved(jsontext.loads_or_none(interleave(body.gaps, marks))))
        found: list[Message | Tool] = []
        by_piece: dict[bytes, Items] = {}
        for name, read_item in DIALECTS[api].fields.items():
            field = outline.get(name)
            for value in field if isinstance(field, list) else [field]:
                if isinstance(value, str) and (index := numbers.get(value)) is not None:
                    read = by_piece[body.hashes[index]] = self._piece(read_item, body.hashes[index], body.pieces[index])
                else:
                    read = read_each(read_item, value)
                found += read
        conversation = resolved(outline.get("conversation"))
        thread = obj(resolved(outline.get("thread")))
        messages = tuple(item for item in found if isinstance(item, Message))
        tools = tuple(item for item in found if isinstance(item, Tool))
        options = {name: resolved(outline[name]) for name in outline.keys() & OPTIONS}
        return Prompt(
            model=word(resolved(outline.get("model"))) or model_in_path(request),
            messages=messages,
            tools=tools,
            continues=word(resolved(outline.get("previous_response_id"))) or word(thread.get("previous_message_id")),
            conversation=word(conversation) or word(obj(conversation).get("id")),
            most_output=most_output(options),
            needs_a_tool=needs_a_tool(options),
            forces_a_tool=forces_a_tool(options, len(tools)),
            hidden_tools=bool(thread) or has_hidden_tools(options),
            by_piece=by_piece,
        )

    def _piece(self, read_item: ItemReader, digest: bytes, piece: bytes) -> Items:
        key = read_item, digest
        if known := self._cache.get(key):
            self._cache.move_to_end(key)
            return known[0]
        read, size = read_each(read_item, jsontext.loads_or_none(piece)), len(piece) + _ENTRY_OVERHEAD
        if size < self._room / 4:
            self._cache[key] = read, size
            self._cached_bytes += size
        while self._cached_bytes > self._room:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return read


def read_each(read_item: ItemReader, value: Any) -> Items:
    return [item for element in (value if isinstance(value, list) else [value]) for item in read_item(element)]
