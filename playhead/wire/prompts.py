"""Reads requests. A piece is parsed once, so the work per call follows what is new in it."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, Tool
from playhead.schemas.pieces import SplitBody, interleave
from playhead.wire.apis import DIALECTS, model_in_path
from playhead.wire.dialect import ItemReader, Prompt
from playhead.wire.openai_responses import without_hosted_results
from playhead.wire.options import OPTIONS, end_user, forces_a_tool, has_hidden_tools, most_output, needs_a_tool
from playhead.wire.values import obj, word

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
