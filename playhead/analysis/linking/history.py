"""Boils a request's history down to the digests that linking compares.

Raw hashes of messages would not do: clients rewrite a reply before they echo it. So a history is hashed from each
message's gist, one assistant turn at a time, and a request continues the step whose history plus reply it starts with.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.digests import hashed, named
from playhead.schemas.exchange import Request
from playhead.schemas.messages import Gist, Message
from playhead.schemas.pieces import Cut
from playhead.wire.dialect import Prompt, Reply

_TELLING_REPLY = 80  # bytes; two conversations are unlikely to share a reply this long


class Turn(NamedTuple):
    """Assistant messages in a row: what one reply became in the history."""

    start: int
    end: int
    before: bytes  # the history up to it
    after: bytes  # and with it
    cue: bytes  # the last thing said before it


class Trace(Struct, frozen=True):
    states: tuple[bytes, ...]  # the server-side state that it names
    turns: tuple[Turn, ...]  # latest first
    setup: bytes  # path, model, system prompt and tools
    attempt: bytes  # the same for a call and its retry
    stem: bytes  # the history before its last message
    settled: bytes  # the history without `prefill`
    cue: bytes  # the last thing in that
    prefill: tuple[Gist, ...]  # an assistant turn that the reply goes on with
    conversation: str | None
    size: int  # of the body


def _with_turn(history: bytes, turn: Sequence[Gist]) -> bytes:
    words = b"".join(gist.words for gist in turn)
    return hashed(history, b"assistant", words, *(action for gist in turn for action in gist.actions))


def trace_of(request: Request, prompt: Prompt, body: Cut) -> Trace:
    kept = (("reply", prompt.continues), ("conversation", prompt.conversation))
    states = tuple(named(kind, id) for kind, id in kept if id)
    history = opening = stem = hashed(*states)
    turns: list[Turn] = []
    system: list[bytes] = []
    turn: list[Gist] = []
    start, cue = 0, b""
    for index, message in enumerate(prompt.messages):
        gist = message.gist
        if message.role == "system":
            system.append(gist.words)
        elif message.role == "assistant":
            start = start if turn else index
            turn.append(gist)
        else:
            if turn:
                turns.append(Turn(start, index, history, _with_turn(history, turn), cue))
                history, turn = turns[-1].after, []
            stem = history
            for cue in (*gist.actions, gist.words) if gist.words else gist.actions:
                history = hashed(history, cue)
    if turn:
        turns.append(Turn(start, len(prompt.messages), history, _with_turn(history, turn), cue))
    whole = turns[-1].after if turn else history
    call_ids = sorted(call.id or "" for said in echo_of(prompt, turns[-1]) for call in said.calls) if turns else ()
    unread = (*body.gaps, *body.hashes, named(request.method, request.path)) if whole == opening else ()
    return Trace(
        states=states,
        turns=tuple(reversed(turns)),
        setup=hashed(named(request.path, prompt.model, *(tool.name for tool in prompt.tools)), *system),
        attempt=hashed(b"attempt", whole, named(*call_ids), *system, *unread),
        stem=stem,
        settled=history,
        cue=cue,
        prefill=tuple(turn),
        conversation=prompt.conversation,
        size=sum(map(len, body.pieces)),
    )


def echo_of(prompt: Prompt, turn: Turn) -> list[Message]:
    return [message for message in prompt.messages[turn.start : turn.end] if message.role == "assistant"]


def is_telling(turn: Sequence[Gist]) -> bool:
    return sum(len(gist.words) for gist in turn) >= _TELLING_REPLY


def reply_key(cue: bytes, turn: Sequence[Gist]) -> bytes:
    """Names a reply whatever became of the history before it. A few words count only with what they answered."""
    stands_alone = is_telling(turn) or any(gist.actions for gist in turn)
    return _with_turn(b"reply" if stands_alone else b"reply" + cue, turn)


def keys_after(trace: Trace, reply: Reply) -> tuple[bytes, ...]:
    """The digests by which a later request may name this step as the one it continues."""
    kept = (("reply", reply.id), ("conversation", reply.conversation or trace.conversation))
    turn = [*trace.prefill, reply.message.gist]
    return _with_turn(trace.settled, turn), reply_key(trace.cue, turn), *(named(kind, id) for kind, id in kept if id)
