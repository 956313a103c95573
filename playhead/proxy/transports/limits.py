"""Admits or refuses each call of a run, and counts what it uses."""

import asyncio
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cachetools import LRUCache

from playhead.analysis.formatting import clipped
from playhead.analysis.pricing import Spend, likely_spend, spent_by
from playhead.proxy.forwarder import ResponseForwarder
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.run_usage import MOST_RUNS, ResponseReader, RunUsage, UsageFile
from playhead.proxy.transports.base import HaltedError
from playhead.schemas.exchange import WAY_ON, Exchange, Fault
from playhead.schemas.settings import Config, Limits
from playhead.wire.requests import PromptReader

if TYPE_CHECKING:
    from playhead.analysis.reading.requests import PendingRequest
    from playhead.proxy.run_usage import ConversationLinker, RunLookup

_NOTHING = Spend(0, 0.0)
_BILLED_FAULTS = ("abandoned", "timeout")  # the provider has the request, and may answer it although nobody waits
_PATROL_SECONDS = 0.1
_WAIT_SECONDS = 0.01
_WATCH_SECONDS = 600  # for so long after the last sign of a stopped run, calls with no label are linked


@dataclass(eq=False)
class LimitedCall:
    """One call, from its arrival to its end."""

    run: str | None  # for a call with no label, None until it is linked
    limits: Limits | None
    exchange: Exchange | None = None  # as it was recorded, until it is admitted
    opening: "PendingRequest | None" = None
    charged: Spend = _NOTHING
    is_admitted: bool = False

    @property
    def needs_its_reply(self) -> bool:
        """Ask before it is linked."""
        return self.run is None or bool(self.limits and self.limits.counts_usage)

    def opened(self, exchange: Exchange) -> None:
        self.exchange = exchange


