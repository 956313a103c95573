"""Tells the user's webhook when a run needs a person.

If `playhead run` could not deliver a notice, the next `serve` or `run` with the same webhook sends it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Self
from urllib.parse import quote

from msgspec import Struct

from playhead.analysis.digests import hash_strings, short_hash
from playhead.analysis.formatting import shorten
from playhead.config.home import Home
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.webhooks import Webhook, WebhookQueue, escape_chat_markup
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import AwareDatetime
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.settings import AttentionKind, HandoffSettings
from playhead.schemas.urls import is_http_url
from playhead.schemas.webhooks import NoticeFields

_MAX_CAUSE_LENGTH = 1000


class HandoffNotice(Struct, frozen=True):
    """Says that a run needs a person."""

    id: str
    run: str
    kind: AttentionKind
    cause: str
    link: str
    time: AwareDatetime

    @property
    def subject(self) -> str:
        return f"run {self.run}"

    def fields(self) -> NoticeFields:
        summary = escape_chat_markup(f"run {self.run} needs a person: {self.cause}")
        return {
            "id": self.id,
            "run": self.run,
            "kind": self.kind,
            "cause": self.cause,
            "link": self.link,
            "time": self.time.isoformat(timespec="seconds"),
            "text": f"Playhead: {summary} {self.link}",
        }


@dataclass(frozen=True)
class HandoffNotifier:
    """Decides which runs get a notice, and queues it."""

    queue: WebhookQueue[HandoffNotice]
    kinds: tuple[AttentionKind, ...]
    dashboard_url: str
    run_commands: RunCommandLog

    @classmethod
    def from_settings(
        cls, home: Home, settings: HandoffSettings, environment: Mapping[str, str], dashboard_url: str
    ) -> Self | None:
        """Return the notifier, or None if no webhook is set."""
        webhook = Webhook.from_settings(settings, environment)
        if not webhook.url:
            return None
        if not is_http_url(webhook.url):
            raise PlayheadError(f"{webhook.problem}. Export the webhook's URL, with its https://.")
        # The URL is a secret, so the folder is named after its hash.
        queue = WebhookQueue(home.outbox / short_hash(webhook.url), webhook, HandoffNotice)
        return cls(queue, settings.on, settings.dashboard_url or dashboard_url, RunCommandLog(home.run_commands))

    def notify(self, run: str, kind: AttentionKind, cause: str, since: datetime) -> None:
        """Queue a notice, unless the run has already had a notice since a person last resolved it. Never raises."""
        if kind not in self.kinds:
            return
        self.run_commands.refresh()
        resolved_at = self.run_commands.resolved_before(run, since)
        notice_id = hash_strings(run, resolved_at.isoformat() if resolved_at else None).hex()
        link = f"{self.dashboard_url.rstrip('/')}/runs/{quote(replace_surrogates(run), safe='')}"
        cause = replace_surrogates(shorten(cause, _MAX_CAUSE_LENGTH))
        self.queue.enqueue(HandoffNotice(notice_id, run, kind, cause, link, since))
