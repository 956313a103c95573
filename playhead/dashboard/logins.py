"""Creates, checks and ends the logins to the dashboard.

A login is a cookie that is signed with the token, so every instance with that token accepts it and none has to store
it. Only the logins that were ended early are stored, by an id from which the cookie cannot be rebuilt.
"""

import contextlib
import hmac
import re
import secrets
from datetime import datetime, timedelta
from typing import NamedTuple

from playhead.journal.entries import EventEntry
from playhead.recorder.interventions import append_to_journal
from playhead.recorder.service import RecorderService
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import LoggedOut
from playhead.schemas.exchange import now
from playhead.store.database import StoreError
from playhead.store.logouts import has_logout

LOGIN_LIFETIME = timedelta(days=7)

_COOKIE = re.compile(
    r"(?P<claim>(?P<expires>[0-9]{1,12})\.(?P<id>[0-9a-f]{16})(?:\.(?P<key_id>\w+))?)\.(?P<signature>[0-9a-f]{64})",
    re.ASCII,
)


class Login(NamedTuple):
    """What a valid login cookie says."""

    id: str
    key_id: str | None
    """The key with which the person logged in, or None if they used the token."""


def new_login(token: str, time: datetime, key_id: str | None = None) -> str:
    """Return the value of a login cookie: its expiry time, a random id, its key's id, and a signature of them all."""
    expires = int((time + LOGIN_LIFETIME).timestamp())
    claim = f"{expires}.{secrets.token_hex(8)}"
    if key_id:
        claim += f".{key_id}"
    return f"{claim}.{_sign(claim, token)}"


def read_login(cookie: str, token: str, time: datetime) -> Login | None:
    """Return a cookie's login, or None if the cookie has expired or was not signed with this token."""
    parts = _COOKIE.fullmatch(cookie)
    if parts is None or not hmac.compare_digest(parts["signature"], _sign(parts["claim"], token)):
        return None
    if time.timestamp() >= int(parts["expires"]):
        return None
    return Login(parts["id"], parts["key_id"])


def _sign(claim: str, token: str) -> str:
    return hmac.new(token.encode(), f"session {claim}".encode(), "sha256").hexdigest()


class Logouts:
    """The logins that people have ended.

    They are kept in the home, where they outlast a restart and need no store. On a shared store they are also kept
    there, for the other instances.
    """

    def __init__(self, recorder: RecorderService) -> None:
        self._recorder = recorder
        self._folder = recorder.home.logouts
        self._is_shared = bool(recorder.config.store.url)

    def add(self, login_id: str) -> None:
        """End a login for every copy of its cookie."""
        try:
            self._save_in_home(login_id)
        except OSError as error:
            raise PlayheadError(
                f"you are still logged in, because Playhead cannot write to {self._folder}: {error.strerror}. "
                "Fix that and log out again, or change the token to end all logins."
            ) from None
        if self._is_shared:
            append_to_journal(self._recorder.home, EventEntry(LoggedOut().as_event(None, now(), login_id)))
            with contextlib.suppress(StoreError):  # the event then waits in the journal
                self._recorder.current_database()

    def has(self, login_id: str) -> bool:
        """Return whether a login was ended. While a shared store is down, only what the home knows counts."""
        if (self._folder / login_id).exists():
            return True
        if not self._is_shared:
            return False
        try:
            was_ended = has_logout(self._recorder.database(), login_id, now() - LOGIN_LIFETIME)
        except StoreError:
            return False
        if was_ended:
            with contextlib.suppress(OSError):
                self._save_in_home(login_id)
        return was_ended

    def _save_in_home(self, login_id: str) -> None:
        """Save a logout, and forget those whose logins have expired since."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / login_id).touch()
        oldest_needed = (now() - LOGIN_LIFETIME).timestamp()
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < oldest_needed:
                    path.unlink()
