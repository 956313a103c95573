"""Whether a call on the wire is the one that a model asked for.

They are seldom equal. A framework prefixes the name, fills in defaults and converts types, and a plain HTTP call has
neither the tool's name nor those of its arguments. What survives all of that is the arguments' values.

Finds an earlier step's reply in a request that does not repeat it word for word, and so what is new since.

What ties a request to an earlier step when its history does not: headers, call ids and a tool call's arguments.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from playhead.analysis.digests import hashed, named
from playhead.analysis.linking.history import HistoryDigest, HistoryTurn, echo_of
from playhead.analysis.linking.index import LastMessage, LinkRecord
from playhead.schemas.exchange import Headers, Request, header
from playhead.schemas.jsontext import canonical, is_shallow, loads_or_none, strings_in
from playhead.schemas.messages import Message, TextPart, ThinkingPart, ToolCallPart, ToolResultPart, squeezed
from playhead.wire import values
from playhead.wire.providers.base import Prompt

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


_SHORTEST_MARK = 12  # a shorter reply, such as "Yes", may stand in any text
_REPORTS = ("Observation:", "Error:", "Call id:")


class NewContent(Struct, frozen=True):
    """What a request has that its parent had not."""

    echo: tuple[Message, ...]  # the parent's reply, as it came back
    messages: tuple[Message, ...]  # all that follows
    intact: bool  # what comes before is the parent's history


def last_message(prompt: Prompt, trace: HistoryDigest) -> LastMessage | None:
    text = _last_text(prompt).rstrip()
    return LastMessage(trace.stem, len(text), named(text)) if text else None


def _last_text(prompt: Prompt) -> str:
    return prompt.messages[-1].text if prompt.messages and prompt.messages[-1].role == "user" else ""


def may_have_grown(prompt: Prompt) -> bool:
    return len(_last_text(prompt)) > _SHORTEST_MARK


def quotes(words: bytes, ending: LinkRecord) -> bool:
    return any(len(mark) >= _SHORTEST_MARK and mark in words for mark in ending.marks)


def resembles(words: bytes, ending: LinkRecord) -> bool:
    """Whether these words could be the step's reply: cut, added to, or with its calls written out as prose."""
    if quotes(words, ending) or any(map(words.startswith, ending.marks)):
        return True
    return any(call.name and squeezed(call.name) in words for call in ending.calls)


def added_text(prompt: Prompt, trace: HistoryDigest, ending: LinkRecord) -> str | None:
    """What the request adds to the step's last message, if it tells there what came of that step."""
    last, text = ending.last, _last_text(prompt)
    if not last or last.stem != trace.stem or len(text) <= last.length or named(text[: last.length]) != last.digest:
        return None
    added = text[last.length :].strip()
    return added if added.startswith(_REPORTS) or quotes(squeezed(added), ending) else None


def news_in(prompt: Prompt, trace: HistoryDigest, parent: LinkRecord | None) -> NewContent:
    if parent and (added := added_text(prompt, trace, parent)):
        return NewContent((), (Message("user", (TextPart(added),)),), intact=True)
    if parent and any(key in parent.keys for key in trace.states):
        return NewContent((), prompt.messages, intact=True)
    for turn in trace.turns if parent else ():
        if parent and turn.before == parent.settled:
            return _after(prompt, turn, intact=True)
    replies = trace.turns[bool(trace.prefill) :]
    return _after(prompt, replies[0], intact=False) if replies else NewContent((), prompt.messages, intact=False)


def _after(prompt: Prompt, turn: HistoryTurn, intact: bool) -> NewContent:
    return NewContent(tuple(echo_of(prompt, turn)), prompt.messages[turn.end :], intact)


NO_VALUES = "-"

_MOST_ASKED, _MOST_SENT = 4, 64
_MOST_VISITED = 1000
_LONGEST_READ = 2**20
_CUT_NAME = 60  # providers allow 64 characters, and frameworks end a longer name with a hash
_IDLE_WORDS = frozenset({"get", "set", "api", "url", "via", "base", "tool", "the", "by", "to", "of", "v1", "v2"})


def asked_values(arguments: Any) -> tuple[str, ...]:
    """Digests of the few most telling values, the longest first."""
    values = sorted(dict.fromkeys(_values(arguments)), key=len, reverse=True)[:_MOST_ASKED]
    return tuple(map(_digest, values)) or (NO_VALUES,)


def sent_values(arguments: Any) -> tuple[str, ...]:
    values = sorted(dict.fromkeys(_values(arguments)), key=len, reverse=True)[:_MOST_SENT]
    return tuple(map(_digest, values))


def values_of_request(request: Request) -> tuple[str, ...]:
    """Those of its query, its path and its body. A single character, such as a page's number, tells nothing."""
    path, _, query = request.path.partition("?")
    body = request.body if len(request.body) <= _LONGEST_READ else b""
    if (content := loads_or_none(body)) is None:
        content = [value for _, value in parse_qsl(body[:10_000].decode("utf-8", "replace"))]
    parts = [[value for _, value in parse_qsl(query)], [unquote(part) for part in path.split("/")], content]
    return sent_values([value for value in _values(parts) if len(value) > 1])


def _values(value: Any) -> Iterator[str]:
    queue = deque([value])
    for _ in range(_MOST_VISITED):
        if not queue:
            return
        item = queue.popleft()
        if isinstance(item, dict | list):
            queue.extend(itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_VISITED))
        elif isinstance(item, str) and item.strip():
            yield item.strip().casefold()
        elif isinstance(item, int | float) and not isinstance(item, bool):
            yield str(item).removesuffix(".0")


def _digest(value: str) -> str:
    return named(value).hex()[:10]


def words_of(name: str) -> str:
    """`trip.getWeather` gives `_trip_get_weather`."""
    return "_" + "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()))


def name_fit(asked: str, sent: str) -> int:
    """Of two results of `words_of`: 3 if equal, 2 if the model's has a prefix, 1 if it may be that cut short."""
    if asked.endswith(sent):
        return 3 if asked == sent else 2
    start = sent[: sent.find("_", 1)] if "_" in sent[1:] else sent[:8]
    return int(len(asked) >= _CUT_NAME and start in asked)


def place_fit(asked: str, place: str) -> int:
    """How many words of a tool's name are in the `words_of` an upstream's name and a path."""
    return len((set(asked[1:].split("_")) - _IDLE_WORDS) & set(place[1:].split("_")))
