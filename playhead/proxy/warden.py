"""Holds each labelled run to its limits, and to a person's order to stop."""

import asyncio
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from cachetools import LRUCache

from playhead.analysis.spending import spent_by
from playhead.analysis.wording import clipped, counted, dollars, duration
from playhead.proxy.orders import OrderBook
from playhead.proxy.passage import Passage
from playhead.proxy.read_back import Reader
from playhead.schemas.exchange import WAY_ON, Exchange, Fault
from playhead.schemas.policy import Limits
from playhead.wire.prompts import PromptReader

_MOST_RUNS = 100_000
_PATROL_SECONDS = 0.1


@dataclass(slots=True)
class _Tab:
    """What a run has used, since its first call here or since it was let go on."""

    resumed_at: datetime | None
    began: float = field(default_factory=time.monotonic)
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    is_told: bool = False

    def overdue(self, limits: Limits) -> str | None:
        if limits.run_seconds and (seconds := time.monotonic() - self.began) >= limits.run_seconds:
            return f"has lasted {duration(seconds * 1000)}, and run_seconds is {limits.run_seconds:g}"
        return None

    def excess(self, limits: Limits) -> str | None:
        if limits.run_steps and self.steps >= limits.run_steps:
            return f"has made {counted(self.steps, 'model call')}, and run_steps is {limits.run_steps:,}"
        if limits.run_tokens and self.tokens >= limits.run_tokens:
            return f"has used {counted(self.tokens, 'token')}, and run_tokens is {limits.run_tokens:,}"
        if limits.run_cost_usd and round(self.cost, 12) >= limits.run_cost_usd:
            return f"has cost {dollars(self.cost)}, and run_cost_usd is {limits.run_cost_usd:g}"
        return self.overdue(limits)


class Warden:
    """`at_limit` is given the run and the cause, at the first of a streak of refusals."""

    def __init__(self, orders: OrderBook, at_limit: Callable[[str, str], None]) -> None:
        self._orders = orders
        self._at_limit = at_limit
        self._tabs: LRUCache[str, _Tab] = LRUCache(_MOST_RUNS)
        self._reader = PromptReader()  # for the read-back thread alone
        self._in_flight: dict[Passage, tuple[str, Limits | None]] = {}
        self._is_patrolling = False

    def admit(self, run: str, limits: Limits | None) -> Fault | None:
        """Counts the call, or says why it is refused."""
        self._orders.refresh()
        if (stop := self._stop(run)) or not limits:
            return stop
        tab = self._tab(run)
        if excess := tab.excess(limits):
            return self._limit(run, tab, excess)
        tab.steps, tab.is_told = tab.steps + 1, False
        return None

    def meter(self, run: str) -> Reader:
        """For one call."""
        tab, charged = self._tab(run), (0, 0.0)

        def charge(exchange: Exchange) -> None:
            nonlocal charged
            tokens, cost = spent_by(exchange, self._reader, bool(exchange.limits and exchange.limits.run_cost_usd))
            before, charged = charged, (tokens, cost or 0.0)
            tab.tokens += charged[0] - before[0]
            tab.cost += charged[1] - before[1]

        return charge

    def watch(self, passage: Passage, run: str, limits: Limits | None) -> None:
        self._in_flight[passage] = run, limits
        self._patrol_soon()

    def release(self, passage: Passage) -> None:
        self._in_flight.pop(passage, None)

    def _patrol_soon(self) -> None:
        if self._in_flight and not self._is_patrolling:
            self._is_patrolling = True
            asyncio.get_running_loop().call_later(_PATROL_SECONDS, self._patrol)

    def _patrol(self) -> None:
        self._is_patrolling = False
        self._patrol_soon()
        self._orders.refresh()
        for passage, (run, limits) in self._in_flight.items():
            if not passage.can_halt:
                continue
            if stop := self._stop(run):
                passage.halt(stop)
            elif limits and limits.run_seconds and (overdue := (tab := self._tab(run)).overdue(limits)):
                passage.halt(self._limit(run, tab, overdue))

    def _tab(self, run: str) -> _Tab:
        tab, resumed_at = self._tabs.get(run), self._orders.resumed_at(run)
        if not tab or tab.resumed_at != resumed_at:
            tab = self._tabs[run] = _Tab(resumed_at)
        return tab

    def _stop(self, run: str) -> Fault | None:
        if not (order := self._orders.stop_of(run)):
            return None
        note = f" ({clipped(order.note, 200)})" if order.note else ""
        return Fault("stopped", f"a person stopped this run{note}. {way_on(run)}")

    def _limit(self, run: str, tab: _Tab, excess: str) -> Fault:
        if not tab.is_told:
            tab.is_told = True
            self._at_limit(run, f"this run {excess}")
        return Fault("limit", f"this run {excess}. {way_on(run)}")


def way_on(run: str) -> str:
    named = f"-- {shlex.quote(run)}" if run.startswith("-") else shlex.quote(run)
    return f"{WAY_ON}playhead resolve --resume --note WHY {named}"
