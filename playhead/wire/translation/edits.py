"""Edits a request in its own API's JSON, so that everything else in it stays as it is.

Some edits come from the user. Other edits fix a request after a model has refused a field or an output limit.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from playhead.schemas.messages import Api, Message, ThinkingPart, ToolCallPart
from playhead.wire.neutral import RequestChanges
from playhead.wire.options import find_output_limit
from playhead.wire.providers.openai_chat_translation import LIMIT_FIELDS, rename_limit
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.base import SAMPLING_PARAMETERS, Translation
from playhead.wire.translation.history import to_standard_base64
from playhead.wire.values import Json, as_dict, pop_path, wrap_in_list

# The strings in these fields are ids, attachments or signed thinking. Changing them would break the request.
_PROTECTED_FIELDS = frozenset(
    {"model", "type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "previous_response_id"}
    | {"data", "signature", "thoughtSignature", "thought_signature", "encrypted_content", "thinking"}
    | {"toolUseId", "bytes", "redactedContent", "anthropic_version"}
    | {"images", "previous_interaction_id"}
)
_TOOL_CONTAINERS = ("toolSpec", "function", "custom", "tools", "functionDeclarations", "function_declarations")
TEXT_CONTAINERS = ("content", "parts", "text")
"""The fields that lead from an item of the history to its texts."""


def is_system_item(item: Any) -> bool:
    return as_dict(item).get("role") in ("system", "developer")


def split_system_items(history: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Split a history into the system messages at its start and the rest."""
    leading = list(itertools.takewhile(is_system_item, history))
    return leading, list(history[len(leading) :])


def replace_text(value: Any, old: str, new: str) -> Any:
    """Replace a text throughout a body, except in ids, signed thinking and attachments."""
    if isinstance(value, list):
        return [replace_text(element, old, new) for element in value]
    if isinstance(value, dict):
        replaced = dict(value)
        for name, inner in value.items():
            is_text = all(isinstance(element, str) for element in wrap_in_list(inner))
            if name not in _PROTECTED_FIELDS or not is_text:
                replaced[name] = replace_text(inner, old, new)
        return replaced
    if isinstance(value, str) and not value.startswith("data:"):
        return value.replace(old, new)
    return value


def with_descriptions(body: Json, descriptions: Mapping[str, str]) -> Json:
    """Give tools new descriptions. `descriptions` maps a tool's name to its new description."""

    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(element) for element in value]
        if not isinstance(value, dict):
            return value
        name = value.get("name")
        if isinstance(name, str) and name in descriptions:
            return value | {"description": descriptions[name]}
        return _map_fields(value, _TOOL_CONTAINERS, describe)

    return _map_fields(body, ("tools", "functions", "toolConfig"), describe)


def count_user_text(api: Api, body: Json, text: str) -> int:
    """Count the user's texts that are exactly `text`."""
    texts: list[str] = []

    def collect(user_text: str) -> str:
        texts.append(user_text)
        return user_text

    _map_user_texts(api, body, collect)
    return texts.count(text)


def replace_user_text(api: Api, body: Json, old: str, new: str, nth: int) -> Json:
    """Replace one of the user's texts: the `nth`, counted from 1, of those that are exactly `old`."""
    occurrences = itertools.count(1)

    def replace_nth(text: str) -> str:
        if text == old and next(occurrences) == nth:
            return new
        return text

    return _map_user_texts(api, body, replace_nth)


def _map_user_texts(api: Api, body: Json, change: Callable[[str], str]) -> Json:
    def visit(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, list):
            return [visit(element) for element in value]
        if isinstance(value, dict) and value.get("type") != "tool_result":
            return _map_fields(value, TEXT_CONTAINERS, visit)
        return value

    translation = get_translation(api, body)
    history = translation.get_history(body)
    for index, item in enumerate(history):
        if any(message.role == "user" for message in translation.parse_history(item)):
            history[index] = visit(item)
    return translation.with_history(body, history)


def _map_fields(document: Json, names: Sequence[str], change: Callable[[Any], Any]) -> Json:
    return document | {name: change(value) for name, value in document.items() if name in names}


def find_authorship_marks(message: Message) -> set[str]:
    """Collect the signatures, thinking and call ids by which a model's message is recognised when it comes back."""
    marks = []
    for part in message.parts:
        if isinstance(part, ThinkingPart):
            marks += [part.signature, part.text]
        elif isinstance(part, ToolCallPart):
            marks += [part.signature, part.id]
    return {to_standard_base64(mark).rstrip("=") for mark in marks if mark}


