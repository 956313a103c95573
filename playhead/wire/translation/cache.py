"""Rebuilds the history that a provider keeps, for a backend that does not have it."""

from typing import Any, NamedTuple

from playhead.formats.pieces import SplitBody, cut
from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.messages import Message
from playhead.wire.providers.base import RequestChanges
from playhead.wire.providers.openai_responses import read_item
from playhead.wire.responses import events_in, is_stream, read_reply
from playhead.wire.translation.edits import history_in, items_of, with_history
from playhead.wire.values import Json, obj, objects, text, word

_POINTERS = ("previous_response_id", "conversation", "thread")
_OF_A_THREAD = ("system", "tools")  # a thread keeps these too


class UnknownHistoryError(Exception):
    """The request goes on from something that was never seen. Its text says what."""


class _CachedTurn(NamedTuple):
    body: SplitBody
    said: Message
    before: "_CachedTurn | None"
    is_whole: bool  # all that came before it is known


def pointer_in(api: Api, body: Json) -> str | None:
    """The id of the reply or the conversation that a request goes on from."""
    if api == "anthropic":
        return word(obj(body.get("thread")).get("previous_message_id"))
    return (word(body.get("previous_response_id")) or _conversation(body)) if api == "openai-responses" else None


def _conversation(body: Json) -> str | None:
    return word(body.get("conversation")) or word(obj(body.get("conversation")).get("id"))


class HistoryCache:
    def __init__(self) -> None:
        self._turns: dict[str, _CachedTurn] = {}
        self._items: dict[str, Json] = {}
        self._pieces: dict[bytes, bytes] = {}

    def learn(self, api: Api, request: bytes, reply: bytes) -> None:
        if api != "openai-responses" and not (api == "anthropic" and b'"thread"' in request):
            return
        asked, read = obj(jsontext.loads_or_none(request)), read_reply(api, reply)
        if read.error or not read.complete:
            return
        before, body = self._turns.get(pointer_in(api, asked) or ""), cut(request)
        is_whole = before.is_whole if before else not pointer_in(api, asked) or bool(_conversation(asked))
        shared = tuple(self._pieces.setdefault(piece, piece) for piece in body.pieces)  # a long run repeats most
        turn = _CachedTurn(SplitBody(body.gaps, shared, body.hashes), read.message, before, is_whole)
        if read.id:
            self._turns[read.id] = turn
        if conversation := _conversation(asked):
            self._turns[conversation] = turn
        documents = [obj(obj(one).get("response")) for one, _ in events_in(reply)] if is_stream(reply) else []
        for document in documents or [obj(jsontext.loads_or_none(reply))]:
            self._items |= {text(item.get("id")): item for item in objects(document.get("output"))}

    def as_it_stands(self, api: Api, request: SplitBody) -> "HistoryCache":
        """A copy with only what this request needs, which later turns of its conversation do not change."""
        view = HistoryCache()
        view._items = self._items
        if self._turns and (pointer := pointer_in(api, obj(jsontext.loads_or_none(request.join())))) in self._turns:
            view._turns[pointer] = self._turns[pointer]
        return view

    def rebuilt(self, api: Api, body: Json, changes: RequestChanges) -> Json:
        """The request with its whole history, so that it needs no state of the provider's. Raises NotKeptError."""
        if api == "gemini" and (body.get("cachedContent") or body.get("cached_content")):
            raise UnknownHistoryError("its cachedContent is held by Gemini, and is not in the recording")
        if api not in ("openai-responses", "anthropic"):
            return body
        pointer, history, kept = pointer_in(api, body), history_in(api, body), dict[str, Any]()
        turn = self._turns.get(pointer or "")
        if pointer and not (turn.is_whole if turn else _conversation(body)):
            raise UnknownHistoryError(f"it goes on from {pointer[:100]}, whose history is not in the recording")
        if pointer and not turn:
            changes.dropped("whatever the conversation held before the recording began")
        earlier: list[list[Any]] = []
        while turn:
            asked = obj(jsontext.loads_or_none(turn.body.join()))
            earlier.append([*history_in(api, asked), *items_of(api, asked, [turn.said])])
            kept = {name: asked[name] for name in _OF_A_THREAD if name in asked and api == "anthropic"} | kept
            turn = turn.before
        whole = [item for part in (*reversed(earlier), history) for given in part for item in self._resolved(given)]
        if whole != history:
            changes.adapted("the history that the provider kept is rebuilt from the recording")
            body = with_history(api, kept | body, whole)
        return {name: value for name, value in body.items() if name not in _POINTERS}

    def _resolved(self, item: Any) -> list[Any]:
        if obj(item).get("type") != "item_reference":
            return [item]
        if not (found := self._items.get(id := text(item.get("id")))):
            raise UnknownHistoryError(f"it names the item {id[:100]}, which is not in the recording")
        return items_of("openai-responses", {}, read_item(found))
