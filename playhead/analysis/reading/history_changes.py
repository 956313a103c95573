"""Advice on a heavy system prompt or set of tools.

Providers report only the whole input, so a part's tokens are its share of that. Shares go by UTF-8 bytes, which follow
tokens across scripts far better than characters do.

Says what a request has lost of the history that its parent was sent.

Finds where a request broke the provider's prompt cache, which holds only while a request starts as the last did.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.digests import without_counters
from playhead.analysis.formatting import call_text, clipped, counted, dollars
from playhead.analysis.versions import PromptVersion, spelling
from playhead.schemas.messages import MediaPart, Message, ToolCallPart, ToolResultPart, findable_text, squeezed
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Class, Usage
from playhead.schemas.settings import FindingSettings
from playhead.wire.providers.base import Prompt

_SMALLEST_CACHE = 1024  # tokens; the large providers cache no shorter prompt
_SMALLEST_LOSS = 512  # they cache in blocks, so a little is always read anew
_AROUND = 60


def was_cached(usage: Usage) -> bool:
    return bool(usage.cached_tokens or usage.cache_write_tokens)


def lost_tokens(before: Usage, now: Usage, api: str | None) -> int:
    """How many tokens the cache should have had for this call, and had not."""
    if api == "anthropic":  # it caches only what it is asked to, and says how much
        held = (before.cached_tokens or 0) + (before.cache_write_tokens or 0)
    else:
        reports = before.cached_tokens is not None or now.cached_tokens is not None
        held = (before.input_tokens or 0) if reports and (before.input_tokens or 0) >= _SMALLEST_CACHE else 0
    lost = min(held, now.input_tokens or 0) - (now.cached_tokens or 0)
    return lost if lost >= _SMALLEST_LOSS else 0


def had_it_held(usage: Usage, lost: int) -> Usage:
    written = usage.cache_write_tokens and max(0, usage.cache_write_tokens - lost)
    return replace(usage, cached_tokens=(usage.cached_tokens or 0) + lost, cache_write_tokens=written)


def break_note(before: Prompt, now: Prompt, lost: int, wasted: float | None, guess: bool) -> StepFinding | None:
    """None if nothing changed: a cache that merely expired is not the agent's doing."""
    if not (change := _first_change(before, now)):
        return None
    kind, place, old, new = change
    price = f", which cost {dollars(wasted)} more" if wasted else ""
    message = f"{place} changed, so {lost:,} tokens missed the prompt cache{price}"
    return StepFinding("cache_break", "advice", message, _difference(old, new), kind, guess=guess, cost_usd=wasted)


def _first_change(before: Prompt, now: Prompt) -> tuple[str, str, str, str] | None:
    """In the order in which providers lay a prompt out."""
    if before.model != now.model:
        return "model", "the model", before.model or "", now.model or ""
    shown = ([tool for tool in prompt.tools if not tool.deferred] for prompt in (before, now))
    for old_tool, new_tool in itertools.zip_longest(*shown):
        if old_tool != new_tool:
            is_edited = old_tool and new_tool and old_tool.name == new_tool.name
            place = f"the tool {new_tool.name}" if is_edited else "the list of tools"
            return "tools", place, spelling(old_tool) if old_tool else "", spelling(new_tool) if new_tool else ""
    is_kept = now.continues or now.conversation
    pairs = zip(*(_system(prompt) if is_kept else prompt.messages for prompt in (before, now)), strict=False)
    for place_number, (old, new) in enumerate(pairs, 1):
        was, became = findable_text(old) if old != new else "", findable_text(new) if old != new else ""
        if was != became and not (old is before.messages[-1] and became.startswith(was)):
            if "system" in (old.role, new.role):
                return "system", "the system prompt", was, became
            return "history", f"message {place_number} of the history", was, became
    return None


def _system(prompt: Prompt) -> list[Message]:
    return [message for message in prompt.messages if message.role == "system"]


def _difference(old: str, new: str) -> str:
    same = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(0, same - _AROUND)
    sides = (("-", old), ("+", new))
    return "\n".join(f"{sign} {'…' * bool(start)}{clipped(text[start:], 3 * _AROUND)}" for sign, text in sides)


_MOST_LISTED = 10


class _Item(NamedTuple):
    digest: bytes
    message: Message
    action: ToolCallPart | ToolResultPart | MediaPart | None  # None for the message's words

    @property
    def is_the_users(self) -> bool:
        return self.message.role == "user" and not self.action

    def __str__(self) -> str:
        match self.action:
            case ToolCallPart():
                return f"call: {call_text(self.action.name, self.action.arguments)}"
            case ToolResultPart():
                return f"result: {clipped(self.action.text, 200)}"
            case MediaPart():
                return f"attachment: {self.action.media_type}"
        return f"{self.message.role}: {clipped(self.message.text, 200)}"


