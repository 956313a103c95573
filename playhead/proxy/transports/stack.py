"""All that a live proxy has and a replay has not: routes, caps, limits, and the webhook."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Self

from playhead.config.home import Home
from playhead.config.validate import idle_routes
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.run_usage import ResponseReader
from playhead.proxy.settings import Settings
from playhead.proxy.transports.concurrency import ConcurrencyLimiter
from playhead.proxy.transports.limits import RunLimiter
from playhead.proxy.transports.routing import OwnerIndex, Router
from playhead.proxy.webhooks import WebhookQueue, WebhookSender
from playhead.schemas.exchange import now
from playhead.schemas.settings import AttentionKind, Config

if TYPE_CHECKING:
    from playhead.proxy.run_usage import RunLookup

log = logging.getLogger(__name__)


class TransportStack:
    """`dashboard` is the address for a notice's link. `tags` are those of every call.

    Only `serve` gives `look_up`, to ask its recorder for the runs of steps. Its counts are then kept on disk too.
    """

    def __init__(
        self,
        home: Home,
        environment: Mapping[str, str],
        dashboard: str,
        tags: Mapping[str, str] | None = None,
        look_up: "RunLookup | None" = None,
    ) -> None:
        self.slots = ConcurrencyLimiter()
        self.read_back = ResponseReader()
        self.router = Router(OwnerIndex(home.holders), self.read_back, self.slots, tags or {})
        usage_file = home.usage if look_up else None
        self.limiter = RunLimiter(RunCommandLog(home.orders), self.read_back, self._tell_of_limit, usage_file, look_up)
        self.outbox: WebhookQueue | None = None
        self._home = home
        self._environment = environment
        self._dashboard = dashboard
        self._courier = WebhookSender()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.limiter.close()
        self._courier.stop()

    def adopt(self, config: Config) -> Settings:
        """Raises PlayheadError, having changed nothing, if the settings cannot be used."""
        settings = Settings.live(config, self._environment)
        self.outbox = WebhookQueue.of(self._home, config.handoff, self._environment, self._dashboard)
        self._courier.serve(self.outbox)
        self.slots.caps = {name: upstream.max_concurrent for name, upstream in config.upstreams.items()}
        for warning in idle_routes(config):
            log.warning("warning: %s", warning)
        for name in settings.keyless:
            variable = config.upstreams[name].api_key_env
            log.warning("%s is not set, so '%s' takes only the calls that name it, with their key", variable, name)
        if config.handoff.webhook_env and not self.outbox:
            log.warning("%s is not set, so no webhook is told when a run needs a person", config.handoff.webhook_env)
        return settings

    def _tell_of_limit(self, run: str, cause: str) -> None:
        self.call_a_person(run, "limit", cause, now())

    def call_a_person(self, run: str, kind: AttentionKind, cause: str, since: datetime) -> None:
        if outbox := self.outbox:
            outbox.drop(run, kind, cause, since)
