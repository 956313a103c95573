"""Evaluates one alert, and records and queues its notices.

The store holds what was reported, so a restart or a reload repeats nothing. Instances that see the same change give
their notices the same number and id, and only the one that wrote its notice first sends it.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from playhead.analysis.digests import hash_strings
from playhead.dashboard.alerts.decisions import AlertChange, ChangeDetector, Level, Measurement, ReportedState
from playhead.dashboard.alerts.measures import BudgetLister, MetricReader, describe_rule
from playhead.proxy.webhooks import WebhookQueue, escape_chat_markup
from playhead.schemas.alerts import AlertNotice, AlertSettings, AlertStatus
from playhead.schemas.exchange import new_id, now
from playhead.schemas.webhooks import Delivery
from playhead.store.alerts import StoredNotice, get_history_id, list_notices, write_notice
from playhead.store.database import ClickHouse

_REMEMBERED_NOTICES = 200
_TAKE_OVER_AFTER = timedelta(seconds=60)  # a notice that nobody has tried by then has lost its sender
_STALE_AFTER = timedelta(seconds=60)


class AlertWatch:
    """One alert, as this instance sees it. One thread evaluates it, and any thread may ask for its status."""

    def __init__(
        self, alert: AlertSettings, queue: WebhookQueue[AlertNotice], dashboard_url: str, list_budgets: BudgetLister
    ) -> None:
        self.alert = alert
        self.queue = queue
        self.dashboard_url = dashboard_url
        self._reader = MetricReader(alert, list_budgets)
        self._detector = ChangeDetector(alert)
        self._writer = new_id()
        self._reported = ReportedState()
        self._status = self._describe(Measurement(Level.UNKNOWN, "It has not been evaluated yet."), checked_at=None)

    @property
    def status(self) -> AlertStatus:
        checked_at = self._status.checked_at
        if checked_at and now() - checked_at > _STALE_AFTER:
            return self.describe_as_unknown("Its evaluation is overdue.")
        return self._status

    def describe_as_unknown(self, reason: str) -> AlertStatus:
        """Return the status for a moment at which the last evaluation can no longer be trusted."""
        return self._describe(Measurement(Level.UNKNOWN, reason), self._status.checked_at)

    def evaluate(self, database: ClickHouse, until: datetime) -> None:
        """Measure the window that ends at a time, and report a change. Raises `StoreError`."""
        history = self._read_history(database)
        measurement = self._reader.measure(database, until, self._reported)
        change = self._detector.observe(measurement, self._reported, until)
        if change:
            number = history[-1].number + 1 if history else 1
            notice_id = hash_strings(get_history_id(database), self.alert.project, self.alert.name, str(number)).hex()
            notice = self._build_notice(notice_id, change)
            write_notice(database, StoredNotice(number, self._writer, notice, Delivery("waiting")))
            history = self._read_history(database)
        self._deliver(database, [stored for stored in history if not stored.delivery.is_final])
        self._status = self._describe(measurement, now())

    def mark_unknown(self, reason: str) -> None:
        """Note that the alert could not be evaluated."""
        measurement = Measurement(Level.UNKNOWN, reason)
        self._detector.observe(measurement, self._reported, now())
        self._status = self._describe(measurement, now())

    def send_test(self) -> Delivery:
        """Post a test notice at once, and try only once. It changes neither the alert nor its history."""
        measurement = Measurement(Level.UNKNOWN, f"This is only a test. The rule is {describe_rule(self.alert)}.")
        notice = self._build_notice(new_id(), AlertChange("test", measurement))
        failure = self.queue.webhook.send(notice)
        return Delivery("failed" if failure else "delivered", failure)

    def _read_history(self, database: ClickHouse) -> list[StoredNotice]:
        """Return the alert's latest notices, oldest first, and remember what they have said."""
        history = list_notices(database, _REMEMBERED_NOTICES, self.alert)[::-1]
        self._reported = ReportedState.from_notices(stored.notice for stored in history)
        return history

    def _build_notice(self, notice_id: str, change: AlertChange) -> AlertNotice:
        measurement = change.measurement
        return AlertNotice(
            id=notice_id,
            alert=self.alert.name,
            project=self.alert.project,
            state=change.state,
            metric=self.alert.metric,
            value=measurement.value,
            above=self.alert.threshold,
            message=escape_chat_markup(measurement.message),
            dashboard_url=self.dashboard_url,
            path=measurement.path or "/alerts",
            time=now(),
            subjects=tuple(sorted(measurement.subjects)),
        )

    def _deliver(self, database: ClickHouse, undelivered: Sequence[StoredNotice]) -> None:
        """Queue the notices that are this instance's to send, and store how far its queued notices have come."""
        is_sender = self._is_sender(undelivered)
        for stored in undelivered:
            delivery = self.queue.delivery_of(stored.notice.id)
            if delivery is None and is_sender:
                self.queue.enqueue(stored.notice)
            elif delivery and delivery != stored.delivery and delivery.state != "waiting":
                write_notice(database, stored._replace(delivery=delivery))

    def _is_sender(self, undelivered: Sequence[StoredNotice]) -> bool:
        """The writer of the latest notice also sends the earlier ones that are left, so that they arrive in order."""
        if not undelivered:
            return False
        if undelivered[-1].writer == self._writer:
            return True
        oldest = undelivered[0]
        return oldest.delivery.state == "waiting" and now() - oldest.notice.time > _TAKE_OVER_AFTER

    def _describe(self, measurement: Measurement, checked_at: datetime | None) -> AlertStatus:
        was_firing = self._reported.state == "firing"
        message = measurement.message
        state: Literal["ok", "firing", "unknown"]
        if measurement.level is Level.ABOVE:
            state = "firing"
        elif measurement.level is not Level.BELOW:
            state = "unknown"
            if self._reported.state != "cleared":
                message += " The alert has not cleared since it fired."
        elif was_firing:
            state = "firing"
            message += " The alert clears if it stays under the threshold."
        else:
            state = "ok"
        return AlertStatus(
            name=self.alert.name,
            project=self.alert.project,
            rule=describe_rule(self.alert),
            state=state,
            value=measurement.value,
            message=message,
            path=measurement.path,
            checked_at=checked_at,
            is_signed=bool(self.alert.secret_env),
            webhook_problem=self.queue.webhook.problem,
        )
