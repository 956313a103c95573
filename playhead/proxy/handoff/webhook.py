"""One POST to a webhook: its body, and whether it was taken."""

import asyncio
import re

from playhead.proxy.handoff.outbox import Notice, WebhookQueue
from playhead.proxy.source import Transport, TruncatedError, UnreachableError, UpstreamRequest
from playhead.schemas import jsontext
from playhead.schemas.exchange import Request
from playhead.schemas.webhook_body import Template, filled
from playhead.wire.values import obj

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
