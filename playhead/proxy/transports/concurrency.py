"""The cap on concurrent calls to each upstream, with a bounded queue in order of arrival."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from playhead.analysis.formatting import counted
from playhead.proxy.transports.base import DeclinedError
from playhead.schemas.exchange import Fault
from playhead.schemas.settings import Upstream

Release = Callable[[], None]


@dataclass
class _WaitQueue:
    cap: int | None = None
    busy: int = 0
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)

    @property
    def has_room(self) -> bool:
        return self.cap is None or self.busy < self.cap

    def let_in(self) -> None:
        while self.waiting and self.has_room:
            if not (turn := self.waiting.popleft()).done():
                self.busy += 1
                turn.set_result(None)

    def release(self) -> None:
        self.busy -= 1
        self.let_in()


class ConcurrencyLimiter:
    def __init__(self) -> None:
        self._lines: defaultdict[str, _WaitQueue] = defaultdict(_WaitQueue)
        self.caps: Mapping[str, int | None] = {}  # the latest, even for a call that began under other settings

    def is_full(self, name: str) -> bool:
        line = self._lines[name]
        line.cap = self.caps.get(name)
        line.let_in()
        return not line.has_room

    async def take(self, name: str, upstream: Upstream, most_seconds: float | None = None) -> Release:
        """Raises DeclinedError if the queue is full, or the wait too long."""
        line = self._lines[name]
        if not self.is_full(name):
            line.busy += 1
            return line.release
        if len(line.waiting) >= upstream.max_queue:
            raise _busy(name, line.busy, f"{len(line.waiting):,} in its queue", "max_queue")
        seconds = upstream.queue_seconds if most_seconds is None else min(upstream.queue_seconds, most_seconds)
        line.waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            async with asyncio.timeout(seconds):
                await turn
        except BaseException as error:
            if turn.done() and not turn.cancelled():  # its turn came in the same moment
                line.release()
            with contextlib.suppress(ValueError):
                line.waiting.remove(turn)
            if isinstance(error, TimeoutError):
                raise _busy(name, line.busy, f"no turn came within {seconds:g} s", "queue_seconds") from None
            raise
        return line.release


def _busy(name: str, busy: int, how: str, setting: str) -> DeclinedError:
    message = (
        f"the upstream '{name}' has {counted(busy, 'call')} in flight, and {how}. "
        f"Try again, or raise max_concurrent or {setting} under [upstreams.{name}]."
    )
    return DeclinedError(429, Fault("queue_full", message), [(b"retry-after", b"1")])
