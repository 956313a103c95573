"""Extracts the clues that tie a request to an earlier step when the digests of their histories do not match.

The clues are session and trace headers, ids that only one response had, a tool call's argument that has become a
sub-agent's task, and a response that the client has reworded or pasted into a message. Once the parent is known,
`find_new_content` tells which part of the request is new.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from playhead.analysis.digests import hash_bytes, hash_strings
from playhead.analysis.linking.history import HistoryDigest, HistoryTurn, turn_messages
from playhead.analysis.linking.index import LastMessage, LinkRecord
from playhead.schemas.exchange import Headers, get_header
from playhead.schemas.jsontext import canonical, is_shallow, iter_strings, loads_or_none
from playhead.schemas.messages import Message, TextPart, ThinkingPart, ToolCallPart, ToolResultPart, remove_whitespace
from playhead.wire import values
from playhead.wire.neutral import Prompt

_SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")

_POSSIBLE_ID = re.compile(r"[A-Za-z0-9_-]{8,}")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_MAX_SEARCHED_CHARS = 200_000  # of one message, half at each end

_MAX_ARGUMENTS = 32
_MAX_PASSAGES = 400
_MAX_JSON_DEPTH = 100
# Sizes without whitespace. A shorter text, such as a city's name, could be anyone's first message.
_MIN_ARGUMENT_BYTES = 8
_MIN_PASSAGE_BYTES = 16
_TRANSFER_TOOL_PREFIXES = ("transfer_to", "handoff", "hand_off")

_SNIPPET_BYTES = 32
_MIN_SNIPPET_BYTES = 12  # a shorter response, such as "Yes", could appear in any text
_RESULT_PREFIXES = ("Observation:", "Error:", "Call id:")


# Headers


def session_run_id(headers: Headers) -> str | None:
    """Return the run id derived from a client's session header, or None if there is no such header."""
    for name in _SESSION_HEADERS:
        if session := get_header(headers, name):
            return hash_strings("session", session).hex()[:16]
    return None


def trace_key(headers: Headers) -> bytes | None:
    """Return a digest of the trace id in a W3C `traceparent` header."""
    trace_id = find_trace_id(headers)
    return hash_trace_id(trace_id) if trace_id else None


def find_trace_id(headers: Headers) -> str | None:
    traceparent = get_header(headers, "traceparent") or ""
    match = _TRACEPARENT.match(traceparent.strip().lower())
    return match[1] if match else None


def hash_trace_id(trace_id: str) -> bytes:
    return hash_strings("trace", trace_id)


# Ids that only one response had


def find_id_keys(messages: Iterable[Message], search_text: bool = False) -> set[bytes]:
    """Return the keys of the call ids, signatures and compactions in these messages.

    With `search_text`, every random-looking word in their text counts as a call id too.
    """
    keys: set[bytes] = set()
    for message in messages:
        ids = [call.id for call in message.calls] + [result.call_id for result in message.results]
        if search_text:
            ids += _find_ids_in_text(message)
        keys.update(map(call_id_key, filter(None, ids)), signature_keys(message), compaction_keys(message))
    return keys


def _find_ids_in_text(message: Message) -> list[str]:
    text = "\n".join(part.text for part in message.parts if isinstance(part, TextPart | ToolResultPart))
    words = set(_POSSIBLE_ID.findall(_drop_middle(text)))
    return [word for word in words if is_unique_id(word)]


def _drop_middle(text: str) -> str:
    if len(text) <= _MAX_SEARCHED_CHARS:
        return text
    half = _MAX_SEARCHED_CHARS // 2
    return f"{text[:half]}\n{text[-half:]}"


def call_id_key(call_id: str) -> bytes:
    return hash_strings("call", call_id)


def is_unique_id(call_id: str) -> bool:
    """Whether an id looks random. Many servers just number their calls, as in `call_0` or `functions.search:1`."""
    return any(map(_looks_random, _ALPHANUMERIC_RUN.findall(call_id[:200])))


def _looks_random(text: str) -> bool:
    if len(set(text)) <= 2:
        return False
    if re.search(r"\d\D.*\d|\D\d+\D", text):  # digits among letters
        return True
    if len(re.findall(r"[A-Z]", text)) > len(text) / 4:
        return True
    return len(text) >= 12 and bool(re.search(r"\d", text))


def signature_keys(message: Message) -> list[bytes]:
    """Return the key of a message's first thought signature, if it has one. The signature identifies a response whose
    calls have no ids.
    """
    for part in message.parts:
        if isinstance(part, ToolCallPart | ThinkingPart) and part.signature and len(part.signature) > 64:
            # Clients re-encode the signature in another base64 alphabet, so only letters and digits count.
            return [hash_strings("signature", re.sub(r"[\W_]", "", part.signature[:200]))]
    return []


def compaction_keys(message: Message) -> list[bytes]:
    """Return a key for each block in which the provider has summarized the history."""
    keys = []
    for part in message.compactions:
        block = values.as_dict(part.value)
        if summary := values.as_str(block.get("content") or block.get("encrypted_content")):
            keys.append(hash_strings("compaction", summary))
    return keys


# Sub-agents and agent transfers


def argument_keys(call: ToolCallPart) -> tuple[bytes, ...]:
    """Return a key for each text in a call's arguments that could become the task of a sub-agent."""
    texts: Iterable[str] = iter_strings(call.arguments)
    if isinstance(call.arguments, dict) and len(call.arguments) > 1:  # the task may be all arguments as JSON
        texts = itertools.chain([canonical(call.arguments)], texts)
    tasks = (words for words in map(remove_whitespace, texts) if len(words) >= _MIN_ARGUMENT_BYTES)
    return tuple(dict.fromkeys(map(_task_key, itertools.islice(tasks, _MAX_ARGUMENTS))))


