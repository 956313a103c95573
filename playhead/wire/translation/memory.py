"""Keeps a model's signed thinking between calls.

The model needs its thinking and signatures back in later requests, and the caller's API has no field for them.
"""

import threading
from collections.abc import Hashable, Sequence

from cachetools import LRUCache
from msgspec.structs import replace

from playhead.schemas.messages import Message, Part, ThinkingPart, ToolCallPart
from playhead.wire.translation.base import hash_name

_MAX_BYTES = 32 * 2**20
_ENTRY_OVERHEAD = 500  # bytes
_MAX_THINKING_TEXTS = 20_000


class ThinkingMemory:
    """The thinking of one model's recent turns. Several threads may use it.

    A turn is recognised by its calls and the id of the first. With `ignores_ids`, the calls alone are enough, which
    suits clients that change ids. Set that only if all calls come from one agent, since others may make the same call.
    """

    def __init__(self, ignores_ids: bool) -> None:
        self._ignores_ids = ignores_ids
        self._turns: LRUCache[Hashable, Message] = LRUCache(_MAX_BYTES, _measure)
        self._thinking_hashes: LRUCache[str, bool] = LRUCache(_MAX_THINKING_TEXTS)
        self._lock = threading.Lock()

    def remember(self, written: Message, delivered: Message) -> None:
        """Keep a turn. `written` is the turn as the model wrote it, and `delivered` is what its caller got."""
        kept: list[Part] = [part for part in written.parts if isinstance(part, ThinkingPart)]
        kept += [replace(call, arguments=None) for call in written.calls]
        turn = Message("assistant", tuple(kept))
        hashes = [hash_name(part.text) for part in delivered.parts if isinstance(part, ThinkingPart)]
        keys: Sequence[Hashable] = ()
        if delivered.calls and _measure(turn) < _MAX_BYTES:
            keys = self._list_keys(delivered.calls[0].id, written)
        with self._lock:
            self._thinking_hashes.update(dict.fromkeys(hashes, True))
            self._turns.update(dict.fromkeys(keys, turn))

    def without_own_thinking(self, message: Message) -> Message:
        """Remove the unsigned copy of the model's thinking that the caller has sent back."""

        def is_own_thinking(part: Part) -> bool:
            return isinstance(part, ThinkingPart) and hash_name(part.text) in self._thinking_hashes

        return Message(message.role, tuple(part for part in message.parts if not is_own_thinking(part)))

    def restore(self, echoed: Message) -> Message | None:
        """Give a turn its thinking and its signatures back. Returns None if the model is not known to have written it.

        The turn's calls must have the form in which the model knows them.
        """
        calls = echoed.calls
        if not calls:
            return None
        keys = self._list_keys(calls[0].id, echoed)
        with self._lock:
            written = next(filter(None, map(self._turns.get, keys)), None)
        if not written:
            return None
        signatures = (call.signature for call in written.calls)
        parts: list[Part] = [part for part in written.parts if isinstance(part, ThinkingPart)]
        for part in echoed.parts:
            if isinstance(part, ToolCallPart):
                part = replace(part, signature=next(signatures))
            parts.append(part)
        return Message("assistant", tuple(parts))

    def _list_keys(self, first_id: str | None, turn: Message) -> list[Hashable]:
        keys: list[Hashable] = [(first_id, turn.digest.actions)]
        if self._ignores_ids:
            keys.append(turn.digest.actions)
        return keys


def _measure(turn: Message) -> int:
    size = _ENTRY_OVERHEAD * len(turn.parts)
    for part in turn.parts:
        if isinstance(part, ThinkingPart):
            size += len(part.text)
        if isinstance(part, ThinkingPart | ToolCallPart):
            size += len(part.signature or "")
    return size
