"""Finds where a request broke the provider's prompt cache, which holds only while a request starts as the last did."""

import itertools

from msgspec.structs import replace

from playhead.analysis.setups import spelling
from playhead.analysis.wording import clipped, dollars
from playhead.schemas.messages import Message, findable_text
from playhead.schemas.readings import StepFinding
from playhead.schemas.runs import Usage
from playhead.wire.dialect import Prompt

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
