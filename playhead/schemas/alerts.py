"""Alerts: their settings, the notices that they send, and their state as the JSON API returns it."""

import re
from datetime import datetime, timedelta
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from playhead.schemas.webhooks import Delivery, NoticeFields, WebhookSettings

Metric = Literal["error_rate", "cost_usd", "p95_ms", "fail_rate", "new_cause", "budget_used"]

_WINDOW = re.compile(r"([0-9]{1,7})([smhdw])")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}

_Name = Annotated[str, Meta(min_length=1, max_length=200)]


class AlertSettings(WebhookSettings, frozen=True, kw_only=True):
    """An alert, which tells a webhook when a figure rises above a threshold, and again when it is back."""

    name: _Name
    """The alert's name, of letters, digits, spaces, `.`, `_` and `-`. Its history is kept under this name."""
    metric: Metric
    """What to watch. `error_rate`: the share of model calls that failed. `cost_usd`: what model calls cost. `p95_ms`:
    the 95th percentile of their latency. `fail_rate`: the share of the runs scored in the window that failed.
    `new_cause`: the number of causes of failure that no earlier run had. `budget_used`: the largest share that is spent
    of any budget. Replays, trials and judges' runs do not count, except in a budget that pays for them."""
    above: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    """The alert fires when the metric exceeds this. A share goes from 0 to 1. Only `new_cause` has a default, 0."""
    window: str = "5m"
    """How far back to look, such as `30s`, `5m`, `1h` or `7d`, up to 31 days. To clear, the metric must stay at or
    under the threshold for this long, but for 20 minutes at most. A quarter of that is enough once it is a fifth under
    the threshold."""
    min_count: Annotated[int, Meta(ge=1, le=10**9)] = 1
    """The fewest calls or scored runs on which the alert fires. For `new_cause`, the fewest runs with the cause."""
    project: _Name | None = None
    """Counts only this project, and shows the alert to its members. If unset, the alert counts all projects, and only
    those who can read them all see it."""
    model: _Name | None = None
    """Counts only the calls to this model, as the Overview page names it, or the runs that have such a call."""
    tags: dict[str, str] = field(default_factory=dict)
    """Counts only the calls or runs with these tags, such as `{ flow = "support" }`."""
    evaluator: _Name | None = None
    """For `fail_rate`, counts only the scores with this name."""

    @property
    def threshold(self) -> float:
        return self.above or 0

    @property
    def duration(self) -> timedelta:
        """The length of the window."""
        return parse_window(self.window)


def parse_window(text: str) -> timedelta:
    """Parse a length of time such as `5m`. Raises `ValueError` for anything else."""
    match = _WINDOW.fullmatch(text)
    if not match:
        raise ValueError(text)
    return timedelta(seconds=int(match[1]) * _SECONDS_PER_UNIT[match[2]])


NoticeState = Literal["firing", "cleared", "unknown", "test"]

_STATE_WORDS: dict[NoticeState, str] = {
    "firing": "is firing",
    "cleared": "has cleared",
    "unknown": "has nothing left to measure",
    "test": "can reach you",
}


class AlertNotice(Struct, frozen=True, kw_only=True):
    """Says that an alert has changed."""

    id: str
    """The same on each try and from each instance, so that the receiver can drop a second copy."""
    alert: str
    """The alert's name."""
    project: str | None
    """The alert's project. Null for an alert over all projects."""
    state: NoticeState
    """`firing` or `cleared`. `unknown` means that a firing alert has nothing left to measure, as when traffic has
    stopped. `test` is for a notice that a person asked for."""
    metric: Metric
    """What the alert watches."""
    value: float | None
    """The metric's value. Null if it is not known."""
    above: float
    """The threshold."""
    message: str
    """What was measured, in words."""
    dashboard_url: str
    """The dashboard's public URL at that time."""
    path: str
    """The dashboard's list of what was measured. The notice's link is `dashboard_url` and this."""
    time: datetime
    """When the alert changed."""
    subjects: tuple[str, ...] = ()
    """Keys for the causes or budgets that this notice is the first to report."""

    @property
    def subject(self) -> str:
        return f"the alert '{self.alert}'"

    def fields(self) -> NoticeFields:
        """Return what the webhook gets."""
        link = self.dashboard_url + self.path
        return {
            "id": self.id,
            "alert": self.alert,
            "state": self.state,
            "project": self.project,
            "metric": self.metric,
            "value": self.value,
            "above": self.above,
            "message": self.message,
            "link": link,
            "time": self.time.isoformat(timespec="seconds"),
            "text": f"Playhead: {self.subject} {_STATE_WORDS[self.state]}. {self.message} {link}",
        }


class PastNotice(Struct, frozen=True):
    """An entry of an alert's history."""

    notice: AlertNotice
    """What the alert reported."""
    delivery: Delivery
    """Whether that reached the webhook."""


class AlertStatus(Struct, frozen=True, kw_only=True):
    """How an alert stands now."""

    name: str
    """The alert's name."""
    project: str | None
    """The alert's project. Null for an alert over all projects."""
    rule: str
    """When it fires, in words."""
    state: Literal["ok", "firing", "unknown"]
    """`unknown` means that the metric cannot be measured, or that there is too little to go by."""
    value: float | None
    """The metric's latest value. Null if it is not known."""
    message: str
    """What was measured, or why nothing could be."""
    path: str | None
    """The dashboard's list of what was measured."""
    checked_at: datetime | None
    """When the alert was last evaluated. Null before the first time."""
    is_signed: bool
    """Whether its notices are signed."""
    webhook_problem: str | None
    """What keeps any notice from being sent, such as a variable that is not set."""


class AlertList(Struct, frozen=True):
    """The alerts that the caller may see, and their history."""

    alerts: list[AlertStatus]
    """The alerts, in the order of the settings."""
    history: list[PastNotice] | None
    """The latest 200 notices, newest first. Null while the store cannot be read."""
    dashboard_url: str
    """How the links in notices start."""
