"""Explains a miss, which is a request that the tape cannot answer.

The explanation goes to the terminal, and into the error that the agent's SDK raises. It shows where the request
differs from the nearest recorded one, and what to ignore if only times, ids or numbers changed.
"""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from msgspec import UNSET, Struct

from playhead.replay.advice import ReplayCaller
from playhead.replay.matching.json_paths import child_path
from playhead.schemas.marks import REDACTED

_MAX_CHANGED_LINES = 12
_MAX_OTHER_PATHS_SHOWN = 3
_MAX_EXCERPT_LENGTH = 600
_EXCERPT_CONTEXT = 120

_HISTORY_ITEM_PATH = re.compile(r"(?:messages|input|contents)\[\d+\]")


class Miss(Struct, frozen=True, kw_only=True):
    """A request that the tape could not answer."""

    kind: Literal["differs", "already_used", "nothing_like_it"]
    """`differs` if the tape has a similar request, `already_used` if the agent sent a recorded request once too often,
    and `nothing_like_it` if the tape has no call of this kind."""
    step: int | None = None
    """The nearest recorded step, or null if there is none."""
    tool: str | None = None
    """The tool's name, if the request is a hooked call or a call to an MCP server's tool."""
    path: str
    """The JSON path of the first difference."""
    recorded: str
    """What the tape has at that path. A long text is cut down to the part that differs."""
    received: str
    """What the agent sent there."""
    other_paths: tuple[str, ...] = ()
    """Up to 20 more paths at which the two requests differ."""
    ignore: str | None = None
    """A pattern for `--ignore` that, with `ignore_paths`, makes them match. Null if none is needed, or if more than
    times, ids and numbers differ."""
    ignore_paths: tuple[str, ...] = ()
    """The paths for `--ignore-path` that, with `ignore`, make them match."""
    past_the_end: bool = False
    """Whether the request only adds messages to the tape's last call."""
    new_upstream: str | None = None
    """For `nothing_like_it`, the request's upstream if the tape has no call to it at all."""


class MissHints(NamedTuple):
    """The advice for a miss, which depends on whether the user runs a command, a suite or pytest."""

    ignore: str
    """How to ignore text, with `%s` for the pattern."""
    ignore_paths: str
    """How to ignore values, with `%s` for the quoted paths."""
    path_separator: str
    """What stands between two quoted paths."""
    option_separator: str
    """What stands between `ignore` and `ignore_paths`."""
    alternative: str
    """What else the user can do, offered after those."""
    if_intended: str
    """What to do if the agent is meant to have changed."""


COMMAND_HINTS = MissHints(
    ignore="--ignore '%s'",
    ignore_paths="--ignore-path %s",
    path_separator=" --ignore-path ",
    option_separator=" ",
    alternative="To continue live, add --live-from miss.",
    if_intended="record the tape again, or add --live-from miss to continue live",
)
SUITE_HINTS = MissHints(
    ignore="ignore = ['%s']",
    ignore_paths="ignore_paths = [%s]",
    path_separator=", ",
    option_separator=" and ",
    alternative="To record the tape again, add --update.",
    if_intended="add --update to record the tape again",
)
PYTEST_HINTS = MissHints(
    ignore="ignore=[r'%s']",
    ignore_paths="ignore_paths=[%s]",
    path_separator=", ",
    option_separator=", ",
    alternative="To record the tape again, add --playhead-update.",
    if_intended="add --playhead-update to record the tape again",
)
VITEST_HINTS = MissHints(
    ignore="ignore: [String.raw`%s`]",
    ignore_paths="ignorePaths: [%s]",
    path_separator=", ",
    option_separator=", ",
    alternative="To record the tape again, run with PLAYHEAD_RECORD=update.",
    if_intended="run with PLAYHEAD_RECORD=update to record the tape again",
)
MISS_HINTS: dict[ReplayCaller, MissHints] = {
    "command": COMMAND_HINTS,
    "suite": SUITE_HINTS,
    "pytest": PYTEST_HINTS,
    "vitest": VITEST_HINTS,
}


