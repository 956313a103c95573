"""Counts what each call costs as it ends, and holds an experiment to its budget."""

import functools
import threading

from msgspec.structs import replace

from playhead.analysis.spending import spent_by
from playhead.journal.entries import (
    AttemptEntry,
    EndEntry,
    Entry,
    RequestEntry,
    ResponseEntry,
    Sink,
    with_attempt,
    with_reply,
)
from playhead.proxy.source import PreparedCall, ResponseStream, Transport, UpstreamRequest, refused
from playhead.replay.experiments.progress import ExperimentProgress
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import LEFT, Exchange, Fault, Response
from playhead.wire.apis import api_of
from playhead.wire.needs import asked_model
from playhead.wire.prompts import PromptReader

_SPENT = Fault("limit", "the experiment's budget is spent, so this trial does not count.")


class ExperimentBudget:
    """With no ceiling, it only counts."""

    def __init__(self, ceiling: float | None, progress: ExperimentProgress) -> None:
        self.ceiling = ceiling
        self.has_run_out = False
        self.problem: str | None = None  # why the experiment cannot go on
        self._progress = progress
        self._mutex = threading.Lock()
        self._in_flight: set[str] = set()
        self._reader = PromptReader()

    def has_room_for(self, amount: float) -> bool:
        return self.ceiling is None or round(self._progress.spent + amount, 12) <= self.ceiling

    def admits(self, call: str) -> bool:
        """If each call in flight, and this one, may cost as much as the dearest so far."""
        with self._mutex:
            if self.ceiling and (self.problem or not self.has_room_for(self._reserve())):
                self.has_run_out = True
                return False
            self._in_flight.add(call)
            return True

    def _reserve(self) -> float:
        return (len(self._in_flight) + 1) * self._progress.dearest_call

    def settle(self, exchange: Exchange) -> None:
        with self._mutex:
            if not exchange.response and exchange.fault and exchange.fault.kind in LEFT:  # its input is billed anyway
                exchange = replace(exchange, response=Response(200))
            cost = 0.0 if exchange.mocked else spent_by(exchange, self._reader, is_priced=True)[1]
            if cost is None and self.ceiling:
                model = (exchange.attempts[-1].model if exchange.attempts else None) or asked_model(exchange.request)
                self.problem = unpriced(model or "")
            try:
                if cost != 0:
                    self._progress.note_call(cost)
            except PlayheadError as error:
                self.problem = str(error)
            self._in_flight.discard(exchange.id)


def unpriced(model: str) -> str:
    return f'the budget cannot hold, since no price is known for {model[:200]}. Add it under [prices."{model[:200]}"].'


class BudgetTransport:
    """Holds one trial to the budget. As its proxy's source it admits each call, and as its journal it counts each."""

    def __init__(self, budget: ExperimentBudget, source: Transport, journal: Sink, is_replay: bool) -> None:
        self.is_replay = is_replay
        self.has_refused = False
        self._budget = budget
        self._source = source
        self._journal = journal
        self._open: dict[str, Exchange] = {}

    def cue(self, exchange: Exchange) -> PreparedCall | None:
        if not api_of(exchange.request):  # a tool's call goes its usual way, unless a mock may want it
            return self._source.cue(exchange) if self.is_replay else None
        if not self._budget.admits(exchange.id):
            self.has_refused = True
            return PreparedCall(replace(exchange, refused=True), exchange.request, functools.partial(refused, _SPENT))
        return self._source.cue(exchange)

    async def answer(self, call: UpstreamRequest) -> ResponseStream:
        return await self._source.answer(call)

    async def close(self) -> None:
        """The source is its variant's, and outlives the trial."""

    def append(self, entry: Entry) -> None:
        self._journal.append(entry)
        match entry:
            case RequestEntry(exchange) if api_of(exchange.request):
                self._open[exchange.id] = exchange
            case AttemptEntry() if entry.id in self._open:
                self._open[entry.id] = with_attempt(self._open[entry.id], entry)
            case ResponseEntry() if entry.id in self._open:
                self._open[entry.id] = with_reply(self._open[entry.id], entry)
                if entry.final:
                    self._budget.settle(self._open.pop(entry.id))
            case EndEntry() if entry.id in self._open:
                self._budget.settle(self._open.pop(entry.id))
