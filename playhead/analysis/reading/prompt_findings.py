"""Finds problems with what a request sends: a broken prompt cache, lost history, or a heavy prompt."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import mask_counters
from playhead.analysis.formatting import format_call, format_cost, format_count, shorten
from playhead.analysis.versions import PromptVersion, serialize_tool
from playhead.analysis.word_diff import common_prefix_length
from playhead.schemas.messages import (
    Api,
    MediaPart,
    Message,
    Tool,
    ToolCallPart,
    ToolResultPart,
    remove_whitespace,
    searchable_text,
)
from playhead.schemas.readings import StepFinding
from playhead.schemas.settings import FindingSettings
from playhead.schemas.steps import Usage
from playhead.wire.neutral import Prompt
from playhead.wire.providers.registry import get_provider

_MIN_CACHED_TOKENS = 1024  # the large providers cache no shorter prompt
_MIN_MISSED_TOKENS = 512  # providers cache in blocks, so a few tokens always miss the cache
_DIFF_CONTEXT_CHARS = 60

_MAX_LISTED_ITEMS = 10

_DEFAULT_SYSTEM_TOKENS = 800
_DEFAULT_TOOL_COUNT = 15
_DEFAULT_TOOL_TOKENS = 2000
_MESSAGE_OVERHEAD_BYTES = 16  # stands for the few tokens that frame each message
_MAX_TOKENS_PER_BYTE = 1 / 2  # anything above this is the provider's own preamble
_GUESSED_TOKENS_PER_BYTE = 1 / 5


# The prompt cache. It covers only the prefix that a request shares exactly with the previous request.


class _PromptChange(NamedTuple):
    """The first thing in which a request differs from the one before."""

    kind: str  # goes into the finding's signature
    description: str
    old: str
    new: str


def used_cache(usage: Usage) -> bool:
    return bool(usage.cached_tokens or usage.cache_write_tokens)


def count_missed_cache_tokens(before: Usage, after: Usage, api: Api | None) -> int:
    """Count the tokens that one call should have left in the cache, and that the next call did not get from it."""
    cached = 0
    if get_provider(api).has_explicit_cache:
        cached = (before.cached_tokens or 0) + (before.cache_write_tokens or 0)
    elif before.cached_tokens is not None or after.cached_tokens is not None:
        input_tokens = before.input_tokens or 0
        if input_tokens >= _MIN_CACHED_TOKENS:
            cached = input_tokens
    missed = min(cached, after.input_tokens or 0) - (after.cached_tokens or 0)
    return missed if missed >= _MIN_MISSED_TOKENS else 0


def usage_with_cache_hit(usage: Usage, missed: int) -> Usage:
    """Return the usage that a call would have had if the `missed` tokens had come from the cache."""
    usage = replace(usage, cached_tokens=(usage.cached_tokens or 0) + missed)
    if usage.cache_write_tokens:
        usage = replace(usage, cache_write_tokens=max(0, usage.cache_write_tokens - missed))
    return usage


def explain_cache_miss(
    before: Prompt, after: Prompt, missed: int, extra_cost: float | None, is_guess: bool
) -> StepFinding | None:
    """Return a finding that names the first change between two requests. Return None if nothing changed, because then
    the cache simply expired.
    """
    # These are checked in the order in which providers lay out a prompt.
    change = (
        _find_model_change(before, after) or _find_tool_change(before, after) or _find_message_change(before, after)
    )
    if not change:
        return None
    message = f"{change.description} changed, so {missed:,} tokens missed the prompt cache"
    if extra_cost:
        message += f", which cost {format_cost(extra_cost)} more"
    evidence = _format_first_difference(change.old, change.new)
    return StepFinding("cache_break", "advice", message, evidence, change.kind, guess=is_guess, cost_usd=extra_cost)


def _find_model_change(before: Prompt, after: Prompt) -> _PromptChange | None:
    if before.model == after.model:
        return None
    return _PromptChange("model", "the model", before.model or "", after.model or "")


def _find_tool_change(before: Prompt, after: Prompt) -> _PromptChange | None:
    for old, new in itertools.zip_longest(_visible_tools(before.tools), _visible_tools(after.tools)):
        if old == new:
            continue
        description = "the list of tools"
        if old and new and old.name == new.name:
            description = f"the tool {new.name}"
        return _PromptChange("tools", description, _tool_text(old), _tool_text(new))
    return None


def _visible_tools(tools: Sequence[Tool]) -> list[Tool]:
    return [tool for tool in tools if not tool.deferred]


def _tool_text(tool: Tool | None) -> str:
    return serialize_tool(tool) if tool else ""


def _find_message_change(before: Prompt, after: Prompt) -> _PromptChange | None:
    if after.continues or after.conversation:  # the provider stores the history, so only the system prompt is resent
        pairs = zip(_system_messages(before.messages), _system_messages(after.messages), strict=False)
    else:
        pairs = zip(before.messages, after.messages, strict=False)
    for number, (old, new) in enumerate(pairs, 1):
        if old == new:
            continue
        old_text = searchable_text(old)
        new_text = searchable_text(new)
        was_appended_to = old is before.messages[-1] and new_text.startswith(old_text)
        if old_text == new_text or was_appended_to:
            continue
        if "system" in (old.role, new.role):
            return _PromptChange("system", "the system prompt", old_text, new_text)
        return _PromptChange("history", f"message {number} of the history", old_text, new_text)
    return None


def _system_messages(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role == "system"]


def _format_first_difference(old: str, new: str) -> str:
    start = max(0, common_prefix_length(old, new) - _DIFF_CONTEXT_CHARS)
    ellipsis = "…" if start else ""
    width = 3 * _DIFF_CONTEXT_CHARS
    return f"- {ellipsis}{shorten(old[start:], width)}\n+ {ellipsis}{shorten(new[start:], width)}"


# Lost history


class _HistoryItem(NamedTuple):
    """One unit of a history: a tool call, a result, an attachment, or a message's text."""

    digest: bytes
    message: Message
    action: ToolCallPart | ToolResultPart | MediaPart | None  # None for the message's text

    @property
    def kind(self) -> str:
        match self.action:
            case ToolCallPart():
                return "call"
            case ToolResultPart():
                return "result"
            case MediaPart():
                return "attachment"
        return self.message.role

    @property
    def is_user_text(self) -> bool:
        return self.action is None and self.message.role == "user"

    def __str__(self) -> str:
        match self.action:
            case ToolCallPart():
                content = format_call(self.action.name, self.action.arguments)
            case ToolResultPart():
                content = shorten(self.action.text, 200)
            case MediaPart():
                content = self.action.media_type
            case _:
                content = shorten(self.message.text, 200)
        return f"{self.kind}: {content}"


