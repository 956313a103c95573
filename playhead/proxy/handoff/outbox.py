"""Notices wait as files, so that one outlasts its process and two processes never both send it."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self
from urllib.parse import quote

import msgspec
from msgspec import Struct

from playhead.analysis.digests import label, named
from playhead.analysis.wording import clipped
from playhead.proxy.orders import RunCommandLog
from playhead.schemas.config import is_http_url
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Moment, new_id
from playhead.schemas.home import Home
from playhead.schemas.jsontext import encodable
from playhead.schemas.policy import AttentionKind, HandoffSettings

log = logging.getLogger(__name__)

_LONGEST_CAUSE = 1000
_REMEMBERED_SECONDS = 30 * 86_400


class Notice(Struct, frozen=True):
    id: str  # the same for each try, so that a receiver can drop a copy
    run: str
    kind: AttentionKind
    cause: str
    link: str
    time: Moment


@dataclass(frozen=True)
class WebhookQueue:
    """The notices for one webhook. Its URL is a secret, so only its hash is written down."""

    folder: Path
    url: str = field(repr=False)
    settings: HandoffSettings = field(repr=False)
    dashboard: str
    orders: RunCommandLog

    @classmethod
    def of(cls, home: Home, settings: HandoffSettings, environment: Mapping[str, str], dashboard: str) -> Self | None:
        url = environment.get(settings.webhook_env or "", "").strip() or settings.webhook
        if not url:
            return None
        if not is_http_url(url):
            raise PlayheadError(f"{settings.webhook_env} is not a URL. Export the webhook's with its https://.")
        return cls(
            home.outbox / label(url), url, settings, settings.dashboard_url or dashboard, RunCommandLog(home.orders)
        )

    def drop(self, run: str, kind: AttentionKind, cause: str, since: datetime) -> None:
        """A run has one notice until a person has resolved it. Never raises."""
        if kind not in self.settings.on:
            return
        self.orders.refresh()
        resolved = self.orders.resolved_before(run, since)
        id = named(run, resolved.isoformat() if resolved else None).hex()
        link = f"{self.dashboard.rstrip('/')}/runs/{quote(encodable(run), safe='')}"
        notice = Notice(id, run, kind, encodable(clipped(cause, _LONGEST_CAUSE)), link, since)
        try:
            self._create(notice)
        except OSError as error:
            log.error("the webhook is not told of run %s: cannot write to %s: %s", run, self.folder, error.strerror)

    def _create(self, notice: Notice) -> None:
        path, draft = self.folder / f"{notice.id}.json", self.folder / f"{new_id()}.tmp"
        if self._is_done(path):
            return
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        try:
            draft.touch(0o600)
            draft.write_bytes(msgspec.json.encode(notice))
            if not path.exists():
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def waiting(self) -> Iterator[Notice]:
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(OSError):
                try:
                    notice = None if self._is_done(path) else msgspec.json.decode(path.read_bytes(), type=Notice)
                except msgspec.DecodeError:
                    notice = None
                if notice:
                    yield notice
                else:
                    path.unlink()

    def done(self, notice: Notice) -> None:
        path = self.folder / f"{notice.id}.json"
        with contextlib.suppress(FileNotFoundError):
            self._marks.mkdir(mode=0o700, exist_ok=True)
            path.replace(self._marks / path.name)

    def forget_old(self) -> None:
        with contextlib.suppress(OSError):
            for mark in self._marks.iterdir():
                if mark.stat().st_mtime < time.time() - _REMEMBERED_SECONDS:
                    mark.unlink()

    def _is_done(self, path: Path) -> bool:
        return (self._marks / path.name).exists()

    @property
    def _marks(self) -> Path:
        """Notices are moved here once they are sent, so that none is made again."""
        return self.folder / "done"
