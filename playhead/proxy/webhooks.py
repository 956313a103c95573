"""Delivers notices to webhooks, for handoffs and for alerts.

No call waits for a webhook. A notice is queued as a file, and a thread sends it. A notice therefore survives its
process. The URL and the secret stay in memory, and no message quotes them.
"""

import asyncio
import base64
import contextlib
import hmac
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import msgspec

from playhead.config.notices import SECRET_PREFIX, WebhookTemplate, fill_template
from playhead.journal.folder import try_lock
from playhead.schemas import jsontext
from playhead.schemas.exchange import new_id, now
from playhead.schemas.urls import is_http_url
from playhead.schemas.webhooks import Delivery, NoticeFields, WebhookSettings
from playhead.wire.values import as_dict

log = logging.getLogger(__name__)

_MIN_SECRET_BYTES = 24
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


class Notice(Protocol):
    """Something to tell a webhook. It is a struct, so that it can be queued as JSON."""

    @property
    def id(self) -> str:
        """The same on each try, so that the receiver can drop a second copy."""

    @property
    def time(self) -> datetime:
        """When the thing that it reports happened."""

    @property
    def subject(self) -> str:
        """What it is about, for the log, such as `run ticket-1`."""

    def fields(self) -> NoticeFields:
        """Return what is posted if there is no template. A template has a placeholder for each field."""


_Notice = TypeVar("_Notice", bound=Notice)


@dataclass(frozen=True)
class Webhook:
    """A webhook's URL, template and secret."""

    url: str = field(repr=False)
    template: WebhookTemplate | None = field(repr=False)
    signing_key: bytes | None = field(repr=False)
    problem: str | None
    """Why nothing can be sent. A notice that should be signed is never sent unsigned."""

    @classmethod
    def from_settings(cls, settings: WebhookSettings, environment: Mapping[str, str]) -> Self:
        url = environment.get(settings.webhook_env or "", "").strip() or settings.webhook or ""
        signing_key = _decode_secret(environment.get(settings.secret_env or "", ""))
        problem = None
        if not url:
            problem = f"{settings.webhook_env} is not set"
        elif not is_http_url(url):
            problem = f"{settings.webhook_env} is not a URL"
        elif settings.secret_env and not signing_key:
            problem = f"{settings.secret_env} must hold {SECRET_PREFIX} and {_MIN_SECRET_BYTES} or more bytes in Base64"
        return cls(url, settings.body, signing_key, problem)

    def send(self, notice: Notice) -> str | None:
        """Try once to post a notice. Returns None on success, or else the reason for the failure."""
        if self.problem:
            return self.problem
        body = build_webhook_body(notice, self.template)
        return asyncio.run(_post(self.url, _HEADERS | self._sign(notice.id, body), body))

    def _sign(self, notice_id: str, body: bytes) -> dict[str, str]:
        """Return the headers of Standard Webhooks. Each try has a new time, since receivers refuse an old one."""
        if not self.signing_key:
            return {}
        timestamp = str(int(time.time()))
        digest = hmac.digest(self.signing_key, f"{notice_id}.{timestamp}.".encode() + body, "sha256")
        signature = f"v1,{base64.b64encode(digest).decode()}"
        return {"webhook-id": notice_id, "webhook-timestamp": timestamp, "webhook-signature": signature}


def _decode_secret(secret: str) -> bytes | None:
    encoded = secret.strip().removeprefix(SECRET_PREFIX)
    padding = "=" * (-len(encoded) % 4)
    try:
        key = base64.b64decode(encoded + padding, validate=True)
    except ValueError:
        return None
    if len(key) < _MIN_SECRET_BYTES:
        return None
    return key