def check_dropped_history(
    before: Sequence[Message], after: Sequence[Message], new_count: int, is_same_api: bool
) -> StepFinding | None:
    """Return a finding if a request lacks messages that its parent was sent.

    The last `new_count` messages of `after` are the new turn. Losing a user's text with nothing in its place is an
    error. Trimming results or summarizing is a choice, so it is only advice.
    """
    before = _since_compaction(before, after)
    lost = _find_lost_items(before, after, is_same_api)
    if not lost:
        return None
    inserted = _subtract(_list_items(after[: len(after) - new_count]), _list_items(before))
    has_summary = _rough_system_length(before) != _rough_system_length(after) or any(
        not item.action for item in inserted
    )
    lost_user_text = [item for item in lost if item.is_user_text]
    example = (lost_user_text or lost)[0]
    verb = "rewritten" if inserted else "dropped"

    if len(lost) == 1:
        message = f"1 earlier message was {verb}"
    else:
        message = f"{format_count(len(lost), 'earlier message')} were {verb}, among them"
    evidence = [f"- {item}" for item in lost[:_MAX_LISTED_ITEMS]]
    evidence += [f"+ {item}" for item in inserted[:_MAX_LISTED_ITEMS]]
    return StepFinding(
        kind="history_dropped",
        class_="strategy" if lost_user_text and not has_summary else "advice",
        message=f"{message} ({shorten(str(example), 100)})",
        evidence="\n".join(evidence),
        pattern=f"{verb} {example.kind}",
    )


def _since_compaction(before: Sequence[Message], after: Sequence[Message]) -> Sequence[Message]:
    """Drop the messages of `before` that the provider's latest summary in `after` stands for."""
    summary = next((message.compactions for message in reversed(after) if message.compactions), None)
    if not summary:
        return before
    return list(itertools.dropwhile(lambda message: message.compactions != summary, before))


def _find_lost_items(before: Sequence[Message], after: Sequence[Message], is_same_api: bool) -> list[_HistoryItem]:
    old = _list_items(before)
    new = _list_items(after)
    if _ends_with_reminder(old, new):
        old.pop()
    missing = _subtract(old, new)
    if not is_same_api:  # translation between APIs rewrites everything else
        missing = [item for item in missing if item.is_user_text]
    if not missing:
        return []
    # A text may have been merged into another message. Searching is slow, so only the first few are looked for.
    all_text = remove_whitespace("".join(message.text for message in after))
    lost = [
        item
        for item in missing[:_MAX_LISTED_ITEMS]
        if item.action or remove_whitespace(item.message.text) not in all_text
    ]
    return lost + missing[_MAX_LISTED_ITEMS:]


