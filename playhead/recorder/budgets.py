"""Keeps the home's spending ledger in step with the store, and tells how much of each budget is spent."""

import contextlib
import logging
import sqlite3
import threading
import time
from collections import defaultdict
from datetime import date, timedelta
from typing import Protocol

from playhead.analysis.budgets import describe_spent_budget, measure_budget
from playhead.config.home import Home
from playhead.proxy.keys import KeyRing
from playhead.proxy.spending_ledger import PEER_SILENCE_SECONDS, SpendingLedger
from playhead.schemas.budgets import Account, AccountBudget, BudgetSettings, BudgetUse, DaySpending, period_start
from playhead.schemas.callers import Caller
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.store import spending
from playhead.store.confinement import confine, get_confinement
from playhead.store.database import ClickHouse, Database, StoreError

log = logging.getLogger(__name__)

_SYNC_INTERVAL_SECONDS = 1.0
_OVERLAP_MICROSECONDS = 15 * 10**6  # A row appears some time after it is stamped, so each sync looks back this far.
_STOP_TIMEOUT_SECONDS = 5.0


class RecordedStore(Protocol):
    """The recorder's access to the store. Both methods raise StoreError while the store is down."""

    def database(self) -> ClickHouse: ...

    def current_database(self) -> ClickHouse:
        """Return the store once it has caught up with the journal."""


