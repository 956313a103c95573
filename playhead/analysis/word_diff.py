"""Finds the words in which two texts differ. Every diff of a text in the dashboard is marked by this module.

In scripts that have no spaces between their words, such as Chinese and Thai, each character counts as a word.
"""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

# Latin, accents, Greek, Cyrillic, Armenian, Hebrew, Arabic, the scripts of India, and Korean.
_SPACED_LETTER = r"[A-Za-z0-9_\u00c0-\u024f\u0300-\u0dff\u1e00-\u1fff\uac00-\ud7a3]"
# In Thai, a vowel or tone mark cannot be shown apart from its letter. Nor can an emoji's modifiers.
_ATTACHED_MARK = r"[\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\ufe0f\U0001f3fb-\U0001f3ff]"
_WORD_WITH_SPACE = re.compile(rf"{_SPACED_LETTER}+\s*|\S{_ATTACHED_MARK}*\s*|\s+")

_MIN_SIMILARITY = 0.5
_MAX_DIFF_WORDS = 1500  # difflib's time grows with the square of its input
_MAX_SPAN_CHARS = 4000
_MAX_COMPARED_CHARS = 40_000
_CONTEXT_CHARS = 80


class DiffSpan(NamedTuple):
    """A stretch of text that both versions have, or only the old one, or only the new one."""

    change: Literal["same", "removed", "added"]
    text: str


class _WordDiff(NamedTuple):
    spans: list[DiffSpan]
    is_complete: bool  # whether the spans hold every changed word


def word_diff(old: str, new: str) -> list[DiffSpan]:
    """Compare two texts word by word. Long spans are shortened with an ellipsis, and so is a very long text."""
    return _compare(old, new).spans


def _compare(old: str, new: str) -> _WordDiff:
    start = _diff_start(old, new)
    # Cutting both texts at one length would make their ends differ, so the end that they share is set aside first.
    shared_end = _diff_start(old[start:][::-1], new[start:][::-1])
    old_middle = old[start : len(old) - shared_end]
    new_middle = new[start : len(new) - shared_end]
    is_cut = max(len(old_middle), len(new_middle)) > _MAX_COMPARED_CHARS

    spans = _diff_texts(old_middle[:_MAX_COMPARED_CHARS], new_middle[:_MAX_COMPARED_CHARS])
    has_long_change = any(span.change != "same" and len(span.text) > _MAX_SPAN_CHARS for span in spans)
    shortened = [_shorten_span(span) for span in spans]
    if is_cut or shared_end:
        shortened.append(DiffSpan("same", " …"))
    return _WordDiff(shortened, is_complete=not (is_cut or has_long_change))


def _diff_start(old: str, new: str) -> int:
    """Skip the equal blocks at the start of two long texts, except for the last one before they differ."""
    block = 0
    for block in range(0, min(len(old), len(new)), _MAX_SPAN_CHARS):
        if old[block : block + _MAX_SPAN_CHARS] != new[block : block + _MAX_SPAN_CHARS]:
            break
    return max(0, block - _MAX_SPAN_CHARS)


def _diff_texts(old: str, new: str) -> list[DiffSpan]:
    spans = _diff_words(_WORD_WITH_SPACE.findall(old), _WORD_WITH_SPACE.findall(new))
    return [span for span in spans if span.text]


def _diff_words(old: list[str], new: list[str]) -> Iterator[DiffSpan]:
    prefix = common_prefix_length(old, new)
    suffix = common_prefix_length(old[prefix:][::-1], new[prefix:][::-1])
    yield DiffSpan("same", "".join(old[:prefix]))
    yield from _diff_middle(old[prefix : len(old) - suffix], new[prefix : len(new) - suffix])
    yield DiffSpan("same", "".join(old[len(old) - suffix :]))


