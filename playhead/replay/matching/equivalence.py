"""Compares the requests for which equal JSON would be too strict a test.

One kind is a hooked call, whose hook may report more or less than it did when the tape was recorded. The other is a
model call on a tape that the engine wrote, since no agent would serialize a history exactly as the engine does.
"""

from collections.abc import Iterator
from typing import Any

from playhead.formats.pieces import split_body
from playhead.replay.matching.calls import RecordedCall
from playhead.replay.matching.ignores import Ignores, blank_ignored
from playhead.replay.matching.misses import Difference, differences, values_match
from playhead.replay.matching.normal_form import normal_form
from playhead.schemas.exchange import Request
from playhead.schemas.jsontext import loads_or_none
from playhead.schemas.messages import Api, MediaPart, Message, ToolCallPart, ToolResultPart
from playhead.schemas.paths import digest_json, without_paths
from playhead.wire.neutral import Prompt
from playhead.wire.requests import PromptReader
from playhead.wire.values import Json, as_dict, as_list, as_str

# The fields of any API's request that make up its system prompt and its history.
_HISTORY_FIELDS = frozenset(
    {"messages", "input", "contents", "system", "instructions", "systemInstruction", "system_instruction"}
    | {"previous_response_id", "conversation"}
)


class HookComparison:
    """Compares a hooked call from the agent with a recorded call of the same function.

    `received` and `recorded` are the contents of their normal forms.
    """

    def __init__(self, request: Request, received: Any, call: RecordedCall, recorded: Any) -> None:
        self._received = as_dict(received)
        self._recorded = as_dict(recorded)

        body = as_dict(loads_or_none(request.body))
        self._ignored_paths = [as_str(path) for path in as_list(body.get("ignored"))]
        self._uncompared_arguments = [as_str(name) for name in as_list(body.get("uncompared"))]

        recorded_body = as_dict(loads_or_none(call.body.join()))
        # These attributes changed while hooked functions ran. Each maps to a digest of its real value.
        self._unstable_attributes = as_dict(recorded_body.get("unstable"))
        # Older hooks reported neither their thread nor their objects.
        self._tape_has_objects = call.thread is not None or "objects" in recorded_body

    def differences(self) -> list[Difference]:
        """Return where the two calls differ. Paths that the hook now ignores are ignored in the recorded call too."""
        parts = ("arguments", "objects") if self._tape_has_objects else ("arguments",)
        recorded = {part: without_paths(self._recorded.get(part, {}), self._ignored_paths) for part in parts}
        received = {part: self._received.get(part, {}) for part in parts}
        unstable_paths = [f"objects.{path}" for path in self._unstable_attributes]
        return list(differences(without_paths(recorded, unstable_paths), without_paths(received, unstable_paths)))

    def doubt(self) -> str | None:
        """For calls that have no differences, describe what may still have changed unseen."""
        if self._uncompared_arguments:
            return f"its argument '{self._uncompared_arguments[0][:100]}' could not be compared, and is not in ignore="
        for path, digest in self._unstable_attributes.items():
            if self._has_changed(path, digest):
                return f"'{path[:100]}' differs, perhaps because hooked functions changed it, and is not in ignore="
        if not self._tape_has_objects:
            for name, data in as_dict(self._received.get("objects")).items():
                if _has_data(data):
                    return f"the tape does not have the data of '{name[:100]}', so record it again"
        return None

    def _has_changed(self, path: str, digest: Any) -> bool:
        """Return whether an unstable attribute now has neither its reported nor its real recorded value."""
        parameter, _, attribute = path.partition(".")
        if path in self._ignored_paths or parameter in self._ignored_paths:
            return False
        recorded = _attribute_of(self._recorded, parameter, attribute)
        received = _attribute_of(self._received, parameter, attribute)
        return not values_match(recorded, received) and digest not in (received, digest_json(received))


def _attribute_of(content: Json, parameter: str, attribute: str) -> Any:
    objects = as_dict(content.get("objects"))
    return as_dict(objects.get(parameter)).get(attribute)


def _has_data(reported_object: Any) -> bool:
    """Return whether a hook reported more about an object than its class."""
    return not isinstance(reported_object, dict) or any(key != "__class__" for key in reported_object)


def differences_in_meaning(api: Api, recorded: Request, received: Request, ignores: Ignores) -> list[Difference]:
    """Compare an agent's request with one that the engine composed.

    Messages count by their text, calls, results and attachments, and not by their ids or their form in JSON.
    """
    received_prompt = _read_prompt(api, received)
    recorded_conversation = _read_conversation(_read_prompt(api, recorded))
    if received_prompt.continues or received_prompt.conversation:
        # The agent leaves the earlier history with the provider, while the engine always sends all of it.
        recorded_conversation["history"] = _after_last_model_turn(recorded_conversation["history"])
    recorded_meaning = _meaning(recorded, recorded_conversation, ignores)
    received_meaning = _meaning(received, _read_conversation(received_prompt), ignores)
    return list(differences(recorded_meaning, received_meaning))


def _read_prompt(api: Api, request: Request) -> Prompt:
    return PromptReader(is_bounded=False).read(api, request, split_body(request.body))


def _read_conversation(prompt: Prompt) -> Json:
    """Return a prompt's `system` and `history` in a form that is the same for every API."""
    system_texts = []
    history: list[Json] = []
    for message in prompt.messages:
        if message.role == "system":
            system_texts.append(message.text)
        else:
            history += _history_items(message)
    return {"system": "\n\n".join(system_texts), "history": history}


def _meaning(request: Request, conversation: Json, ignores: Ignores) -> Json:
    """Return the request's content, with its neutral conversation in place of the API's own fields."""
    content = as_dict(normal_form(request, ignores).content)
    other_fields = {key: value for key, value in content.items() if key not in _HISTORY_FIELDS}
    neutral_fields: Json = blank_ignored(conversation, ignores)
    return other_fields | neutral_fields


def _history_items(message: Message) -> Iterator[Json]:
    message_text = message.text.strip()
    if message_text:
        yield {message.role: message_text}
    for part in message.actions:
        if isinstance(part, ToolCallPart):
            yield {"call": part.name, "arguments": part.arguments}
        elif isinstance(part, ToolResultPart):
            yield {"result": part.text}
        elif isinstance(part, MediaPart):
            yield {"attachment": part.data or part.url}


def _after_last_model_turn(history: list[Json]) -> list[Json]:
    model_turns = [index for index, item in enumerate(history) if "assistant" in item or "call" in item]
    return history[max(model_turns, default=-1) + 1 :]
