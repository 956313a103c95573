"""Holds the model calls of the user's own command to a budget, which other commands share."""

import threading
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.spending import actual_spend
from playhead.journal.entries import AttemptEntry, EndEntry, Entry, ExchangeAssembler, RequestEntry, ResponseEntry, Sink
from playhead.proxy.transports.base import DecliningResponder, PreparedCall, Transport, WrappingTransport
from playhead.replay.budget import CostBudget, ReservingBudget
from playhead.replay.progress_file import ProgressLedger
from playhead.schemas.exchange import ABORT_FAULTS, Exchange, Fault, Response
from playhead.wire.providers.registry import detect_api
from playhead.wire.requests import PromptReader


class CallBudget(Protocol):
    """Decides whether a model call may be sent, and counts its cost when it has ended."""

    def admit(self, call_id: str) -> bool:
        """Return whether a call may be sent. If so, it is in flight until `settle`."""

    def settle(self, exchange: Exchange) -> None:
        """Charge a call that has ended."""


class BudgetTransport(WrappingTransport):
    """Lets a model call through only if the budget admits it. Otherwise the command gets `refusal`."""

    def __init__(self, inner: Transport, budget: CallBudget, refusal: Fault) -> None:
        super().__init__(inner)
        self.has_refused = False
        self._budget = budget
        self._refusal = refusal

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if not call.api:
            return await self.inner.prepare(call)
        if self._budget.admit(call.exchange.id):
            return await self.inner.prepare(call)
        self.has_refused = True
        refused = replace(call.exchange, refused=True)
        return replace(call, exchange=refused, responder=DecliningResponder(self._refusal))


class CostCountingSink:
    """Passes a run's entries on to the journal, and charges the budget for each model call that has ended."""

    def __init__(self, sink: Sink, budget: CallBudget) -> None:
        self._sink = sink
        self._budget = budget
        self._calls = ExchangeAssembler[None]()

    def append(self, entry: Entry) -> None:
        self._sink.append(entry)
        match entry:
            case RequestEntry(exchange) if detect_api(exchange.request):
                self._calls.open(exchange, None)
            case AttemptEntry() | ResponseEntry() | EndEntry():
                call = self._calls.apply(entry)
                if call and call.is_finished:
                    self._budget.settle(call.exchange)


def charged_cost(exchange: Exchange, reader: PromptReader) -> float | None:
    """Return what a call that has ended counts for under a budget, or None if its model has no price."""
    if exchange.mocked or exchange.replayed:
        return 0.0
    was_abandoned = exchange.response is None and exchange.fault and exchange.fault.kind in ABORT_FAULTS
    if was_abandoned:  # the provider bills its input anyway, so count it like an empty response
        exchange = replace(exchange, response=Response(200))
    return actual_spend(exchange, reader, is_priced=True).cost


class BudgetShare(Struct, frozen=True):
    """Tells a worker which comparison's budget its replay spends from."""

    progress_file: str
    ceiling: float | None
    call_usd: float
    """What to reserve for a call, until one has cost more."""


class SharedBudget(CostBudget):
    """One process's view of a comparison's budget. With no ceiling, it only counts.

    Each call reserves the most that any call of the run is known to cost. So the budget is overrun only by what the
    last calls cost beyond that.
    """

    def __init__(self, share: BudgetShare) -> None:
        self._spending = ProgressLedger(Path(share.progress_file))
        super().__init__(share.ceiling, self._spending)
        self.has_unpriced_call = False
        self.for_simulator = ReservingBudget(share.ceiling, self._spending)
        """The same budget, for calls that Playhead makes itself and so can reserve exactly."""
        self._call_usd = share.call_usd
        self._reserved: dict[str, float] = {}
        self._reader = PromptReader()
        self._lock = threading.Lock()

    def admit(self, call_id: str) -> bool:
        amount = self._call_usd if self.ceiling else 0.0
        with self._lock:
            # It reserves before it looks, so that two processes can never both take the last of the budget.
            self._spending.reserve(amount)
            if self.has_unpriced_call or not self.has_room_for(0):
                self._spending.settle(amount, 0.0)
                self.has_run_out = True
                return False
            self._reserved[call_id] = amount
            return True

    def settle(self, exchange: Exchange) -> None:
        with self._lock:
            reserved = self._reserved.pop(exchange.id, None)
            if reserved is None:
                return
            cost = charged_cost(exchange, self._reader)
            self._spending.settle(reserved, cost)
            if cost is None:
                self.has_unpriced_call = self.ceiling is not None
                return
            self._call_usd = max(self._call_usd, cost)
