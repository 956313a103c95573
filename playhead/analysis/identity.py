"""Tells which end user and session a call belongs to. A label wins over a field of the request."""

from typing import NamedTuple

from playhead.analysis.digests import short_hash
from playhead.schemas.events import MAX_NAME_LENGTH
from playhead.schemas.exchange import Exchange, Labels
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.marks import REDACTED
from playhead.wire.neutral import Prompt
from playhead.wire.options import find_user_and_session, read_fields

_USER_FIELDS = ("user", "safety_identifier", "metadata")


class CallIdentity(NamedTuple):
    """The end user and the session of a call, where it names them."""

    user: str | None
    session: str | None


def identify(labels: Labels, prompt: Prompt) -> CallIdentity:
    return CallIdentity(_choose(labels.user, prompt.user), _choose(labels.session, prompt.session))


def find_end_user(exchange: Exchange) -> str | None:
    """Return the end user of a call, without parsing its messages."""
    field, _ = find_user_and_session(read_fields(exchange.request.body, _USER_FIELDS))
    return _choose(exchange.labels.user, field)


def _choose(label: str | None, field: str | None) -> str | None:
    if field and REDACTED in field:  # it may look the same for everyone, whereas a redacted label keeps a hash
        field = None
    return _clean(label) or _clean(field)


def _clean(name: str | None) -> str | None:
    """Make a name fit to store. Two names must never become one, or deleting one user would delete another."""
    name = replace_surrogates(name or "").strip()
    if not name:
        return None
    if len(name) <= MAX_NAME_LENGTH:
        return name
    ending = f"…{short_hash(name)}"
    return name[: MAX_NAME_LENGTH - len(ending)] + ending
