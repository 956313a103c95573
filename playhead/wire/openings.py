"""Judges the start of a reply with status 200: whether content has begun, or an error has come ahead of any."""

import enum
import re

from msgspec import Struct

from playhead.schemas import jsontext
from playhead.schemas.apis import Api
from playhead.schemas.exchange import Fault
from playhead.wire.apis import DIALECTS
from playhead.wire.errors import NO_CREDIT, codes_of, error_in, is_overflow
from playhead.wire.replies import error_place, events_in, is_stream, read_reply
from playhead.wire.values import Json, as_text, obj

# By the words of an error's type and code, the status with which its provider would have sent it.
_STATUSES = (
    (f"rate_?limit|resource_exhausted|{NO_CREDIT}", 429),
    ("overloaded|unavailable", 503),
    ("timeout|deadline", 504),
    ("authenticat|api_key", 401),
    ("billing", 402),
    ("permission", 403),
    ("not_found", 404),
    ("too_large", 413),
    ("invalid|bad_?request|context_length|content_?(?:filter|policy)|inspection", 400),
)
_ANTHROPIC_OVERLOADED = 529


class StreamState(enum.Enum):
    UNDECIDED = enum.auto()
    CONTENT = enum.auto()
    CUT = enum.auto()


class EarlyError(Struct, frozen=True):
    """An error event, as the reply that it would have been before the stream began."""

    fault: Fault
    status: int
    body: bytes


def judge_opening(api: Api, body: bytes, is_whole: bool) -> StreamState | EarlyError:
    if not is_stream(body):
        if not is_whole:
            return StreamState.UNDECIDED
        document = obj(jsontext.loads_or_none(body))
        place = error_place(document)
        return _early(api, place) if place and not read_reply(api, body).message.parts else StreamState.CONTENT
    if not is_whole and not body.lstrip().startswith(b"["):  # half a line of an error would read as another error
        body = body[: max(body.rfind(b"\n"), body.rfind(b"\r")) + 1]
    dialect = DIALECTS[api]
    for event, _ in events_in(body):
        if event is None or dialect.has_token(event):
            return StreamState.CONTENT
        if place := error_place(event):
            return _early(api, place)
    if is_whole:
        return StreamState.CONTENT if read_reply(api, body).complete else StreamState.CUT
    return StreamState.CONTENT if dialect.terminal and dialect.terminal.search(body) else StreamState.UNDECIDED


def _early(api: Api, place: Json) -> EarlyError:
    fault, said = error_in(place), place.get("error") or place
    assert fault
    error = obj(said) or {"message": fault.message}
    numbers = (as_text(error.get(name)) for name in ("code", "status", "status_code"))
    status = next((int(one) for one in numbers if re.fullmatch(r"[45][0-9][0-9]", one)), None)
    words = codes_of(error)
    status = status or next((known for signs, known in _STATUSES if re.search(signs, words)), None)
    status = status or (400 if is_overflow(fault) else 502)
    if api != "anthropic":
        return EarlyError(fault, status, jsontext.dumps({"error": error}))
    status = _ANTHROPIC_OVERLOADED if "overloaded" in words else status
    return EarlyError(fault, status, jsontext.dumps({"type": "error", "error": error}))
