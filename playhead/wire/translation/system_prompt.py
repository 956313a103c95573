"""Replaces a request's system prompt, and keeps its structure.

A user edits the prompt as one text, but a request may hold it in several blocks and messages. The new text is divided
among the same blocks and messages, so that each keeps its place and its `cache_control`. Later system messages in the
history stay as they are, unless the new prompt covers them too.
"""

import functools
import itertools
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

from playhead.schemas.messages import Api
from playhead.wire.providers.anthropic import strip_attribution
from playhead.wire.providers.registry import get_translation
from playhead.wire.translation.base import Translation
from playhead.wire.translation.edits import TEXT_CONTAINERS, is_system_item, split_system_items
from playhead.wire.values import Json, as_dict

_WORD = re.compile(r"\w+|[^\w\s]")
# The share of words that two texts must have in common to count as an edit, or as a small edit.
_EDIT_SIMILARITY = 0.5
_SMALL_EDIT_SIMILARITY = 0.8

_Texts = tuple[str, ...]


def with_system(api: Api, body: Json, system: str, covers_later_messages: bool = False) -> Json:
    """Replace the system text at the start of a request with `system`.

    The later system messages are replaced too if `covers_later_messages` is set, or if `system` ends with their text.
    """
    translation = get_translation(api, body)
    leading_items, _ = split_system_items(translation.get_history(body))
    leading_texts = _collect_texts(translation, translation.with_history(body, leading_items))
    all_texts = _collect_texts(translation, body)
    old_texts = leading_texts
    if covers_later_messages or _ends_with_later_texts(system, leading_texts, all_texts):
        old_texts = all_texts
    if not old_texts:
        return translation.add_system_prompt(body, system)
    new_texts = iter(_divide(system, old_texts))
    return _map_texts(translation, body, lambda text: next(new_texts, text))


def _ends_with_later_texts(system: str, leading_texts: _Texts, all_texts: _Texts) -> bool:
    """Whether a new prompt ends with the later system messages, word for word or with a small edit."""
    if all_texts == leading_texts:
        return False
    later_words = _WORD.findall(" ".join(all_texts[len(leading_texts) :]))

    def ends_with_later_words(text: str) -> bool:
        return _WORD.findall(text)[-len(later_words) :] == later_words

    if ends_with_later_words(system) and not ends_with_later_words(" ".join(leading_texts)):
        return True
    return _align(all_texts, system).ratio() > max(_SMALL_EDIT_SIMILARITY, _align(leading_texts, system).ratio())


def _collect_texts(translation: Translation, body: Json) -> _Texts:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(translation, body, collect)
    return tuple(texts)


def _map_texts(translation: Translation, body: Json, change: Callable[[str], str]) -> Json:
    """Apply `change` to each system text in turn. A block or a message that is left with no text is removed."""
    body = dict(body)
    for name in translation.system_fields:
        if not body.get(name):
            continue
        body[name] = _map_value(body[name], change)
        if body[name] is None:
            del body[name]

    history = translation.get_history(body)
    changed = [_map_value(item, change) if is_system_item(item) else item for item in history]
    if changed == history:
        return body
    return translation.with_history(body, [item for item in changed if item is not None])


