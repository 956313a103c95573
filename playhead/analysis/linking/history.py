"""Hashes a request's message history into the digests that linking compares.

An agent resends its history with every request, so a request continues the step whose history and response it starts
with. The history is therefore hashed as a chain, one message after another. The digest just after an assistant turn
then equals the key that `continuation_keys` gave to the step that produced the turn.

Raw bytes cannot be compared, because clients rewrite a response before they send it back. Only text, call names, parsed
arguments, results and attachments count. Ids, whitespace, system text, tools, thinking and cache markers do not.

The digests are stored, so their inputs must not change. That includes tags such as b"reply".
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from playhead.analysis.digests import hash_bytes, hash_strings
from playhead.formats.pieces import SplitBody
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, MessageDigest
from playhead.wire.neutral import ModelResponse, Prompt

_DISTINCTIVE_TURN_BYTES = 80  # two conversations are unlikely to share a response this long
_CACHE_BYTES = 32 * 2**20  # each entry counts as its whole request
_CACHE_ENTRY_OVERHEAD = 2000
_MAX_NEW_MESSAGES = 32  # a request that adds more than this is hashed from its start


class HistoryTurn(NamedTuple):
    """Consecutive assistant messages: one earlier response, as the client sent it back."""

    start: int  # the turn is `prompt.messages[start:end]`
    end: int
    history_before: bytes  # the digest of the history up to the turn
    history_after: bytes  # the digest of the history including the turn
    last_input: bytes  # the digest of the last user text, result or attachment before the turn


class HistoryDigest(Struct, frozen=True):
    """The digests of one request's history."""

    state_keys: tuple[bytes, ...]  # the keys of the response or conversation that it asks the provider to continue
    turns: tuple[HistoryTurn, ...]  # latest first
    setup: bytes  # the digest of the path, the model, the system prompt and the tool names
    attempt_key: bytes  # the same for a call and its retries
    before_last_message: bytes  # the digest of the history without its last message
    history: bytes  # the digest of the history without `prefill`
    last_input: bytes  # the digest of the last user text, result or attachment
    prefill: tuple[MessageDigest, ...]  # an assistant turn at the end, which the model is asked to complete
    conversation: str | None  # the provider's id
    size: int  # of the request, in bytes

    @property
    def completed_turns(self) -> tuple[HistoryTurn, ...]:
        """The turns other than the prefill, latest first."""
        return self.turns[1:] if self.prefill else self.turns


class _HashState(NamedTuple):
    """The state of a partly hashed history. The fields mean the same as in `HistoryDigest`."""

    state_keys: tuple[bytes, ...]
    messages: tuple[Message, ...]  # those hashed so far
    history: bytes
    before_last_message: bytes
    last_input: bytes = b""
    system: tuple[bytes, ...] = ()
    turns: tuple[HistoryTurn, ...] = ()
    prefill: tuple[MessageDigest, ...] = ()
    size: int = 0


class HistoryHasher:
    """Hashes histories, resuming where an earlier request's history ended so that only new messages cost time."""

    def __init__(self) -> None:
        # Keyed by the number of messages and the digest of the last one.
        self._states: LRUCache[tuple[int, MessageDigest], _HashState] = LRUCache(
            _CACHE_BYTES, lambda state: state.size + _CACHE_ENTRY_OVERHEAD
        )

    def digest(self, request: Request, prompt: Prompt, body: SplitBody) -> HistoryDigest:
        messages = prompt.messages
        state_keys = _state_keys(prompt.continues, prompt.conversation)
        empty_history = hash_bytes(*state_keys)
        size = sum(map(len, body.pieces))

        state = self._take_state(state_keys, messages) or _HashState(state_keys, (), empty_history, empty_history)
        state = _hash_new_messages(state, messages, size)
        if messages and not state.prefill and size <= _CACHE_BYTES // 4:
            self._states[len(messages), messages[-1].digest] = state

        tool_names = [tool.name for tool in prompt.tools]
        return HistoryDigest(
            state_keys=state_keys,
            turns=state.turns,
            setup=hash_bytes(hash_strings(request.path, prompt.model, *tool_names), *state.system),
            attempt_key=_attempt_key(request, prompt, body, state, empty_history),
            before_last_message=state.before_last_message,
            history=state.history,
            last_input=state.last_input,
            prefill=state.prefill,
            conversation=prompt.conversation,
            size=size,
        )

    def _take_state(self, state_keys: tuple[bytes, ...], messages: tuple[Message, ...]) -> _HashState | None:
        """Remove and return the cached state that covers the longest prefix of `messages`."""
        for count in range(len(messages), max(0, len(messages) - _MAX_NEW_MESSAGES), -1):
            key = (count, messages[count - 1].digest)
            state = self._states.get(key)
            if state and state.state_keys == state_keys and _are_same_messages(state.messages, messages[:count]):
                return self._states.pop(key)
        return None


