"""What ties a request to an earlier step when its history does not: headers, call ids and a tool call's arguments."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from playhead.analysis.digests import hashed, named
from playhead.schemas.exchange import Headers, header
from playhead.schemas.jsontext import canonical, is_shallow, loads_or_none, strings_in
from playhead.schemas.messages import Message, TextPart, ThinkingPart, ToolCallPart, ToolResultPart, squeezed
from playhead.wire import values

_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_WORD = re.compile(r"[A-Za-z0-9_-]{8,}")
_RANDOM = re.compile(r"[A-Za-z0-9]{8,}")
_MOST_CHARACTERS = 200_000  # searched for call ids in one message, half at each end
_MOST_ARGUMENTS, _MOST_PASSAGES = 32, 400
_SHORTEST_ARGUMENT, _SHORTEST_PASSAGE = 8, 16  # bytes; a city's name may be anyone's first message
_MARK = 32
_DEEPEST = 100
_TRANSFERS = ("transfer_to", "handoff", "hand_off")


def session_of(headers: Headers) -> str | None:
    """The id of the run that a client's own session stands for."""
    session = next(filter(None, (header(headers, name) for name in _SESSION_HEADERS)), None)
    return session and named("session", session).hex()[:16]


def trace_id_of(headers: Headers) -> bytes | None:
    found = _TRACEPARENT.match((header(headers, "traceparent") or "").strip().lower())
    return named("trace", found[1]) if found else None


def id_key(id: str) -> bytes:
    return named("call", id)


def is_unique(id: str) -> bool:
    """Many servers number their calls, as in call_0 or functions.get_weather:1."""
    return any(map(_is_random, _RANDOM.findall(id[:200])))


def _is_random(run: str) -> bool:
    is_mixed = re.search(r"\d\D.*\d|\D\d+\D", run) or len(re.findall(r"[A-Z]", run)) > len(run) / 4
    return len(set(run)) > 2 and bool(is_mixed or (len(run) >= 12 and re.search(r"\d", run)))


def signature_keys(message: Message) -> list[bytes]:
    """They stand in for the ids that Gemini's calls lack. Its clients spell base64 in another alphabet."""
    signatures = (part.signature for part in message.parts if isinstance(part, ToolCallPart | ThinkingPart))
    return [named("signature", re.sub(r"[\W_]", "", one[:200])) for one in signatures if one and len(one) > 64][:1]


def compaction_keys(message: Message) -> list[bytes]:
    blocks = (values.obj(block.value) for block in message.compactions)
    summaries = (values.text(block.get("content") or block.get("encrypted_content")) for block in blocks)
    return [named("compaction", summary) for summary in summaries if summary]


def proofs_in(messages: Iterable[Message], in_prose: bool = False) -> set[bytes]:
    """The keys of the call ids, signatures and compactions in these messages."""
    found = set()
    for message in messages:
        ids = [call.id for call in message.calls] + [result.call_id for result in message.results]
        if in_prose:
            ids += [word for word in set(_WORD.findall(_ends_of(_prose(message)))) if is_unique(word)]
        found |= {*map(id_key, filter(None, ids)), *signature_keys(message), *compaction_keys(message)}
    return found


def _prose(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if isinstance(part, TextPart | ToolResultPart))


def _ends_of(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n{text[-half:]}"


def marks_of(reply: Message) -> tuple[bytes, ...]:
    """Enough of a reply to know it in an echo that has gained or lost text at one end."""
    words = reply.gist.words
    return tuple(dict.fromkeys([words[:_MARK], words[-_MARK:]])) if words else ()


def argument_keys(call: ToolCallPart) -> tuple[bytes, ...]:
    whole = [canonical(call.arguments)] if isinstance(call.arguments, dict) and len(call.arguments) > 1 else []
    given = itertools.chain(whole, strings_in(call.arguments))
    texts = (words for text in given if len(words := squeezed(text)) >= _SHORTEST_ARGUMENT)
    return tuple(dict.fromkeys(hashed(b"argument", words) for words in itertools.islice(texts, _MOST_ARGUMENTS)))


def handoff_key(messages: Sequence[Message]) -> bytes:
    """A handoff may strip every call from the history. What the user said is then all that both sides have."""
    return hashed(b"handoff", *filter(None, (message.gist.words for message in messages if message.role == "user")))


def hands_off(names: Iterable[str]) -> bool:
    return any(name.startswith(_TRANSFERS) for name in names)


def opening_keys(messages: Iterable[Message]) -> Iterator[bytes]:
    """The argument keys that would make these a sub-agent's first messages, the surest first.

    Frameworks wrap the argument in a template, so each paragraph and line is tried too, and what follows its label.
    """
    texts = [part.text for message in messages for part in message.parts if isinstance(part, TextPart)]
    yield from (hashed(b"argument", squeezed(text)) for text in texts[:_MOST_PASSAGES])
    documents = (loads_or_none(text) for text in texts[:1] if text.startswith("{"))
    yield from (hashed(b"argument", squeezed(canonical(one))) for one in documents if is_shallow(one, _DEEPEST))
    passages = (passage for text in texts for passage in _passages(_ends_of(text)))
    for passage in itertools.islice(passages, _MOST_PASSAGES):
        if len(words := squeezed(passage)) >= _SHORTEST_PASSAGE:
            yield hashed(b"argument", words)


def _passages(text: str) -> Iterator[str]:
    for passage in (*re.split(r"\n\s*\n|\n-{3,}\n", text), *text.split("\n")):
        yield passage
        if len(parts := re.split(r"[:：]", passage[:60], maxsplit=1)) == 2:
            yield passage[len(parts[0]) + 1 :]
