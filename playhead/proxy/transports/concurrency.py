"""Caps the concurrent calls to each upstream. Calls over the cap wait in a bounded queue, in order of arrival."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from playhead.analysis.formatting import format_count
from playhead.proxy.transports.base import (
    DeclinedError,
    ManagedResponse,
    PreparedCall,
    ResponseStream,
    Transport,
    WrappingTransport,
)
from playhead.schemas.exchange import Fault
from playhead.schemas.routing import Attempt, AttemptError
from playhead.schemas.settings import Upstream

Release = Callable[[], None]
"""Gives a slot back."""


@dataclass
class _UpstreamSlots:
    """The slots of one upstream, and the calls that wait for one."""

    cap: int | None = None
    in_use: int = 0
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)

    @property
    def has_free_slot(self) -> bool:
        return self.cap is None or self.in_use < self.cap

    def wake_waiters(self) -> None:
        while self.waiters and self.has_free_slot:
            waiter = self.waiters.popleft()
            if not waiter.done():
                self.in_use += 1
                waiter.set_result(None)

    def release(self) -> None:
        self.in_use -= 1
        self.wake_waiters()

    async def wait_for_slot(self, seconds: float) -> None:
        """Wait for a free slot. Raises `TimeoutError` if no slot becomes free in time."""
        waiter = asyncio.get_running_loop().create_future()
        self.waiters.append(waiter)
        try:
            async with asyncio.timeout(seconds):
                await waiter
        except BaseException:
            if waiter.done() and not waiter.cancelled():  # It was given a slot at that very moment.
                self.release()
            with contextlib.suppress(ValueError):
                self.waiters.remove(waiter)
            raise


class ConcurrencyLimiter:
    """Hands out the slots of all upstreams in this process."""

    def __init__(self) -> None:
        self.caps: Mapping[str, int | None] = {}
        """Each upstream's `max_concurrent`. A new value also holds for calls that began under older settings."""
        self._slots: defaultdict[str, _UpstreamSlots] = defaultdict(_UpstreamSlots)

    def is_full(self, name: str) -> bool:
        slots = self._slots[name]
        slots.cap = self.caps.get(name)
        slots.wake_waiters()
        return not slots.has_free_slot

    async def acquire(self, name: str, upstream: Upstream, max_wait_seconds: float = float("inf")) -> Release:
        """Take a slot. Raises `DeclinedError` if the queue is full or the wait is too long."""
        slots = self._slots[name]
        if not self.is_full(name):
            slots.in_use += 1
            return slots.release
        if len(slots.waiters) >= upstream.max_queue:
            raise _busy_error(name, slots.in_use, f"{len(slots.waiters):,} in its queue", "max_queue")

        seconds = min(upstream.queue_seconds, max_wait_seconds)
        try:
            await slots.wait_for_slot(seconds)
        except TimeoutError:
            raise _busy_error(name, slots.in_use, f"no turn came within {seconds:g} s", "queue_seconds") from None
        return slots.release


class ConcurrencyTransport(WrappingTransport):
    """Holds a slot from before a call is sent until its response is closed."""

    def __init__(self, inner: Transport, limiter: ConcurrencyLimiter) -> None:
        super().__init__(inner)
        self._limiter = limiter

    async def send(self, call: PreparedCall) -> ResponseStream:
        upstream = call.settings.config.upstreams[call.outgoing.upstream]
        # An MCP client's event stream would hold its slot forever.
        if not upstream.max_concurrent or call.is_listening:
            return await self.inner.send(call)

        release = await self._acquire(call, upstream)
        try:
            return ManagedResponse(await self.inner.send(call), on_close=lambda _: release())
        except BaseException:
            release()
            raise

    async def _acquire(self, call: PreparedCall, upstream: Upstream) -> Release:
        """Take a slot. If the call has to queue, its wait is recorded as an attempt."""
        name = call.outgoing.upstream
        if not self._limiter.is_full(name):
            return await self._limiter.acquire(name, upstream)

        queued_at = time.perf_counter()
        failure = None
        try:
            return await self._limiter.acquire(name, upstream)
        except DeclinedError as error:
            failure = AttemptError(error.fault.kind, error.fault.message)
            raise
        finally:
            attempt = Attempt(target=name, upstream=name, model=None, wait_ms=elapsed_ms(queued_at), error=failure)
            record_attempt(call, 0, attempt)


def record_attempt(call: PreparedCall, index: int, attempt: Attempt) -> None:
    assert call.in_flight
    call.in_flight.capture.record_attempt(index, attempt, call.outgoing.url, call.outgoing.usage_added)


def elapsed_ms(since: float) -> float:
    """Return the milliseconds since a reading of `time.perf_counter`."""
    return round((time.perf_counter() - since) * 1000, 3)


def _busy_error(name: str, in_flight: int, problem: str, setting: str) -> DeclinedError:
    message = (
        f"the upstream '{name}' has {format_count(in_flight, 'call')} in flight, and {problem}. "
        f"Try again, or raise max_concurrent or {setting} under [upstreams.{name}]."
    )
    return DeclinedError(429, Fault("queue_full", message), [(b"retry-after", b"1")])
