"""Where each API keeps a sampling parameter."""

from typing import Any

from playhead.schemas.apis import Api
from playhead.wire.gemini import camel
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.values import Json, obj

SAMPLING = ("temperature", "top_p", "top_k")
_APIS: tuple[Api, ...] = ("openai-chat", "openai-responses", "anthropic", "gemini")
# For each of _APIS in turn: the dotted path, or None if it has no such parameter.
_PLACES: dict[str, tuple[str | None, ...]] = {
    "temperature": ("temperature", "temperature", "temperature", "generationConfig.temperature"),
    "top_p": ("top_p", "top_p", "top_p", "generationConfig.topP"),
    "top_k": (None, None, "top_k", "generationConfig.topK"),
    "max_tokens": ("max_tokens", "max_output_tokens", "max_tokens", "generationConfig.maxOutputTokens"),
    "stop": ("stop", None, "stop_sequences", "generationConfig.stopSequences"),
    "seed": ("seed", None, None, "generationConfig.seed"),
    "presence_penalty": ("presence_penalty", None, None, "generationConfig.presencePenalty"),
    "frequency_penalty": ("frequency_penalty", None, None, "generationConfig.frequencyPenalty"),
    "reasoning_effort": ("reasoning_effort", "reasoning.effort", None, None),
}
_NEWER_LIMIT = "max_completion_tokens"


def in_camel_case(body: Json) -> Json:
    """A Gemini request with one spelling of its own fields and of its generationConfig."""
    body = camel(body)
    return body | {"generationConfig": camel(body["generationConfig"])} if "generationConfig" in body else body


def take_parameters(api: Api, body: Json) -> dict[str, Any]:
    """Takes them out of the body."""
    found = {name: take(body, place) for name in _PLACES if (place := _place(api, name))}
    if api == "openai-chat":
        found["max_tokens"] = take(body, _NEWER_LIMIT) or found["max_tokens"]
    if isinstance(found.get("stop"), str):
        found["stop"] = [found["stop"]]
    return {name: value for name, value in found.items() if value not in (None, [])}


def set_parameter(api: Api, body: Json, name: str, value: Any, changes: RequestChanges) -> None:
    """None removes it. A name that is not known here is a path into the body, such as `thinking.type`."""
    if not (place := _place(api, name) if name in _PLACES else name):
        return None if value is None else changes.dropped(f"{name}, which {api} does not have")
    if name == "max_tokens" and body.get(_NEWER_LIMIT) is not None:
        place = _NEWER_LIMIT
    if value is None:
        take(body, place)
        return None
    *outer, last = place.split(".")
    for key in outer:
        body[key] = dict(obj(body.get(key)))
        body = body[key]
    body[last] = [value] if name == "stop" and isinstance(value, str) else value
    return None


def take(body: Json, place: str) -> Any:
    """Removes the value at a dotted path, and an object that this leaves empty."""
    outer, _, rest = place.partition(".")
    if not rest:
        return body.pop(outer, None)
    if not isinstance(body.get(outer), dict):
        return None
    inner = body[outer] = dict(body[outer])
    value = take(inner, rest)
    if not inner:
        del body[outer]
    return value


def _place(api: Api, name: str) -> str | None:
    return _PLACES[name][_APIS.index(api)]
