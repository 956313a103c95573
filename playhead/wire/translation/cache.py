"""Rebuilds the history that a provider keeps, so that a request can go to a backend that does not have that history."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from playhead.formats.pieces import SplitBody, split_body
from playhead.schemas.messages import Api, Message
from playhead.wire.neutral import RequestChanges
from playhead.wire.options import find_conversation_id
from playhead.wire.providers.registry import get_provider, get_translation
from playhead.wire.responses import parse_response, split_documents
from playhead.wire.streams import is_stream
from playhead.wire.translation.base import Translation
from playhead.wire.values import Json, as_dict, as_dicts, as_str, load_object, without_keys

_HISTORY_ID_FIELDS = ("previous_response_id", "previous_interaction_id", "conversation", "thread")


class UnknownHistoryError(Exception):
    """The request continues from something that is not in the recording. The message says what."""


class _CachedTurn(NamedTuple):
    """One request and the model's answer to it."""

    request: SplitBody
    output: Message
    previous: "_CachedTurn | None"
    has_whole_history: bool


class HistoryCache:
    """Remembers the turns that a provider keeps, by the ids that later requests use for them."""

    def __init__(self) -> None:
        self._turns: dict[str, _CachedTurn] = {}
        self._output_items: dict[str, Json] = {}
        self._pieces: dict[bytes, bytes] = {}

    def learn(self, api: Api, request_body: bytes, response_body: bytes) -> None:
        """Remember a call, if a later request may continue from it."""
        provider = get_provider(api)
        if not provider.may_store_response(request_body):
            return
        response = parse_response(api, response_body)
        if response.error or not response.complete:
            return

        request = load_object(request_body)
        history_id = provider.find_history_id(request)
        conversation_id = find_conversation_id(request)
        previous = self._turns.get(history_id or "")
        if previous:
            has_whole_history = previous.has_whole_history
        else:  # A conversation that is seen for the first time counts as new.
            has_whole_history = history_id is None or conversation_id is not None
        turn = _CachedTurn(self._split_with_shared_pieces(request_body), response.message, previous, has_whole_history)
        for key in filter(None, (response.id, conversation_id)):
            self._turns[key] = turn
        for item in _iter_output_items(response_body):
            self._output_items[as_str(item.get("id"))] = item

    def _split_with_shared_pieces(self, request_body: bytes) -> SplitBody:
        """Keep one copy of each piece, since the requests of a long run repeat most of them."""
        body = split_body(request_body)
        pieces = tuple(self._pieces.setdefault(piece, piece) for piece in body.pieces)
        return SplitBody(body.gaps, pieces, body.hashes)

    def has(self, state_id: str) -> bool:
        """Whether an id names a response or an output item that is remembered."""
        return state_id in self._turns or state_id in self._output_items

    def snapshot(self, api: Api, request: SplitBody) -> "HistoryCache":
        """Copy what one request needs, so that later turns of its conversation do not change it."""
        snapshot = HistoryCache()
        snapshot._output_items = self._output_items
        if not self._turns:  # This avoids parsing the request.
            return snapshot
        history_id = get_provider(api).find_history_id(load_object(request.join()))
        if history_id in self._turns:
            snapshot._turns[history_id] = self._turns[history_id]
        return snapshot

    def rebuild(self, api: Api, body: Json, changes: RequestChanges) -> Json:
        """Return a request with its whole history, so that it needs nothing that the provider has kept.

        Raises UnknownHistoryError if part of that history was not recorded.
        """
        provider = get_provider(api)
        if problem := provider.describe_unrecorded_context(body):
            raise UnknownHistoryError(problem)
        if not provider.keeps_history:
            return body

        translation = get_translation(api, body)
        items = []
        inherited: Json = {}
        for turn in self._find_earlier_turns(provider.find_history_id(body), body, changes):
            request = load_object(turn.request.join())
            items += translation.get_history(request)
            items += translation.write_continuation(request, [turn.output])
            inherited |= {name: request[name] for name in provider.inherited_fields if name in request}
        own_items = translation.get_history(body)
        history = self._resolve_references(translation, items + own_items)
        if history != own_items:
            changes.adapted("the history that the provider kept is rebuilt from the recording")
            body = translation.with_history(inherited | body, history)
        return without_keys(body, *_HISTORY_ID_FIELDS)

    def _find_earlier_turns(self, history_id: str | None, body: Json, changes: RequestChanges) -> list[_CachedTurn]:
        """List the turns that a request continues from, the oldest first."""
        if history_id is None:
            return []
        turn = self._turns.get(history_id)
        if turn is None and find_conversation_id(body):
            changes.dropped("whatever the conversation held before the recording began")
            return []
        if turn is None or not turn.has_whole_history:
            raise UnknownHistoryError(f"it goes on from {history_id[:100]}, whose history is not in the recording")
        turns = []
        while turn:
            turns.append(turn)
            turn = turn.previous
        return turns[::-1]

    def _resolve_references(self, translation: Translation, items: list[Any]) -> list[Any]:
        """Replace each `item_reference` with the item that it names."""
        resolved = []
        for item in items:
            if as_dict(item).get("type") != "item_reference":
                resolved.append(item)
                continue
            item_id = as_str(item.get("id"))
            target = self._output_items.get(item_id)
            if not target:
                raise UnknownHistoryError(f"it names the item {item_id[:100]}, which is not in the recording")
            resolved += translation.write_continuation({}, translation.parse_history(target))
        return resolved


def _iter_output_items(response_body: bytes) -> Iterator[Json]:
    documents = split_documents(response_body)
    if is_stream(response_body):
        documents = [as_dict(event.get("response")) for event in documents]
    for document in documents:
        yield from as_dicts(document.get("output"))
