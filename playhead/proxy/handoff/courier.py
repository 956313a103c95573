"""Delivers notices from a thread of its own, so that a webhook which is down or slow delays no call."""

import asyncio
import logging
import threading
import time
from datetime import timedelta

from playhead.journal.folder import try_lock
from playhead.proxy.handoff.outbox import Notice, WebhookQueue
from playhead.proxy.handoff.webhook import post
from playhead.proxy.source import Transport
from playhead.schemas.exchange import now

log = logging.getLogger(__name__)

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
        from playhead.proxy.live import UpstreamTransport  # an offline replay imports this module, and no HTTP client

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
