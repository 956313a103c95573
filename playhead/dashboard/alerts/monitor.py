"""Evaluates the alerts of the settings every few seconds. Without alerts, it starts no thread and runs no query."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta

from playhead.analysis.digests import short_hash
from playhead.analysis.formatting import format_duration
from playhead.dashboard.alerts.watch import AlertWatch
from playhead.proxy.webhooks import Webhook, WebhookQueue, WebhookSender
from playhead.recorder.service import RecorderService
from playhead.schemas.alerts import AlertNotice, AlertSettings
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0
_LONGEST_REST_SECONDS = 10.0
_REST_PER_SECOND_OF_WORK = 10
_SETTLING_TIME = timedelta(seconds=2)  # the calls that began just now may not have reached the store
_MAX_LAG_SECONDS = 15
_SHUTDOWN_SECONDS = 3.0


@dataclass
class _RunningAlert:
    """An alert's watch, the thread that sends its notices, and when to evaluate it next."""

    watch: AlertWatch
    sender: WebhookSender = field(default_factory=WebhookSender)
    due_at: float = 0.0
    has_logged_a_bug: bool = False


class AlertMonitor:
    """Runs the alerts in a background thread. It does nothing until `configure` finds an alert."""

    def __init__(self) -> None:
        self.dashboard_url = ""
        """How the links in notices start."""
        self._alerts: dict[str, _RunningAlert] = {}  # replaced whole, since other threads read it
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    @property
    def watches(self) -> list[AlertWatch]:
        return [running.watch for running in self._alerts.values()]

    def configure(self, recorder: RecorderService, environment: Mapping[str, str], local_url: str) -> None:
        """Follow the recorder's settings. An alert that has not changed goes on as it was."""
        config = recorder.config
        self.dashboard_url = (config.handoff.dashboard_url or local_url).rstrip("/")
        previous = self._alerts
        self._alerts = {alert.name: self._start(alert, recorder, environment) for alert in config.alerts}
        _stop_senders([running for name, running in previous.items() if name not in self._alerts])
        if self._alerts and not self._thread:
            self._thread = threading.Thread(target=self._run, args=(recorder,), name="alerts", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Stop evaluating, and give the queued notices a last try."""
        self._stopping.set()
        if self._thread:
            self._thread.join(_SHUTDOWN_SECONDS)
        _stop_senders(list(self._alerts.values()))

    def _start(self, alert: AlertSettings, recorder: RecorderService, environment: Mapping[str, str]) -> _RunningAlert:
        old = self._alerts.get(alert.name)
        if old and old.watch.alert == alert and old.watch.dashboard_url == self.dashboard_url:
            return old

        webhook = Webhook.from_settings(alert, environment)
        if webhook.problem:
            log.warning("%s, so the alert '%s' tells nobody", webhook.problem, alert.name)
        # The folder does not depend on the URL, so that a corrected URL gets the notices that are waiting.
        folder = recorder.home.outbox / f"alert-{short_hash(alert.project, alert.name)}"
        queue = WebhookQueue(folder, webhook, AlertNotice, is_ordered=True)
        running = _RunningAlert(AlertWatch(alert, queue, self.dashboard_url, recorder.budgets.list_use))
        if old:
            running.sender = old.sender
        running.sender.use_queue(queue)
        return running

    def _run(self, recorder: RecorderService) -> None:
        while not self._stopping.is_set():
            due = [running for running in self._alerts.values() if running.due_at <= time.monotonic()]
            if due:
                self._evaluate(recorder, due)
            self._stopping.wait(_INTERVAL_SECONDS)

    def _evaluate(self, recorder: RecorderService, due: list[_RunningAlert]) -> None:
        try:
            database = recorder.current_database()
            problem = recorder.problem or _describe_lag(recorder)
        except (PlayheadError, OSError) as error:
            problem = str(error)
        if problem:
            for running in due:
                running.watch.mark_unknown(f"The store is not up to date: {problem}")
            return

        for running in due:
            if self._stopping.is_set():
                return
            started_at = time.monotonic()
            try:
                running.watch.evaluate(database, now() - _SETTLING_TIME)
            except PlayheadError as error:
                running.watch.mark_unknown(f"It cannot be evaluated: {error}")
            except Exception:  # one alert must not end the others
                running.watch.mark_unknown("It cannot be evaluated. The server's log says why.")
                if not running.has_logged_a_bug:
                    log.exception("cannot evaluate the alert '%s'", running.watch.alert.name)
                running.has_logged_a_bug = True
            # An alert with a long window over much traffic is evaluated less often.
            rest = (time.monotonic() - started_at) * _REST_PER_SECOND_OF_WORK
            running.due_at = time.monotonic() + min(rest, _LONGEST_REST_SECONDS)


def _describe_lag(recorder: RecorderService) -> str | None:
    seconds = recorder.lag()
    if seconds > _MAX_LAG_SECONDS:
        return f"it is {format_duration(round(seconds) * 1000)} behind."
    return None


def _stop_senders(alerts: list[_RunningAlert]) -> None:
    """Stop the senders together, since each may wait for its webhook."""
    with ThreadPoolExecutor() as pool:
        for running in alerts:
            pool.submit(running.sender.stop)