def strip_foreign_output(api: Api, body: Json, model: str, own_marks: set[str], changes: RequestChanges) -> Json:
    """Remove from a history what only the model that wrote it would accept: its thinking, signatures and item ids.

    `own_marks` are the `find_authorship_marks` of what `model` itself has written. Those messages stay as they are.
    """
    translation = get_translation(api, body)

    def is_foreign(item: Json) -> bool:
        return _is_foreign(translation.parse_history(item), own_marks)

    return _strip_items(translation, body, model, is_foreign, changes)


def strip_translated_output(api: Api, body: Json, model: str, changes: RequestChanges) -> Json:
    """Prepare a history for a model of the caller's own API, although some of its turns may have been translated."""
    translation = get_translation(api, body)
    body = _strip_items(translation, body, model, translation.is_translated_item, changes)
    return translation.fit_call_ids(body, model, changes)


def _strip_items(
    translation: Translation, body: Json, model: str, is_foreign: Callable[[Json], bool], changes: RequestChanges
) -> Json:
    history = translation.get_history(body)
    kept = []
    for item in history:
        if not isinstance(item, dict) or not is_foreign(item):
            kept.append(item)
        elif (stripped := translation.strip_foreign_item(item, model, changes)) is not None:
            kept.append(stripped)
    if kept == history:
        return body
    return translation.with_history(body, kept)


def _is_foreign(messages: list[Message], own_marks: set[str]) -> bool:
    outputs = [message for message in messages if message.role == "assistant"]
    return bool(outputs) and all(own_marks.isdisjoint(find_authorship_marks(message)) for message in outputs)


_OPTIONAL_FIELDS = (
    *SAMPLING_PARAMETERS,
    *("seed", "stop", "presence_penalty", "frequency_penalty", "logprobs", "parallel_tool_calls"),
    *("reasoning_effort", "reasoning.effort", "reasoning.summary", "text.verbosity", "verbosity", "stream_options"),
    *("store", "include", "metadata", "service_tier", "prompt_cache_key", "output_config.effort"),
)
_ALSO_PLAIN_WORDS = ("stop", "store", "include", "metadata", "seed")
_REFUSAL = re.compile(
    r"(?i)unsupported|not (?:be )?(?:support|permitted|allowed)|unrecognized|unknown|deprecated|cannot both"
)
_OUTPUT_LIMIT_NAME = re.compile(r"(?i)max_?(?:completion_|output_?)?tokens")
_TOKEN_COUNT = re.compile(r"(?<![\w.-])\d{4,7}(?![\w-])")  # but not the date in a model's name


def find_allowed_limit(body: Json, message: str) -> int | None:
    """Return the most output that a model allows, if its error says that the request's limit is above that."""
    if not _OUTPUT_LIMIT_NAME.search(message) or "context" in message:
        return None
    requested = find_output_limit(body) or 0
    lower_numbers = [number for number in map(int, _TOKEN_COUNT.findall(message)) if number < requested]
    if not lower_numbers:
        return None
    if "exclusive" in message:  # The error gives a range whose end is not allowed.
        return max(lower_numbers) - 1
    return max(lower_numbers)


def lower_output_limit(api: Api, body: Json, limit: int, changes: RequestChanges) -> None:
    """Lower a body's output limit in place, if it is above `limit`."""
    if (find_output_limit(body) or 0) > limit:
        changes.adapted(f"the limit on output is lowered to {limit:,} tokens, the most that the model allows")
        get_translation(api, body).set_parameter(body, "max_tokens", limit, changes)


def find_refused_field(body: Json, message: str) -> str | None:
    """Return the field that an error message refuses, if the request works without that field. If the message names
    several fields, return the first.
    """
    if not _REFUSAL.search(message):
        return None
    positions = {}
    for name in (*LIMIT_FIELDS, *_OPTIONAL_FIELDS):
        if pop_path(dict(body), name) is None:
            continue
        if mention := re.search(_mention_pattern(name), message):
            positions[name] = mention.start()
    return min(positions, key=positions.__getitem__, default=None)


def _mention_pattern(name: str) -> str:
    """Return a regex that finds a field's name in an error. A name that is also a plain word, such as `stop`, matches
    only in quotes or next to a colon.
    """
    escaped = re.escape(name)
    if name in _ALSO_PLAIN_WORDS:
        return rf"['\"`]{escaped}['\"`]|^{escaped}:|: {escaped}$"
    return rf"(?<![\w.]){escaped}(?!\w)"


def remove_refused_field(body: Json, name: str, changes: RequestChanges) -> None:
    """Remove a field from a body in place. An output limit is not removed, but sent under its other name."""
    if name in LIMIT_FIELDS:
        if name in body:
            rename_limit(body, name, changes)
    elif pop_path(body, name) is not None:
        changes.dropped(f"{name}, which the model refused")