def dropped_note(before: Sequence[Message], now: Sequence[Message], news: int, same_api: bool) -> StepFinding | None:
    """`news` counts the messages at the end of `now` that are new in their own right.

    Losing a user's words with nothing in their place is an error. Trimming and summing up is a choice, so it is advice.
    """
    if summed_up := next((message.compactions for message in reversed(now) if message.compactions), None):
        start = next((at for at, message in enumerate(before) if message.compactions == summed_up), len(before))
        before = before[start:]  # the provider's summary stands for the rest
    old, new = list(_items(before)), list(_items(now))
    if _ends_in_a_reminder(old, new):
        old.pop()
    lost = [item for item in _missing(old, new) if same_api or item.is_the_users]  # translation respells the rest
    words = squeezed("".join(message.text for message in now)) if lost else b""
    lost = [
        item
        for place, item in enumerate(lost)
        if item.action or place >= _MOST_LISTED or squeezed(item.message.text) not in words  # merged into another
    ]
    if not lost:
        return None
    put_in = _missing(list(_items(now[: len(now) - news])), list(_items(before)))
    is_summed_up = _system_dropped(before) != _system_dropped(now) or any(not item.action for item in put_in)
    users = [item for item in lost if item.is_the_users]
    verb = "rewritten" if put_in else "dropped"
    first = (users or lost)[0]
    message = f"{counted(len(lost), 'earlier message')} {'was' if len(lost) == 1 else 'were'} {verb}"
    evidence = [f"- {item}" for item in lost[:_MOST_LISTED]] + [f"+ {item}" for item in put_in[:_MOST_LISTED]]
    class_: Class = "strategy" if users and not is_summed_up else "advice"
    said = f"{message}{', among them' * (len(lost) > 1)} ({clipped(str(first), 100)})"
    return StepFinding("history_dropped", class_, said, "\n".join(evidence), f"{verb} {str(first).partition(':')[0]}")


def _ends_in_a_reminder(old: list[_Item], new: list[_Item]) -> bool:
    """Some agents put a note behind their latest message, and move it on with every turn."""
    if len(old) < 2 or not old[-1].is_the_users or old[-2].message.role == "assistant":
        return False
    moved = (
        new
        and new[-1].is_the_users
        and without_counters(new[-1].message.text) == without_counters(old[-1].message.text)
    )
    return bool(moved) or isinstance(old[-2].action, ToolResultPart)


def _items(messages: Sequence[Message]) -> Iterator[_Item]:
    for message in messages:
        if message.role != "system":
            gist = message.gist
            yield from (_Item(key, message, action) for key, action in zip(gist.actions, message.actions, strict=True))
            if gist.words:
                yield _Item(gist.words, message, None)


def _missing(items: list[_Item], among: list[_Item]) -> list[_Item]:
    """Of equal items the latest are taken to be the ones that stayed."""
    left, missing = Counter(item.digest for item in among), []
    for item in reversed(items):
        left[item.digest] -= 1
        if left[item.digest] < 0:
            missing.append(item)
    return missing[::-1]


def _system_dropped(messages: Sequence[Message]) -> int:
    """Only its length: a summary put there makes it longer, and a clock in it does not."""
    return sum(len(message.text) for message in messages if message.role == "system") // 50


_SYSTEM_TOKENS, _TOOL_COUNT, _TOOL_TOKENS = 800, 15, 2000
_BYTES_PER_MESSAGE = 16  # the few tokens that frame it
_MOST_PER_BYTE = 1 / 2  # more than this is the provider's own preamble
_LEAST_PER_BYTE = 1 / 5


def text_bytes(prompt: Prompt, setup: PromptVersion) -> int | None:
    """None if the input holds more than the request's text: images, kept history or the provider's own tools."""
    sizes = [message.size for message in prompt.messages]
    is_hidden = prompt.continues or prompt.conversation or prompt.hidden_tools
    if is_hidden or None in sizes or any(tool.kind == "built_in" for tool in prompt.tools):
        return None
    return sum(filter(None, sizes)) + _BYTES_PER_MESSAGE * len(sizes) + setup.tool_bytes


def weight_notes(
    setup: PromptVersion, size: int | None, input_tokens: int | None, limits: FindingSettings
) -> Iterator[StepFinding]:
    shown = [tool.name for tool in setup.tools if not tool.deferred]
    if len(shown) > (most := limits.tool_count or _TOOL_COUNT):
        message = f"{len(shown)} tools are offered at once, more than {most}"
        yield StepFinding("heavy_prompt", "advice", message, ", ".join(shown)[:1000], "tool count")
    if size and input_tokens:
        per_byte, guess = min(input_tokens / size, _MOST_PER_BYTE), False
        basis = f"of the request's {size:,}, for which the provider counted {input_tokens:,} tokens"
    else:
        per_byte, guess, basis = _LEAST_PER_BYTE, True, "at five to a token, since the usage gives no scale"
    parts = (
        ("the system prompt is", setup.system_bytes, limits.system_tokens or _SYSTEM_TOKENS),
        ("the tools' descriptions are", setup.tool_bytes, limits.tool_tokens or _TOOL_TOKENS),
    )
    for what, part, most in parts:
        if (tokens := min(round(part * per_byte), input_tokens or part)) > most:
            message = f"{what} about {tokens:,} tokens, more than {most:,}"
            yield StepFinding("heavy_prompt", "advice", message, f"{part:,} bytes, {basis}", what, guess=guess)
