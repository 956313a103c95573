"""A login, as a cookie that the token signs. Every instance with that token takes it, and a new token ends them all."""

import hmac
import re
import secrets
from datetime import datetime, timedelta

COOKIE = "playhead_session"
LIFETIME = timedelta(days=7)


def new_session(token: str, now: datetime) -> str:
    claim = f"{int((now + LIFETIME).timestamp())}.{secrets.token_hex(8)}"
    return f"{claim}.{_signature(token, claim)}"


def is_valid(session: str, token: str, now: datetime) -> bool:
    if not (found := re.fullmatch(r"(([0-9]{1,12})\.[0-9a-f]{16})\.([0-9a-f]{64})", session)):
        return False
    return hmac.compare_digest(found[3], _signature(token, found[1])) and now.timestamp() < int(found[2])


def _signature(token: str, claim: str) -> str:
    return hmac.new(token.encode(), f"session {claim}".encode(), "sha256").hexdigest()
