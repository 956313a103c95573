"""The transport that refuses a call once its key, its project or its end user has spent a budget.

It admits calls as `limits.py` does. Each call reserves its estimate. While the reservations cover what is left of a
budget, further calls wait for the real figures. So an instance overshoots by about one call, and an estimate that is
too high never causes a refusal.

Instances learn of each other's spending and reservations a moment late. So each lets its latest calls take only an
equal share of what is left. A call beyond that share waits.
"""

import asyncio
import functools
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from datetime import date

from msgspec.structs import replace

from playhead.analysis.budgets import (
    Charge,
    HighestCost,
    charge_call,
    describe_spent_budget,
    describe_unpriced_call,
    estimate_call,
    measure_budget,
)
from playhead.analysis.identity import find_end_user
from playhead.proxy.run_usage import ADMISSION_POLL_SECONDS, ResponseReader
from playhead.proxy.spending_ledger import LedgerEntry, SpendingLedger
from playhead.proxy.transports.base import HaltedError, PreparedCall, ResponseStream, Transport, WrappingTransport
from playhead.schemas.budgets import Account, AccountBudget, BudgetSettings
from playhead.schemas.exchange import Exchange, Fault, now
from playhead.schemas.keys import Key
from playhead.schemas.settings import Config
from playhead.wire.billed_calls import UNNAMED_MODEL, detect_billed_call
from playhead.wire.encoding import decode_request
from playhead.wire.requests import PromptReader

_SYNC_WAIT_SECONDS = 5.0
_RECENT_SECONDS = 5.0  # Long enough for the others to learn of a call, and for this instance to learn of theirs.
_DECIMALS = 9  # The ledger rounds reservations to this, so that none is left over when all have ended.


class SpendingTransport(WrappingTransport):
    """Lets a call that has a budget through only if `BudgetKeeper` admits it."""

    def __init__(self, inner: Transport, keeper: "BudgetKeeper", responses: ResponseReader) -> None:
        super().__init__(inner)
        self._keeper = keeper
        self._responses = responses

    async def prepare(self, call: PreparedCall) -> PreparedCall:
        if not _may_have_budget(call) or not _is_paid(call):
            return await self.inner.prepare(call)
        call = await self.inner.prepare(call)
        budgeted = BudgetedCall(call.settings.config)
        sink = self._responses.watch(call.sink, on_response=functools.partial(self._keeper.count_response, budgeted))
        return replace(call, exchange=replace(call.exchange, budgeted=True), sink=sink, budgeted=budgeted)

    async def send(self, call: PreparedCall) -> ResponseStream:
        if call.budgeted:
            assert call.in_flight
            call.in_flight.add_done_callback(functools.partial(self._keeper.release, call.budgeted))
            await self._keeper.admit(call.budgeted, call.exchange, call.key)
        return await self.inner.send(call)


def _may_have_budget(call: PreparedCall) -> bool:
    """Whether a budget applies to the call, or would if the call names an end user."""
    if call.key and AccountBudget.of_key(call.key).amounts.is_set:
        return True
    settings = call.settings.config.budgets
    project = call.exchange.labels.project
    return settings.of_project(project).is_set or settings.limits_users(project)


def _is_paid(call: PreparedCall) -> bool:
    """Whether a provider will bill the call, and no other proxy records it."""
    request = call.exchange.request
    if call.settings.is_recorded_elsewhere or request.method != "POST":
        return False
    if call.api:
        return True
    billed = detect_billed_call(call.exchange.upstream, request)
    if billed is None:
        return False
    uses_servers_key = call.exchange.upstream in call.settings.keys
    return billed.is_sure or billed.model != UNNAMED_MODEL or uses_servers_key


@dataclass(eq=False)
class BudgetedCall:
    """What the keeper knows of one call, from its arrival to its end."""

    config: Config
    budgets: list[AccountBudget] = field(default_factory=list)
    """Its key, project and end user. Each is charged, even without a budget, since it may get one later."""
    estimate: HighestCost | None = None
    day: date | None = None
    """The day that it counts towards. None until the call is admitted."""
    unseen_usd: float = 0.0
    """What it counts for if nobody waits for its response."""
    pending_usd: float = 0.0
    """What the ledger counts for it if the proxy dies now."""
    reserved: dict[Account, float] = field(default_factory=dict)
    """What each account has reserved for it, until it is charged."""
    charged: Charge = field(default_factory=Charge)

    @property
    def accounts(self) -> tuple[Account, ...]:
        return tuple(budget.account for budget in self.budgets)


