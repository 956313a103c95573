"""Delivers notices from a thread of its own, so that a webhook which is down or slow delays no call.

One POST to a webhook: its body, and whether it was taken.

Notices wait as files, so that one outlasts its process and two processes never both send it.
"""

import asyncio
import contextlib
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self
from urllib.parse import quote

import msgspec
from msgspec import Struct

from playhead.analysis.digests import label, named
from playhead.analysis.formatting import clipped
from playhead.config.home import Home
from playhead.config.validate import Template, filled
from playhead.journal.folder import try_lock
from playhead.proxy.run_commands import RunCommandLog
from playhead.proxy.transports.base import Transport, TruncatedError, UnreachableError, UpstreamRequest
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Moment, Request, new_id, now
from playhead.schemas.jsontext import encodable
from playhead.schemas.settings import AttentionKind, HandoffSettings, is_http_url
from playhead.wire.values import obj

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


_SECONDS = 10
_MOST_READ = 2**16
_HEADERS = (("content-type", "application/json"), ("user-agent", "playhead"), ("accept-encoding", "identity"))
_MARKUP = str.maketrans("<>", "‹›")
_EVERYONE = re.compile(r"@(?=everyone|here|channel|all|所有人)", re.IGNORECASE)


def body_of(notice: Notice, template: Template | None) -> bytes:
    plain = {"id": notice.id, "run": notice.run, "kind": notice.kind, "cause": notice.cause, "link": notice.link}
    plain["time"] = notice.time.isoformat(timespec="seconds")
    shown = plain | {name: _as_text(plain[name]) for name in ("run", "cause")}
    text = f"Playhead: run {shown['run']} needs a person: {shown['cause']} {notice.link}"
    return jsontext.dumps(plain | {"text": text} if template is None else filled(template, shown | {"text": text}))


def _as_text(said: str) -> str:
    """Chat services read <!channel>, <at …> and @all as orders, and a cause may quote anything."""
    return _EVERYONE.sub("@ ", said.translate(_MARKUP))


async def post(source: Transport, outbox: WebhookQueue, notice: Notice) -> str | None:
    """Returns why it failed, in words that hold nothing of the URL."""
    request = Request("POST", "", _HEADERS, body_of(notice, outbox.settings.body))
    status, body = 0, b""
    try:
        async with asyncio.timeout(_SECONDS):
            answer = await source.answer(UpstreamRequest("webhook", outbox.url, request))
            status, is_last = answer.status, False
            try:
                while not is_last and len(body) < _MOST_READ:
                    chunk, is_last = await answer.read()
                    body += chunk
            finally:
                answer.close()
    except UnreachableError as error:
        return str(error)
    except (TimeoutError, TruncatedError):
        if not status:
            return f"no reply within {_SECONDS} s"
    if not 200 <= status < 300:
        return f"status {status}"
    said = obj(jsontext.loads_or_none(body))  # Feishu and DingTalk refuse with status 200
    code = said.get("errcode") or said.get("code")
    return f"status {status} with the error code {code}" if type(code) is int and code not in (0, 200) else None


_PATIENCE = timedelta(hours=24)

_LOOK_SECONDS = 0.25
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 300.0
_LAST_ROUND_SECONDS = 3.0


class WebhookSender:
    def __init__(self) -> None:
        self._outbox: WebhookQueue | None = None
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), name="courier", daemon=True)
        self._stopping = threading.Event()
        self._retries: dict[str, tuple[float, float]] = {}  # by notice: when, and after what wait

    def serve(self, outbox: WebhookQueue | None) -> None:
        self._outbox = outbox
        if outbox and not self._thread.ident:
            outbox.forget_old()
            self._thread.start()

    def stop(self) -> None:
        """After one last, brief round. What is left goes with the next proxy that has the same webhook."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_ROUND_SECONDS)

    async def _run(self) -> None:
        from playhead.proxy.transports.upstream import (
            UpstreamTransport,  # an offline replay imports this module, and no HTTP client
        )

        live, is_last = UpstreamTransport(), False
        while not is_last:
            is_last = self._stopping.wait(_LOOK_SECONDS)  # nothing else runs on this loop
            if is_last:
                self._retries = {id: (0, wait) for id, (_, wait) in self._retries.items()}
            try:
                if outbox := self._outbox:
                    await self._round(live, outbox)
            except OSError as error:
                log.error("cannot use the outbox of the webhook: %s. Check its folder.", error)
                self._stopping.wait(_LONGEST_RETRY_SECONDS)
        await live.close()

    async def _round(self, live: Transport, outbox: WebhookQueue) -> None:
        if not any(map(self._is_due, outbox.waiting())) or not (lock := try_lock(outbox.folder / "lock")):
            return
        try:
            for notice in sorted(filter(self._is_due, outbox.waiting()), key=lambda notice: notice.time):
                self._settle(outbox, notice, await post(live, outbox, notice))
        finally:
            lock.release()

    def _is_due(self, notice: Notice) -> bool:
        return notice.id not in self._retries or self._retries[notice.id][0] <= time.monotonic()

    def _settle(self, outbox: WebhookQueue, notice: Notice, failure: str | None) -> None:
        _, waited = self._retries.pop(notice.id, (0.0, 0.0))
        if failure and now() - notice.time < _PATIENCE:
            if not waited:
                log.warning("the webhook was not told of run %s (%s). It will be tried again.", notice.run, failure)
            wait = min(waited * 2 or _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
            self._retries[notice.id] = time.monotonic() + wait, wait
            return
        if failure:
            log.error("gave up telling the webhook of run %s after a day (%s). Check [handoff].", notice.run, failure)
        outbox.done(notice)
