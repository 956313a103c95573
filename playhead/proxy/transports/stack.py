"""Builds the layers that every live call passes through: limits, budgets, routing and concurrency."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Self

from playhead.config.home import Home
from playhead.config.validate import route_warnings
from playhead.proxy.handoffs import HandoffNotice, HandoffNotifier
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.run_usage import ResponseReader, RunLookup, RunUsage
from playhead.proxy.settings import Settings
from playhead.proxy.spending_ledger import SpendingLedger
from playhead.proxy.transports.base import Transport
from playhead.proxy.transports.budgets import BudgetKeeper, SpendingTransport
from playhead.proxy.transports.concurrency import ConcurrencyLimiter, ConcurrencyTransport
from playhead.proxy.transports.limits import LimitTransport, RunLimiter
from playhead.proxy.transports.routing import OwnerIndex, Router, RoutingTransport
from playhead.proxy.webhooks import WebhookQueue, WebhookSender
from playhead.schemas.exchange import now
from playhead.schemas.settings import AttentionKind, Config

log = logging.getLogger(__name__)


class TransportStack:
    """The state behind the live layers: counts, health, queues and the webhook. An offline replay has no stack.

    Several proxies can share one stack, as the trials of an experiment do. `tags` are tags that every call has, and
    `dashboard_url` is for the link in a webhook's notice. Only `serve` gives `look_up`, which asks its recorder for the
    runs of steps. With `look_up`, the usage counts are also kept on disk, and budgets apply.
    """

    def __init__(
        self,
        home: Home,
        environment: Mapping[str, str],
        *,
        dashboard_url: str = "",
        tags: Mapping[str, str] | None = None,
        look_up: RunLookup | None = None,
    ) -> None:
        self._handoffs: HandoffNotifier | None = None
        self._home = home
        self._environment = environment
        self._dashboard_url = dashboard_url
        self._webhook_sender = WebhookSender()
        self._slots = ConcurrencyLimiter()
        self._responses = ResponseReader()
        self._router = Router(OwnerIndex(home.response_owners), self._responses, self._slots, tags or {})
        usage_path = home.usage if look_up else None
        self._limiter = RunLimiter(
            RunCommandLog(home.run_commands), self._responses, self._notify_limit, usage_path, look_up
        )
        self._budgets: BudgetKeeper | None = None
        if look_up:
            self._budgets = BudgetKeeper(SpendingLedger(home.spending, is_vital=True), self._responses)
            if home.spending.exists():
                self._budgets.recover()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._limiter.close()
        if self._budgets:
            self._budgets.close()
        self._webhook_sender.stop()

    @property
    def webhook_queue(self) -> WebhookQueue[HandoffNotice] | None:
        """The queue of handoffs' notices. None if no webhook is set."""
        handoffs = self._handoffs
        return handoffs.queue if handoffs else None

    def wrap(self, upstream: Transport) -> Transport:
        """Return `upstream` inside the live layers."""
        concurrency = ConcurrencyTransport(upstream, self._slots)
        inner: Transport = RoutingTransport(concurrency, upstream, self._router)
        if self._budgets:
            inner = SpendingTransport(inner, self._budgets, self._responses)
        return LimitTransport(inner, self._limiter, self._responses)

    def configure(self, config: Config) -> Settings:
        """Apply new settings, and return them as calls see them. If it raises `PlayheadError`, nothing has changed."""
        settings = Settings.live(config, self._environment)
        self._handoffs = HandoffNotifier.from_settings(
            self._home, config.handoff, self._environment, self._dashboard_url
        )
        queue = self.webhook_queue
        self._webhook_sender.use_queue(queue)
        self._slots.caps = {name: upstream.max_concurrent for name, upstream in config.upstreams.items()}
        if self._budgets:
            self._budgets.expect_sync(config.budgets)

        for warning in route_warnings(config):
            log.warning("warning: %s", warning)
        for name in settings.keyless:
            variable = config.upstreams[name].api_key_env
            log.warning("%s is not set, so '%s' takes only the calls that name it, with their key", variable, name)
        if config.handoff.webhook_env and not queue:
            log.warning("%s is not set, so no webhook is told when a run needs a person", config.handoff.webhook_env)
        if queue and queue.webhook.problem:
            log.warning("%s, so no webhook is told when a run needs a person", queue.webhook.problem)
        return settings

    def usage_of(self, run: str) -> RunUsage:
        """Return what a run has used of its limits."""
        return self._limiter.usage_of(run)

    def notify(self, run: str, kind: AttentionKind, cause: str, since: datetime) -> None:
        """Tell the webhook, if there is one, that a run needs a person."""
        handoffs = self._handoffs
        if handoffs:
            handoffs.notify(run, kind, cause, since)

    def notify_handoff(self, run: str, reason: str, time: datetime) -> None:
        self.notify(run, "handoff", reason, time)

    def _notify_limit(self, run: str, reason: str) -> None:
        self.notify(run, "limit", reason, now())
