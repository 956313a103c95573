"""Fits a request to what its model is known to take. What only its errors tell is in `refusals`.

Reads from a model's error which field or limit it does not take, and changes the request so that it will.
"""

import hashlib
import re
from typing import Any

from playhead.schemas.apis import Api
from playhead.schemas.jsontext import encodable
from playhead.wire.providers.base import RequestChanges
from playhead.wire.requests import most_output
from playhead.wire.translation.edits import SAMPLING, history_in, set_parameter, take, with_history
from playhead.wire.translation.history import asking_for_json
from playhead.wire.translation.json_schemas import from_gemini
from playhead.wire.values import Json, count, items, obj, objects, text

_LIMITS = ("max_tokens", "max_completion_tokens")
_OPTIONAL = (
    *(*SAMPLING, "seed", "stop", "presence_penalty", "frequency_penalty", "logprobs", "parallel_tool_calls"),
    *("reasoning_effort", "reasoning.effort", "reasoning.summary", "text.verbosity", "verbosity", "stream_options"),
    *("store", "include", "metadata", "service_tier", "prompt_cache_key", "output_config.effort"),
)
_REFUSAL = re.compile(
    r"(?i)unsupported|not (?:be )?(?:support|permitted|allowed)|unrecognized|unknown|deprecated|cannot both"
)


def limit_named_in(body: Json, message: str) -> int | None:
    """The most output that a model allows, if its error says that the request's limit is over that."""
    is_of_the_limit = re.search(r"(?i)max_?(?:completion_|output_?)?tokens", message) and "context" not in message
    numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d{4,7}(?![\w-])", message)] if is_of_the_limit else []
    return max(
        (number - ("exclusive" in message) for number in numbers if number < (most_output(body) or 0)), default=None
    )


def within_limit(api: Api, body: Json, limit: int, changes: RequestChanges) -> None:
    if (most_output(body) or 0) > limit:
        changes.adapted(f"the limit on output is lowered to {limit:,} tokens, the most that the model allows")
        set_parameter(api, body, "max_tokens", limit, changes)


def refused_in(body: Json, message: str) -> str | None:
    """The field that an error blames, if the request can do without it."""
    if not _REFUSAL.search(message):
        return None
    held = (name for name in (*_LIMITS, *_OPTIONAL) if take(dict(body), name) is not None)
    named = {name: found.start() for name in held if (found := re.search(_as_a_field(name), message))}
    return min(named, key=named.__getitem__, default=None)


def _as_a_field(name: str) -> str:
    """`stop` and `store` are also plain words, so those count only in quotes or before a colon."""
    escaped = re.escape(name)
    is_a_word = name in ("stop", "store", "include", "metadata", "seed")
    return rf"['\"`]{escaped}['\"`]|^{escaped}:|: {escaped}$" if is_a_word else rf"(?<![\w.]){escaped}(?!\w)"


def without_refused(body: Json, name: str, changes: RequestChanges) -> None:
    if name in _LIMITS:
        if name in body:
            rename_limit(body, name, changes)
    elif take(body, name) is not None:
        changes.dropped(f"{name}, which the model refused")


def rename_limit(body: Json, old: str, changes: RequestChanges) -> None:
    """Chat Completions has two names for the limit on output, and some models take only one."""
    [new] = (name for name in _LIMITS if name != old)
    changes.adapted(f"{old} is sent as {new}")
    body[new] = body.pop(old)


ANTHROPIC_VERSION = "2023-06-01"  # the one that takes a temperature

_WITHOUT_SAMPLING = "2026-10-21"
_USUAL_LIMIT, _LOWEST_LIMIT = 8192, 16
_MOST_STOPS = 4
_REASONING_MODEL = re.compile(r"o\d|gpt-(?:[5-9]|\d\d(?!-turbo))")
_ID_FORMS = {"anthropic": r"[A-Za-z0-9_-]+", "openai-chat": ".{1,40}"}
_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id")
_CALLS = ("function", "custom", "tool_use")


