"""Errors on the wire: reading a provider's, and writing Playhead's own in the shape that the caller's SDK shows."""

import re
from typing import Any

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault, Headers, header
from playhead.wire.values import Json, as_text, items, obj, text

NO_CREDIT = "insufficient_quota"

_LONGEST_MESSAGE = 2000
_TOO_LONG = re.compile(
    r"(?i)context.{0,12}(?:length|window|size|limit)|(?<!took )too (?:long|large)|too many tokens"
    r"|token count.{0,30}exceeds|超长|过长"
)
_RATE_LIMITS = ("429", "rate_limit", "ratelimit", "resource_exhausted")
_GEMINI_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def error_in(document: Json) -> Fault | None:
    """The error that a reply or an event holds, whatever its HTTP status."""
    is_error = "error" in (document.get("type"), document.get("object"))
    if not (found := document.get("error") or (document if is_error else None)):
        return None
    error = obj(found)
    codes = codes_of(error)
    kind = "rate_limited" if any(sign in codes for sign in _RATE_LIMITS) else "provider_error"
    message = text(error.get("message")) or as_text(found)
    # OpenRouter's own message only says that a provider failed.
    if cause := text(obj(error.get("metadata")).get("raw")):
        message = f"{message}: {cause}"
    if NO_CREDIT in codes:  # its status and its words are those of a passing rate limit
        message = f"{NO_CREDIT}: {message}"
    return Fault(kind, message[:_LONGEST_MESSAGE])


def codes_of(error: Json) -> str:
    """The names that an error is classed by, in lower case. Each provider puts its own in another field."""
    return " ".join(as_text(error.get(name)) for name in ("type", "code", "status")).lower()


def error_of_status(status: int, body: bytes) -> Fault:
    value = jsontext.loads_or_none(body)
    document = obj(items(value)[0] if items(value) else value)
    found = error_in(document)
    message = found.message if found else text(document.get("message")) or excerpt(body) or f"HTTP {status}"
    return Fault("rate_limited" if status == 429 else "provider_error", message[:_LONGEST_MESSAGE])


def is_retryable(status: int, headers: Headers = ()) -> bool:
    return status in (408, 409, 429) or status >= 500 or header(headers, "x-should-retry") == "true"


def is_overflow(error: Fault | None) -> bool:
    """Whether the provider says that the request was too long for the model."""
    return error is not None and bool(_TOO_LONG.search(error.message))


def excerpt(body: bytes) -> str:
    return body[:_LONGEST_MESSAGE].decode("utf-8", "replace").strip()


def error_body(api: Api | None, status: int, code: str, message: str) -> bytes:
    message = f"playhead: {message}"
    kind = "api_error" if status >= 500 else "invalid_request_error"
    body: dict[str, Any]
    if api == "anthropic":
        body = {"type": "error", "error": {"type": kind, "message": message}}
    elif api == "gemini":
        name = _GEMINI_STATUSES.get(status, "INVALID_ARGUMENT")
        body = {"error": {"code": status, "message": message, "status": name}}
    else:
        body = {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return jsontext.dumps(body)


def error_event(api: Api, body: bytes) -> bytes:
    """An `error_body` as the event with which this API's streams fail."""
    if api == "openai-responses":
        error = jsontext.loads(body)["error"]
        body = jsontext.dumps(error | {"type": "error", "error": error})
    return b"event: error\n" * (api in ("anthropic", "openai-responses")) + b"data: %b\n\n" % body
