"""Boils a request down to the digests that linking compares.

Raw hashes of messages would not do: clients rewrite a reply before they echo it. So a history is hashed from each
message's gist, one assistant turn at a time, and a request continues the step whose history plus reply it starts with.
"""

import hashlib
from collections.abc import Iterable, Sequence

from msgspec import Struct

from playhead.schemas.exchange import Request
from playhead.schemas.messages import Gist, Message
from playhead.schemas.pieces import Cut
from playhead.wire.dialect import Prompt, Reply


class Trace(Struct, frozen=True):
    states: tuple[bytes, ...] = ()  # the server-side state that it names
    prefixes: tuple[bytes, ...] = ()  # the history after each assistant turn, longest first
    call_ids: frozenset[str] = frozenset()  # those of the last assistant turn
    setup: bytes = b""  # path, model, system prompt and tools
    attempt: bytes = b""  # the same for a call and its retry
    settled: bytes = b""  # the history without `prefill`
    prefill: tuple[Gist, ...] = ()  # an assistant turn that the reply goes on with
    conversation: str | None = None


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"\0".join(parts)).digest()[:16]


def _named(*names: str | None) -> bytes:
    return _hash(*((name or "").encode("utf-8", "surrogatepass") for name in names))


def _with_turn(history: bytes, turn: Sequence[Gist]) -> bytes:
    words = b"".join(gist.words for gist in turn)
    return _hash(history, b"assistant", words, *(action for gist in turn for action in gist.actions))


def _call_ids(messages: Iterable[Message]) -> frozenset[str]:
    return frozenset(call.id for message in messages for call in message.calls if call.id)


def trace_of(request: Request, prompt: Prompt, body: Cut) -> Trace:
    named = (("reply", prompt.continues), ("conversation", prompt.conversation))
    states = tuple(_named(kind, id) for kind, id in named if id)
    history = opening = _hash(*states)
    prefixes: list[bytes] = []
    system: list[bytes] = []
    turn: list[Message] = []
    last_turn: list[Message] = []
    for message in prompt.messages:
        gist = message.gist
        if message.role == "system":
            system.append(gist.words)
        elif message.role == "assistant":
            turn.append(message)
        else:
            if turn:
                history = _with_turn(history, [said.gist for said in turn])
                prefixes.append(history)
                last_turn, turn = turn, []
            for digest in (*gist.actions, gist.words) if gist.words else gist.actions:
                history = _hash(history, digest)
    prefill = tuple(said.gist for said in turn)
    whole = _with_turn(history, prefill) if prefill else history
    call_ids = _call_ids(turn or last_turn)
    unread = (*body.gaps, *body.hashes, _named(request.method, request.path)) if whole == opening else ()
    return Trace(
        states=states,
        prefixes=tuple(reversed([*prefixes, whole] if prefill else prefixes)),
        call_ids=call_ids,
        setup=_hash(_named(request.path, prompt.model, *(tool.name for tool in prompt.tools)), *system),
        attempt=_hash(b"attempt", whole, _named(*sorted(call_ids)), *system, *unread),
        settled=history,
        prefill=prefill,
        conversation=prompt.conversation,
    )


def keys_after(trace: Trace, reply: Reply) -> tuple[bytes, ...]:
    """The digests by which a later request may name this step as the one it continues."""
    named = (("reply", reply.id), ("conversation", reply.conversation or trace.conversation))
    echoed = _with_turn(trace.settled, [*trace.prefill, reply.message.gist])
    return (echoed, *(_named(kind, id) for kind, id in named if id))
