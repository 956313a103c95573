"""Calls the user's webhook when a run needs a person.

No call waits for the webhook. A notice is queued as a file, and a thread sends it. A notice therefore survives its
process. If `playhead run` could not deliver it, the next `serve` or `run` with the same webhook sends it.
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
from typing import NamedTuple, Self
from urllib.parse import quote

import msgspec
from msgspec import Struct

from playhead.analysis.digests import hash_strings, short_hash
from playhead.analysis.formatting import shorten
from playhead.config.home import Home
from playhead.config.validate import WebhookTemplate, fill_template
from playhead.journal.folder import try_lock
from playhead.proxy.run_commands import RunCommandLog
from playhead.schemas import jsontext
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import AwareDatetime, new_id, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.settings import AttentionKind, HandoffSettings, is_http_url
from playhead.wire.values import as_dict

log = logging.getLogger(__name__)

_MAX_CAUSE_LENGTH = 1000
_KEEP_SENT_SECONDS = 30 * 86_400
_POLL_SECONDS = 0.25
_FIRST_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 300.0
_GIVE_UP_AFTER = timedelta(hours=24)
_SHUTDOWN_SECONDS = 3.0
_POST_TIMEOUT_SECONDS = 10
_MAX_RESPONSE_BYTES = 2**16
_HEADERS = {"content-type": "application/json", "user-agent": "playhead", "accept-encoding": "identity"}
_ANGLE_BRACKETS = str.maketrans("<>", "‹›")
_MENTION_OF_ALL = re.compile(r"@(?=everyone|here|channel|all|所有人)", re.IGNORECASE)


class Notice(Struct, frozen=True):
    """Says that a run needs a person."""

    id: str
    """The same on each try, so that the receiver can drop a second copy."""
    run: str
    kind: AttentionKind
    cause: str
    link: str
    time: AwareDatetime


@dataclass(frozen=True)
class WebhookQueue:
    """The folder of notices for one webhook. The URL is a secret, so the folder is named after its hash."""

    folder: Path
    url: str = field(repr=False)
    settings: HandoffSettings = field(repr=False)
    dashboard_url: str
    run_commands: RunCommandLog

    @classmethod
    def from_settings(
        cls, home: Home, settings: HandoffSettings, environment: Mapping[str, str], dashboard_url: str
    ) -> Self | None:
        """Return the queue, or None if no webhook is set."""
        url = environment.get(settings.webhook_env or "", "").strip() or settings.webhook
        if not url:
            return None
        if not is_http_url(url):
            raise PlayheadError(f"{settings.webhook_env} is not a URL. Export the webhook's URL, with its https://.")
        dashboard_url = settings.dashboard_url or dashboard_url
        return cls(home.outbox / short_hash(url), url, settings, dashboard_url, RunCommandLog(home.run_commands))

    def enqueue(self, run: str, kind: AttentionKind, cause: str, since: datetime) -> None:
        """Queue a notice, unless the run has already had a notice since a person last resolved it. Never raises."""
        if kind not in self.settings.on:
            return
        self.run_commands.refresh()
        resolved_at = self.run_commands.resolved_before(run, since)
        notice_id = hash_strings(run, resolved_at.isoformat() if resolved_at else None).hex()
        link = f"{self.dashboard_url.rstrip('/')}/runs/{quote(replace_surrogates(run), safe='')}"
        notice = Notice(notice_id, run, kind, replace_surrogates(shorten(cause, _MAX_CAUSE_LENGTH)), link, since)
        try:
            self._write(notice)
        except OSError as error:
            log.error("the webhook is not told of run %s: cannot write to %s: %s", run, self.folder, error.strerror)

    def pending(self) -> Iterator[Notice]:
        """Yield the notices that have not been sent, and delete any that are damaged or were sent already."""
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(OSError):  # Another process may have sent it meanwhile.
                notice = self._read_unsent(path)
                if notice:
                    yield notice
                else:
                    path.unlink()

    def mark_sent(self, notice: Notice) -> None:
        path = self._path_of(notice)
        with contextlib.suppress(FileNotFoundError):
            self._sent_folder.mkdir(mode=0o700, exist_ok=True)
            path.replace(self._sent_folder / path.name)

    def forget_old_notices(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._sent_folder.iterdir():
                if path.stat().st_mtime < time.time() - _KEEP_SENT_SECONDS:
                    path.unlink()

    @property
    def _sent_folder(self) -> Path:
        """Sent notices are kept here, so that the same notice is not queued again."""
        return self.folder / "done"

    def _path_of(self, notice: Notice) -> Path:
        return self.folder / f"{notice.id}.json"

    def _was_sent(self, path: Path) -> bool:
        return (self._sent_folder / path.name).exists()

    def _read_unsent(self, path: Path) -> Notice | None:
        if self._was_sent(path):
            return None
        try:
            return msgspec.json.decode(path.read_bytes(), type=Notice)
        except msgspec.DecodeError:
            return None

    def _write(self, notice: Notice) -> None:
        path = self._path_of(notice)
        if self._was_sent(path):
            return
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        draft = self.folder / f"{new_id()}.tmp"
        try:
            draft.touch(0o600)
            draft.write_bytes(msgspec.json.encode(notice))
            if not path.exists():
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class _Retry(NamedTuple):
    """When a notice that failed is sent again."""

    due_at: float
    wait_seconds: float


class WebhookSender:
    """Sends the queued notices from a thread. It retries a notice for a day, after waits of 1 second to 5 minutes."""

    def __init__(self) -> None:
        self._queue: WebhookQueue | None = None
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self._stopping = threading.Event()
        self._retries: dict[str, _Retry] = {}

    def use_queue(self, queue: WebhookQueue | None) -> None:
        """Send from this queue from now on. The thread starts with the first queue."""
        self._queue = queue
        if queue and not self._thread.ident:
            queue.forget_old_notices()
            self._thread.start()

    def stop(self) -> None:
        """Try each notice one last time, and wait up to three seconds for that."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._stopping.wait(_POLL_SECONDS)
            queue = self._queue
            if not queue:
                continue
            try:
                self._send_due_notices(queue, is_last_round)
            except OSError as error:
                log.error("cannot use the webhook's queue: %s. Check its folder.", error)
                self._stopping.wait(_MAX_RETRY_SECONDS)

    def _send_due_notices(self, queue: WebhookQueue, is_last_round: bool) -> None:
        def is_due(notice: Notice) -> bool:
            retry = self._retries.get(notice.id)
            return is_last_round or retry is None or retry.due_at <= time.monotonic()

        if not any(map(is_due, queue.pending())):
            return
        lock = try_lock(queue.folder / "lock")  # Two processes must not both send a notice.
        if not lock:
            return
        try:
            for notice in sorted(filter(is_due, queue.pending()), key=lambda notice: notice.time):
                failure = asyncio.run(_post(queue.url, build_webhook_body(notice, queue.settings.body)))
                self._record_result(queue, notice, failure)
        finally:
            lock.release()

    def _record_result(self, queue: WebhookQueue, notice: Notice, failure: str | None) -> None:
        previous = self._retries.pop(notice.id, None)
        if not failure:
            queue.mark_sent(notice)
            return
        if now() - notice.time >= _GIVE_UP_AFTER:
            log.error("gave up telling the webhook of run %s after a day (%s). Check [handoff].", notice.run, failure)
            queue.mark_sent(notice)
            return

        if previous:
            wait_seconds = min(previous.wait_seconds * 2, _MAX_RETRY_SECONDS)
        else:
            wait_seconds = _FIRST_RETRY_SECONDS
            log.warning("the webhook was not told of run %s (%s). It will be tried again.", notice.run, failure)
        self._retries[notice.id] = _Retry(time.monotonic() + wait_seconds, wait_seconds)