def _map_value(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the texts within a value. Return None if no text is left."""
    if isinstance(value, str):
        return _map_string(value, change)
    if isinstance(value, list):
        return _map_blocks(value, change) or None
    name = next(filter(as_dict(value).get, TEXT_CONTAINERS), None)
    if name is None:
        return value
    inner = _map_value(value[name], change)
    if inner is None:
        return None
    return value | {name: inner}


def _map_string(value: str, change: Callable[[str], str]) -> str | None:
    """Apply `change` to a string. Claude Code's attribution line is not part of the prompt, and is kept unchanged."""
    prompt = strip_attribution(value)
    if not prompt.strip():
        return value
    attribution = value.removesuffix(prompt)
    return (attribution + change(prompt)) or None


def _map_blocks(blocks: list[Any], change: Callable[[str], str]) -> list[Any]:
    """Apply `change` to each block. If a block is removed, its `cache_control` moves to the previous block."""
    kept: list[Any] = []
    for block in blocks:
        changed = _map_value(block, change)
        if changed is not None:
            kept.append(changed)
        elif kept and isinstance(kept[-1], dict) and "cache_control" in as_dict(block):
            kept[-1] = kept[-1] | {"cache_control": block["cache_control"]}
    return kept


@functools.lru_cache(8)
def _align(old_texts: _Texts, new: str) -> SequenceMatcher[str]:
    """Compare texts word by word. The result is cached, since every request of a run has the same prompt."""
    return SequenceMatcher(None, _WORD.findall(" ".join(old_texts)), _WORD.findall(new))


def _divide(new: str, old_texts: _Texts) -> list[str]:
    """Divide a new prompt into one part for each old text. An old text that the new prompt still contains is kept
    unchanged.
    """
    if len(old_texts) == 1:
        return [new]
    rest = new.strip()
    start = 0
    end = len(old_texts)
    while end - start > 1:
        shorter = _remove_last_paragraph(rest, old_texts[end - 1].strip())
        if shorter is None:
            break
        rest = shorter
        end -= 1
    while end - start > 1:
        shorter = _remove_first_paragraph(rest, old_texts[start].strip())
        if shorter is None:
            break
        rest = shorter
        start += 1
    edited_texts = old_texts[start:end]
    parts = map(_copy_outer_whitespace, edited_texts, _split_like(edited_texts, rest))
    return [*old_texts[:start], *parts, *old_texts[end:]]


def _remove_last_paragraph(text: str, paragraph: str) -> str | None:
    """Remove a paragraph from the end of a text. Return None if the paragraph is not there, or has had words added."""
    rest = text.removesuffix(paragraph).rstrip(" ")
    if text.endswith(paragraph) and rest[-1:] in ("", "\n"):
        return rest.rstrip()
    return None


def _remove_first_paragraph(text: str, paragraph: str) -> str | None:
    """Remove a paragraph from the start of a text.

    Return None if the paragraph is not there, or has had words added.
    """
    rest = text.removeprefix(paragraph).lstrip(" \r")
    if text.startswith(paragraph) and rest[:1] in ("", "\n"):
        return rest.lstrip()
    return None


def _split_like(old_texts: _Texts, new: str) -> list[str]:
    """Split a new text at the places where the old texts ended."""
    if len(old_texts) == 1:
        return [new]
    alignment = _align(old_texts, new)
    if alignment.ratio() < _EDIT_SIMILARITY:
        return _split_rewritten(old_texts, new)

    new_words = list(_WORD.finditer(new))
    kept_words = {}  # where each surviving word now stands, by its number among the old words
    for old_start, new_start, length in alignment.get_matching_blocks():
        for offset in range(length):
            kept_words[old_start + offset] = new_words[new_start + offset]
    cuts = [0]
    for boundary in itertools.accumulate(len(_WORD.findall(text)) for text in old_texts[:-1]):
        cuts.append(max(_find_cut(new, kept_words, boundary), cuts[-1]))
    return [new[start:end] for start, end in itertools.pairwise([*cuts, len(new)])]


def _split_rewritten(old_texts: _Texts, new: str) -> list[str]:
    """Split a completely rewritten prompt. If it has one paragraph per old text, each paragraph replaces one old text.
    Otherwise the whole prompt replaces the first old text.
    """
    paragraphs = new.split("\n\n")
    old_paragraphs = "\n\n".join(old_texts).split("\n\n")
    if len(paragraphs) == len(old_texts) == len(old_paragraphs):
        return paragraphs
    return [new] + [""] * (len(old_texts) - 1)


def _find_cut(new: str, kept_words: dict[int, re.Match[str]], boundary: int) -> int:
    """Find the offset in the new text that corresponds to the start of old word number `boundary`."""
    earliest = max((word.end() for number, word in kept_words.items() if number < boundary), default=0)
    latest = min((word.start() for number, word in kept_words.items() if number >= boundary), default=len(new))
    for separator in ("\n\n", "\n"):
        position = new.rfind(separator, earliest, latest)
        if position >= 0:
            return position
    if boundary in kept_words:  # The next text's start is unchanged, so new words go to this text.
        return latest
    return earliest


def _copy_outer_whitespace(old: str, new: str) -> str:
    """Give a new text the old text's leading and trailing whitespace. The whitespace between texts was added only for
    display, and was never sent.
    """
    if not new.strip():
        return ""
    return old.replace(old.strip(), new.strip(), 1)