def _are_same_messages(earlier: tuple[Message, ...], later: tuple[Message, ...]) -> bool:
    # Most pairs are the very same object, and are skipped at C speed.
    # The rest are compared by digest, because `==` treats the tool arguments `1` and `True` as equal.
    pairs = itertools.compress(zip(earlier, later, strict=True), map(operator.is_not, earlier, later))
    return all(old.role == new.role and old.digest == new.digest for old, new in pairs)


def _hash_new_messages(state: _HashState, messages: tuple[Message, ...], size: int) -> _HashState:
    """Advance `state` over the messages that it has not hashed yet."""
    history = state.history
    before_last_message = state.before_last_message
    last_input = state.last_input
    system = list(state.system)
    new_turns: list[HistoryTurn] = []
    open_turn: list[MessageDigest] = []
    turn_start = 0

    for index in range(len(state.messages), len(messages)):
        message = messages[index]
        if message.role == "system":
            system.append(message.digest.words)
            continue
        if message.role == "assistant":
            if not open_turn:
                turn_start = index
            open_turn.append(message.digest)
            continue
        if open_turn:
            turn = HistoryTurn(turn_start, index, history, _append_turn(history, open_turn), last_input)
            new_turns.append(turn)
            history = turn.history_after
            open_turn = []
        before_last_message = history
        for item in filter(None, (*message.digest.actions, message.digest.words)):
            history = hash_bytes(history, item)
            last_input = item

    if open_turn:
        new_turns.append(HistoryTurn(turn_start, len(messages), history, _append_turn(history, open_turn), last_input))
    return _HashState(
        state_keys=state.state_keys,
        messages=messages,
        history=history,
        before_last_message=before_last_message,
        last_input=last_input,
        system=tuple(system),
        turns=(*reversed(new_turns), *state.turns),
        prefill=tuple(open_turn),
        size=size,
    )


def _append_turn(history: bytes, turn: Sequence[MessageDigest]) -> bytes:
    """Chain an assistant turn onto a history's digest. How a client splits the turn into messages does not matter."""
    words = b"".join(message.words for message in turn)
    actions = itertools.chain.from_iterable(message.actions for message in turn)
    return hash_bytes(history, b"assistant", words, *actions)


def _attempt_key(request: Request, prompt: Prompt, body: SplitBody, state: _HashState, empty_history: bytes) -> bytes:
    """Hash the history, the system prompt and the latest call ids. A retry may change the model and options."""
    history = state.turns[0].history_after if state.prefill else state.history
    call_ids: list[str] = []
    if state.turns:
        for message in turn_messages(prompt, state.turns[0]):
            call_ids += [call.id or "" for call in message.calls]
    parts = [history, hash_strings(*sorted(call_ids)), *state.system]
    if history == empty_history:  # no messages were parsed, so only the raw request tells calls apart
        parts += [*body.gaps, *body.hashes, hash_strings(request.method, request.path)]
    return hash_bytes(b"attempt", *parts)


def _state_keys(response_id: str | None, conversation_id: str | None) -> tuple[bytes, ...]:
    keys = []
    if response_id:
        keys.append(response_id_key(response_id))
    if conversation_id:
        keys.append(hash_strings("conversation", conversation_id))
    return tuple(keys)


def response_id_key(response_id: str | None) -> bytes:
    """Return the key of a response that the provider stores, and that a later request may name."""
    return hash_strings("reply", response_id)


def continuation_keys(digest: HistoryDigest, response: ModelResponse) -> tuple[bytes, ...]:
    """Return the keys under which a later request may find this step as its parent."""
    turn = [*digest.prefill, response.message.digest]
    return (
        _append_turn(digest.history, turn),
        _response_key(digest.last_input, turn),
        *_state_keys(response.id, response.conversation or digest.conversation),
    )


def turn_key(prompt: Prompt, digest: HistoryDigest, turns_back: int = 0) -> bytes:
    """Return the response key of a request's latest assistant turn or of an earlier one, or b"" if there is no such
    turn.
    """
    if len(digest.turns) <= turns_back:
        return b""
    turn = digest.turns[turns_back]
    return _response_key(turn.last_input, [message.digest for message in turn_messages(prompt, turn)])


def _response_key(last_input: bytes, turn: Sequence[MessageDigest]) -> bytes:
    """Identify a response by its own content, even if the history before it has changed."""
    if is_distinctive(turn) or any(message.actions for message in turn):
        return _append_turn(b"reply", turn)
    return _append_turn(b"reply" + last_input, turn)  # a short response needs its input to identify it


def is_distinctive(turn: Sequence[MessageDigest]) -> bool:
    """Whether a turn has so much text that no other conversation is likely to contain it."""
    return sum(len(message.words) for message in turn) >= _DISTINCTIVE_TURN_BYTES


def turn_messages(prompt: Prompt, turn: HistoryTurn) -> list[Message]:
    """Return the assistant messages of a turn: an earlier response, as the client has echoed it."""
    return [message for message in prompt.messages[turn.start : turn.end] if message.role == "assistant"]