def task_keys(messages: Iterable[Message]) -> Iterator[bytes]:
    """Yield the keys to look up among `argument_keys`, to tell whether these messages start a sub-agent. The most
    reliable keys come first.

    Frameworks often wrap the argument in a template, so the paragraphs and lines of the messages are tried too.
    """
    texts: list[str] = []
    for message in messages:
        texts += [part.text for part in message.parts if isinstance(part, TextPart)]

    for text in texts[:_MAX_PASSAGES]:
        yield _task_key(remove_whitespace(text))

    if texts and texts[0].startswith("{"):
        document = loads_or_none(texts[0])
        if is_shallow(document, _MAX_JSON_DEPTH):
            yield _task_key(remove_whitespace(canonical(document)))

    passages = itertools.chain.from_iterable(map(_split_passages, texts))
    for words in map(remove_whitespace, itertools.islice(passages, _MAX_PASSAGES)):
        if len(words) >= _MIN_PASSAGE_BYTES:
            yield _task_key(words)


def _split_passages(text: str) -> Iterator[str]:
    """Yield each paragraph and each line, both with and without a leading label such as "Task:"."""
    text = _drop_middle(text)
    paragraphs = re.split(r"\n\s*\n|\n-{3,}\n", text)
    for passage in paragraphs + text.split("\n"):
        yield passage
        if colon := re.search(r"[:：]", passage[:60]):
            yield passage[colon.end() :]


def _task_key(words: bytes) -> bytes:
    return hash_bytes(b"argument", words)


def has_transfer_tool(tool_names: Iterable[str]) -> bool:
    """Whether any of these tools passes the conversation to another agent."""
    return any(name.startswith(_TRANSFER_TOOL_PREFIXES) for name in tool_names)


def transfer_key(messages: Sequence[Message]) -> bytes:
    """Hash the user's messages. A transfer may strip every call from the history, leaving only the user's messages in
    common.
    """
    user_texts = (message.digest.words for message in messages if message.role == "user")
    return hash_bytes(b"handoff", *filter(None, user_texts))


# Responses that come back reworded


def response_snippets(response: Message) -> tuple[bytes, ...]:
    """Return the start and the end of a response's text, which identify it even if one end is changed."""
    words = response.digest.words
    if not words:
        return ()
    return tuple(dict.fromkeys([words[:_SNIPPET_BYTES], words[-_SNIPPET_BYTES:]]))


def quotes_response(words: bytes, record: LinkRecord) -> bool:
    """Whether a text without whitespace contains the start or the end of a step's response."""
    return any(len(snippet) >= _MIN_SNIPPET_BYTES and snippet in words for snippet in record.snippets)


def resembles_response(words: bytes, record: LinkRecord) -> bool:
    """Whether a text without whitespace could be a step's response: cut, extended, or with its calls written out."""
    if quotes_response(words, record) or words.startswith(record.snippets):
        return True
    return any(call.name and remove_whitespace(call.name) in words for call in record.calls)


# Agents that append to their last message, as smolagents and ReAct prompts do


def digest_last_message(prompt: Prompt, digest: HistoryDigest) -> LastMessage | None:
    text = _last_user_text(prompt).rstrip()
    if not text:
        return None
    return LastMessage(digest.before_last_message, len(text), hash_strings(text))


def may_have_appended_text(prompt: Prompt) -> bool:
    """Whether `find_appended_text` could find anything. This cheap check rules out most requests."""
    return len(_last_user_text(prompt)) > _MIN_SNIPPET_BYTES


def find_appended_text(prompt: Prompt, digest: HistoryDigest, record: LinkRecord) -> str | None:
    """Return the text that a request appends to a step's last message, if that text reports the step's outcome."""
    earlier = record.last_message
    if not earlier or earlier.history_before != digest.before_last_message:
        return None
    text = _last_user_text(prompt)
    if len(text) <= earlier.length or hash_strings(text[: earlier.length]) != earlier.digest:
        return None
    appended = text[earlier.length :].strip()
    if appended.startswith(_RESULT_PREFIXES) or quotes_response(remove_whitespace(appended), record):
        return appended
    return None


def _last_user_text(prompt: Prompt) -> str:
    """Return the text of the last message if it is the user's, and otherwise nothing."""
    if prompt.messages and prompt.messages[-1].role == "user":
        return prompt.messages[-1].text
    return ""


# What is new in a request


class NewContent(Struct, frozen=True):
    """The part of a request that was not in its parent's request."""

    echo: tuple[Message, ...]  # the parent's response, as the client has sent it back
    messages: tuple[Message, ...]  # everything after that
    is_history_intact: bool  # everything before it is exactly the parent's history


def find_new_content(prompt: Prompt, digest: HistoryDigest, parent: LinkRecord | None) -> NewContent:
    """Split off what a request adds to its parent. If the two histories differ, the new part starts at the request's
    latest assistant turn.
    """
    if parent:
        if appended := find_appended_text(prompt, digest, parent):
            return NewContent((), (Message("user", (TextPart(appended),)),), is_history_intact=True)
        if any(key in parent.keys for key in digest.state_keys):  # the provider keeps the history
            return NewContent((), prompt.messages, is_history_intact=True)
        for turn in digest.turns:
            if turn.history_before == parent.history:
                return _content_from(prompt, turn, is_history_intact=True)
    if turns := digest.completed_turns:
        return _content_from(prompt, turns[0], is_history_intact=False)
    return NewContent((), prompt.messages, is_history_intact=False)


def _content_from(prompt: Prompt, turn: HistoryTurn, is_history_intact: bool) -> NewContent:
    return NewContent(tuple(turn_messages(prompt, turn)), prompt.messages[turn.end :], is_history_intact)