class _RecentCalls:
    """Sums the calls that were admitted so recently that other instances may not have allowed for them."""

    def __init__(self) -> None:
        self._by_age: deque[tuple[float, BudgetedCall]] = deque()
        self._amounts: dict[BudgetedCall, dict[Account, float]] = {}
        self._totals: dict[Account, float] = {}

    def add(self, call: BudgetedCall) -> None:
        self._forget_old_calls()
        self._by_age.append((time.monotonic(), call))
        self._count(call, dict(call.reserved))

    def update(self, call: BudgetedCall) -> None:
        """Count a call by its charge, in place of its reservation."""
        if call in self._amounts:
            self._count(call, dict.fromkeys(call.accounts, round(call.charged.usd, _DECIMALS)))

    def total(self, account: Account) -> float:
        self._forget_old_calls()
        return self._totals.get(account, 0.0)

    def _forget_old_calls(self) -> None:
        while self._by_age and self._by_age[0][0] <= time.monotonic() - _RECENT_SECONDS:
            _, call = self._by_age.popleft()
            self._count(call, {})
            del self._amounts[call]

    def _count(self, call: BudgetedCall, amounts: dict[Account, float]) -> None:
        before = self._amounts.get(call, {})
        self._amounts[call] = amounts
        for account in call.accounts:
            change = amounts.get(account, 0.0) - before.get(account, 0.0)
            total = round(self._totals.pop(account, 0.0) + change, _DECIMALS)
            if total > 0:
                self._totals[account] = total