def summarize_miss(miss: Miss) -> str:
    """Describe a miss in one line."""
    step = f"step {miss.step}"
    if miss.tool:
        step += f" ({miss.tool})"
    if miss.kind == "already_used":
        return f"{step} was played already: this request was {miss.recorded} in the recording, and came once more"
    if miss.kind == "nothing_like_it":
        return f"the tape has nothing like this call to {miss.received}; it has calls to {miss.recorded}"
    if miss.past_the_end:
        return f"the tape ends at {step}, but the agent went on: {miss.path} is new"
    return f"{step} is not on the tape as it was sent: {miss.path} differs"


def explain_miss(miss: Miss, hints: MissHints = COMMAND_HINTS) -> str:
    """Describe a miss in several lines: what happened, what changed, and what the user can do."""
    lines = [summarize_miss(miss)]
    if miss.kind == "differs":
        changes = changed_lines(miss.recorded, miss.received)
        if miss.past_the_end:
            changes = [line for line in changes if line.startswith("+")]
        lines += [f"  {line}" for line in changes]
    if miss.other_paths:
        label = "also new" if miss.past_the_end else "also different"
        lines.append(f"  {label}: {', '.join(abbreviate(miss.other_paths, _MAX_OTHER_PATHS_SHOWN))}")
    consequence = "The tool was not run." if miss.tool else "Nothing was sent upstream."
    lines.append(f"{consequence} {_advise(miss, hints)}")
    return "\n".join(lines)


def _advise(miss: Miss, hints: MissHints) -> str:
    remedy = format_remedy(miss, hints)
    if remedy:
        return f"If this is expected, add {remedy}. {hints.alternative}"
    if miss.new_upstream:
        cause = f"Either the calls to '{miss.new_upstream}' are new, or they went around Playhead in the recording."
        return f"{cause} In both cases, {hints.if_intended}."
    return f"If the change is intended, {hints.if_intended}."


def format_remedy(miss: Miss, hints: MissHints = COMMAND_HINTS) -> str | None:
    """Write what makes the request match, to follow the word "add". Return None if nothing should be ignored."""
    if miss.tool and miss.path.startswith("objects."):
        attribute = re.sub(r"\[\d+\]", "", miss.path.removeprefix("objects."))
        return f'ignore=["{attribute}"] to its @playhead.tool'

    options = []
    if miss.ignore:
        options.append(hints.ignore % miss.ignore)
    if miss.ignore_paths:
        quoted_paths = [f"'{path}'" for path in miss.ignore_paths]
        options.append(hints.ignore_paths % hints.path_separator.join(quoted_paths))
    return hints.option_separator.join(options) or None


def distinct_misses(misses: Iterable[Miss]) -> list[Miss]:
    """Leave out a client's retries: the misses that have the same first difference, or the same remedy, as another."""
    distinct: dict[object, Miss] = {}
    for miss in misses:
        what_differs = format_remedy(miss) or (miss.recorded, miss.received)
        distinct.setdefault((miss.kind, miss.step, miss.path, what_differs), miss)
    return list(distinct.values())


def changed_lines(recorded: str, received: str) -> list[str]:
    """Return the lines that only one of two texts has, each after a `-` or a `+`."""
    if recorded.split() == received.split():  # only whitespace differs, so quote the texts to show it
        return [f"- {recorded!r}", f"+ {received!r}"]
    diff = list(difflib.unified_diff(recorded.split("\n"), received.split("\n"), n=0, lineterm=""))
    without_headers = [line for line in diff[2:] if not line.startswith("@@")]
    return abbreviate([f"{line[0]} {line[1:]}" for line in without_headers], _MAX_CHANGED_LINES)


