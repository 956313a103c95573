"""Checks the token that a client gives, and slows down one that guesses."""

import asyncio
import time
from dataclasses import dataclass

from cachetools import TTLCache

from playhead.proxy.asgi import Scope
from playhead.proxy.guard import Access

TOO_MANY_GUESSES = "too many wrong tokens have come from this address. Wait a few seconds, and try again."

_FREE_FAILURES = 10
_SECONDS_PER_GUESS = 0.5
_LONGEST_WAIT_SECONDS = 5.0
_FORGET_SECONDS = 900
_MOST_ADDRESSES = 10_000
_UNGUESSABLE_LENGTH = 32


class TooManyGuessesError(Exception):
    pass


@dataclass
class _Failures:
    count: int = 0
    last_guess: int = 0  # its hash
    busy_until: float = 0.0


class TokenChecker:
    """After a few failures, an address gets two guesses a second, however many it sends at once."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._failures: TTLCache[str, _Failures] = TTLCache(_MOST_ADDRESSES, _FORGET_SECONDS)

    async def accepts(self, given: bytes, scope: Scope) -> bool:
        """Raises TooManyGuessesError."""
        is_right = self._access.takes(given)
        if not (self._access.token and given):
            return is_right
        if is_right and len(self._access.token) >= _UNGUESSABLE_LENGTH:
            return True
        address = scope["client"][0] if scope.get("client") else ""
        failures, now = self._failures.get(address) or _Failures(), time.monotonic()
        # A right token waits too, or a quick answer would give it away.
        wait = max(0.0, failures.busy_until - now)
        if wait > _LONGEST_WAIT_SECONDS:
            raise TooManyGuessesError
        if not is_right:
            wait += self._count(failures, hash(given), now + wait)
            self._failures[address] = failures
        if wait:
            await asyncio.sleep(wait)
        return is_right

    def _count(self, failures: _Failures, guess: int, turn: float) -> float:
        """Returns how much longer this failure waits. A client that repeats one stale token holds up nobody else."""
        failures.count += 1
        is_new, failures.last_guess = guess != failures.last_guess, guess
        if failures.count <= _FREE_FAILURES:
            return 0.0
        if is_new:
            failures.busy_until = turn + _SECONDS_PER_GUESS
        return _SECONDS_PER_GUESS