def _ends_with_reminder(old: list[_HistoryItem], new: list[_HistoryItem]) -> bool:
    """Whether `old` ends with a reminder, which some agents move to the end of the history on every turn."""
    if len(old) < 2 or not old[-1].is_user_text or old[-2].message.role == "assistant":
        return False
    if isinstance(old[-2].action, ToolResultPart):
        return True
    if not new or not new[-1].is_user_text:
        return False
    return mask_counters(new[-1].message.text) == mask_counters(old[-1].message.text)


def _list_items(messages: Sequence[Message]) -> list[_HistoryItem]:
    items = []
    for message in messages:
        if message.role == "system":
            continue
        for digest, action in zip(message.digest.actions, message.actions, strict=True):
            items.append(_HistoryItem(digest, message, action))
        if message.digest.words:
            items.append(_HistoryItem(message.digest.words, message, None))
    return items


def _subtract(items: list[_HistoryItem], others: list[_HistoryItem]) -> list[_HistoryItem]:
    """Return the items that `others` lacks. Of equal items, the latest are taken to be the ones that remain."""
    remaining = Counter(item.digest for item in others)
    missing = []
    for item in reversed(items):
        remaining[item.digest] -= 1
        if remaining[item.digest] < 0:
            missing.append(item)
    return missing[::-1]


def _rough_system_length(messages: Sequence[Message]) -> int:
    """Measure the system prompt coarsely, so that an added summary changes the result and a new timestamp does not."""
    return sum(len(message.text) for message in _system_messages(messages)) // 50


# Heavy prompts


def measure_text_bytes(prompt: Prompt, version: PromptVersion) -> int | None:
    """Measure a request's input in bytes. Return None if it includes images, stored history or the provider's tools."""
    if prompt.continues or prompt.conversation or prompt.hidden_tools:
        return None
    sizes = [message.size for message in prompt.messages]
    if None in sizes or any(tool.kind == "built_in" for tool in prompt.tools):
        return None
    return sum(filter(None, sizes)) + _MESSAGE_OVERHEAD_BYTES * len(sizes) + version.tool_bytes


def check_prompt_size(
    version: PromptVersion, text_bytes: int | None, input_tokens: int | None, settings: FindingSettings
) -> Iterator[StepFinding]:
    """Yield advice if there are too many tools, or if the system prompt or the tool descriptions are too long.

    Providers report only the total input, so each part's tokens are estimated from its share of the request's UTF-8
    bytes. Across writing systems, bytes predict tokens far better than characters do. If there is no usable total, five
    bytes count as one token, and the finding is a guess.
    """
    names = [tool.name for tool in _visible_tools(version.tools)]
    max_tools = settings.tool_count or _DEFAULT_TOOL_COUNT
    if len(names) > max_tools:
        message = f"{len(names)} tools are offered at once, more than {max_tools}"
        yield StepFinding("heavy_prompt", "advice", message, ", ".join(names)[:1000], pattern="tool count")

    tokens_per_byte = _GUESSED_TOKENS_PER_BYTE
    basis = "counted as five bytes to a token, since the usage cannot show their share"
    is_guess = True
    if text_bytes and input_tokens:
        tokens_per_byte = min(input_tokens / text_bytes, _MAX_TOKENS_PER_BYTE)
        basis = f"of the request's {text_bytes:,}, for which the provider counted {input_tokens:,} tokens"
        is_guess = False

    def check(subject: str, size: int, max_tokens: int) -> Iterator[StepFinding]:
        tokens = min(round(size * tokens_per_byte), input_tokens or size)
        if tokens > max_tokens:
            message = f"{subject} about {tokens:,} tokens, more than {max_tokens:,}"
            yield StepFinding("heavy_prompt", "advice", message, f"{size:,} bytes, {basis}", subject, guess=is_guess)

    # The subjects go into stored signatures, so they must not be reworded.
    yield from check("the system prompt is", version.system_bytes, settings.system_tokens or _DEFAULT_SYSTEM_TOKENS)
    yield from check("the tools' descriptions are", version.tool_bytes, settings.tool_tokens or _DEFAULT_TOOL_TOKENS)