class BudgetService:
    """Shares this instance's spending through the store. While no budget is set, it makes no query.

    Its public methods may be called from any thread.
    """

    def __init__(self, home: Home, settings: BudgetSettings) -> None:
        self.settings = settings
        self._ledger = SpendingLedger(home.spending)
        self._keys = KeyRing(home)
        self._sync_lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_logged_error = False
        self._tried_settings: BudgetSettings | None = None
        # Where the last sync ended
        self._synced_budgets: tuple[BudgetSettings, list[AccountBudget]] | None = None
        self._copied_until = 0
        self._read_until = 0

    def start(self, store: RecordedStore) -> None:
        """Sync every second in a thread."""
        self._thread = threading.Thread(target=self._run, args=(store,), name="budgets", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Sync once more, and stop. Whatever the store misses is sent after the next start."""
        self._stopping.set()
        if self._thread:
            self._thread.join(_STOP_TIMEOUT_SECONDS)

    def has_budgets(self, project: str | None = None) -> bool:
        """Whether a project has any budget. Without a project, whether any has."""
        return self.has_user_default(project) or bool(self._list_named_budgets(project))

    def has_user_default(self, project: str | None) -> bool:
        """Whether `each_user` applies in a project. Without a project, whether it applies in any."""
        settings = self.settings
        if project:
            return settings.of_each_user(project).is_set
        return settings.each_user.is_set or any(settings.of_each_user(name).is_set for name in settings.projects)

    def has_key_budget(self, caller: Caller) -> bool:
        """Whether the caller uses a key that has a budget."""
        return any(budget.account == (caller.project, "key", caller.name) for budget in self._list_key_budgets())

    def sync(self, database: ClickHouse) -> None:
        """Send this instance's totals to the store, and bring back what was spent elsewhere."""
        if not self.has_budgets():
            return
        with self._sync_lock:
            try:
                self._sync(database)
            except (sqlite3.Error, OSError) as error:
                self._ledger.close()
                raise StoreError(f"the budgets' file cannot be used: {error}.") from None

    def list_use(self, database: Database) -> list[BudgetUse]:
        """Return the use of each budget that the database's project can see, with the largest share first."""
        project = get_confinement(database)
        if not self.has_budgets(project):
            return []
        today = now().date()
        first_day = period_start("month", today)
        budgets = self._list_named_budgets(project)
        named_users = [budget.account.name for budget in budgets if budget.account.scope == "user"]
        days: defaultdict[Account, list[DaySpending]] = defaultdict(list)
        for day in spending.list_spending(database, named_users, first_day, today):
            days[day.account].append(day)

        budgets += self._list_default_user_budgets(database, list(days), first_day)
        uses = [use for budget in budgets for use in measure_budget(budget, days[budget.account], today)]
        return sorted(uses, key=lambda use: (-use.share, use.project, use.scope, use.name, use.period))

    def find_spent_budget(self, database: Database, caller: Caller, project: str) -> str | None:
        """Describe the budget that forbids a caller's paid work in a project: the project's own, or their key's."""
        for use in self.list_use(confine(database, project)):
            is_callers_key = use.scope == "key" and use.name == caller.name and use.project == caller.project
            if use.is_spent and (use.scope == "project" or is_callers_key):
                return describe_spent_budget(use)
        return None

    def _list_named_budgets(self, project: str | None) -> list[AccountBudget]:
        """List the budgets of keys, of projects, and of the end users whom the settings name."""
        budgets = self._list_key_budgets()
        for name, settings in self.settings.projects.items():
            budgets.append(AccountBudget.of(name, "project", name, settings))
            budgets += [AccountBudget.of(name, "user", user, amounts) for user, amounts in settings.users.items()]
        return [budget for budget in budgets if budget.amounts.is_set and project in (None, budget.account.project)]

    def _list_key_budgets(self) -> list[AccountBudget]:
        self._keys.refresh()
        budgets = map(AccountBudget.of_key, self._keys.active())
        return [budget for budget in budgets if budget.amounts.is_set]

    def _list_default_user_budgets(
        self, database: Database, accounts: list[Account], first_day: date
    ) -> list[AccountBudget]:
        """List the budgets of those end users among `accounts` to whom `each_user` applies."""
        settings = self.settings
        named = {
            Account.of(name, "user", user) for name, project in settings.projects.items() for user in project.users
        }
        users = [
            account
            for account in accounts
            if account.scope == "user" and account not in named and settings.of_each_user(account.project).is_set
        ]
        ids = spending.find_user_ids(database, [account.name for account in users], first_day)
        budgets = []
        for account in users:
            name = ids.get(account.name, f"(deleted or redacted, {account.name[:8]})")
            budgets.append(AccountBudget(account, name, settings.of_each_user(account.project)))
        return budgets

    def _run(self, store: RecordedStore) -> None:
        is_last_time = False
        while not is_last_time:
            is_last_time = self._stopping.is_set()
            if self.has_budgets():
                self._try_to_sync(store)
            self._stopping.wait(_SYNC_INTERVAL_SECONDS)
        with self._sync_lock:
            self._ledger.close()

    def _try_to_sync(self, store: RecordedStore) -> None:
        settings = self.settings
        began = time.time()
        try:
            if settings != self._tried_settings:  # A new budget also counts the calls that are still in the journal.
                store.current_database()
            self.sync(store.database())
            self._has_logged_error = False
        except Exception as error:
            if not self._has_logged_error:
                message = "Budgets hold at this instance, but miss what is spent elsewhere: %s"
                log.error(message, error, exc_info=not isinstance(error, PlayheadError))
            self._has_logged_error = True
        self._tried_settings = settings
        # The proxy holds its first calls back until this attempt has ended, whether or not it succeeded.
        with self._sync_lock, contextlib.suppress(sqlite3.Error, OSError):
            self._ledger.mark_synced(settings.digest, began)

    def _sync(self, database: ClickHouse) -> None:
        source = self._ledger.source()
        if self._synced_budgets is None:  # The store may be a new one.
            self._ledger.mark_all_unsent()
        unsent = self._ledger.list_unsent()
        spending.write_own_spending(database, source, unsent)
        self._ledger.mark_sent(unsent)

        settings = self.settings
        keys = self._list_key_budgets()
        if self._synced_budgets != (settings, keys):  # A new budget counts from the start of the month.
            self._copied_until = 0
        today = now().date()
        first_day = period_start("month", today)
        began = time.time_ns() // 1000
        spending.copy_uncounted_steps(database, settings, [key.account for key in keys], first_day, self._copied_until)
        self._copied_until = began - _OVERLAP_MICROSECONDS
        self._synced_budgets = (settings, keys)

        store_time = spending.get_store_time(database)
        others = []
        if database.is_shared:
            spending.announce_instance(database, source, today)
            others = spending.list_other_instances(database, source, store_time - int(PEER_SILENCE_SECONDS * 10**6))
        # In this order, a call that ends meanwhile is for a moment both reserved and spent, and never neither.
        reserved = spending.sum_reservations(database, others, today - timedelta(days=1))
        self._ledger.set_spent_elsewhere(spending.list_spent_elsewhere(database, source, first_day, self._read_until))
        self._ledger.set_other_instances(len(others), reserved)
        self._read_until = store_time - _OVERLAP_MICROSECONDS