def _diff_middle(old: list[str], new: list[str]) -> Iterator[DiffSpan]:
    # Texts that share few words are easier to read whole.
    if max(len(old), len(new)) > _MAX_DIFF_WORDS or not _words_overlap(old, new):
        yield DiffSpan("removed", "".join(old))
        yield DiffSpan("added", "".join(new))
        return
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag == "equal":
            yield DiffSpan("same", "".join(old[old_start:old_end]))
        else:
            yield DiffSpan("removed", "".join(old[old_start:old_end]))
            yield DiffSpan("added", "".join(new[new_start:new_end]))


def _shorten_span(span: DiffSpan) -> DiffSpan:
    change, text = span
    if change == "same" and len(text) > 3 * _CONTEXT_CHARS:
        return DiffSpan(change, f"{text[:_CONTEXT_CHARS]} … {text[-_CONTEXT_CHARS:]}")
    if len(text) > _MAX_SPAN_CHARS:
        return DiffSpan(change, f"{text[:_MAX_SPAN_CHARS]}…")
    return span


def common_prefix_length(old: Sequence[str], new: Sequence[str]) -> int:
    for position, (old_item, new_item) in enumerate(zip(old, new, strict=False)):
        if old_item != new_item:
            return position
    return min(len(old), len(new))


def is_revision(old: str, new: str) -> bool:
    """Whether two texts share enough words that one is probably a new draft of the other."""
    old_words = _WORD_WITH_SPACE.findall(old[:_MAX_SPAN_CHARS])
    new_words = _WORD_WITH_SPACE.findall(new[:_MAX_SPAN_CHARS])
    return _words_overlap(old_words, new_words)


def _words_overlap(old: list[str], new: list[str]) -> bool:
    old_words = set(map(str.strip, old))
    new_words = set(map(str.strip, new))
    return 2 * len(old_words & new_words) >= _MIN_SIMILARITY * (len(old_words) + len(new_words))


# Marking the words in a diff of lines


class DiffBlock(NamedTuple):
    """Adjacent lines of a diff, ready to be shown."""

    kind: Literal["heading", "same", "removed", "added", "edited"]
    """`edited` stands for removed lines together with the added lines that replaced them."""
    spans: list[DiffSpan]


def mark_changed_words(diff: str) -> list[DiffBlock]:
    """Read a diff whose lines start with `@@ `, `- `, `+ ` or two spaces, and merge each edit into one block.

    The words that an edit left alone then appear only once.
    """
    blocks: list[DiffBlock] = []
    for is_change, lines in itertools.groupby(diff.split("\n"), lambda line: line.startswith(("- ", "+ "))):
        if not is_change:
            blocks += map(_read_unchanged_line, lines)
            continue
        changed = list(lines)
        removed = [line[2:] for line in changed if line.startswith("-")]
        added = [line[2:] for line in changed if line.startswith("+")]
        for old, new in _pair_lines(removed, added):
            blocks += _mark_edit(old, new)
    return blocks


def _read_unchanged_line(line: str) -> DiffBlock:
    if line.startswith("@@ "):
        return DiffBlock("heading", [DiffSpan("same", line.removeprefix("@@ "))])
    return DiffBlock("same", [_shorten_span(DiffSpan("same", line.removeprefix("  ")))])


def _pair_lines(removed: list[str], added: list[str]) -> list[tuple[list[str], list[str]]]:
    """Pair each line with its new draft. If lines were also inserted or deleted, pair the two groups as wholes."""
    if len(removed) == len(added) and all(map(is_revision, removed, added)):
        return [([old], [new]) for old, new in zip(removed, added, strict=True)]
    return [(removed, added)]


def _mark_edit(removed: list[str], added: list[str]) -> list[DiffBlock]:
    """Merge an edit into one block. If that would show no shared word, or leave out a change, keep its lines apart."""
    old = "\n".join(removed)
    new = "\n".join(added)
    if old and new:
        comparison = _compare(old, new)
        has_shared_words = any(span.change == "same" for span in comparison.spans)
        if comparison.is_complete and has_shared_words:
            return [DiffBlock("edited", comparison.spans)]
    removed_blocks = [DiffBlock("removed", [DiffSpan("removed", line)]) for line in removed]
    added_blocks = [DiffBlock("added", [DiffSpan("added", line)]) for line in added]
    return removed_blocks + added_blocks