class RunLimiter:
    """`at_limit` is given the run and the cause, at the first of a streak of refusals.

    With a `file`, the counts outlive the process. `look_up` asks the recorder for the runs of steps.
    """

    def __init__(
        self,
        orders: RunCommandLog,
        read_back: ResponseReader,
        at_limit: Callable[[str, str], None],
        file: Path | None = None,
        look_up: "RunLookup | None" = None,
    ) -> None:
        self._orders = orders
        self._read_back = read_back
        self._at_limit = at_limit
        self._file = UsageFile(file) if file else None
        self._look_up = look_up
        self._mutex = threading.RLock()  # calls are admitted on the loop, and charged in the read-back thread
        self._usages: LRUCache[str, RunUsage] = LRUCache(MOST_RUNS)
        self._stored_ids: LRUCache[str, str] = LRUCache(MOST_RUNS)  # of the runs that were linked under another
        self._reader = PromptReader()  # for the read-back thread alone, as is the linker
        self._linker: ConversationLinker | None = None
        self._refused_at = float("-inf")
        self._in_flight: dict[ResponseForwarder, LimitedCall] = {}
        self._is_patrolling = False

    def close(self) -> None:
        self._read_back.finish()
        with self._mutex:
            if self._file:
                self._file.close()

    def track(self, exchange: Exchange, has_limits: bool) -> LimitedCall | None:
        """None for a call that no limit or stop can be about."""
        self._orders.refresh()
        if exchange.labels.run or has_limits or self._is_watching():
            return LimitedCall(exchange.labels.run, exchange.limits)
        return None

    async def admit(self, call: LimitedCall, config: Config) -> None:
        """Returns once the call may be sent, and raises HaltedError if it may not.

        It waits while the run's calls in flight may use up its limit, since their estimates can be far too high.
        """
        exchange, call.exchange = call.exchange, None
        assert exchange
        run = call.run = call.run or await self._read_back.call(lambda: self._link(call, exchange))
        self._refuse_if_stopped(run)
        if limits := call.limits:
            estimate = None
            if limits.counts_usage:  # this also waits until every reply that a client has had is counted
                estimate = await self._read_back.call(lambda: likely_spend(exchange, self._reader, config))
            async with self._usage(run).queue:
                while not self._take_a_place(call, run, limits, estimate):
                    await asyncio.sleep(_WAIT_SECONDS)
                    self._orders.refresh()
                    self._refuse_if_stopped(run)
        call.is_admitted = True

    async def admit_tool(self, exchange: Exchange, limits: Limits | None) -> None:
        """Raises HaltedError if the run was stopped, or has been refused a call at a limit."""
        if not (call := self.track(exchange, has_limits=limits is not None)):
            return
        run = call.run or await self._read_back.call(lambda: self._link(call, exchange))
        self._refuse_if_stopped(run)
        if limits:
            usage = self._usage(run)
            if usage.is_halted and (excess := usage.excess(limits)):
                raise HaltedError(self._halt(run, excess))

    def read_reply(self, call: LimitedCall, exchange: Exchange) -> None:
        """In the read-back thread, each time that more of the reply is written."""
        if self._linker and call.opening:
            self._linker.remember(call.opening, exchange)
        if not (call.run and call.is_admitted and call.limits and call.limits.counts_usage):
            return
        spent = spent_by(exchange, self._reader, is_priced=bool(call.limits.run_cost_usd))
        with self._mutex:
            usage = self._usage(call.run)
            reserved = usage.reserved.pop(call, None)
            if reserved and not spent.tokens and exchange.fault and exchange.fault.kind in _BILLED_FAULTS:
                spent = usage.largest_call or reserved
            usage.tokens += spent.tokens - call.charged.tokens
            usage.cost += (spent.cost or 0.0) - (call.charged.cost or 0.0)
            if spent.tokens:
                usage.largest_call = spent.at_least(usage.largest_call)
            call.charged = spent
            self._save(call.run)

    def watch(self, passage: ResponseForwarder, call: LimitedCall) -> None:
        """Until `release`, a stop or `run_seconds` cancels the call."""
        self._in_flight[passage] = call
        self._patrol_soon()

    def release(self, passage: ResponseForwarder) -> None:
        call = self._in_flight.pop(passage, None)
        if call and call.limits and call.limits.counts_usage:
            self._read_back.submit(
                lambda: self._drop_reservation(call)
            )  # behind its reply, even one that is unreadable

    def _drop_reservation(self, call: LimitedCall) -> None:
        with self._mutex:
            if call.run:
                self._usage(call.run).reserved.pop(call, None)

    def _is_watching(self) -> bool:
        return time.monotonic() - max(self._orders.alerted_at, self._refused_at) < _WATCH_SECONDS

    def _link(self, call: LimitedCall, exchange: Exchange) -> str:
        from playhead.proxy.run_usage import ConversationLinker  # most proxies never need it

        self._linker = self._linker or ConversationLinker(self._look_up, self._merge)
        call.opening = self._linker.place(exchange)
        return call.opening.placement.run

    def _merge(self, run: str, stored_id: str) -> None:
        with self._mutex:
            if self._id_of(run) == stored_id:
                return
            if counted := self._usages.pop(run, None):
                self._usage(stored_id).add(counted)
                self._save(stored_id)
            self._stored_ids[run] = stored_id

    def _id_of(self, run: str) -> str:
        with self._mutex:
            return self._stored_ids.get(run) or run

    def _usage(self, run: str) -> RunUsage:
        with self._mutex:
            run = self._id_of(run)
            usage = self._usages.get(run)
            if usage is None and self._file:
                usage = self._file.load(run)
            resumed = self._orders.resumed_at(run)
            resumed_at = resumed.timestamp() if resumed else None
            if usage is None or usage.resumed_at != resumed_at:
                usage = RunUsage(resumed_at)
            self._usages[run] = usage
            return usage

    def _save(self, run: str) -> None:
        with self._mutex:
            if self._file:
                self._file.save(self._id_of(run), self._usage(run))

    def _take_a_place(self, call: LimitedCall, run: str, limits: Limits, estimate: Spend | None) -> bool:
        """Counts the call and reserves its estimate, unless it has to wait. Raises HaltedError at a limit."""
        with self._mutex:
            usage = self._usage(run)
            if excess := usage.excess(limits):
                raise HaltedError(self._halt(run, excess))
            if usage.is_fully_reserved(limits):
                return False
            usage.steps += 1
            usage.is_halted = False
            if estimate:
                usage.reserved[call] = estimate.at_least(usage.largest_call)
            self._save(run)
            return True

    def _halt(self, run: str, excess: str) -> Fault:
        run = self._id_of(run)
        usage = self._usage(run)
        if not usage.is_halted:
            usage.is_halted = True
            self._save(run)
            self._at_limit(run, f"this run {excess}")
        return Fault("limit", f"this run {excess}. {how_to_resume(run)}")

    def _stop_of(self, run: str) -> Fault | None:
        run = self._id_of(run)
        if not (order := self._orders.stop_of(run)):
            return None
        self._refused_at = time.monotonic()
        note = f" ({clipped(order.note, 200)})" if order.note else ""
        return Fault("stopped", f"a person stopped this run{note}. {how_to_resume(run)}")

    def _refuse_if_stopped(self, run: str) -> None:
        if stop := self._stop_of(run):
            raise HaltedError(stop)

    def _patrol_soon(self) -> None:
        if self._in_flight and not self._is_patrolling:
            self._is_patrolling = True
            asyncio.get_running_loop().call_later(_PATROL_SECONDS, self._patrol)

    def _patrol(self) -> None:
        self._is_patrolling = False
        self._patrol_soon()
        self._orders.refresh()
        for passage, call in self._in_flight.items():
            if call.run and call.is_admitted and passage.can_halt and (fault := self._reason_to_cancel(call.run, call)):
                passage.halt(fault)

    def _reason_to_cancel(self, run: str, call: LimitedCall) -> Fault | None:
        if stop := self._stop_of(run):
            return stop
        if call.limits and call.limits.run_seconds and (overdue := self._usage(run).overdue(call.limits)):
            return self._halt(run, overdue)
        return None


def how_to_resume(run: str) -> str:
    named = f"-- {shlex.quote(run)}" if run.startswith("-") else shlex.quote(run)
    return f"{WAY_ON}playhead resolve --resume --note WHY {named}"
