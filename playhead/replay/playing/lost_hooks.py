"""Holds back a model's reply that leads to a tool with side effects, if the tool has since lost its hook.

The agent would run such a tool for real. A hook announces itself when it is put on its function, and `playhead mcp`
shows itself with its handshake. The tape says whether that had happened by the time of the reply.
"""

import asyncio
import bisect
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from playhead.replay.matching.take import RecordedCall
from playhead.replay.side_effects import has_side_effects
from playhead.schemas import own_headers
from playhead.schemas.config import Rules
from playhead.schemas.exchange import HOOK, header

_PATIENCE_SECONDS = 5.0  # for a process that starts beside the agent, since a replay's replies come at once
_LOOK_SECONDS = 0.02


class LostHooks:
    def __init__(self, takes: Sequence[RecordedCall], rules: Rules, allowed: Collection[str]) -> None:
        self.hooks: Collection[str] = ()  # the names of those that have announced themselves
        self.servers: set[str] = set()  # the upstreams that have been spoken to
        self._due_after: defaultdict[RecordedCall, list[RecordedCall]] = defaultdict(list)
        replies = sorted((take for take in takes if take.step and take.step.api and not take.inside), key=_end)
        first_contact = {take.exchange.upstream: take.exchange.started_at for take in reversed(takes)}
        for take in takes:
            acts = any(has_side_effects(name, rules) for name in take.names) and take.names.isdisjoint(allowed)
            if not (acts and take.tool and replies) or take.inside:
                continue
            reply = _reply_before(take, replies)
            ready_at = _hooked_at(take) if _is_hooked(take) else first_contact[take.exchange.upstream]
            if reply and ready_at and ready_at < min(reply.ended_at, take.exchange.started_at):
                self._due_after[reply].append(take)

    async def problem_before(self, reply: RecordedCall) -> str | None:
        """Why this reply must not be played, if it must not."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for take in self._due_after.get(reply, ()):
            while not self._is_guarded(take):
                if time.monotonic() > deadline:
                    guard = "@playhead.tool" if _is_hooked(take) else "recorded MCP server"
                    return (
                        f"{take.tool} has side effects and has lost its {guard}, so the replay ended before step "
                        f"{take.n} could really run. Put that back, or add --allow-tool {take.tool}"
                    )
                await asyncio.sleep(_LOOK_SECONDS)
        return None

    def _is_guarded(self, take: RecordedCall) -> bool:
        if take.used:
            return True
        return take.tool in self.hooks if _is_hooked(take) else take.exchange.upstream in self.servers


def _is_hooked(take: RecordedCall) -> bool:
    return take.exchange.request.method == HOOK


def _end(take: RecordedCall) -> datetime:
    return take.ended_at


def _reply_before(call: RecordedCall, replies: list[RecordedCall]) -> RecordedCall | None:
    """The one that asked for the call, or else the last before it."""
    place = bisect.bisect_right(replies, call.exchange.started_at, key=_end)
    asker = call.step.parent if call.step else None
    if asker:
        nearby = reversed(replies[max(0, place - 100) : place + 100])
        return next((reply for reply in nearby if reply.exchange.id == asker), None)
    return replies[place - 1] if place else None


def _hooked_at(take: RecordedCall) -> datetime | None:
    """None for a hook that does not announce itself, as one in another language."""
    age = header(take.exchange.request.headers, own_headers.HOOK_AGE) or ""
    if not (age.isdecimal() and len(age) < 13):
        return None
    return take.exchange.started_at - timedelta(milliseconds=int(age))
