"""The home's list of keys. Requests are checked against this list, so keys work while the store is down."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import filelock
import msgspec

from playhead.config.home import Home
from playhead.formats.files import atomic_write
from playhead.schemas.errors import PlayheadError
from playhead.schemas.keys import Key, merge_keys

_LOCK_TIMEOUT_SECONDS = 10

FileVersion = tuple[int, int, int]


class KeyFile:
    """Reads and changes `keys.json`. Any process may do so at any time."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = home.keys
        self._lock = filelock.FileLock(home.keys_lock, timeout=_LOCK_TIMEOUT_SECONDS, mode=0o600)

    def version(self) -> FileVersion | None:
        """Return a value that changes whenever the file does, or None if there is no file."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def read(self) -> list[Key]:
        """Return all keys, including the revoked ones."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[Key])
        except FileNotFoundError:
            return []
        except OSError as error:
            raise PlayheadError(f"cannot read {self._path}: {error.strerror}. Check its permissions.") from None
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise PlayheadError(
                f"{self._path} is damaged. Delete it, and Playhead restores the keys from the store."
            ) from None

    def merge(self, keys: Iterable[Key]) -> list[Key]:
        """Add keys and revocations, and return all keys. If none of them is new, nothing is written."""
        keys = list(keys)
        saved = self.read()
        if merge_keys(saved, keys) == saved:
            return saved
        with self.locked():
            merged = merge_keys(self.read(), keys)
            with atomic_write(self._path, 0o600) as file:
                file.write(msgspec.json.encode(merged))
                file.flush()
                os.fsync(file.fileno())  # A power cut must not undo a revocation.
        return merged

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep everyone else from changing the file. The holder may still call `merge`."""
        self._home.create()
        try:
            self._lock.acquire()
        except OSError as error:
            reason = error.strerror or "another process holds its lock"
            raise PlayheadError(f"cannot change {self._path}: {reason}. Fix that, and try again.") from None
        try:
            yield
        finally:
            self._lock.release()