class BudgetKeeper:
    """Counts what keys, projects and end users spend, and refuses their calls once a budget is spent.

    Only the reader's thread uses the ledger and the reservations. So an admission sees every earlier response.
    """

    def __init__(self, ledger: SpendingLedger, responses: ResponseReader) -> None:
        self._ledger = ledger
        self._responses = responses
        self._prompt_reader = PromptReader()
        self._recent = _RecentCalls()
        # Each lock keeps the calls that wait for the same accounts in their order.
        self._queues: weakref.WeakValueDictionary[tuple[Account, ...], asyncio.Lock] = weakref.WeakValueDictionary()
        self._awaited_sync: tuple[str, float] | None = None

    def recover(self) -> None:
        """Count the calls that were in flight when an earlier proxy died. Call this before the first call."""
        self._ledger.recover(now().date())

    def close(self) -> None:
        self._responses.finish()
        self._ledger.close()

    def expect_sync(self, settings: BudgetSettings) -> None:
        """Hold calls back for up to five seconds, until the recorder has brought in the store's figures."""
        if self._awaited_sync is None or self._awaited_sync[0] != settings.digest:
            self._awaited_sync = (settings.digest, time.time())

    async def admit(self, call: BudgetedCall, exchange: Exchange, key: Key | None) -> None:
        """Return once the call may be sent. Raises `HaltedError` if it may not."""
        await self._responses.run(functools.partial(self._read_request, call, exchange, key))
        async with self._queues.setdefault(call.accounts, asyncio.Lock()):
            while not await self._responses.run(functools.partial(self._try_to_reserve, call)):
                await asyncio.sleep(ADMISSION_POLL_SECONDS)

    def count_response(self, call: BudgetedCall, exchange: Exchange) -> None:
        """Charge a call. The reader's thread calls this whenever more of the response is recorded."""
        if call.day is None or call.estimate is None:
            return
        self._settle(call, charge_call(exchange, self._prompt_reader, call.config, call.estimate, call.unseen_usd))

    def release(self, call: BudgetedCall) -> None:
        """End a call's reservation, after its response has been counted."""
        self._responses.submit(functools.partial(self._settle_if_uncounted, call))

    # The rest runs in the reader's thread.

    def _read_request(self, call: BudgetedCall, exchange: Exchange, key: Key | None) -> None:
        """Find the call's accounts and its estimate. The request is not scrubbed, so redaction cannot hide its user."""
        config = call.config
        exchange = replace(exchange, request=decode_request(exchange.request, config.proxy.max_body_bytes))
        project = exchange.labels.project
        call.budgets.append(AccountBudget.of(project, "project", project, config.budgets.of_project(project)))
        if key:
            call.budgets.append(AccountBudget.of_key(key))
        if user := find_end_user(exchange):
            call.budgets.append(AccountBudget.of(project, "user", user, config.budgets.of_user(project, user)))
        call.estimate = estimate_call(exchange, self._prompt_reader, config)

    def _try_to_reserve(self, call: BudgetedCall) -> bool:
        """Reserve the call's estimate. Returns False if it must wait. Raises `HaltedError` if it is refused."""
        assert call.estimate
        if self._is_waiting_for_sync():
            return False
        today = now().date()
        histories = {account: self._ledger.history(account, today) for account in call.accounts}
        uses = [
            (budget.account, use)
            for budget in call.budgets
            for use in measure_budget(budget, histories[budget.account].days, today)
        ]

        spent = [use for _, use in uses if use.is_spent]
        if spent:
            last_to_reset = max(spent, key=lambda use: use.resets_at)
            raise HaltedError(Fault("budget", describe_spent_budget(last_to_reset)))
        if uses and call.estimate.unpriced_model and call.config.budgets.unpriced == "refuse":
            raise HaltedError(Fault("budget", describe_unpriced_call(uses[0][1], call.estimate.unpriced_model)))
        instances = self._ledger.count_instances()
        for account, use in uses:
            left = round(use.limit_usd - use.spent_usd - histories[account].reserved_usd, 12)
            recent = self._recent.total(account)
            has_used_its_share = recent >= (left + recent) / instances
            if left <= 0 or (instances > 1 and has_used_its_share):
                return False

        self._reserve(call, today, {account: history.largest_call_usd for account, history in histories.items()})
        return True

    def _reserve(self, call: BudgetedCall, today: date, largest_calls: dict[Account, float | None]) -> None:
        assert call.estimate
        # The estimate assumes the longest response, so a call that is never seen again counts at most as a real one.
        known = [largest for largest in largest_calls.values() if largest]
        call.unseen_usd = min([call.estimate.usd, *known])
        call.pending_usd = round(min(call.estimate.ceiling_usd, min(known, default=call.estimate.usd)), _DECIMALS)
        call.day = today

        entries = {}
        for account, largest in largest_calls.items():
            call.reserved[account] = round(call.estimate.reservation(largest), _DECIMALS)
            entries[account] = LedgerEntry(reserved_usd=call.reserved[account], pending_usd=call.pending_usd)
        self._ledger.add(today, entries)
        self._recent.add(call)

    def _settle(self, call: BudgetedCall, charge: Charge) -> None:
        """Replace the call's reservation, or its earlier charge, with `charge`."""
        assert call.day
        entry = LedgerEntry(
            usd=charge.usd - call.charged.usd,
            inexact_calls=int(charge.is_inexact) - int(call.charged.is_inexact),
            pending_usd=-call.pending_usd,
            call_usd=charge.answer_usd,
        )
        entries = {account: entry._replace(reserved_usd=-call.reserved.get(account, 0.0)) for account in call.accounts}
        self._ledger.add(call.day, entries)
        call.charged = charge
        call.pending_usd = 0.0
        call.reserved.clear()
        self._recent.update(call)

    def _settle_if_uncounted(self, call: BudgetedCall) -> None:
        """Charge the estimate for a call whose response could not be read."""
        if call.reserved:
            self._settle(call, Charge(call.unseen_usd, is_inexact=True))

    def _is_waiting_for_sync(self) -> bool:
        awaited = self._awaited_sync
        if awaited is None:
            return False
        digest, since = awaited
        return time.time() < since + _SYNC_WAIT_SECONDS and not self._ledger.has_synced(digest, since)
