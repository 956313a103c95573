"""Budgets: how much a key, a project or an end user may spend in a UTC day or month."""

import hashlib
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

if TYPE_CHECKING:
    from playhead.schemas.keys import Key

Period = Literal["day", "month"]
BudgetScope = Literal["key", "project", "user"]

DIGEST_BYTES = 16

_Amount = Annotated[float, Meta(ge=0, le=1e9)]


class BudgetAmounts(Struct, frozen=True, omit_defaults=True):
    """The most that may be spent. An amount that is not set does not apply."""

    day_usd: _Amount | None = None
    """US dollars per UTC day."""
    month_usd: _Amount | None = None
    """US dollars per UTC calendar month."""

    def limits(self) -> Iterator[tuple[Period, float]]:
        """Yield each period that has an amount. The month comes first, since it takes longer to reset."""
        if self.month_usd is not None:
            yield "month", self.month_usd
        if self.day_usd is not None:
            yield "day", self.day_usd

    @property
    def is_set(self) -> bool:
        return self.day_usd is not None or self.month_usd is not None


class ProjectBudgets(BudgetAmounts, frozen=True, omit_defaults=True):
    """The budgets of one project and of its end users."""

    each_user: BudgetAmounts | None = None
    """The budget of each of this project's end users. If unset, `budgets.each_user`."""
    users: dict[str, BudgetAmounts] = field(default_factory=dict)
    """Budgets of single end users, by id. Each replaces `each_user`, so an empty table exempts its user."""


class BudgetSettings(Struct, frozen=True, omit_defaults=True):
    """The budgets of projects and end users. A key gets its budget from `playhead keys create`."""

    each_user: BudgetAmounts = BudgetAmounts()
    """The budget of each end user, who is counted separately in each project."""
    projects: dict[str, ProjectBudgets] = field(default_factory=dict)
    """Budgets by project. Calls without a key are in the project `default`."""
    unpriced: Literal["refuse", "allow"] = "refuse"
    """What happens to a call under a budget if its model has no price. With `allow`, it counts as free, and both a
    finding and the Budgets page say so."""

    def of_project(self, project: str) -> ProjectBudgets:
        return self.projects.get(project, _NO_BUDGETS)

    def of_each_user(self, project: str) -> BudgetAmounts:
        """Return the budget of a project's end users who are not named."""
        return self.of_project(project).each_user or self.each_user

    def of_user(self, project: str, user: str) -> BudgetAmounts:
        return self.of_project(project).users.get(user) or self.of_each_user(project)

    def limits_users(self, project: str) -> bool:
        """Whether any end user of a project may have a budget."""
        return bool(self.of_project(project).users) or self.of_each_user(project).is_set

    @property
    def digest(self) -> str:
        return _digest(repr(self))


_NO_BUDGETS = ProjectBudgets()


class Account(NamedTuple):
    """A key, a project or an end user, as spending is counted for it."""

    project: str
    scope: BudgetScope
    name: str
    """For an end user, a digest of the id. Spending outlasts a deletion, so it must not hold the id itself."""

    @classmethod
    def of(cls, project: str, scope: BudgetScope, name: str) -> "Account":
        if scope == "user":
            return cls(project, scope, _digest(name))
        return cls(project, scope, name)


class AccountBudget(NamedTuple):
    """An account with its budget, and the name by which people know it."""

    account: Account
    name: str
    amounts: BudgetAmounts

    @classmethod
    def of(cls, project: str, scope: BudgetScope, name: str, amounts: BudgetAmounts) -> "AccountBudget":
        return cls(Account.of(project, scope, name), name, amounts)

    @classmethod
    def of_key(cls, key: "Key") -> "AccountBudget":
        """Return a key's budget. It is counted by name, so a key that replaces a revoked one goes on from there."""
        return cls.of(key.project, "key", key.name, BudgetAmounts(key.day_budget_usd, key.month_budget_usd))


class DaySpending(NamedTuple):
    """What an account has spent on one day."""

    account: Account
    day: date
    usd: float
    inexact_calls: int = 0
    reserved_usd: float = 0.0


class BudgetUse(Struct, frozen=True, kw_only=True):
    """How much of one budget has been spent in its current day or month."""

    project: str
    """The project in which the budget applies."""
    scope: BudgetScope
    """Whose budget it is: that of a `key`, a `project` or an end `user`."""
    name: str
    """The name of the key or the project, or the end user's id."""
    period: Period
    """`day` or `month`, in UTC."""
    limit_usd: float
    """The budget in US dollars."""
    spent_usd: float
    """What has been spent, without the calls in flight."""
    share: float
    """The part of the budget that has been spent. From 1 on, calls are refused."""
    inexact_calls: int
    """The number of calls whose cost is an estimate, or that counted as free because they have no price."""
    resets_at: datetime
    """When the budget counts from zero again."""

    @property
    def title(self) -> str:
        return f"the {self.period} budget of {self.scope} '{self.name}'"

    @property
    def began_at(self) -> datetime:
        last_day = self.resets_at.date() - timedelta(days=1)
        return datetime.combine(period_start(self.period, last_day), time(), UTC)

    @property
    def is_spent(self) -> bool:
        return self.share >= 1


def period_start(period: Period, today: date) -> date:
    if period == "month":
        return today.replace(day=1)
    return today


def period_end(period: Period, today: date) -> datetime:
    """Return the moment at which the next day or month begins."""
    next_start = today + timedelta(days=1)
    if period == "month":
        next_start = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(next_start, time(), UTC)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:DIGEST_BYTES].hex()
