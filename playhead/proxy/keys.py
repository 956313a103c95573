"""Finds the key that a request carries, and looks it up in memory."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Self
from urllib.parse import parse_qsl

from playhead.config.home import Home
from playhead.config.key_file import FileVersion, KeyFile
from playhead.config.polling import poll_in_thread
from playhead.journal.credentials import KEY_HEADERS
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import Request
from playhead.schemas.keys import KEY_PREFIX, SECRET_PATTERN, Key, hash_secret, merge_keys

log = logging.getLogger(__name__)

UNKNOWN_KEY = "this Playhead key is unknown, or has been revoked. Ask an admin of the server for a new one."

_POLL_SECONDS = 0.25
_PREFIX = KEY_PREFIX.encode()
_KEY_HEADERS = tuple(name.encode() for name in KEY_HEADERS)


class KeyRing:
    """A home's keys, in memory. Only `refresh` touches the disk. Any thread may call any method."""

    def __init__(self, home: Home) -> None:
        self._file = KeyFile(home)
        self._version: FileVersion | None = None
        self._refresh_lock = threading.Lock()
        self._keys: list[Key] = []
        self._active_by_digest: dict[str, Key] = {}
        self._active_by_id: dict[str, Key] = {}
        self.refresh()

    def find(self, secret: str) -> Key | None:
        """Return the key with this secret, or None if it is unknown or revoked."""
        return self._active_by_digest.get(hash_secret(secret))

    def find_by_id(self, key_id: str) -> Key | None:
        """Return the key with this id, or None if it is unknown or revoked."""
        return self._active_by_id.get(key_id)

    def active(self) -> list[Key]:
        """Return the keys of all projects that are not revoked."""
        return list(self._active_by_id.values())

    def refresh(self) -> None:
        """Read the home's list again if it has changed. If it has not, this costs one `stat`."""
        with self._refresh_lock:
            version = self._file.version()
            if version == self._version:
                return
            try:
                self._keys = merge_keys(self._keys, self._file.read())
            except PlayheadError as error:
                log.error("%s Until then, the keys stay as they were.", error)
            self._version = version
            self._active_by_digest = {key.digest: key for key in self._keys if key.is_active}
            self._active_by_id = {key.id: key for key in self._keys if key.is_active}

    @contextlib.contextmanager
    def watch(self) -> Iterator[Self]:
        """Refresh the keys in a thread for as long as the context lasts."""
        with poll_in_thread(self.refresh, _POLL_SECONDS, "keys"):
            yield self


def has_playhead_key(request: Request) -> bool:
    """Whether a key is anywhere in a request's URL or headers."""
    head = " ".join([request.path, *[value for _, value in request.headers]])
    return SECRET_PATTERN.search(head) is not None


def find_key_in_api_key(headers: Mapping[bytes, bytes], query: bytes) -> str | None:
    """Return the Playhead key, if one is where SDKs put their API key: in any provider's header, or in `?key=`."""
    for name in _KEY_HEADERS:
        if _PREFIX in headers.get(name, b""):
            _scheme, _, value = headers[name].decode("latin-1").strip().rpartition(" ")
            if value.startswith(KEY_PREFIX):
                return value
    if _PREFIX in query:
        for parameter, value in parse_qsl(query.decode("latin-1")):
            if parameter == "key" and value.startswith(KEY_PREFIX):
                return value
    return None
