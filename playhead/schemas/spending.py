"""Spending outside the proxy's own count: in a backup, and in the jobs that the dashboard runs."""

from datetime import date
from typing import Annotated, ClassVar

from msgspec import Meta

from playhead.schemas.budgets import BudgetScope
from playhead.schemas.events import EventData

CHARGE_TO_VARIABLE = "PLAYHEAD_CHARGE_TO"
"""In the environment of a dashboard's job, this names the key whose budget pays for the job's model calls."""

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class SpendingRecord(EventData, frozen=True):
    """One source's part of what an account has spent on one day. A backup holds it in an event with no run."""

    KIND: ClassVar[str] = "spending"

    day: date
    """The UTC day."""
    project: str
    """The account's project."""
    scope: BudgetScope
    """Whether the account is a `key`, a `project` or an end `user`."""
    name: str
    """The name of the key or the project, or a digest of the end user's id."""
    source: str
    """The id of the instance that counted it, or of one step."""
    version: _Count
    """Of a source's records for one account and day, the one with the highest version counts."""
    usd: Annotated[float, Meta(ge=0)]
    """The amount in US dollars."""
    inexact_calls: _Count
    """The number of calls whose cost is an estimate or unknown."""