def fitted(api: Api, body: Json, model: str, version: str, changes: RequestChanges) -> Json:
    """`version` is Anthropic's, as the request will name it."""
    body, name = _with_fitting_ids(api, dict(body), model, changes), model.rpartition("/")[2]
    if api == "anthropic":
        _fit_anthropic(body, version, changes)
    if api == "openai-responses" and 0 < (most_output(body) or 0) < _LOWEST_LIMIT:
        changes.adapted(f"max_output_tokens is raised to {_LOWEST_LIMIT}, the least that this API takes")
        body["max_output_tokens"] = _LOWEST_LIMIT
    if api == "openai-chat" and _REASONING_MODEL.match(name) and "max_tokens" in body:
        rename_limit(body, "max_tokens", changes)
    if api == "openai-chat" and name.startswith("gpt-") and len(items(body.get("stop"))) > _MOST_STOPS:
        changes.dropped(f"the stop sequences after the first {_MOST_STOPS}, which is all that OpenAI takes")
        body["stop"] = body["stop"][:_MOST_STOPS]
    if api == "gemini" and re.match(r"gemini-[12]\.", name):
        _move_json_to_the_prompt(body, changes)
    return body


def _move_json_to_the_prompt(body: Json, changes: RequestChanges) -> None:
    has_functions = any("functionDeclarations" in tool for tool in objects(body.get("tools")))
    if has_functions and obj(body.get("generationConfig")).get("responseMimeType") == "application/json":
        changes.adapted("JSON is asked for in the system prompt, since Gemini 2 has no JSON mode beside tools")
        _, *schemas = (take(body, f"generationConfig.response{name}") for name in ("MimeType", "Schema", "JsonSchema"))
        asking = {"text": asking_for_json("", from_gemini(schemas[0]) or schemas[1])}
        body["systemInstruction"] = {"parts": [*items(obj(body.get("systemInstruction")).get("parts")), asking]}


def refused_by_version(version: str) -> tuple[str, ...]:
    return SAMPLING * (version >= _WITHOUT_SAMPLING)


def _fit_anthropic(body: Json, version: str, changes: RequestChanges) -> None:
    if body.get("max_tokens") is None:
        changes.adapted(f"max_tokens is set to {_USUAL_LIMIT:,}, since Anthropic requires one")
        body["max_tokens"] = _USUAL_LIMIT
    for name in refused_by_version(version):
        if body.pop(name, None) is not None:
            changes.dropped(f"{name}, which Anthropic's API no longer takes in version {version[:20]}")
    given = items(body.get("stop_sequences"))
    if (stops := [one for one in given if text(one).strip()]) != given:
        changes.dropped("a stop sequence that is only whitespace, which Anthropic refuses")
        set_parameter("anthropic", body, "stop", stops or None, changes)
    if count(body.get("temperature")) and body["temperature"] > 1:
        changes.adapted("temperature is lowered to 1, the most that Anthropic takes")
        body["temperature"] = 1


def _with_fitting_ids(api: Api, body: Json, model: str, changes: RequestChanges) -> Json:
    is_mistral = api == "openai-chat" and re.match(r"(?:open-)?(?:mi|ma|code|dev|pix|mini|magi)[sx]?tral", model)
    takes = "[A-Za-z0-9]{9}" if is_mistral else _ID_FORMS.get(api, ".{1,64}")

    def fit(id: Any) -> Any:
        if not isinstance(id, str) or re.fullmatch(takes, id):
            return id
        changes.adapted("the ids of tool calls are rewritten in a form that the model's API takes")
        digest = hashlib.sha256(encodable(id).encode()).hexdigest()
        return digest[:9] if is_mistral else f"call_{digest[:24]}"

    def within(item: Any, depth: int) -> Any:
        if isinstance(item, list):
            return [within(one, depth) for one in item]
        names = (*_ID_FIELDS, *["id"] * (obj(item).get("type") in _CALLS))
        changed = {name: fit(item[name]) for name in names if name in obj(item)}
        changed |= {
            name: within(item[name], 1) for name in ("content", "tool_calls") if not depth and name in obj(item)
        }
        return item | changed if changed else item

    history = history_in(api, body)
    fitting = history if api == "gemini" else [within(item, 0) for item in history]
    return body if fitting == history else with_history(api, body, fitting)