def abbreviate(items: Sequence[object], limit: int) -> list[str]:
    """Return the first `limit` items as text, followed by an ellipsis if there are more."""
    shown = [str(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append("…")
    return shown


class Difference(Struct, frozen=True):
    """One place where two JSON values differ. A side that has nothing there is `UNSET`."""

    path: str
    recorded: Any
    received: Any

    @property
    def is_appended(self) -> bool:
        """Whether this is a message that comes after all those of the recorded history."""
        return self.recorded is UNSET and bool(_HISTORY_ITEM_PATH.fullmatch(self.path))

    def excerpts(self) -> tuple[str, str]:
        """Return both sides as text. Long texts are cut down to the part that differs."""
        recorded = _display(self.recorded)
        received = _display(self.received)
        if recorded == received:  # as with the number 1 and the string "1"
            recorded = json.dumps(self.recorded, ensure_ascii=False)
            received = json.dumps(self.received, ensure_ascii=False)
        if max(len(recorded), len(received)) <= _MAX_EXCERPT_LENGTH:
            return recorded, received
        prefix_length, suffix_length = common_affixes(recorded, received)
        return _excerpt(recorded, prefix_length, suffix_length), _excerpt(received, prefix_length, suffix_length)


def _display(value: Any) -> str:
    if value is UNSET:
        return "(absent)"
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _excerpt(text: str, prefix_length: int, suffix_length: int) -> str:
    """Return what lies between a text's prefix and suffix, with some context on both sides."""
    start = max(0, prefix_length - _EXCERPT_CONTEXT)
    end = min(len(text) - suffix_length + _EXCERPT_CONTEXT, start + _MAX_EXCERPT_LENGTH)
    excerpt = text[start:end]
    if start > 0:
        excerpt = "…" + excerpt
    if end < len(text):
        excerpt += "…"
    return excerpt


def common_affixes(first: str, second: str) -> tuple[int, int]:
    """Return the lengths of the common prefix and the common suffix of two texts. The two never overlap."""
    prefix_length = _common_prefix_length(first, second)
    suffix_length = _common_prefix_length(first[prefix_length:][::-1], second[prefix_length:][::-1])
    return prefix_length, suffix_length


def _common_prefix_length(first: str, second: str) -> int:
    # This is a binary search, since a text may be megabytes of base64.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def differences(recorded: Any, received: Any, path: str = "") -> Iterator[Difference]:
    """Yield each place where two JSON values differ. A redaction marker in `recorded` matches whatever replaces it."""
    if isinstance(recorded, dict) and isinstance(received, dict):
        for key in recorded | received:
            yield from differences(recorded.get(key, UNSET), received.get(key, UNSET), child_path(path, key))
    elif isinstance(recorded, list) and isinstance(received, list):
        for index, (recorded_item, received_item) in enumerate(_align_items(recorded, received)):
            yield from differences(recorded_item, received_item, f"{path}[{index}]")
    elif not _leaf_matches(recorded, received):
        yield Difference(path or "body", recorded, received)


def values_match(recorded: Any, received: Any) -> bool:
    """Return whether two JSON values have no `differences`."""
    return not any(differences(recorded, received))


def _align_items(recorded: list[Any], received: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair two lists' items. An inserted message counts as one difference, and does not shift all that follow."""
    recorded_end = len(recorded)
    received_end = len(received)
    if recorded_end != received_end:
        while recorded_end and received_end and recorded[recorded_end - 1] == received[received_end - 1]:
            recorded_end -= 1
            received_end -= 1
    return zip_longest(recorded[:recorded_end], received[:received_end], fillvalue=UNSET)


def _leaf_matches(recorded: Any, received: Any) -> bool:
    if type(recorded) is type(received) and recorded == received:
        return True
    if isinstance(received, int | float):
        return bool(recorded == REDACTED)  # redaction turns a number into a string
    if isinstance(recorded, str) and isinstance(received, str) and REDACTED in recorded:
        return _matches_around_markers(recorded, received)
    return False


def _matches_around_markers(recorded: str, received: str) -> bool:
    """Return whether `received` is `recorded` with some value in the place of each redaction marker."""
    prefix, *middle_parts, suffix = recorded.split(REDACTED)
    position = len(prefix)
    end = len(received) - len(suffix)
    if not received.startswith(prefix) or not received.endswith(suffix) or position > end:
        return False
    for part in middle_parts:
        part_start = received.find(part, position, end)
        if part_start < 0 or _has_words_beside_marker(received[position:part_start]):
            return False
        position = part_start + len(part)
    return not _has_words_beside_marker(received[position:end])


def _has_words_beside_marker(text: str) -> bool:
    """Return whether the text has both a redaction marker and whitespace. A marker in the new request means that the
    secret was already removed, so any words beside it are a real change.
    """
    return REDACTED in text and re.search(r"\s", text) is not None
