"""Reads from a model's error which field or limit it does not take, and changes the request so that it will."""

import re

from playhead.schemas.apis import Api
from playhead.wire.options import most_output
from playhead.wire.translation.ask import RequestChanges
from playhead.wire.translation.parameters import SAMPLING, set_parameter, take
from playhead.wire.values import Json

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