@dataclass(frozen=True)
class WebhookQueue(Generic[_Notice]):
    """The folder of notices for one webhook."""

    folder: Path
    webhook: Webhook
    notice_type: type[_Notice]
    is_ordered: bool = False
    """Whether a notice must wait until the ones before it have been delivered."""

    def enqueue(self, notice: _Notice) -> None:
        """Queue a notice, unless one with its id is queued or was sent. Never raises."""
        try:
            self._write(notice)
        except OSError as error:
            reason = f"cannot write to {self.folder}: {error.strerror}"
            log.error("the webhook is not told of %s: %s", notice.subject, reason)

    def pending(self) -> Iterator[_Notice]:
        """Yield the notices that have not been sent, and delete any that are damaged or were sent already."""
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(OSError):  # Another process may have sent it meanwhile.
                notice = self._read_unsent(path)
                if notice:
                    yield notice
                else:
                    path.unlink()

    def delivery_of(self, notice_id: str) -> Delivery | None:
        """Say how far a notice has come, or return None if this queue has never had it."""
        path = self._path_of(notice_id)
        # A file that has just been moved must be seen in one of its places, so this looks in the order of the move.
        is_queued = path.exists()
        is_done = self._was_sent(path)
        problem = None
        with contextlib.suppress(FileNotFoundError):
            problem = self._problem_path_of(notice_id).read_text("utf-8")
        if is_done:
            return Delivery("failed" if problem else "delivered", problem)
        if is_queued:
            return Delivery("retrying" if problem else "waiting", problem)
        return None

    def record_try(self, notice: _Notice, failure: str | None) -> None:
        """Keep the reason why a notice's latest try failed, or forget it after a success."""
        path = self._problem_path_of(notice.id)
        if not failure:
            path.unlink(missing_ok=True)
            return
        with contextlib.suppress(OSError):  # A full disk must not hold up the retries.
            self._sent_folder.mkdir(mode=0o700, exist_ok=True)
            path.write_text(failure, "utf-8")

    def mark_sent(self, notice: _Notice) -> None:
        path = self._path_of(notice.id)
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

    def _path_of(self, notice_id: str) -> Path:
        return self.folder / f"{notice_id}.json"

    def _problem_path_of(self, notice_id: str) -> Path:
        return self._sent_folder / f"{notice_id}.problem"

    def _was_sent(self, path: Path) -> bool:
        return (self._sent_folder / path.name).exists()

    def _read_unsent(self, path: Path) -> _Notice | None:
        if self._was_sent(path):
            return None
        try:
            return msgspec.json.decode(path.read_bytes(), type=self.notice_type)
        except msgspec.DecodeError:
            return None

    def _write(self, notice: _Notice) -> None:
        path = self._path_of(notice.id)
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
        self._queue: WebhookQueue[Any] | None = None
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)
        self._stopping = threading.Event()
        self._retries: dict[str, _Retry] = {}

    def use_queue(self, queue: WebhookQueue[Any] | None) -> None:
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

    def _send_due_notices(self, queue: WebhookQueue[_Notice], is_last_round: bool) -> None:
        if not self._list_due(queue, is_last_round):
            return
        lock = try_lock(queue.folder / "lock")  # Two processes must not both send a notice.
        if not lock:
            return
        try:
            for notice in self._list_due(queue, is_last_round):
                failure = queue.webhook.send(notice)
                self._record_result(queue, notice, failure)
        finally:
            lock.release()

    def _list_due(self, queue: WebhookQueue[_Notice], is_last_round: bool) -> list[_Notice]:
        def is_due(notice: Notice) -> bool:
            retry = self._retries.get(notice.id)
            return is_last_round or retry is None or retry.due_at <= time.monotonic()

        notices = sorted(queue.pending(), key=lambda notice: notice.time)
        if queue.is_ordered:
            notices = notices[:1]
        return list(filter(is_due, notices))

    def _record_result(self, queue: WebhookQueue[_Notice], notice: _Notice, failure: str | None) -> None:
        previous = self._retries.pop(notice.id, None)
        queue.record_try(notice, failure)
        if not failure:
            queue.mark_sent(notice)
            return
        if now() - notice.time >= _GIVE_UP_AFTER:
            log.error("gave up telling the webhook of %s after a day (%s). Check its URL.", notice.subject, failure)
            queue.mark_sent(notice)
            return

        if previous:
            wait_seconds = min(previous.wait_seconds * 2, _MAX_RETRY_SECONDS)
        else:
            wait_seconds = _FIRST_RETRY_SECONDS
            log.warning("the webhook was not told of %s (%s). It will be tried again.", notice.subject, failure)
        self._retries[notice.id] = _Retry(time.monotonic() + wait_seconds, wait_seconds)


def build_webhook_body(notice: Notice, template: WebhookTemplate | None) -> bytes:
    """Build the JSON that is posted: the notice's fields, or the user's template filled in with them."""
    fields = notice.fields()
    if template is None:
        return jsontext.dumps(fields)
    texts = dict.fromkeys(fields, "")
    for name, value in fields.items():
        if value is not None:
            texts[name] = escape_chat_markup(str(value))
    return jsontext.dumps(fill_template(template, texts))


def escape_chat_markup(text: str) -> str:
    """Make text harmless in a chat service, which would act on `<!channel>`, `<at …>` or `@all`."""
    return _MENTION_OF_ALL.sub("@ ", text.translate(_ANGLE_BRACKETS))


async def _post(url: str, headers: Mapping[str, str], body: bytes) -> str | None:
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
            client.stream("POST", url, headers=headers, content=body) as response,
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
