"""Reads from a model's error which field or output limit it refuses, and changes the request to suit it."""

import re

from playhead.schemas.apis import Api
from playhead.wire.neutral import RequestChanges
from playhead.wire.options import find_output_limit
from playhead.wire.providers.openai_chat_translation import LIMIT_FIELDS, rename_limit
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.base import SAMPLING_PARAMETERS
from playhead.wire.values import Json, pop_path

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
        get_translation(api).set_parameter(body, "max_tokens", limit, changes)


def find_refused_field(body: Json, message: str) -> str | None:
    """Return the field that an error blames, if the request can do without it. Of several, the first named counts."""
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
    """A name that is also a plain word, such as `stop`, counts only in quotes or next to a colon."""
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
