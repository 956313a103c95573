"""Boils a request's history down to the digests that linking compares.

Raw hashes of messages would not do: clients rewrite a reply before they echo it. So a history is hashed from each
message's gist, one assistant turn at a time, and a request continues the step whose history plus reply it starts with.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from playhead.analysis.digests import hashed, named
from playhead.formats.pieces import SplitBody
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Message, MessageDigest
from playhead.wire.providers.base import ModelResponse, Prompt

_TELLING_REPLY = 80  # bytes; two conversations are unlikely to share a reply this long
_KEPT_BYTES, _WALK_OVERHEAD = 32 * 2**20, 2000  # counted as whole requests
_MOST_NEW = 32  # messages


class HistoryTurn(NamedTuple):
    """Assistant messages in a row: what one reply became in the history."""

    start: int
    end: int
    before: bytes  # the history up to it
    after: bytes  # and with it
    cue: bytes  # the last thing said before it


class HistoryDigest(Struct, frozen=True):
    states: tuple[bytes, ...]  # the server-side state that it names
    turns: tuple[HistoryTurn, ...]  # latest first
    setup: bytes  # path, model, system prompt and tools
    attempt: bytes  # the same for a call and its retry
    stem: bytes  # the history before its last message
    settled: bytes  # the history without `prefill`
    cue: bytes  # the last thing in that
    prefill: tuple[MessageDigest, ...]  # an assistant turn that the reply goes on with
    conversation: str | None
    size: int  # of the body


def _with_turn(history: bytes, turn: Sequence[MessageDigest]) -> bytes:
    words = b"".join(gist.words for gist in turn)
    return hashed(history, b"assistant", words, *(action for gist in turn for action in gist.actions))


class _HashState(NamedTuple):
    """How far the hashing of a history has got."""

    states: tuple[bytes, ...]
    messages: tuple[Message, ...]  # all that it has passed
    history: bytes
    stem: bytes
    cue: bytes = b""
    system: tuple[bytes, ...] = ()
    turns: tuple[HistoryTurn, ...] = ()  # latest first
    size: int = 0  # of its request


class HistoryHasher:
    """It goes on from where an earlier request's history ended, so the work follows what is new."""

    def __init__(self) -> None:
        self._walks: LRUCache[tuple[int, MessageDigest], _HashState] = LRUCache(
            _KEPT_BYTES, lambda walk: walk.size + _WALK_OVERHEAD
        )

    def trace_of(self, request: Request, prompt: Prompt, body: SplitBody) -> HistoryDigest:
        kept = (("reply", prompt.continues), ("conversation", prompt.conversation))
        states, messages = tuple(named(kind, id) for kind, id in kept if id), prompt.messages
        opening, size = hashed(*states), sum(map(len, body.pieces))
        walk, turn = _walked(
            self._resumed(states, messages) or _HashState(states, (), opening, opening), messages, size
        )
        if messages and not turn and size <= _KEPT_BYTES // 4:
            self._walks[len(messages), messages[-1].gist] = walk
        return _trace(request, prompt, body, walk, turn)

    def _resumed(self, states: tuple[bytes, ...], messages: tuple[Message, ...]) -> _HashState | None:
        for count in range(len(messages), max(0, len(messages) - _MOST_NEW), -1):
            walk = self._walks.get(key := (count, messages[count - 1].gist))
            if walk and walk.states == states and _are_the_same(walk.messages, messages[:count]):
                return self._walks.pop(key)
        return None


def _are_the_same(earlier: tuple[Message, ...], later: tuple[Message, ...]) -> bool:
    """Not by ==, to which 1 is True. Most are the very same objects."""
    pairs = itertools.compress(zip(earlier, later, strict=True), map(operator.is_not, earlier, later))
    return all(one.role == other.role and one.gist == other.gist for one, other in pairs)


def _walked(walk: _HashState, messages: tuple[Message, ...], size: int) -> tuple[_HashState, list[MessageDigest]]:
    """With the assistant's turn that the history ends in, if any. That is the first of the walk's turns."""
    history, stem, cue, system, start = walk.history, walk.stem, walk.cue, list(walk.system), 0
    turns: list[HistoryTurn] = []
    turn: list[MessageDigest] = []
    for index, message in enumerate(messages[len(walk.messages) :], len(walk.messages)):
        gist = message.gist
        if message.role == "system":
            system.append(gist.words)
        elif message.role == "assistant":
            start = start if turn else index
            turn.append(gist)
        else:
            if turn:
                turns.append(HistoryTurn(start, index, history, _with_turn(history, turn), cue))
                history, turn = turns[-1].after, []
            stem = history
            for cue in (*gist.actions, gist.words) if gist.words else gist.actions:
                history = hashed(history, cue)
    if turn:
        turns.append(HistoryTurn(start, len(messages), history, _with_turn(history, turn), cue))
    return _HashState(
        walk.states, messages, history, stem, cue, tuple(system), (*reversed(turns), *walk.turns), size
    ), turn


def _trace(
    request: Request, prompt: Prompt, body: SplitBody, walk: _HashState, turn: list[MessageDigest]
) -> HistoryDigest:
    turns, system = walk.turns, walk.system
    whole = turns[0].after if turn else walk.history
    call_ids = sorted(call.id or "" for said in echo_of(prompt, turns[0]) for call in said.calls) if turns else ()
    unread = (*body.gaps, *body.hashes, named(request.method, request.path)) if whole == hashed(*walk.states) else ()
    return HistoryDigest(
        states=walk.states,
        turns=turns,
        setup=hashed(named(request.path, prompt.model, *[tool.name for tool in prompt.tools]), *system),
        attempt=hashed(b"attempt", whole, named(*call_ids), *system, *unread),
        stem=walk.stem,
        settled=walk.history,
        cue=walk.cue,
        prefill=tuple(turn),
        conversation=prompt.conversation,
        size=walk.size,
    )


def echo_of(prompt: Prompt, turn: HistoryTurn) -> list[Message]:
    return [message for message in prompt.messages[turn.start : turn.end] if message.role == "assistant"]


def is_telling(turn: Sequence[MessageDigest]) -> bool:
    return sum(len(gist.words) for gist in turn) >= _TELLING_REPLY


def reply_key(cue: bytes, turn: Sequence[MessageDigest]) -> bytes:
    """Names a reply whatever became of the history before it. A few words count only with what they answered."""
    stands_alone = is_telling(turn) or any(gist.actions for gist in turn)
    return _with_turn(b"reply" if stands_alone else b"reply" + cue, turn)


def keys_after(trace: HistoryDigest, reply: ModelResponse) -> tuple[bytes, ...]:
    """The digests by which a later request may name this step as the one it continues."""
    kept = (("reply", reply.id), ("conversation", reply.conversation or trace.conversation))
    turn = [*trace.prefill, reply.message.gist]
    return _with_turn(trace.settled, turn), reply_key(trace.cue, turn), *(named(kind, id) for kind, id in kept if id)
