"""Reads the errors that providers send, and classifies them."""

import enum
import re

from playhead.schemas import jsontext
from playhead.schemas.exchange import Fault, Headers, get_header
from playhead.schemas.routing import AttemptError
from playhead.wire.values import Json, as_dict, as_dicts, as_str, to_text

_MAX_MESSAGE_LENGTH = 2000
_RETRYABLE_STATUSES = (408, 409, 429)
_RATE_LIMIT_CODES = ("429", "rate_limit", "ratelimit", "resource_exhausted", "throttling")
_NO_CREDIT_CODE = "insufficient_quota"
_CONTEXT_TOO_LONG = re.compile(
    r"(?i)context.{0,20}(?:length|window|size)|context.{0,12}limit|(?<!took )too (?:long|large)"
    r"|too many tokens|input token count|token count.{0,30}exceeds|超长|过长"
)
# Patterns for an error's type and code, each with the HTTP status that providers send such an error with.
_STATUS_BY_CODE = (
    (f"rate_?limit|resource_exhausted|throttling|{_NO_CREDIT_CODE}", 429),
    ("overloaded|unavailable", 503),
    ("timeout|deadline", 504),
    ("authenticat|api_key", 401),
    ("billing", 402),
    ("permission", 403),
    ("not_found", 404),
    ("too_large", 413),
    ("invalid|validation|bad_?request|context_length|content_?(?:filter|policy)|inspection", 400),
)


class ErrorCode(enum.Enum):
    """Why a call failed. Only the reasons that Playhead handles differently are distinguished."""

    NO_CREDIT = enum.auto()
    """The account has no credit left. Providers send this as a 429, but waiting does not help."""
    CONTEXT_TOO_LONG = enum.auto()
    """The request is too long for the model."""
    RATE_LIMITED = enum.auto()
    OTHER = enum.auto()


def classify_error(error: Fault | AttemptError | None) -> ErrorCode | None:
    """Classify the error of a call or of one attempt. The result is None if there was no error.

    Recordings store only a kind and a message, so the code is derived from those two. Only this function derives it.
    """
    if error is None:
        return None
    if error.message.startswith(_NO_CREDIT_CODE):  # A gateway may quote the code of one backend among several.
        return ErrorCode.NO_CREDIT
    if _CONTEXT_TOO_LONG.search(error.message):
        return ErrorCode.CONTEXT_TOO_LONG
    if error.kind == "rate_limited":
        return ErrorCode.RATE_LIMITED
    return ErrorCode.OTHER


def is_context_too_long(error: Fault | AttemptError | None) -> bool:
    """Whether the provider said that the request was too long for the model."""
    return classify_error(error) is ErrorCode.CONTEXT_TOO_LONG


def is_retryable(status: int, headers: Headers = ()) -> bool:
    """Whether OpenAI's and Anthropic's SDKs would retry a response with this status and these headers."""
    return status in _RETRYABLE_STATUSES or status >= 500 or get_header(headers, "x-should-retry") == "true"


def parse_error(document: Json) -> Fault | None:
    """Read the error that a response or a stream event holds, whatever its HTTP status was."""
    reported = document.get("error")
    if not reported and "error" in (document.get("type"), document.get("object")):
        reported = document
    if not reported:
        return None

    error = as_dict(reported)
    message = as_str(error.get("message")) or to_text(reported)
    # OpenRouter's own message says only that a provider failed.
    if cause := as_str(as_dict(error.get("metadata")).get("raw")):
        message = f"{message}: {cause}"
    # Only the code distinguishes a no-credit error from a temporary rate limit, so the stored message must include it.
    codes = join_error_codes(error)
    if _NO_CREDIT_CODE in codes:
        message = f"{_NO_CREDIT_CODE}: {message}"
    return _build_fault(message, is_rate_limit=any(code in codes for code in _RATE_LIMIT_CODES))


def parse_error_response(status: int, body: bytes) -> Fault:
    """Read a response with an error status. Its body may be JSON, a JSON array, plain text or empty."""
    value = jsontext.loads_or_none(body)
    if isinstance(value, list) and value:
        value = value[0]
    document = as_dict(value)
    if error := parse_error(document):
        message = error.message
    else:
        message = as_str(document.get("message") or document.get("Message")) or excerpt(body) or f"HTTP {status}"
    return _build_fault(message, is_rate_limit=status == 429)


def _build_fault(message: str, is_rate_limit: bool) -> Fault:
    kind = "rate_limited" if is_rate_limit else "provider_error"
    return Fault(kind, message[:_MAX_MESSAGE_LENGTH])


def find_error_holder(document: Json) -> Json | None:
    """Find the object that holds an error: the document itself, its response or result, or one of its choices."""
    candidates = (
        document,
        as_dict(document.get("response")),
        as_dict(document.get("result")),
        *as_dicts(document.get("choices")),
    )
    return next(filter(parse_error, candidates), None)


def join_error_codes(error: Json) -> str:
    """Join an error's type, code and status in lower case.

    Providers differ in which of these fields names the error.
    """
    return " ".join(to_text(error.get(name)) for name in ("type", "code", "status")).lower()


def infer_status(error: Json, fault: Fault) -> int:
    """Work out the HTTP status that an error would have had, if it had not come inside a 200 response."""
    for name in ("code", "status", "status_code"):
        value = to_text(error.get(name))
        if re.fullmatch(r"[45][0-9][0-9]", value):
            return int(value)
    codes = join_error_codes(error)
    for pattern, status in _STATUS_BY_CODE:
        if re.search(pattern, codes):
            return status
    return 400 if is_context_too_long(fault) else 502


def excerpt(body: bytes) -> str:
    """Return the start of a body as text, for an error message."""
    return body[:_MAX_MESSAGE_LENGTH].decode("utf-8", "replace").strip()
