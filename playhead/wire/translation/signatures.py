"""Takes out of a history what only the model that said it would accept: its thinking, signatures and items' ids."""

from typing import Any

from playhead.schemas.apis import Api
from playhead.schemas.messages import Message, ThinkingPart, ToolCallPart
from playhead.wire.gemini import camel
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.bodies import history_in, messages_of, with_history
from playhead.wire.translation.history import FOREIGN_SIGNATURES, FOREIGN_THINKING
from playhead.wire.values import Json, obj, objects

GEMINI_PLACEHOLDER = "skip_thought_signature_validator"

_PLACED = "another model's calls carry Gemini's placeholder for a thought signature"
_THOUGHTS = ("reasoning_content", "reasoning", "reasoning_details")


def marks_of(message: Message) -> set[str]:
    """What a message is known by when it comes back. Google's SDK writes a signature in another alphabet."""
    parts = (part for part in message.parts if isinstance(part, ThinkingPart | ToolCallPart))
    marks = (mark for one in parts for mark in (one.signature, one.text if isinstance(one, ThinkingPart) else one.id))
    return {mark.replace("-", "+").replace("_", "/").rstrip("=") for mark in marks if mark}


def without_foreign(api: Api, body: Json, model: str, own: set[str], changes: RequestChanges) -> Json:
    """`own` are the marks of what this model has said."""
    history, kept = history_in(api, body), []
    for item in history:
        said = [message for message in messages_of(api, item) if message.role == "assistant"]
        if not said or not isinstance(item, dict) or any(marks_of(message) & own for message in said):
            kept.append(item)
        elif api == "openai-chat":
            kept.append(_of_chat(item, model, changes))
        elif api == "openai-responses":
            kept += _of_responses(item, changes)
        else:
            kept += _of_anthropic(item, changes) if api == "anthropic" else _of_gemini(item, changes)
    return body if kept == history else with_history(api, body, kept)


def _of_chat(message: Json, model: str, changes: RequestChanges) -> Json:
    if any(map(message.get, _THOUGHTS)):
        changes.dropped(FOREIGN_THINKING)
    kept = {name: value for name, value in message.items() if name not in (*_THOUGHTS, "extra_content")}
    if not (calls := objects(message.get("tool_calls"))):
        return kept
    unsigned = [{name: value for name, value in call.items() if name != "extra_content"} for call in calls]
    if model.removeprefix("models/").startswith("gemini"):
        changes.adapted(_PLACED)
        unsigned[0]["extra_content"] = {"google": {"thought_signature": GEMINI_PLACEHOLDER}}
    elif unsigned != calls:
        changes.dropped(FOREIGN_SIGNATURES)
    return kept | {"tool_calls": unsigned}


def _of_responses(item: Json, changes: RequestChanges) -> list[Any]:
    """A call that keeps its id is refused without the reasoning that led to it."""
    if item.get("type") == "reasoning":
        changes.dropped(FOREIGN_THINKING)
        return []
    is_a_call = item.get("type") in ("function_call", "custom_tool_call")
    if is_a_call or "id" not in item:
        return [{name: value for name, value in item.items() if name != "id"}]
    if item.get("role") == "assistant":
        return [{"type": "message", "role": "assistant", "content": messages_of("openai-responses", item)[0].text}]
    return [item]


def _of_anthropic(message: Json, changes: RequestChanges) -> list[Any]:
    blocks = objects(message.get("content"))
    kept = [block for block in blocks if block.get("type") not in ("thinking", "redacted_thinking")]
    if kept == blocks:
        return [message]
    changes.dropped(FOREIGN_THINKING)
    return [message | {"content": kept}] * bool(kept)


def _of_gemini(content: Json, changes: RequestChanges) -> list[Any]:
    kept, is_placed = [], False
    for part in map(camel, objects(content.get("parts"))):
        if part.pop("thoughtSignature", None) or part.get("thought"):
            changes.dropped(FOREIGN_THINKING)
        if obj(part.get("functionCall")) and not is_placed:
            changes.adapted(_PLACED)
            part["thoughtSignature"], is_placed = GEMINI_PLACEHOLDER, True
        if not part.get("thought") and part != {"text": ""}:
            kept.append(part)
    return [content | {"parts": kept}] * bool(kept)