def build_webhook_body(notice: Notice, template: WebhookTemplate | None) -> bytes:
    """Build the JSON that is posted: the notice's fields, or the user's template filled in with them."""
    fields = {
        "id": notice.id,
        "run": notice.run,
        "kind": notice.kind,
        "cause": notice.cause,
        "link": notice.link,
        "time": notice.time.isoformat(timespec="seconds"),
    }
    run = _escape_chat_markup(notice.run)
    cause = _escape_chat_markup(notice.cause)
    fields["text"] = f"Playhead: run {run} needs a person: {cause} {notice.link}"
    if template is None:
        return jsontext.dumps(fields)
    return jsontext.dumps(fill_template(template, fields | {"run": run, "cause": cause}))


def _escape_chat_markup(text: str) -> str:
    """Make text harmless in a chat service, which would act on `<!channel>`, `<at …>` or `@all`."""
    return _MENTION_OF_ALL.sub("@ ", text.translate(_ANGLE_BRACKETS))


async def _post(url: str, body: bytes) -> str | None:
    """Post to the webhook. Returns None on success, or else the reason for the failure, which never quotes the URL."""
    # These are imported late, since an offline replay imports this module and must load no HTTP client.
    import httpx2

    from playhead.proxy.http_client import describe_http_error, open_http_client

    status = None
    response_body = b""
    try:
        async with (
            asyncio.timeout(_POST_TIMEOUT_SECONDS),
            open_http_client(url) as client,
            client.stream("POST", url, headers=_HEADERS, content=body) as response,
        ):
            status = response.status_code
            async for chunk in response.aiter_raw():
                response_body += chunk
                if len(response_body) >= _MAX_RESPONSE_BYTES:
                    break
    except TimeoutError:
        if status is None:
            return f"no response within {_POST_TIMEOUT_SECONDS} s"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:
        if status is None:
            return describe_http_error(error)
    assert status
    return _describe_refusal(status, response_body)


def _describe_refusal(status: int, body: bytes) -> str | None:
    if not 200 <= status < 300:
        return f"status {status}"
    # Feishu and DingTalk refuse with status 200, and an error code in the body.
    document = as_dict(jsontext.loads_or_none(body))
    code = document.get("errcode") or document.get("code")
    if type(code) is int and code not in (0, 200):
        return f"status {status} with the error code {code}"
    return None
