"""Changes a request's words: its tools' descriptions, a user's message, or one text for another."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from playhead.schemas.apis import Api
from playhead.wire.translation.bodies import history_in, with_history
from playhead.wire.values import Json, obj

_NOT_WORDS = frozenset(
    {"model", "type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "previous_response_id"}
    | {"data", "signature", "thoughtSignature", "thought_signature", "encrypted_content", "thinking"}
)
_HOLD_TOOLS = ("function", "custom", "tools", "functionDeclarations", "function_declarations")


def replaced(value: Any, old: str, new: str) -> Any:
    """In every text but ids, signed thinking and attachments."""
    if isinstance(value, dict):
        return {
            key: one if key in _NOT_WORDS and isinstance(one, str) else replaced(one, old, new)
            for key, one in value.items()
        }
    if isinstance(value, list):
        return [replaced(one, old, new) for one in value]
    return value.replace(old, new) if isinstance(value, str) and not value.startswith("data:") else value


def with_descriptions(body: Json, descriptions: Mapping[str, str]) -> Json:
    """`descriptions` are by the tool's name."""

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return [described(one) for one in value]
        if not isinstance(value, dict):
            return value
        if isinstance(name := value.get("name"), str) and name in descriptions:
            return value | {"description": descriptions[name]}
        return {key: described(one) if key in _HOLD_TOOLS else one for key, one in value.items()}

    return body | {key: described(body[key]) for key in ("tools", "functions") if key in body and descriptions}


def times_said(api: Api, body: Json, text: str) -> int:
    """How many of the user's texts are just that."""
    found: list[str] = []

    def note(said: str) -> str:
        found.append(said)
        return said

    _with_user_texts(api, body, note)
    return found.count(text)


def with_message(api: Api, body: Json, old: str, new: str, nth: int) -> Json:
    """Changes one of the user's texts, the nth of those that are just `old`."""
    places = itertools.count(1)
    return _with_user_texts(api, body, lambda said: new if said == old and next(places) == nth else said)


def _with_user_texts(api: Api, body: Json, change: Callable[[str], str]) -> Json:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(one) for one in value]
        if isinstance(value, dict) and value.get("type") != "tool_result":
            return {key: changed(one) if key in ("content", "parts", "text") else one for key, one in value.items()}
        return change(value) if isinstance(value, str) else value

    history = (changed(one) if obj(one).get("role", "user") == "user" else one for one in history_in(api, body))
    return with_history(api, body, list(history))
