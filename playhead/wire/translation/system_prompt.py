"""Changes a request's system prompt. Its blocks and messages keep their places, and their marks for the cache."""

import functools
import itertools
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from playhead.schemas.apis import Api
from playhead.wire.providers.anthropic import after_attribution
from playhead.wire.translation.edits import history_in, split_head, with_history
from playhead.wire.values import Json, items, obj

_FIELDS: dict[Api, tuple[str, ...]] = {
    "anthropic": ("system",),
    "gemini": ("systemInstruction", "system_instruction"),
    "openai-responses": ("instructions",),
}
_WORD = re.compile(r"\w+|[^\w\s]")
_LIKENESS_OF_AN_EDIT, _LIKENESS_OF_A_SMALL_EDIT = 0.5, 0.8  # the share of words that two texts have in common


def with_system(api: Api, body: Json, system: str, covers_later_messages: bool = False) -> Json:
    """`system` stands for the system text at the request's start.

    It stands for the later system messages too if the caller says so, or if it ends with them.
    """
    every = _texts(api, body)
    leading = _texts(api, with_history(api, body, split_head(history_in(api, body))[0]))
    old = every if covers_later_messages or _has_the_later_texts(system, leading, every) else leading
    if not old:
        return _with_a_new_one(api, body, system)
    new = iter(_divided(system, old))
    return _with_texts(api, body, lambda text: next(new, text))


def _has_the_later_texts(system: str, leading: tuple[str, ...], every: tuple[str, ...]) -> bool:
    """Whether a new prompt ends with the later system messages, word for word or with a small edit."""
    if every == leading:
        return False
    later = _WORD.findall(" ".join(every[len(leading) :]))
    if _WORD.findall(system)[-len(later) :] == later and _WORD.findall(" ".join(leading))[-len(later) :] != later:
        return True
    return _alignment(every, system).ratio() > max(_LIKENESS_OF_A_SMALL_EDIT, _alignment(leading, system).ratio())


def _with_a_new_one(api: Api, body: Json, system: str) -> Json:
    if api == "openai-chat":
        return with_history(api, body, [{"role": "system", "content": system}, *history_in(api, body)])
    if api == "gemini":
        rest = {name: value for name, value in body.items() if name not in _FIELDS[api]}
        return rest | {"systemInstruction": {"parts": [{"text": system}]}}
    if attribution := api == "anthropic" and items(body.get("system")):
        return body | {"system": [*attribution, {"type": "text", "text": system}]}
    return body | {_FIELDS[api][0]: system}


def _texts(api: Api, body: Json) -> tuple[str, ...]:
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    _with_texts(api, body, note)
    return tuple(found)


def _with_texts(api: Api, body: Json, change: Callable[[str], str]) -> Json:
    """Changes each system text in turn. A block or a message that is left with no text is removed."""
    body = dict(body)
    for name in _FIELDS.get(api, ()):
        if body.get(name):
            body[name] = _changed(body[name], change)
            if body[name] is None:
                del body[name]
    history = history_in(api, body)
    new = [_changed(one, change) if obj(one).get("role") in ("system", "developer") else one for one in history]
    return body if new == history else with_history(api, body, [one for one in new if one is not None])


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        prompt = after_attribution(value)
        return (value.removesuffix(prompt) + change(prompt) or None) if prompt.strip() else value
    if isinstance(value, list):
        kept: list[Any] = []
        for block in value:
            if (new := _changed(block, change)) is not None:
                kept.append(new)
            elif kept and isinstance(kept[-1], dict) and "cache_control" in obj(block):
                kept[-1] = kept[-1] | {"cache_control": block["cache_control"]}
        return kept or None
    for key in ("content", "parts", "text"):
        if obj(value).get(key):
            inner = _changed(value[key], change)
            return None if inner is None else value | {key: inner}
    return value


@functools.lru_cache(8)
def _alignment(texts: tuple[str, ...], new: str) -> SequenceMatcher[str]:
    return SequenceMatcher(None, [word for text in texts for word in _WORD.findall(text)], _WORD.findall(new))


def _divided(new: str, old: tuple[str, ...]) -> list[str]:
    """The new prompt, in the parts that correspond to the old texts. A text that it still has stays as it is."""
    if len(old) == 1:
        return [new]
    start, end, rest = 0, len(old), new.strip()
    while end - start > 1 and (before := _before_paragraph(rest, old[end - 1].strip())) is not None:
        rest, end = before, end - 1
    while end - start > 1 and (after := _after_paragraph(rest, old[start].strip())) is not None:
        rest, start = after, start + 1
    edited = old[start:end]
    parts = (_spaced_like(text, part) for text, part in zip(edited, _cut_like(edited, rest), strict=True))
    return [*old[:start], *parts, *old[end:]]


def _before_paragraph(text: str, paragraph: str) -> str | None:
    """The rest of a text that ends in this paragraph. None if it does not, or if words were added to the paragraph."""
    rest = text.removesuffix(paragraph).rstrip(" ")
    return rest.rstrip() if text.endswith(paragraph) and rest[-1:] in ("", "\n") else None


def _after_paragraph(text: str, paragraph: str) -> str | None:
    """Likewise, for a text that starts with it."""
    rest = text.removeprefix(paragraph).lstrip(" \r")
    return rest.lstrip() if text.startswith(paragraph) and rest[:1] in ("", "\n") else None


def _cut_like(old: tuple[str, ...], new: str) -> list[str]:
    """Cuts the new text where the old ones ended. One that is wholly rewritten takes the place of the first."""
    alignment = _alignment(old, new) if len(old) > 1 else None
    if not alignment or alignment.ratio() < _LIKENESS_OF_AN_EDIT:
        paragraphs = new.split("\n\n")
        has_one_for_each = len(paragraphs) == len(old) == len("\n\n".join(old).split("\n\n"))
        return paragraphs if has_one_for_each else [new, *[""] * (len(old) - 1)]
    words = list(_WORD.finditer(new))
    kept = {at + n: words[to + n] for at, to, size in alignment.get_matching_blocks() for n in range(size)}
    cuts = [0]
    for boundary in itertools.accumulate(len(_WORD.findall(text)) for text in old[:-1]):  # counted in words
        left = max((word.end() for place, word in kept.items() if place < boundary), default=0)
        right = min((word.start() for place, word in kept.items() if place >= boundary), default=len(new))
        breaks = [at for mark in ("\n\n", "\n") if (at := new.rfind(mark, left, right)) >= 0]
        if breaks:
            cut = breaks[0]
        elif boundary in kept:  # the next text starts as it did, so what is new belongs to this one
            cut = right
        else:
            cut = left
        cuts.append(max(cut, cuts[-1]))
    return [new[start:end] for start, end in itertools.pairwise([*cuts, len(new)])]


def _spaced_like(old: str, new: str) -> str:
    """With the old text's whitespace at its ends. That between the texts was only shown, and never sent."""
    return old.replace(old.strip(), new.strip(), 1) if new.strip() else ""
